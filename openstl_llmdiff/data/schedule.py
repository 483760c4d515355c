"""Which frames of an archive form windows, and in which split."""

import numpy as np
from numpy.typing import NDArray

from openstl_llmdiff.core.errors import ConfigError, DataError
from openstl_llmdiff.data.samples import SPLITS
from openstl_llmdiff.radar.frames import Radar
from openstl_llmdiff.radar.reading import option
from openstl_llmdiff.radar.times import JITTER, MINUTE, after, locate, parse_time, require_step, show


class Schedule:
    """Every run of `length` frames, `minutes` apart, that lies within one split.

    Attributes:
        dropped: For each reason, the times of the frames at which no window starts for it.
    """

    def __init__(self, radar: Radar, minutes: float, length: int, val_from: str, test_from: str) -> None:
        if not radar.dated:
            raise DataError(f"{radar.name} has no times to split by; give the first with {option('start')}.")
        self.cuts = np.array([parse_time(val_from, "val_from"), parse_time(test_from, "test_from")])
        if self.cuts[0] >= self.cuts[1]:
            raise ConfigError(f"val_from ({val_from}) must come before test_from ({test_from}).")
        self.name, self.minutes, self.times = radar.name, minutes, radar.times
        require_step(self.times, minutes, radar.name)

        wanted = after(self.times[:, None], np.arange(length) * minutes)
        self._frames = locate(self.times, wanted, minutes)
        self._splits = np.searchsorted(self.cuts, self.times, side="right")
        # Nothing says which of two frames with one time is right.
        repeated = np.isin(self.times, self.times[1:][self.times[1:] == self.times[:-1]])
        faults = {
            "the archive ends too soon": (self._frames[:, -1] < 0) & (wanted[:, -1] > self.times[-1]),
            "a frame is absent": (self._frames < 0).any(axis=1),
            "a time is repeated": repeated[self._frames].any(axis=1),
            "it would reach into the next split": self._splits[self._frames[:, -1]] != self._splits,
        }
        self._usable = np.ones(len(self.times), dtype=bool)
        self.dropped = {}
        for reason, fault in faults.items():
            self.dropped[reason] = self.times[self._usable & fault]
            self._usable &= ~fault

    def windows(self, split: str, apart: int | None) -> NDArray[np.intp]:
        """(windows, length) indices of frames: all, or those that start `apart` model steps apart."""
        starts: list[int] = []
        least_gap = (apart - JITTER) * self.minutes if apart else 0
        in_split = self._splits == SPLITS.index(split)
        for start in np.flatnonzero(self._usable & in_split):
            if not starts or (self.times[start] - self.times[starts[-1]]) / MINUTE >= least_gap:
                starts.append(int(start))
        if not starts:
            raise DataError(
                f"{self.name} ({show(self.times[0])} to {show(self.times[-1])}) has no window of "
                f"{self._frames.shape[1]} frames, {self.minutes:g} minutes apart, in the {split} split; "
                f"add frames, or move val_from ({show(self.cuts[0])}) "
                f"and test_from ({show(self.cuts[1])})."
            )
        return self._frames[starts]
