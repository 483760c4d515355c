"""At which times a hindcast issues its forecasts. Nothing here reads a frame."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from openstl_llmdiff.core.checks import is_positive_number
from openstl_llmdiff.core.errors import ConfigError
from openstl_llmdiff.radar.selection import LATENESS
from openstl_llmdiff.radar.times import MINUTE, Times, nominal_step

LEAD_IN_MINUTES = 30
"""The least history before a stretch's first issue time, so that models are compared on the same cases."""
_FRAMES_FOR_A_STEP = 6  # among fewer, most steps may be gaps


@dataclass(frozen=True)
class Schedule:
    """Issue times `every` so many minutes, from `start` up to and including `until`."""

    every: float
    start: np.datetime64 | None = None
    until: np.datetime64 | None = None

    def __post_init__(self) -> None:
        if not is_positive_number(self.every):
            raise ConfigError(f"--every is {self.every!r}; give a positive number of minutes.")

    def issue_times(self, times: Times, step: float, history: float, horizon: float) -> list[np.datetime64]:
        """The frames' times at which a forecast has all of its history and its truth.

        Args:
            times: Those of the archive's frames, sorted.
            step: The minutes between lead times. Frames that are further apart end a stretch.
            history: The minutes of input that the model takes.
            horizon: The last lead time.
        """
        slack = LATENESS * step
        chosen: list[np.datetime64] = []
        for stretch in _stretches(times, step):
            since_first = (stretch - stretch[0]) / MINUTE
            has_history = since_first >= max(history, LEAD_IN_MINUTES) - slack
            has_truth = since_first[-1] - since_first >= horizon - slack
            chosen += self._thinned(stretch[has_history & has_truth & self._covers(stretch)], slack)
        return chosen

    def feed_step(self, times: Times) -> float | None:
        """The minutes between frames from `start` to `until`, since a long archive may change its step."""
        covered = times[self._covers(times)]
        return nominal_step(covered if len(np.unique(covered)) >= _FRAMES_FOR_A_STEP else times)

    def count_lone_frames(self, times: Times, step: float) -> int:
        """How many frames from `start` to `until` have a gap on both sides, as in a slower feed."""
        return sum(len(stretch) == 1 for stretch in _stretches(times[self._covers(times)], step)[1:-1])

    def count_gaps(self, times: Times, step: float) -> int:
        """How often the frames from `start` to `until` break off and go on later."""
        return max(0, len(_stretches(times[self._covers(times)], step)) - 1)

    def _covers(self, times: Times) -> np.ndarray:
        covered = np.ones(len(times), dtype=bool)
        if self.start is not None:
            covered &= times >= self.start
        if self.until is not None:
            covered &= times <= self.until
        return covered

    def _thinned(self, times: Times, slack: float) -> Iterator[np.datetime64]:
        previous = None
        for time in times:
            if previous is None or (time - previous) / MINUTE >= self.every - slack:
                previous = time
                yield time


def _stretches(times: Times, step: float) -> list[Times]:
    """The distinct times, cut at each gap."""
    times = np.unique(times)
    is_gap = np.diff(times) / MINUTE > (1 + LATENESS) * step
    return np.split(times, np.flatnonzero(is_gap) + 1)
