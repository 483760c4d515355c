"""One of our methods as an OpenSTL method: a Lightning module that is built from flat settings."""

import hashlib
import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from openstl.core import get_optim_scheduler
from openstl.methods.base_method import Base_method
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from openstl_llmdiff.core.settings import Settings, section
from openstl_llmdiff.integrations.openstl.values import ValueRange
from openstl_llmdiff.methods import Deterministic, Method
from openstl_llmdiff.methods.sampling import Sampling

_UNUSED_SCALE = {"quantity": "vil", "minutes": 5, "pixel_km": 1}
"""A method must be told what its codes stand for, though its loss and forecast never ask."""


def settings_for(method: Callable[..., Method], args: Settings) -> dict[str, Any]:
    """The flat settings that `method` has a parameter for, and its shape from OpenSTL's own keys."""
    _, channels, height, width = args["in_shape"]
    lengths = {"observed": args["pre_seq_length"], "predicted": args["aft_seq_length"]}
    return {
        **{name: args[name] for name in inspect.signature(method).parameters if args.get(name) is not None},
        "shape": {**lengths, "channels": channels, "height": height, "width": width},
        "scale": _UNUSED_SCALE,
    }


def network_of(args: Settings) -> dict[str, Any]:
    """The settings of the network, which is an Earthformer unless they name another type."""
    return {"type": "Earthformer", **(args.get("network") or {})}


class EarthformerMethod(Base_method):
    """OpenSTL validates, tests and scores it through `forward`, on the loader's own values."""

    def __init__(self, **args: Any) -> None:
        super().__init__(**args)
        self.values = ValueRange(self.model.shape.channels, args.get("value_range"))
        # As NumPy arrays, these would keep a checkpoint from loading with `weights_only`.
        for name in {"test_mean", "test_std"} & args.keys():
            self.hparams[name] = np.asarray(args[name]).tolist()

    def _build_model(self, **args: Any) -> Method:
        with section("method"):
            return Deterministic(**{**settings_for(Deterministic, args), "network": network_of(args)})

    @property
    def stage(self) -> Method:
        """The method that trains and forecasts now."""
        return self.model

    @property
    def epochs(self) -> range:
        """The epochs that `stage` trains in."""
        return range(self.hparams.epoch)

    @property
    def rate(self) -> float:
        """The peak learning rate of `stage`."""
        return self.hparams.lr

    def setup(self, stage: str) -> None:
        """Let distributed training pass over weights that get no gradient."""
        # Some weights get no gradient, and OpenSTL's "ddp" has no public way to be told so afterwards.
        getattr(self.trainer.strategy, "_ddp_kwargs", {})["find_unused_parameters"] = True

    def on_train_start(self) -> None:
        """Measure the range of the training values, unless it is known."""
        if not self.values.known:
            loader = self.trainer.train_dataloader
            self.model.shape.check(*(frames[None] for frames in loader.dataset[0]))
            # A loader of our own sees every process's samples, and leaves the trainer's where it is.
            self.values.measure(DataLoader(loader.dataset, num_workers=getattr(loader, "num_workers", 0)))

    def configure_optimizers(self) -> dict[str, Any]:
        """OpenSTL's optimiser and schedule, for the weights and epochs of `stage`."""
        settings = SimpleNamespace(**{**self.hparams, "lr": self.rate})
        optimiser, scheduler, by_epoch = get_optim_scheduler(
            settings, len(self.epochs), self.stage, settings.steps_per_epoch
        )
        interval = "epoch" if by_epoch else "step"
        return {"optimizer": optimiser, "lr_scheduler": {"scheduler": scheduler, "interval": interval}}

    def lr_scheduler_step(self, scheduler: Any, metric: Any) -> None:
        """Step one of PyTorch's schedulers or one of timm's."""
        if isinstance(scheduler, LRScheduler):
            scheduler.step()
        else:  # timm's are told the epoch that comes next
            scheduler.step(self.current_epoch + 1 - self.epochs.start)

    def on_before_optimizer_step(self, optimizer: Any) -> None:
        """Clip the gradients' norm at `clip_grad`, if that is set."""
        if limit := self.hparams.get("clip_grad"):
            nn.utils.clip_grad_norm_(self.stage.parameters(), limit)

    def _enter(self, *frames: Tensor) -> list[Tensor]:
        self.model.shape.check(*frames)
        if self.model.device != frames[0].device:
            self.model.to(frames[0].device)  # Lightning moves the weights without telling mmengine's model
        return [self.values.to_unit(x) for x in frames]

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        """The method's own loss on a batch of inputs and targets."""
        observed, target = self._enter(*batch)
        loss = self.stage.loss(observed, target, torch.ones_like(target, dtype=torch.bool))
        self.log("train_loss", loss, on_step=True, on_epoch=True, prog_bar=True)
        return loss

    def validation_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        """OpenSTL's criterion on the mean of a small ensemble."""
        loss = self.criterion(self.ensemble(batch[0], self.stage.validation).mean(1), batch[1])
        self.log("val_loss", loss, on_epoch=True, sync_dist=True)
        return loss

    @torch.no_grad()
    def ensemble(self, batch_x: Tensor, sampling: Sampling | None = None) -> Tensor:
        """The loader's values (B, T, C, H, W) -> members (B, M, T', C, H, W) on the same scale."""
        (observed,) = self._enter(batch_x)
        # OpenSTL's samples have no ids, so their content seeds their noise, alike at any batch size.
        ids = [hashlib.blake2b(sample.tobytes()).hexdigest() for sample in batch_x.float().cpu().numpy()]
        members = self.stage.predict(observed, ids, sampling or self.stage.sampling)["forecast"]
        return self.values.from_unit(members)

    def forward(self, batch_x: Tensor, batch_y: Tensor | None = None) -> Tensor:
        """The ensemble mean. OpenSTL hands every method the truth, which is not read."""
        return self.ensemble(batch_x).mean(1)
