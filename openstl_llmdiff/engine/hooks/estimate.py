"""The time that a whole run will take, with its validations and its later stage."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
from mmengine.hooks import Hook

if TYPE_CHECKING:
    from openstl_llmdiff.engine.stage_runner import StageRunner


class FinishTimeHook(Hook):
    """Logs, once, how long the run has left. What has not run yet is timed on one batch.

    Args:
        later: The runner of the stage that follows, if one does.
        seconds: How long to train first.
    """

    priority = "LOW"

    def __init__(self, later: StageRunner | None = None, seconds: float = 60) -> None:
        self.later = later
        self.seconds = seconds

    def before_train(self, runner: StageRunner) -> None:
        """Start the clock. Only rank 0 estimates, since only its log is shown."""
        estimates = runner.rank == 0 and not runner.has_time_limit
        self.due_at = time.perf_counter() + self.seconds if estimates else math.inf
        self.update_seconds: list[float] = []

    def before_train_iter(self, runner: StageRunner, **_: Any) -> None:
        """Note when the update starts."""
        self.update_started_at = time.perf_counter()

    def after_train_iter(self, runner: StageRunner, **_: Any) -> None:
        """Time the update, and log the estimate when it is due."""
        if self.due_at == math.inf:
            return
        now = time.perf_counter()
        self.update_seconds.append(now - self.update_started_at)
        if now < self.due_at:
            return
        self.due_at = math.inf
        # The first update also starts the loader's workers and compiles kernels.
        settled = self.update_seconds[1:] or self.update_seconds
        left = {runner.label: _seconds_left(runner, runner.iter + 1, sum(settled) / len(settled))}
        if self.later:
            left[self.later.label] = _seconds_left(self.later, 0, _seconds_per_update(self.later))
        shares = " and ".join(f"{_show(seconds)} for {label.lower()}" for label, seconds in left.items())
        runner.logger.info(
            f"Time to finish: about {_show(sum(left.values()))} unless it stops early "
            f"({shares}, with validation)."
        )


def _seconds_left(runner: StageRunner, updates_done: int, seconds_per_update: float) -> float:
    loop = runner.train_loop
    updates_left = loop.max_iters - updates_done
    seconds = updates_left * seconds_per_update
    if runner.val_loop is not None:
        validations = math.ceil(updates_left / (loop.val_interval * loop.length.updates_per_epoch))
        loader = runner.val_dataloader
        samples = range(min(loader.batch_size or 1, len(loader.dataset)))
        batch = loader.collate_fn([loader.dataset[index] for index in samples])
        seconds += validations * len(loader) * _time(runner, lambda: runner.method.val_step(batch))
    return seconds


def _seconds_per_update(runner: StageRunner) -> float:
    method, loader, order = runner.method, runner.train_dataloader, runner.train_loop.order
    batch = loader.collate_fn([loader.dataset[draw] for draw in next(order.batches(0))])
    weights = [weight for weight in method.parameters() if weight.requires_grad]

    @torch.enable_grad()
    def forward_and_backward() -> None:
        loss = method(**method.data_preprocessor(batch, True), mode="loss")["loss"]
        torch.autograd.grad(loss, weights, allow_unused=True)  # which leaves the weights' gradients alone

    return len(order.slots) * _time(runner, forward_and_backward)


def _time(runner: StageRunner, work: Callable[[], object]) -> float:
    """The seconds that `work` takes. In evaluation mode, it changes no statistics of the model."""
    with runner.method.evaluating(), torch.compiler.set_stance("force_eager"):
        on_gpu = runner.method.device.type == "cuda"
        if on_gpu:
            work()  # the first call compiles kernels
            torch.cuda.synchronize()
        started_at = time.perf_counter()
        work()
        if on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter() - started_at


def _show(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
