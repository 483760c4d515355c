"""Which of a feed's times a method takes. Nothing here reads a frame."""

import math

import numpy as np
from numpy.typing import NDArray

from openstl_llmdiff.core.errors import DataError
from openstl_llmdiff.core.needs import InputNeeds
from openstl_llmdiff.radar.times import MINUTE, Times, after, locate, nominal_step, require_step, show

LATENESS = 0.4
"""A method that is told each frame's age takes frames that are off by this share of the step."""


def select(
    times: Times, needs: InputNeeds, issue_time: np.datetime64 | None, name: str
) -> tuple[NDArray[np.intp], float]:
    """Choose the frames for one forecast.

    Args:
        times: The sorted times on offer.
        needs: What the method takes.
        issue_time: The time of the last frame to take, or None for the newest.
        name: What errors call the radar.

    Returns:
        Indices into `times`, oldest first, and the step between them in minutes.

    Raises:
        DataError: If there are too few frames, or their step does not suit the method.
    """
    end = times[-1] if issue_time is None else issue_time
    [last] = locate(times, np.array([end]), needs.minutes[1])
    if last < 0:
        raise DataError(
            f"{name} has no frame at {show(end)}; "
            f"choose an issue time among its frames, from {show(times[0])} to {show(times[-1])}."
        )
    if needs.scale is not None:
        return _at_fixed_step(times, end, needs, name), needs.scale.minutes
    return _at_own_step(times[: last + 1], needs, name)


def absent_times(times: Times, chosen: Times, minutes: float) -> Times:
    """The steps between the first and last `chosen` time at which `times` has no frame."""
    count = round((chosen[-1] - chosen[0]) / MINUTE / minutes)
    expected = after(chosen[-1], np.arange(-count, 0) * minutes)
    return expected[locate(times, expected, minutes, LATENESS) < 0]


def _at_fixed_step(times: Times, end: np.datetime64, needs: InputNeeds, name: str) -> NDArray[np.intp]:
    count, minutes = needs.min_frames, needs.minutes[0]
    wanted = after(end, np.arange(1 - count, 1) * minutes)
    found = locate(times, wanted, minutes)
    step = nominal_step(times[(times >= wanted[0] - MINUTE) & (times <= end + MINUTE)])
    if (found < 0).any() and step is not None and minutes % step == 0:
        # The feed aims at the model's times, so a frame near one of them is that frame, early or late.
        found = locate(times, wanted, step, LATENESS / 2)
    if (found >= 0).all():
        return found
    require_step(times, minutes, name)
    need = f"the model needs {count} frames {minutes:g} minutes apart"
    if found[0] < 0 and wanted[0] < times[0]:
        raise DataError(
            f"{name} has too few frames ({found[-1] + 1}), as {need}, "
            f"which span {needs.history:g} minutes; give earlier frames too."
        )
    raise DataError(
        f"{name} has a gap at {show(wanted[found < 0][-1])}, and {need}; "
        "add that frame, or choose another issue time."
    )


def _at_own_step(times: Times, needs: InputNeeds, name: str) -> tuple[NDArray[np.intp], float]:
    shortest, longest = needs.minutes
    ages = (times[-1] - times) / MINUTE
    # The step is judged on twice the history, so that a few absent frames do not pass for a slower feed.
    step = nominal_step(times[ages <= 2 * needs.history])
    recent_step = nominal_step(times[ages <= needs.history + 1])
    if step is None or recent_step is None:
        raise DataError(
            f"{name} has too few frames (1) in the {needs.history:g} minutes up to {show(times[-1])}, "
            f"as the model needs {needs.min_frames}, {shortest:g} to {longest:g} minutes apart; "
            "give earlier frames too."
        )
    step = min(step, recent_step)
    if step > longest:
        raise DataError(
            f"{name} has a time step of {step:g} minutes, and the model takes {shortest:g} to {longest:g}; "
            "give frames that are closer in time."
        )
    recent = np.flatnonzero(ages <= needs.history + LATENESS * step)
    if step < shortest:
        step *= math.ceil(shortest / step)
    chosen = [recent[-1]]
    for index in recent[-2::-1]:
        if ages[index] - ages[chosen[-1]] >= (1 - LATENESS) * step:
            chosen.append(index)
    if len(chosen) < needs.min_frames:
        raise DataError(
            f"{name} has too few frames ({len(chosen)}), as the model needs {needs.min_frames}, "
            f"at least {shortest:g} minutes apart; give earlier frames too."
        )
    return np.array(chosen[::-1]), step
