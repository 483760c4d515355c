"""A training loop whose iteration is one optimiser update, however many batches and processes share it."""

import math
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from mmengine.dist import all_reduce, broadcast, get_dist_info
from mmengine.runner import BaseLoop, Runner
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from openstl_llmdiff.core.checks import require_count
from openstl_llmdiff.core.errors import ConfigError
from openstl_llmdiff.core.seeds import derive_seed
from openstl_llmdiff.core.settings import Settings, build, section
from openstl_llmdiff.engine.batches import BatchOrder, Draw, Length, SeededDataset
from openstl_llmdiff.engine.signals import StopRequest, shield_workers
from openstl_llmdiff.registry import DATASETS


def method_of(runner: Runner) -> Any:
    """A runner's model, without the wrapper that it has among several processes."""
    return getattr(runner.model, "module", runner.model)


class UpdateLoop(BaseLoop):
    """Trains so that data order, augmentation, noise and dropout all follow from the seed and `iter`.

    Besides mmengine's moments, hooks have two at which to save: `before_validation`, and `after_update`,
    when an update and its validation are over.

    Args:
        runner: The runner that owns the loop.
        dataloader: A `dataset` or its settings, the `batch_size` of one process, and `DataLoader`'s options.
        total_batch: The samples in one update, over all processes.
        max_epochs: The length in epochs.
        max_iters: A limit in updates.
        val_interval: The epochs between validations. The last update is always validated.

    Attributes:
        max_iters: The length in updates. A hook may change it, up to what it is at first.
        stop_training: A hook sets it to end the stage early.
        validation_due: Whether the latest update is still to be validated. A hook may set it.
        stop_request: Notes the signals that this process gets while it is entered.
        agreed_signal: The signal that any rank had got by the end of the latest update, or 0.
    """

    def __init__(
        self,
        runner: Runner,
        dataloader: Settings,
        total_batch: int,
        max_epochs: int,
        max_iters: int | None = None,
        val_interval: int = 1,
    ) -> None:
        require_count("train_cfg.val_interval", val_interval)
        options = dict(dataloader)
        self.dataset = options.pop("dataset")
        if isinstance(self.dataset, Mapping):
            self.dataset = build(DATASETS, self.dataset, "train_dataloader.dataset")
        self.length = Length(len(self.dataset), total_batch, max_epochs, max_iters)
        self.order = BatchOrder(self.length, options.pop("batch_size", 1), runner.seed, *get_dist_info())
        self.max_iters = self.length.updates
        self.val_interval = val_interval
        self.iter = 0
        self.stop_training = False
        self.validation_due = False
        self.stop_request = StopRequest()
        self.agreed_signal = 0
        options.setdefault("pin_memory", torch.cuda.is_available())
        with section("train_dataloader"):
            loader = DataLoader(SeededDataset(self.dataset), batch_sampler=_RemainingBatches(self), **options)
        super().__init__(runner, shield_workers(loader))

    @property
    def iter(self) -> int:
        """The number of finished updates."""
        return self._iter  # the name that mmengine's own resume sets

    @iter.setter
    def iter(self, updates: int) -> None:
        self._iter = updates

    @property
    def epoch(self) -> int:
        """The epoch, from 0, of the update in progress or about to start."""
        return self.iter // self.length.updates_per_epoch

    @property
    def max_epochs(self) -> int:
        """The epochs that `max_iters` reaches into."""
        return math.ceil(self.max_iters / self.length.updates_per_epoch)

    @property
    def finished(self) -> bool:
        """Whether no update is left."""
        return self.stop_training or self.iter >= self.max_iters

    def run(self) -> nn.Module:
        """Train from `iter` to the end, and return the model."""
        runner = self.runner
        runner.call_hook("before_train")
        batches = iter(self.dataloader)
        if self.validation_due:
            self._close_update()
        first_update = self.iter
        while not self.finished:
            position = self.iter % self.length.updates_per_epoch
            if position == 0 or self.iter == first_update:
                runner.call_hook("before_train_epoch")
            runner.call_hook("before_train_iter", batch_idx=position, data_batch=None)
            loss = self._update(batches)
            runner.call_hook("after_train_iter", batch_idx=position, data_batch=None, outputs={"loss": loss})
            is_last = self.iter + 1 == self.max_iters
            if is_last or position + 1 == self.length.updates_per_epoch:
                runner.call_hook("after_train_epoch")
                self.validation_due |= is_last or (self.epoch + 1) % self.val_interval == 0
            self.iter += 1
            self._close_update()
        runner.call_hook("after_train")
        return runner.model

    def _close_update(self) -> None:
        if self.validation_due and self.runner.val_loop is not None:
            _share_buffers(self.runner.model)
            self.runner.call_hook("before_validation")
            self.runner.val_loop.run()
        self.validation_due = False
        self.runner.call_hook("after_update")

    def _update(self, batches: Iterator[dict[str, Any]]) -> float:
        """Make one update, and return its mean loss over all ranks."""
        model = self.runner.model
        if not model.training:
            model.train()
        torch.manual_seed(derive_seed(self.order.seed, "update", self.iter, self.order.rank))
        loss = self._accumulate_gradients(batches)
        gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
        gradient_norm = nn.utils.get_total_norm(gradients)
        # Ranks get a signal at different moments, and must all stop after the same update.
        signal = torch.full_like(loss, self.stop_request.signal)
        all_reduce(signal, op="max")
        all_reduce(loss)
        # The update's one wait for the GPU.
        mean_loss, norm, agreed_signal = torch.stack([loss, gradient_norm.to(loss), signal]).tolist()
        self.agreed_signal = int(agreed_signal) if self.order.ranks > 1 else self.stop_request.signal
        if not math.isfinite(mean_loss + norm):
            raise ConfigError(
                f"The loss or its gradient is not finite at update {self.iter + 1}, so training stops "
                "with its checkpoints intact: resume with a lower optim_wrapper.optimizer.lr."
            )
        self.runner.optim_wrapper.step()
        self.runner.optim_wrapper.zero_grad()
        return mean_loss

    def _accumulate_gradients(self, batches: Iterator[dict[str, Any]]) -> Tensor:
        """Run this rank's batches of an update, and return their share of its mean loss."""
        model, method = self.runner.model, method_of(self.runner)
        total = torch.zeros((), device=method.device)
        all_slots = self.order.slots
        for slots in all_slots:
            batch = method.data_preprocessor(next(batches), True)
            share = len(slots) / self.length.total_batch
            defers_exchange = slots != all_slots[-1] and isinstance(model, DistributedDataParallel)
            with model.no_sync() if defers_exchange else nullcontext():
                loss = model(**batch, mode="loss")["loss"] * share
                # DDP averages the ranks' gradients, and we want their sum.
                self.runner.optim_wrapper.backward(loss * self.order.ranks)
            total += loss.detach()
        return total


class _RemainingBatches:
    """The loop's batch sampler. Its length is an epoch in updates, which is what schedulers ask for."""

    sampler = None  # mmengine's DistSamplerSeedHook looks for one

    def __init__(self, loop: UpdateLoop) -> None:
        self.loop = loop

    def __iter__(self) -> Iterator[list[Draw]]:
        return self.loop.order.batches(self.loop.iter)

    def __len__(self) -> int:
        return self.loop.length.updates_per_epoch


def _share_buffers(model: nn.Module) -> None:
    """Give every rank the buffers that rank 0 saves, as each gathers BatchNorm statistics of its own.

    Parameters are equal already, and a frozen LLaMA layer is no part of a state dict.
    """
    for tensor in model.state_dict(keep_vars=True).values():
        if not isinstance(tensor, nn.Parameter):
            broadcast(tensor)
