"""Finding the frames that a stumbling feed got wrong: cut off, all missing, repeated or blank."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from openstl_llmdiff.core.errors import DataError
from openstl_llmdiff.radar.frames import Frame, Radar
from openstl_llmdiff.radar.plausibility import (
    PICTURE_PIXELS,
    WET,
    check_dry_is_not_missing,
    check_rain_is_not_scaled_down,
    check_sums_are_not_totals,
    is_picture,
    sample_of,
)
from openstl_llmdiff.radar.times import MINUTE, show

LONGEST_SETBACK = 60
"""Minutes by which faulty frames may move the issue time back. After that the feed counts as down."""
LONGEST_BLANK = 180
"""Minutes for which a feed without any echo is followed back, to see whether its rain ended in one step."""
LONGEST_STEP = 15
"""Minutes. Over a longer gap, widespread rain may really have ended."""
RAIN = 0.5
"""mm/h. Weaker echoes may all drop below a radar's threshold within one step."""
WIDESPREAD_SHARE, WIDESPREAD_KM2 = 0.03, 1000
"""Rain over this share of the covered area, or over this many km², does not end in one step."""
CLUTTER_SHARE = 0.002
"""A frame is empty even if specks of this share of the earlier rain's area remain."""
LEAVING_SHARE = 0.6
"""Rain that leaves at a steady pace, and is gone after one more step, has shrunk to about half or less."""
FASTEST_KM_PER_MINUTE = 2
"""120 km/h, which few fronts exceed."""
MOST_WARNINGS = 5
"""An archive may have thousands of files with one fault."""


def as_warning(fault: str) -> str:
    """A sentence that would refuse a file, with its way out replaced by what was done."""
    return f"{fault.rpartition('; ')[0]}, so it is left out."


def check_sequence(frames: list[Frame], values: NDArray[np.float32], source: str) -> None:
    """Refuse successive frames whose `values`, (T, H, W) in linear units, show them to be misread.

    Raises:
        DataError: With the option that settles it. It names `source`.
    """
    check_rain_is_not_scaled_down(values, frames[-1].units, source)
    check_dry_is_not_missing(values, frames[-1].coding, source)
    if all(frame.is_period_assumed for frame in frames):
        check_sums_are_not_totals(values, source)


def as_warnings(faults: Sequence[str]) -> list[str]:
    """`as_warning` for the first few of an archive's faults, and a sentence that counts the others."""
    warnings = [as_warning(fault) for fault in faults[:MOST_WARNINGS]]
    if len(faults) > MOST_WARNINGS:
        warnings.append(f"In all, {len(faults)} files or frames are left out.")
    return warnings


class Screen:
    """Reads frames of `radar`, each once, and keeps track of those that are left out.

    Attributes:
        faults: For each frame left out, a sentence that names it, says why, and gives a way out.
    """

    def __init__(self, radar: Radar) -> None:
        self.radar = radar
        self.faults: list[str] = []
        self._is_kept = np.ones(len(radar.frames), dtype=bool)
        self._values: dict[int, NDArray[np.float32]] = {}

    @property
    def remaining(self) -> NDArray[np.intp]:
        """The indices of the frames that have not been left out."""
        return np.flatnonzero(self._is_kept)

    def values(self, index: int) -> NDArray[np.float32]:
        """(H, W) in linear units."""
        if index not in self._values:
            self._values[index] = self.radar.frames[index].linear()
        return self._values[index]

    def take(self, chosen: NDArray[np.intp]) -> NDArray[np.float32]:
        """(T, H, W). Each frame is let go as it is copied, so that large ones are not held twice."""
        frames = np.empty((len(chosen), *self.radar.grid.shape), dtype=np.float32)
        for position, index in enumerate(chosen):
            frames[position] = self.values(index)
            del self._values[index]
        return frames

    def passes(self, chosen: NDArray[np.intp]) -> bool:
        """Whether the `chosen` frames, oldest first, are all sound. Those that are not are left out."""
        self._screen_in_order(chosen)
        if self._is_kept[chosen].all() and self._starts_empty(chosen):
            # Only the frames before can tell an outage from the dry weather before a shower.
            times, remaining = self.radar.times, self.remaining
            ages = (times[chosen[0]] - times[remaining]) / MINUTE
            earlier = remaining[(ages > 0) & (ages <= LONGEST_SETBACK)]
            self._screen_in_order(np.concatenate([earlier, chosen]))
        elif self._is_kept[chosen].all() and all(is_blank(self.values(index)) for index in chosen[::-1]):
            self._screen_blank_run(chosen)
        return bool(self._is_kept[chosen].all())

    def drop_repeated_times(self) -> None:
        """Keep at most one frame for each time. Only frames that share a time are read."""
        times = self.radar.times
        for index in np.flatnonzero(times[1:] == times[:-1]).tolist():
            self._screen_time(index)
            self._values.clear()

    def drop_faulty_frames(self) -> None:
        """Screen all frames in order of time, with only a few of them in memory."""
        times, previous = self.radar.times, None
        for index in range(len(times)):
            if previous is not None and (times[index] - times[previous]) / MINUTE > LONGEST_SETBACK:
                previous = None
            self._screen_in_order(np.array([index] if previous is None else [previous, index]))
            if self._is_kept[index]:
                previous = index
            self._values = {kept: values for kept, values in self._values.items() if kept == previous}

    def _starts_empty(self, chosen: NDArray[np.intp]) -> bool:
        return has_vanished(self.values(chosen[-1]), self.values(chosen[0]), self.radar.grid.pixel_km)

    def _screen_blank_run(self, chosen: NDArray[np.intp]) -> None:
        """Leave out the run of blank frames that ends with `chosen`, if it began as an outage does."""
        times, remaining = self.radar.times, self.remaining
        ages = (times[chosen[-1]] - times[remaining]) / MINUTE
        first_blank = chosen[0]
        for index in remaining[(remaining < first_blank) & (ages <= LONGEST_BLANK)][::-1]:
            try:
                values = self.radar.frames[index].linear()  # not kept, as there may be many
            except DataError:
                continue
            if not is_blank(values):
                break
            if not np.isnan(values).all():
                first_blank = index
        else:
            return
        is_next_step = (times[first_blank] - times[index]) / MINUTE <= LONGEST_STEP
        if is_next_step and self._is_sudden_end(index, first_blank):
            self._is_kept[first_blank : chosen[-1] + 1] = False
            self.faults.append(
                f"{self._name(first_blank)} is suddenly empty after widespread rain, "
                "as is each frame since; check the feed."
            )

    def _screen_in_order(self, indices: NDArray[np.intp]) -> None:
        previous = None
        for index in indices:
            self._screen_time(index)
            if self._is_kept[index] and previous is not None:
                self._screen_change(previous, index)
            if self._is_kept[index]:
                previous = index

    def _screen_time(self, index: int) -> None:
        """Keep at most one readable frame for the time of this one."""
        same_time = np.flatnonzero(self._is_kept & (self.radar.times == self.radar.times[index]))
        readable = [other for other in same_time.tolist() if self._is_readable(other)]
        if len(readable) < 2:
            return
        first, *others = readable
        self._is_kept[others] = False
        if not all(_are_equal(self.values(first), self.values(other)) for other in others):
            sources = " and ".join(dict.fromkeys(self.radar.frames[other].source for other in readable))
            time = show(self.radar.times[index])
            fault = f"The time {time} is repeated in {sources}, with different values"
            self._leave_out(first, f"{fault}; keep one frame for each time.")

    def _is_readable(self, index: int) -> bool:
        try:
            if np.isnan(self.values(index)).all():
                self._leave_out(
                    index, f"Every pixel of {self._name(index)} is missing; give frames with coverage."
                )
        except DataError as error:
            self._leave_out(index, str(error))
        return bool(self._is_kept[index])

    def _screen_change(self, previous: int, index: int) -> None:
        before, now = self.values(previous), self.values(index)
        if self._is_sudden_end(previous, index):
            self._leave_out(
                index, f"{self._name(index)} is suddenly empty after widespread rain; check the feed."
            )
        elif self.radar.dated and _are_equal(before, now) and is_picture(now):
            self._leave_out(index, f"{self._name(index)} repeats the picture before it; check the feed.")

    def _is_sudden_end(self, previous: int, index: int) -> bool:
        is_gone = has_vanished(self.values(previous), self.values(index), self.radar.grid.pixel_km)
        return is_gone and not self._was_leaving(previous, index)

    def _was_leaving(self, previous: int, index: int) -> bool:
        """Whether the rain of the frame `previous` was shrinking fast, and all within reach of the edge."""
        times, remaining = self.radar.times, self.remaining
        earlier = remaining[times[remaining] < times[previous]]
        if not len(earlier) or not self._is_readable(earlier[-1]):
            return False
        before = self.values(previous)
        is_rainy = before >= RAIN
        if is_rainy.sum() > LEAVING_SHARE * np.count_nonzero(self.values(earlier[-1]) >= RAIN):
            return False
        reach_km = FASTEST_KM_PER_MINUTE * (times[index] - times[previous]) / MINUTE
        return bool(_pixels_to_edge(before)[is_rainy].max() * self.radar.grid.pixel_km <= reach_km)

    def _leave_out(self, index: int, fault: str) -> None:
        self._is_kept[index] = False
        self.faults.append(fault)

    def _name(self, index: int) -> str:
        frame = self.radar.frames[index]
        if self.radar.dated:
            return f"{frame.source} at {show(frame.time)}"
        return f"frame {index + 1} of {frame.source}"


def _are_equal(first: NDArray[np.float32], second: NDArray[np.float32]) -> bool:
    # The samples nearly always differ, which spares a pass over millions of pixels.
    pairs = (sample_of(first), sample_of(second)), (first, second)
    return all(np.array_equal(one, other, equal_nan=True) for one, other in pairs)


def is_blank(values: NDArray[np.float32]) -> bool:
    """Whether frames in mm/h have no echo at all. In dry weather, a large composite still has a few."""
    return not (values >= WET).any()


def has_vanished(before: NDArray[np.float32], now: NDArray[np.float32], pixel_km: float) -> bool:
    """Whether the frame `now` is empty where `before` has widespread rain. Both are (H, W) in mm/h."""
    wet = np.count_nonzero(now >= WET)
    if wet > CLUTTER_SHARE * now.size:
        return False
    # Rain under a radar that has dropped out is missing, and has not vanished.
    covered = ~np.isnan(now)
    rainy = np.count_nonzero(covered & (before >= RAIN))
    is_widespread = rainy * pixel_km**2 >= WIDESPREAD_KM2 or rainy >= WIDESPREAD_SHARE * covered.sum()
    return bool(rainy >= PICTURE_PIXELS and is_widespread and wet <= CLUTTER_SHARE * rainy)


def _pixels_to_edge(values: NDArray[np.float32]) -> np.ndarray:
    """The distance from each pixel to the nearest that is missing or outside the grid."""
    import cv2

    covered = np.pad(~np.isnan(values), 1).astype(np.uint8)
    return cv2.distanceTransform(covered, cv2.DIST_L2, cv2.DIST_MASK_PRECISE)[1:-1, 1:-1]
