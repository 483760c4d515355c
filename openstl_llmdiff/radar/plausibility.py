"""Values that show a file's units or coding to be other than it says."""

import math

import numpy as np
from numpy.typing import NDArray

from openstl_llmdiff.core.errors import DataError
from openstl_llmdiff.core.units import Units
from openstl_llmdiff.radar.coding import Coding
from openstl_llmdiff.radar.reading import option

WET = 0.05
"""mm/h. This lies above 0 dBZ, a common code for no echo."""
HEAVIEST = 1000
"""mm/h, or 71 dBZ. Hail and clutter reach this in single pixels, but never in much of the rain."""
LOWEST_MARKER = 95
"""A high number that marks missing pixels is at least this: 95.5 dBZ, 255, 999, 65535."""
SAMPLE_PIXELS = 2**14
FEWEST_DRY = 0.25
"""Dry pixels are at least this share of a frame, so a rarer marker is taken for no coverage."""
PICTURE_PIXELS, PICTURE_LEVELS = 50, 4
"""With fewer wet pixels or distinct rates, two frames can be equal by chance, as under fixed clutter."""
_FAINTEST, _STRONGEST = 1 / 3600, 150 / 3600
"""1 and 150 mm/h in kg m-2 s-1, between which the peak of a field of rain lies."""


def sample_of(frame: np.ndarray) -> np.ndarray:
    """Evenly spread pixels of a frame, enough to judge the shares below."""
    stride = max(1, math.isqrt(frame.size // SAMPLE_PIXELS))
    return frame[::stride, ::stride]


def check_values(values: NDArray[np.float32], units: Units, source: str) -> None:
    """Refuse a frame whose rain is impossible, or whose dry pixels cannot be told from missing ones.

    Args:
        values: A sample of the frame, in `units`, with NaN where the file declares no coverage.
        units: What the values are said to be.
        source: What errors call the frame.

    Raises:
        DataError: With the option that settles it.
    """
    values = values[~np.isnan(values)]
    if not len(values):
        return
    with np.errstate(over="ignore"):
        rates = units.to_linear(values)
    highest = values.max()
    is_marker = (values == highest) & (highest >= LOWEST_MARKER)
    rain = rates[(rates >= WET) & ~is_marker]
    if np.count_nonzero(rain > HEAVIEST) > max(2, 0.05 * len(rain)):
        raise DataError(
            f"{source} holds impossible rain if it is {units}, as much of it is over {HEAVIEST} mm/h; "
            f"give the right units with {option('units')}, or the value for no coverage with --nodata."
        )
    is_possible = units.is_possible(values)
    if (~is_possible).mean() >= FEWEST_DRY and not _has_dry_floor(rates[is_possible]):
        markers = " and ".join(f"{marker:g}" for marker in np.unique(values[~is_possible])[:3])
        raise DataError(
            f"{source} is filled with {markers}, and does not say what is dry and what is not covered; "
            f"give the stored value of each with {option('undetect')} and --nodata."
        )


def check_rain_is_not_scaled_down(frames: NDArray[np.float32], units: Units, source: str) -> None:
    """Refuse (T, H, W) mm/h that hold a whole field of rain far below what a radar detects.

    That is how kg m-2 s-1 look when they are labelled mm/h, and they would give an all-clear.
    """
    if units.quantity == "reflectivity" or (frames[-1] >= WET).any():
        return
    faint = frames[frames > 0]
    if not len(faint) or not _FAINTEST < faint.max() < _STRONGEST:
        return
    # Drizzle that a radar has measured lies on a few steps above its threshold.
    levels = np.unique(faint)
    if len(levels) >= 20 and levels[0] < _FAINTEST / 2:
        raise DataError(
            f"{source} holds impossibly faint rain if it is {units}, up to {faint.max():.2g} mm/h; "
            f"give the right units with {option('units')}, such as 'kg m-2 s-1'."
        )


def check_dry_is_not_missing(frames: NDArray[np.float32], coding: Coding, source: str) -> None:
    """Refuse (T, H, W) mm/h in which nothing is dry, and what is missing moves with the rain.

    Py-ART and Radx mask pixels without an echo, and a fill value of 0 hides dry ones. The forecast would
    be missing wherever it does not rain already.
    """
    samples = np.stack([sample_of(frame) for frame in frames])
    covered = ~np.isnan(samples)
    if len(frames) < 2 or covered.mean() > 0.5 or _has_dry_floor(samples[covered]):
        return
    before, after = covered[:-1], covered[1:]
    gained, lost = (after & ~before).sum(axis=(1, 2)), (before & ~after).sum(axis=(1, 2))
    if (np.minimum(gained, lost) > 0.01 * before.sum(axis=(1, 2))).all():
        marker = coding.nodata[0] if coding.nodata else np.nan
        raise DataError(
            f"{source} has no dry pixels, and its missing ones move with the rain; if they are dry, "
            f"give --undetect={marker:.10g}, or fill them in an array."
        )


def check_sums_are_not_totals(frames: NDArray[np.float32], source: str) -> None:
    """Refuse (T, H, W) sums of one time step each, if they only ever grow.

    That is how sums since one start look when nothing states the start. Rain that moves also lessens.
    """
    samples = np.stack([sample_of(frame) for frame in frames])
    if len(frames) < 3 or not is_picture(samples[0]):
        return
    changes = np.diff(samples, axis=0)
    # The margin allows for rounding in a total.
    if not (changes < -WET).any() and (changes > WET).any(axis=(1, 2)).all():
        raise DataError(
            f"{source} holds sums that only ever grow, as running totals do, and does not state their start; "
            "give them time bounds, or give the differences between them."
        )


def is_picture(values: NDArray[np.float32]) -> bool:
    """Whether a frame in mm/h holds so much rain that it is like another by no mere chance."""
    wet = values[values >= WET]
    return len(wet) >= PICTURE_PIXELS and len(np.unique(wet)) >= PICTURE_LEVELS


def _has_dry_floor(rates: NDArray[np.float32]) -> bool:
    """Whether dry pixels have a value of their own, which many of them share."""
    return bool(len(rates) and rates.min() < WET and (rates == rates.min()).mean() >= 0.01)
