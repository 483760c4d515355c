"""Ending a stage by the clock."""

import math
import time
from typing import Any

from mmengine.hooks import Hook
from mmengine.runner import Runner

_VALIDATIONS = 4


class TimeLimitHook(Hook):
    """Shortens an `UpdateLoop` so that its last validation ends by a deadline, and spreads others before it.

    It is for one process, as ranks would not agree on the time. The stage makes at least one update.

    Args:
        deadline: In the seconds of `time.time`.
    """

    def __init__(self, deadline: float) -> None:
        self.deadline = deadline
        self.validation_seconds = 0.0

    def before_train(self, runner: Runner) -> None:
        """Share out the time that is left."""
        self.validated_at = time.time()
        self.interval = (self.deadline - self.validated_at) / _VALIDATIONS
        self.update_seconds: list[float] = []

    def before_train_iter(self, runner: Runner, **_: Any) -> None:
        """Note when the update starts."""
        self.started_at = time.time()

    def after_train_iter(self, runner: Runner, **_: Any) -> None:
        """Fit the loop's length to the pace so far, and ask for a validation if one is due."""
        now, loop = time.time(), runner.train_loop
        self.update_seconds.append(now - self.started_at)
        seconds_left = self.deadline - now - self.validation_seconds
        updates_left = math.floor(
            seconds_left * len(self.update_seconds) / max(sum(self.update_seconds), 1e-9)
        )
        loop.max_iters = min(loop.length.updates, runner.iter + 1 + max(updates_left, 0))
        # Not shortly before the last validation, which would then come too late or be much the same.
        if (
            now - self.validated_at >= self.interval
            and seconds_left > self.validation_seconds + self.interval / 2
        ):
            loop.validation_due = True

    def before_val(self, runner: Runner) -> None:
        """Note when the validation starts."""
        self.started_at = time.time()

    def after_val(self, runner: Runner) -> None:
        """Set that much time aside for the last one."""
        self.validated_at = time.time()
        self.validation_seconds = self.validated_at - self.started_at
