"""When a run saves its progress, and when it stops for a signal."""

from __future__ import annotations

import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from mmengine.dist import all_reduce, barrier
from mmengine.hooks import Hook

from openstl_llmdiff.core.errors import ConfigError
from openstl_llmdiff.engine.signals import StopRequest

if TYPE_CHECKING:
    from openstl_llmdiff.engine.runner import NowcastRunner


class ProgressCheckpointHook(Hook):
    """Saves after each epoch, before and after its validation, every `minutes`, and before obeying `stop`."""

    def __init__(self, path: Path, stop: StopRequest, minutes: float) -> None:
        if not isinstance(minutes, int | float) or not minutes >= 0:
            raise ConfigError(f"checkpoint_minutes must be a number of at least 0, not {minutes!r}.")
        self.path = path
        self.stop = stop
        self.minutes = minutes

    def before_train(self, runner: NowcastRunner) -> None:
        self.saved = time.monotonic()

    def before_validation(self, runner: NowcastRunner) -> None:
        self._save(runner, due=True)
        barrier()  # a rank that stops while validating must not take down one that is still writing

    def after_val_iter(self, runner: NowcastRunner, **_: Any) -> None:
        self._stop_if_asked(runner)  # a validation can outlast a scheduler's patience, and is done again

    def after_update(self, runner: NowcastRunner) -> None:
        loop = runner.train_loop
        overdue = time.monotonic() - self.saved >= 60 * self.minutes
        self._save(runner, due=overdue or loop.finished or loop.iter % loop.plan.updates_per_epoch == 0)

    def _save(self, runner: NowcastRunner, due: bool) -> None:
        # Ranks get a signal at different moments, and must all stop after the same update.
        agreed = torch.tensor(self.stop.signal)
        all_reduce(agreed, op="max")
        if due or agreed:
            runner.save_progress(self.path)
            self.saved = time.monotonic()
        if agreed:
            self.stop.signal = int(agreed)
            barrier()
            self._stop_if_asked(runner)

    def _stop_if_asked(self, runner: NowcastRunner) -> None:
        if self.stop.signal:
            runner.logger.info(
                f"{runner.label}: stopped after update {runner.iter}, which is saved in {self.path}; "
                "continue with --resume."
            )
            self.stop.obey()
