"""Progress, speed, time left and memory, in the log."""

import math
import sys
import time
from datetime import timedelta
from statistics import fmean
from typing import Any

import torch
from mmengine.hooks import Hook
from mmengine.runner import Runner

_HEADLINE_SCORES = ("mse", "crps", "csi_m", "spread_skill", "loss")
_GIB = 2**30


class ProgressHook(Hook):
    """Logs the progress of an `UpdateLoop` or a test, and each validation's main scores.

    Args:
        label: What each line starts with.
        seconds: The time between two lines.
    """

    priority = "BELOW_NORMAL"

    def __init__(self, label: str = "Training", seconds: float = 20) -> None:
        self.label = label
        self.seconds = seconds
        self.losses: list[float] = []

    def before_train(self, runner: Runner) -> None:
        """Start the clock."""
        self.pace = _Pace(runner.iter, self.seconds)

    def after_train_iter(self, runner: Runner, outputs: dict[str, float], **_: Any) -> None:
        """If a line is due, log the mean loss since the last."""
        self.losses.append(outputs["loss"])
        updates = runner.iter + 1
        pace = self.pace.report(updates, runner.max_iters, runner.train_loop.length.total_batch)
        if pace is None:
            return
        loss = fmean(self.losses)
        self.losses.clear()
        rate = runner.optim_wrapper.get_lr()["lr"][0]
        runner.visualizer.add_scalars({"loss": loss, "lr": rate}, step=updates)
        runner.logger.info(
            f"{self.label}: epoch {runner.epoch + 1}/{runner.max_epochs}, "
            f"update {updates}/{runner.max_iters}, loss {loss:.4g}, lr {rate:.2e}, {pace}"
        )

    def after_val_epoch(self, runner: Runner, metrics: dict[str, float]) -> None:
        """Log the main scores, and give all to the visualizer."""
        defined = {name: value for name, value in metrics.items() if math.isfinite(value)}
        runner.visualizer.add_scalars(defined, step=runner.iter)
        shown = [f"{name} {value:.4g}" for name, value in metrics.items() if name.endswith(_HEADLINE_SCORES)]
        runner.logger.info(f"{self.label}: validation after update {runner.iter}: {', '.join(shown)}")

    def before_test(self, runner: Runner) -> None:
        """Start the clock."""
        self.pace = _Pace(0, self.seconds)

    def after_test_iter(self, runner: Runner, batch_idx: int, **_: Any) -> None:
        """Log a line if one is due."""
        loader = runner.test_dataloader
        samples_per_step = (loader.batch_size or 1) * runner.world_size
        if pace := self.pace.report(batch_idx + 1, len(loader), samples_per_step):
            runner.logger.info(f"{self.label}: batch {batch_idx + 1}/{len(loader)}, {pace}")


class _Pace:
    """Times the steps after the `first`. A report is due at both ends, and every `interval` seconds."""

    def __init__(self, first: int, interval: float) -> None:
        self.first, self.interval = first, interval
        self.started_at = self.reported_at = time.perf_counter()

    def report(self, done: int, last: int, samples_per_step: int) -> str | None:
        now = time.perf_counter()
        if now - self.reported_at < self.interval and done not in (self.first + 1, last):
            return None
        self.reported_at = now
        seconds_per_step = (now - self.started_at) / (done - self.first)
        left = timedelta(seconds=round(seconds_per_step * (last - done)))
        return f"{samples_per_step / seconds_per_step:.3g} samples/s, {left} left{_peak_memory()}"


def _peak_memory() -> str:
    if torch.cuda.is_available():
        return f", peak GPU memory {torch.cuda.max_memory_allocated() / _GIB:.2f} GiB"
    if sys.platform == "win32":
        return ""
    import resource

    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit
    return f", peak memory {peak / _GIB:.2f} GiB"
