"""One sequence from the frames of several files, with each accumulation's true period."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from itertools import compress, pairwise

import numpy as np
from numpy.typing import NDArray

from openstl_llmdiff.core.errors import DataError
from openstl_llmdiff.radar.coding import Coding
from openstl_llmdiff.radar.frames import Frame, Part, Radar
from openstl_llmdiff.radar.times import JITTER, MINUTE, Times, nominal_step

_RUN = 3
"""This many equal steps in a row show that a feed has changed its step."""
_SHORTER = 0.75
"""A step or a period that is under this share of another differs from it by more than jitter."""
_RANKS = {"rain_rate": 0, "reflectivity": 1, "accumulation": 2, "vil": 3}
"""Of two products, that with the lower rank is the better. Of two accumulations, the shorter is."""


def join(parts: Iterable[Radar], name: str) -> Radar:
    """Sort the frames of `parts` by time, and settle the periods of accumulations.

    Where several products cover the same times, all but the best are left out, and named in `skipped`.

    Args:
        parts: Frames on one grid.
        name: What messages call the result.

    Raises:
        DataError: If the grids differ, or there is no frame.
    """
    first, frames = None, []
    for part in parts:
        first = first or part
        if not first.grid.matches(part.grid):
            raise DataError(other_grid(part, first))
        frames += part.frames
    if first is None or not frames:
        raise DataError(f"{name} holds no frames; give other files.")
    frames.sort(key=lambda frame: frame.time)
    frames = _with_periods(_differenced(frames))
    is_surplus = _is_surplus(frames)
    surplus = {str(frame.units): frame.source for frame in compress(frames, is_surplus)}
    skipped = tuple(
        f"The {units}, as in {source}, lies beside a better product for the same times; "
        "give the files of one product only."
        for units, source in surplus.items()
    )
    return replace(first, name=name, frames=list(compress(frames, ~is_surplus)), skipped=skipped)


def other_grid(part: Radar, main: Radar) -> str:
    """The sentence for a file that does not lie on the grid of the others."""
    return (
        f"{part.name} ({part.grid}) lies on another grid than {main.name} ({main.grid}); "
        "give the files of one product only."
    )


def _is_surplus(frames: list[Frame]) -> NDArray[np.bool_]:
    """For each frame, whether a better product covers its time, as a rate does within an hour's sum."""
    times = np.array([frame.time for frame in frames])
    periods = np.array([_period(frame) for frame in frames])
    ranks = np.array([_RANKS[frame.units.quantity] for frame in frames])
    is_surplus = np.zeros(len(frames), dtype=bool)
    for period, rank in set(zip(periods, ranks, strict=True)):
        is_this_product = (periods == period) & (ranks == rank)
        is_better = (ranks < rank) | ((ranks == rank) & (periods < _SHORTER * period))
        ends, better_times = times[is_this_product], times[is_better]
        # Within a minute, two times are the same.
        first = better_times.searchsorted(ends - max(period - MINUTE, MINUTE), side="right")
        is_surplus[is_this_product] = better_times.searchsorted(ends + MINUTE) > first
    return is_surplus


def _differenced(frames: list[Frame]) -> list[Frame]:
    """Running totals, which are sums that share their start, become the sums between them."""
    runs: dict[np.datetime64, list[Frame]] = {}
    others = []
    for frame in frames:
        if frame.units.quantity == "accumulation" and frame.since is not None:
            runs.setdefault(frame.since, []).append(frame)
        else:
            others.append(frame)
    if all(len({frame.units.minutes for frame in run}) == 1 for run in runs.values()):
        return frames
    step = nominal_step(np.array([frame.time for frame in frames]))
    if step is None:
        return frames
    for since, run in runs.items():
        # The first total of a run is recent rain only if the run began one step before it.
        if 0 < (run[0].time - since) / MINUTE < 1.5 * step:
            others.append(run[0])
        for earlier, later in pairwise(run):
            if later.time != earlier.time:
                others.append(_increase(earlier, later))
    return sorted(others, key=lambda frame: frame.time)


def _period(frame: Frame) -> np.timedelta64:
    """The length of an accumulation. Any other frame has none."""
    minutes = frame.units.minutes if frame.units.quantity == "accumulation" else None
    return np.timedelta64(round(60 * (minutes or 0)), "s")


def _increase(earlier: Frame, later: Frame) -> Frame:
    units = replace(later.units, minutes=float((later.time - earlier.time) / MINUTE))
    stored = partial(_read_increase, earlier, later)
    return later._replace(stored=stored, units=units, coding=Coding(), since=earlier.time)


def _read_increase(earlier: Frame, later: Frame, part: Part | None = None) -> np.ndarray:
    before, after = earlier.read(part), later.read(part)
    is_known = earlier.units.is_possible(before) & later.units.is_possible(after)
    # Rounding can make a total shrink a little.
    return np.where(is_known, np.maximum(after - before, 0), np.nan)


def _with_periods(frames: list[Frame]) -> list[Frame]:
    """An accumulation that states no period lasts one time step: the step around its own time."""
    if not any(map(_lacks_period, frames)):
        return frames
    times = np.unique(np.array([frame.time for frame in frames]))
    usual = _step_without_gaps(times)
    return [
        frame._replace(
            units=replace(frame.units, minutes=_step_at(frame.time, times, usual)), is_period_assumed=True
        )
        if _lacks_period(frame) and usual is not None
        else frame
        for frame in frames
    ]


def _step_without_gaps(times: Times) -> float | None:
    """The nominal step, or a half or a third of it: among a few times, most steps may be gaps."""
    usual = nominal_step(times)
    if usual is None:
        return None
    steps = np.diff(times) / MINUTE
    if np.isclose(steps, usual, rtol=JITTER).sum() >= _RUN:
        return usual
    for shorter in usual / 3, usual / 2:
        if np.isclose(steps, shorter, rtol=JITTER).any():
            return shorter
    return usual


def _lacks_period(frame: Frame) -> bool:
    return frame.units.quantity == "accumulation" and frame.units.minutes is None


def _step_at(time: np.datetime64, times: Times, usual: float) -> float:
    """The `usual` step, unless `time` lies in a run of shorter ones. Longer steps may be gaps."""
    index = int(times.searchsorted(time))
    for start in range(max(0, index - _RUN), min(index + 1, len(times) - _RUN)):
        run = times[start : start + _RUN + 1]
        if np.diff(run).max() / MINUTE < _SHORTER * usual:
            return nominal_step(run) or usual
    return usual
