"""When a run saves its progress, and when it stops for a signal."""

from __future__ import annotations

import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmengine.dist import barrier
from mmengine.hooks import Hook

from openstl_llmdiff.core.errors import ConfigError

if TYPE_CHECKING:
    from openstl_llmdiff.engine.stage_runner import StageRunner


class ProgressCheckpointHook(Hook):
    """Saves after each epoch, before and after a validation, at intervals, and before obeying a signal.

    Args:
        path: The file for the progress.
        minutes: The time after which it is saved within an epoch.
    """

    def __init__(self, path: Path, minutes: float) -> None:
        if not isinstance(minutes, int | float) or not minutes >= 0:
            raise ConfigError(f"checkpoint_minutes must be a number of at least 0, not {minutes!r}.")
        self.path = path
        self.minutes = minutes

    def before_train(self, runner: StageRunner) -> None:
        """Start the clock."""
        self.saved_at = time.monotonic()

    def before_validation(self, runner: StageRunner) -> None:
        """Save, so that a validation can be given up and done again."""
        self._save(runner, due=True)
        barrier()  # a rank that stops while validating must not take down one that is still writing

    def after_val_iter(self, runner: StageRunner, **_: Any) -> None:
        """Obey a signal now, since a validation can outlast a scheduler's patience."""
        if runner.train_loop.stop_request.signal:
            self._stop(runner)

    def after_update(self, runner: StageRunner) -> None:
        """Save if it is time."""
        loop = runner.train_loop
        overdue = time.monotonic() - self.saved_at >= 60 * self.minutes
        epoch_ended = loop.iter % loop.length.updates_per_epoch == 0
        self._save(runner, due=overdue or epoch_ended or loop.finished)

    def _save(self, runner: StageRunner, due: bool) -> None:
        loop = runner.train_loop
        if due or loop.agreed_signal:
            runner.save_progress(self.path)
            self.saved_at = time.monotonic()
        if loop.agreed_signal:
            loop.stop_request.signal = loop.agreed_signal
            barrier()
            self._stop(runner)

    def _stop(self, runner: StageRunner) -> None:
        if not runner.has_time_limit:
            runner.logger.info(
                f"{runner.label}: stopped after update {runner.iter}, which is saved in {self.path}; "
                "continue with --resume."
            )
        runner.train_loop.stop_request.obey()
