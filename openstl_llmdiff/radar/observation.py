"""The frames that a forecast starts from, chosen for a method and read in linear units."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from openstl_llmdiff.core.errors import DataError
from openstl_llmdiff.core.needs import InputNeeds
from openstl_llmdiff.core.units import Units
from openstl_llmdiff.radar.frames import Radar
from openstl_llmdiff.radar.grid import Grid
from openstl_llmdiff.radar.reading import option
from openstl_llmdiff.radar.screening import LONGEST_SETBACK, Screen, as_warning, check_sequence
from openstl_llmdiff.radar.selection import absent_times, select
from openstl_llmdiff.radar.times import MINUTE, Times, after, show

PROJECTION_SLACK = 1.2
"""A nominal pixel size is this much larger or smaller on the ground at most, in the usual projections."""


@dataclass(frozen=True)
class Observation:
    """What a method is given.

    Attributes:
        frames: (T, H, W) in mm/h, or kg/m² for VIL, oldest first, with north up and NaN for missing.
        ages: (T,) minutes before the issue time, so the last is 0.
        minutes: The feed's time step. For a method of one fixed step, that step.
        issue_time: The time of the last frame in UTC, or None if the frames have no dates.
        grid: The radar's own grid, on which `frames` lie.
        units: How the frames were stored, with the Z-R relation by which they were converted.
        sources: The file that each frame came from.
        warnings: A sentence for each frame that was absent or left out.
        codes: (T, H, W) as stored, if the input is codes. Their lowest, 1 to 5, are all dry in `frames`.
    """

    frames: NDArray[np.float32]
    ages: NDArray[np.float64]
    minutes: float
    issue_time: np.datetime64 | None
    grid: Grid
    units: Units
    sources: tuple[str, ...]
    warnings: tuple[str, ...] = ()
    codes: NDArray[np.float32] | None = None

    @property
    def times(self) -> NDArray[np.datetime64] | None:
        """(T,) the frames' times, if they have dates."""
        return None if self.issue_time is None else after(self.issue_time, -self.ages)

    @property
    def summary(self) -> str:
        """One line for a log or a file's history."""
        until = "" if self.issue_time is None else f", up to {show(self.issue_time)} UTC"
        return f"{len(self.frames)} frames, {self.minutes:g} minutes apart{until}; {self.units}; {self.grid}"


def observe(radar: Radar, needs: InputNeeds, issue_time: np.datetime64 | None = None) -> Observation:
    """Choose and read the frames that a method needs, leaving out those that a feed got wrong.

    Args:
        radar: The frames on offer. Few beyond those chosen are read.
        needs: What the method takes.
        issue_time: The time of the last frame. By default, that of the newest sound one.

    Returns:
        The frames, with a warning for each that was absent or left out.

    Raises:
        DataError: If the method cannot be served by the sound frames.
    """
    _check_pixel(radar, needs)
    if issue_time is None and not radar.dated:
        # Without dates, nothing in a forecast could show that it starts from an earlier frame.
        issue_time = radar.times[-1]
    screen = Screen(replace(radar, frames=[frame.in_terms_of(needs.quantity) for frame in radar.frames]))
    chosen, minutes = _sound_frames(screen, needs, issue_time)

    frames = [screen.radar.frames[index] for index in chosen]
    for frame in frames:
        frame.require_quantity(needs.quantity)
    values = screen.take(chosen)
    check_sequence(frames, values, radar.name)
    times = radar.times[chosen]
    absent = absent_times(radar.times, times, minutes) if radar.dated else times[:0]
    gaps = [f"There is no frame at {show(time)}." for time in absent]
    left_out = [as_warning(fault) for fault in (*radar.skipped, *screen.faults)]
    is_coded = all(frame.units.coded for frame in frames)
    return Observation(
        frames=values,
        ages=(times[-1] - times) / MINUTE,
        minutes=minutes,
        issue_time=times[-1] if radar.dated else None,
        grid=radar.grid,
        units=frames[-1].units,
        sources=tuple(frame.source for frame in frames),
        warnings=(*left_out, *gaps),
        codes=np.stack([frame.read() for frame in frames], dtype=np.float32) if is_coded else None,
    )


def _sound_frames(
    screen: Screen, needs: InputNeeds, issue_time: np.datetime64 | None
) -> tuple[NDArray[np.intp], float]:
    """Select frames again and again, until the screen leaves none of them out."""
    radar = screen.radar
    while True:
        remaining = screen.remaining
        faults = [*screen.faults[::-1], *radar.skipped]
        if not len(remaining) or _is_lost(radar.times, radar.times[remaining], issue_time):
            raise DataError(faults[0])
        try:
            positions, minutes = select(radar.times[remaining], needs, issue_time, radar.name)
        except DataError as error:
            if not faults:
                raise
            raise DataError(f"{as_warning(faults[0]).removesuffix('.')}, and then {error}") from error
        if screen.passes(remaining[positions]):
            return remaining[positions], minutes


def _is_lost(times: Times, remaining: Times, issue_time: np.datetime64 | None) -> bool:
    """Whether the frame of a given issue time has been left out, or else all recent ones have."""
    if issue_time is not None:
        return issue_time in times and issue_time not in remaining
    return bool((times[-1] - remaining[-1]) / MINUTE > LONGEST_SETBACK)


def _check_pixel(radar: Radar, needs: InputNeeds) -> None:
    """A method of one fixed scale averages pixels, and finds out itself whether that is possible."""
    smallest, largest = needs.pixel_km
    fits = smallest / PROJECTION_SLACK <= radar.grid.pixel_km <= largest * PROJECTION_SLACK
    if needs.scale is None and not fits:
        raise DataError(
            f"{radar.name} has a pixel size of {radar.grid.pixel_km:.3g} km, and the model takes "
            f"{smallest:g} to {largest:g} km; regrid it, or correct the size with {option('pixel_km')}."
        )
