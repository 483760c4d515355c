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

_HEADLINE = ("mse", "crps", "csi_m", "spread_skill")


def _peak_memory() -> str:
    if torch.cuda.is_available():
        return f", peak GPU memory {torch.cuda.max_memory_allocated() / 2**30:.2f} GiB"
    if sys.platform == "win32":
        return ""
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return f", peak memory {peak / 2**30:.2f} GiB"


class _Pace:
    """Times the steps from `first` to `last`, and says when a report is due."""

    def __init__(self, first: int, last: int, interval: float) -> None:
        self.first, self.last, self.interval = first, last, interval
        self.started = self.reported = time.monotonic()

    def report(self, done: int, samples_per_step: int) -> str | None:
        now = time.monotonic()
        if now - self.reported < self.interval and done not in (self.first + 1, self.last):
            return None
        self.reported = now
        seconds = (now - self.started) / (done - self.first)
        left = timedelta(seconds=round(seconds * (self.last - done)))
        return f"{samples_per_step / max(seconds, 1e-9):.3g} samples/s, {left} left{_peak_memory()}"


class ProgressHook(Hook):
    """Logs an `UpdateLoop` or a test every `seconds`, and each validation's main scores."""

    priority = "BELOW_NORMAL"

    def __init__(self, label: str = "Training", seconds: float = 20) -> None:
        self.label = label
        self.seconds = seconds
        self.losses: list[float] = []

    def before_train(self, runner: Runner) -> None:
        self.pace = _Pace(runner.iter, runner.max_iters, self.seconds)

    def after_train_iter(self, runner: Runner, outputs: dict[str, float], **_: Any) -> None:
        self.losses.append(outputs["loss"])
        done = runner.iter + 1
        if pace := self.pace.report(done, runner.train_loop.plan.total):
            loss, rate = fmean(self.losses), runner.optim_wrapper.get_lr()["lr"][0]
            self.losses.clear()
            runner.visualizer.add_scalars({"loss": loss, "lr": rate}, step=done)
            runner.logger.info(
                f"{self.label}: epoch {runner.epoch + 1}/{runner.max_epochs}, "
                f"update {done}/{runner.max_iters}, loss {loss:.4g}, lr {rate:.2e}, {pace}"
            )

    def after_val_epoch(self, runner: Runner, metrics: dict[str, float]) -> None:
        runner.visualizer.add_scalars(
            {k: v for k, v in metrics.items() if math.isfinite(v)}, step=runner.iter
        )
        shown = [f"{name} {value:.4g}" for name, value in metrics.items() if name.endswith(_HEADLINE)]
        runner.logger.info(f"{self.label}: validation after update {runner.iter}: {', '.join(shown)}")

    def before_test(self, runner: Runner) -> None:
        self.pace = _Pace(0, len(runner.test_dataloader), self.seconds)

    def after_test_iter(self, runner: Runner, batch_idx: int, **_: Any) -> None:
        loader = runner.test_dataloader
        if pace := self.pace.report(batch_idx + 1, (loader.batch_size or 1) * runner.world_size):
            runner.logger.info(f"{self.label}: batch {batch_idx + 1}/{len(loader)}, {pace}")
