"""A training loop whose iteration is one optimiser update, however many batches and processes share it."""

import math
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch
from mmengine.dist import all_reduce, broadcast, get_dist_info
from mmengine.runner import BaseLoop, Runner
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from openstl_llmdiff.core.checks import require_count
from openstl_llmdiff.core.errors import ConfigError
from openstl_llmdiff.core.seeds import derive_seed
from openstl_llmdiff.core.settings import Settings, build, section
from openstl_llmdiff.engine.batches import BatchPlan, Draw, SeededDataset
from openstl_llmdiff.engine.signals import shield_workers
from openstl_llmdiff.registry import DATASETS


def unwrapped(runner: Runner) -> Any:
    return getattr(runner.model, "module", runner.model)


def _share_buffers(model: nn.Module) -> None:
    """Give every rank the buffers that rank 0 saves, as each gathers BatchNorm statistics of its own.

    Parameters are equal already, and a frozen LLaMA layer is no part of a state dict.
    """
    for tensor in model.state_dict(keep_vars=True).values():
        if not isinstance(tensor, nn.Parameter):
            broadcast(tensor)


class _RemainingBatches:
    """The loop's batch sampler. Its length is an epoch in updates, which is what schedulers ask for."""

    sampler = None  # mmengine's DistSamplerSeedHook looks for one

    def __init__(self, loop: "UpdateLoop") -> None:
        self.loop = loop

    def __iter__(self) -> Iterator[list[Draw]]:
        return self.loop.plan.batches(self.loop.iter, self.loop.max_iters)

    def __len__(self) -> int:
        return self.loop.plan.updates_per_epoch


class UpdateLoop(BaseLoop):
    """Trains on `total_batch` samples an update, for `max_epochs` or, if that is fewer, `max_iters` updates.

    Data order, augmentation, noise and dropout all follow from the seed and `iter`. It validates every
    `val_interval` epochs and at the end. Hooks can save at two points: `before_validation`, and
    `after_update`, when an update and its validation are over.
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
        options = dict(dataloader)
        rank, ranks = get_dist_info()
        batch = options.pop("batch_size", 1)
        require_count("train_dataloader.batch_size", batch)
        require_count("train_cfg.total_batch", total_batch, least=ranks)
        require_count("train_cfg.max_epochs", max_epochs)
        require_count("train_cfg.val_interval", val_interval)
        dataset = build(DATASETS, options.pop("dataset"), "train_dataloader.dataset")
        self.plan = BatchPlan(len(dataset), total_batch, batch, runner.seed, rank, ranks)
        self.max_iters = max_epochs * self.plan.updates_per_epoch
        if max_iters is not None:
            require_count("train_cfg.max_iters", max_iters)
            self.max_iters = min(self.max_iters, max_iters)
        self.max_epochs = math.ceil(self.max_iters / self.plan.updates_per_epoch)
        self.val_interval = val_interval
        self._iter = 0  # the name that mmengine's own resume sets
        self.stop_training = False
        self.validation_due = False
        with section("train_dataloader"):
            options.setdefault("pin_memory", torch.cuda.is_available())
            loader = DataLoader(SeededDataset(dataset), batch_sampler=_RemainingBatches(self), **options)
        super().__init__(runner, shield_workers(loader))

    @property
    def iter(self) -> int:
        """The number of finished updates."""
        return self._iter

    @property
    def epoch(self) -> int:
        """The epoch, from 0, of the update in progress or about to start."""
        return self.iter // self.plan.updates_per_epoch

    @property
    def finished(self) -> bool:
        return self.stop_training or self.iter >= self.max_iters

    @property
    def ended(self) -> bool:
        """Finished, and with its last validation done."""
        return self.finished and not self.validation_due

    def run(self) -> nn.Module:
        runner = self.runner
        runner.call_hook("before_train")
        batches = iter(self.dataloader)
        if self.validation_due:
            self._close_update()
        while not self.finished:
            position = self.iter % self.plan.updates_per_epoch
            if position == 0:
                runner.call_hook("before_train_epoch")
            runner.call_hook("before_train_iter", batch_idx=position, data_batch=None)
            loss = self._update(batches)
            runner.call_hook("after_train_iter", batch_idx=position, data_batch=None, outputs={"loss": loss})
            last = self.iter + 1 == self.max_iters
            epoch_ends = last or position + 1 == self.plan.updates_per_epoch
            validates = last or (epoch_ends and (self.epoch + 1) % self.val_interval == 0)
            if epoch_ends:
                runner.call_hook("after_train_epoch")
            self._iter += 1
            self.validation_due = validates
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
        model, optimiser, plan = self.runner.model, self.runner.optim_wrapper, self.plan
        if not model.training:
            model.train()
        torch.manual_seed(derive_seed(plan.seed, "update", self.iter, plan.rank))
        total = torch.zeros((), device=unwrapped(self.runner).device)
        for left in reversed(range(plan.batches_per_update)):
            batch = unwrapped(self.runner).data_preprocessor(next(batches), True)
            share = len(batch["observed"]) / plan.total
            with model.no_sync() if left and isinstance(model, DistributedDataParallel) else nullcontext():
                loss = model(**batch, mode="loss")["loss"] * share
                optimiser.backward(loss * plan.ranks)  # DDP averages over ranks, and we want their sum
            total += loss.detach()
        all_reduce(total)
        gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
        if not (total + nn.utils.get_total_norm(gradients)).isfinite():
            raise ConfigError(
                f"The loss or its gradient is not finite at update {self.iter + 1}, so training stops "
                "with its checkpoints intact: resume with a lower optim_wrapper.optimizer.lr."
            )
        optimiser.step()
        optimiser.zero_grad()
        return total.item()
