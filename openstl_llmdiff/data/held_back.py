"""Cutting an archive in time, so that there is rain to train on and later rain to judge by."""

import math
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from openstl_llmdiff.core.errors import DataError
from openstl_llmdiff.radar.frames import Frame, Radar
from openstl_llmdiff.radar.reading import option
from openstl_llmdiff.radar.screening import Screen
from openstl_llmdiff.radar.times import Times, after, usual_step

HELD_BACK_SHARE = 0.25
"""Of the hours with rain, and not of all hours, since an archive may end in a dry week."""
GAP_HOURS = 1
"""Longer than a shower lives, so that none is both trained on and judged by."""
LEAST_TRAINING_HOURS, LEAST_HELD_BACK_HOURS = 3, 2

# A frame has rain if this share of its covered pixels reaches this rate in mm/h, which speckle does not.
_WET_SHARE, _WET_RATE = 0.002, 0.5
_SURVEYED_FRAMES = 200  # evenly spread, since reading all of a long archive would use up the time limit
# A spell is the frames so many minutes around a rainy one: enough for a forecast's input and its truth.
_SPELL_MINUTES = np.array([-60, 180])
_LEAST_SPELLS = 4  # in each period, whatever they cost, as fewer would show only one kind of weather


@dataclass(frozen=True)
class Periods:
    """Where an archive is cut, and what is used of it.

    Attributes:
        radar: The sound frames of the chosen spells of rain. Its `skipped` also names the faulty ones.
        train_until: Training takes the frames before this time.
        held_back_from: The frames from this time on judge the weights.
        end: A time just after the last frame.
    """

    radar: Radar
    train_until: np.datetime64
    held_back_from: np.datetime64
    end: np.datetime64


def cut_archive(radar: Radar, most_frames: float = math.inf) -> Periods:
    """Hold back the last quarter of an archive's rain, after a gap. Dry spells and faulty frames are dropped.

    Args:
        radar: The archive.
        most_frames: About how many frames there is time to read. Beyond that, spells are drawn at random.

    Raises:
        DataError: The archive has no times, or too little rain to tell whether training helps.
    """
    if not radar.dated:
        raise DataError(f"{radar.name} has no times to split by; give the first with {option('start')}.")
    stride = math.ceil(len(radar.frames) / _SURVEYED_FRAMES)
    rainy = _rainy_times(radar.frames[::stride])
    # Not the stride's own length, as the frames of an archive that was copied twice cover no more time.
    frames_per_time = len(radar.times) / len(np.unique(radar.times))
    hours_per_frame = max(1, stride / frames_per_time) * (usual_step(radar.times) or 0) / 60
    train_until, held_back_from = _cuts(rainy, hours_per_frame, radar.name)

    times = radar.times
    for_training = _spells(times, rainy, times < train_until, (1 - HELD_BACK_SHARE) * most_frames)
    held_back = _spells(times, rainy, times >= held_back_from, HELD_BACK_SHARE * most_frames)
    screen = Screen(replace(radar, frames=list(compress(radar.frames, for_training | held_back))))
    screen.drop_faulty_frames()
    sound_frames = [screen.radar.frames[index] for index in screen.remaining]
    sound = replace(radar, frames=sound_frames, skipped=(*radar.skipped, *screen.faults))
    return Periods(sound, train_until, held_back_from, end=times[-1] + np.timedelta64(1, "m"))


def _rainy_times(frames: list[Frame]) -> Times:
    """A few frames may be damaged. If more than have rain, the cause is the archive's, such as its units."""
    rainy, errors = [], []
    for frame in frames:
        try:
            rates = frame.linear()
        except DataError as error:
            errors.append(error)
            continue
        covered = np.count_nonzero(~np.isnan(rates))
        if np.count_nonzero(rates >= _WET_RATE) > _WET_SHARE * covered:
            rainy.append(frame.time)
    if len(errors) > len(rainy):
        raise errors[0]
    return np.unique(np.array(rainy, "datetime64[s]"))


def _cuts(rainy: Times, hours_per_frame: float, name: str) -> tuple[np.datetime64, np.datetime64]:
    """The end of the training period and the start of the held-back one."""
    rainy_hours = len(rainy) * hours_per_frame
    if rainy_hours >= LEAST_TRAINING_HOURS + LEAST_HELD_BACK_HOURS:
        held_back_hours = max(HELD_BACK_SHARE * rainy_hours, LEAST_HELD_BACK_HOURS)
        held_back_from = rainy[-math.ceil(held_back_hours / hours_per_frame)]
        train_until = held_back_from - np.timedelta64(GAP_HOURS, "h")
        if np.count_nonzero(rainy < train_until) * hours_per_frame >= LEAST_TRAINING_HOURS:
            return train_until, held_back_from
    needed = LEAST_TRAINING_HOURS + GAP_HOURS + LEAST_HELD_BACK_HOURS
    raise DataError(
        f"{name} has about {rainy_hours:.1f} hours with rain, too few to tell whether fine-tuning "
        f"helps: give at least {needed} ({LEAST_TRAINING_HOURS} to train on, a gap of {GAP_HOURS}, and "
        f"{LEAST_HELD_BACK_HOURS} to judge by), and better several rainy days."
    )


def _spells(
    times: Times, rainy: Times, in_period: NDArray[np.bool_], most_frames: float
) -> NDArray[np.bool_]:
    """Which of `times` lie in the spells that are drawn from one period. The draw is the same each time."""
    is_chosen = np.zeros(len(times), dtype=bool)
    candidates = rainy[np.isin(rainy, times[in_period])]
    for drawn, time in enumerate(np.random.default_rng(0).permutation(candidates)):
        if drawn >= _LEAST_SPELLS and np.count_nonzero(is_chosen) >= most_frames:
            break
        first, last = after(time, _SPELL_MINUTES)
        is_chosen |= in_period & (times >= first) & (times <= last)
    return is_chosen
