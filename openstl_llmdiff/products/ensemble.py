"""Single forecasts made from an ensemble.

Each function takes members (M, ..., H, W), as a tensor or an array in any unit, and returns floats
(..., H, W) of the same kind.
"""

import math
from collections.abc import Callable
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from openstl_llmdiff.core.errors import ConfigError, DataError
from openstl_llmdiff.core.sorting import in_order

Frames = TypeVar("Frames", Tensor, np.ndarray)


def ensemble_mean(members: Frames) -> Frames:
    """The least squared error, at the price of smoothing peaks away."""
    return _apply(member_mean, members)


def probability_matched_mean(members: Frames) -> Frames:
    """The mean's pattern with the members' intensities, frame by frame (Ebert's method)."""
    return _apply(lambda values: match_intensities(member_mean(values), values), members)


def ensemble_quantile(members: Frames, level: float) -> Frames:
    """The quantile at `level` in 0..1 of each pixel, linear between members as in `numpy.quantile`."""
    if not 0 <= level <= 1:
        raise ConfigError(f"A quantile's level is {level!r}; give a number from 0 to 1.")
    return _apply(lambda values: interpolate(in_order(values, 0), level), members)


def exceedance_probability(members: Frames, threshold: float) -> Frames:
    """The share of members that reach `threshold`, which is in the members' unit."""
    return _apply(lambda values: (values >= threshold).to(values.dtype).mean(0), members)


def member_mean(values: Tensor) -> Tensor:
    """The mean over axis 0: exact for equal values, and for whole numbers whose mean is whole."""
    if len(values) == 1:
        return values[0]
    # CUDA would multiply by a Python scalar's reciprocal, which can land just below a threshold.
    return values[0] + (values[1:] - values[0]).sum(0) / values.new_full((), len(values))


def match_intensities(pattern: Tensor, members: Tensor) -> Tensor:
    """Give the pixel of rank k in each frame of `pattern` the middle of the members' k-th M values."""
    m = len(members)
    intensities = in_order(members.movedim(0, -3).flatten(-3), -1)[..., m // 2 :: m]
    ranks = pattern.flatten(-2).argsort(dim=-1, stable=True)
    return torch.empty_like(intensities).scatter_(-1, ranks, intensities).unflatten(-1, pattern.shape[-2:])


def interpolate(ordered: Tensor, level: float) -> Tensor:
    """A quantile of members that are sorted along axis 0."""
    # Unrounded, 0.8 * 3 - 2 is below 0.4, and a quantile that is on a threshold would miss it.
    place = round(level * (len(ordered) - 1), 9)
    return ordered[math.floor(place)].lerp(ordered[math.ceil(place)], round(place % 1, 9))


def _apply(product: Callable[[Tensor], Tensor], members: Frames) -> Frames:
    if np.ndim(members) < 3 or 0 in np.shape(members):
        raise DataError(
            f"The members have shape {tuple(np.shape(members))}; give (members, ..., height, width), "
            "with no axis empty."
        )
    if isinstance(members, Tensor):
        values = members.detach().to(torch.promote_types(members.dtype, torch.float32), copy=True)
    else:
        array = np.ma.asarray(members)
        floats = array.astype(np.result_type(array.dtype, np.float32), "C")
        values = torch.from_numpy(np.ma.filled(floats, np.nan))
    if not values.isfinite().all():
        raise DataError("The members hold NaN, infinite or masked values; give a number for every pixel.")
    return product(values) if isinstance(members, Tensor) else product(values).numpy()
