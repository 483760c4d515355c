"""Cutting an archive in time, so that there is rain to train on and later rain to judge by."""

import math
from dataclasses import dataclass

import numpy as np

from openstl_llmdiff.core.errors import DataError
from openstl_llmdiff.radar.frames import Frame, Radar
from openstl_llmdiff.radar.reading import option
from openstl_llmdiff.radar.times import usual_step

HELD_BACK_SHARE = 0.25
"""Of the hours with rain, and not of all hours, since an archive may end in a dry week."""
GAP_HOURS = 1
"""Longer than a shower lives, so that none is both trained on and judged by."""
LEAST_TRAINING_HOURS, LEAST_HELD_BACK_HOURS = 3, 2

# A frame has rain if this share of its covered pixels reaches this rate in mm/h, which speckle does not.
_WET_SHARE, _WET_RATE = 0.002, 0.5
_SURVEYED_FRAMES = 200  # evenly spread, since reading all of a long archive would use up the time limit


@dataclass(frozen=True)
class Periods:
    """Where an archive is cut.

    Attributes:
        train_until: Training takes the frames before this time.
        held_back_from: The frames from this time on judge the weights.
        end: A time just after the last frame.
    """

    train_until: np.datetime64
    held_back_from: np.datetime64
    end: np.datetime64


def cut_archive(radar: Radar) -> Periods:
    """Hold back the last quarter of an archive's rain, after a gap.

    Raises:
        DataError: The archive has no times, or too little rain to tell whether training helps.
    """
    if not radar.dated:
        raise DataError(f"{radar.name} has no times to split by; give the first with {option('start')}.")
    stride = math.ceil(len(radar.frames) / _SURVEYED_FRAMES)
    hours_per_frame = stride * (usual_step(radar.times) or 0) / 60
    rainy = np.array([frame.time for frame in radar.frames[::stride] if _has_rain(frame)], "datetime64[s]")
    rainy_hours = len(rainy) * hours_per_frame

    if rainy_hours >= LEAST_TRAINING_HOURS + LEAST_HELD_BACK_HOURS:
        held_back_hours = max(HELD_BACK_SHARE * rainy_hours, LEAST_HELD_BACK_HOURS)
        held_back_from = rainy[-math.ceil(held_back_hours / hours_per_frame)]
        train_until = held_back_from - np.timedelta64(GAP_HOURS, "h")
        if np.count_nonzero(rainy < train_until) * hours_per_frame >= LEAST_TRAINING_HOURS:
            return Periods(train_until, held_back_from, end=radar.times[-1] + np.timedelta64(1, "m"))
    needed = LEAST_TRAINING_HOURS + GAP_HOURS + LEAST_HELD_BACK_HOURS
    raise DataError(
        f"{radar.name} has about {rainy_hours:.1f} hours with rain, too few to tell whether fine-tuning "
        f"helps: give at least {needed} ({LEAST_TRAINING_HOURS} to train on, a gap of {GAP_HOURS}, and "
        f"{LEAST_HELD_BACK_HOURS} to judge by), and better several rainy days."
    )


def _has_rain(frame: Frame) -> bool:
    rates = frame.linear()
    covered = np.count_nonzero(~np.isnan(rates))
    return bool(np.count_nonzero(rates >= _WET_RATE) > _WET_SHARE * covered)
