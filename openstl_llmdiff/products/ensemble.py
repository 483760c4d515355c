"""Single forecasts made from an ensemble: its mean, quantiles and probabilities.

Each public product takes members in any unit, and returns floats of the same kind without the members'
axis. They are a DataArray with a `member` axis, or a tensor or an array (M, ..., H, W). A pixel that is
NaN or masked in any member is NaN in the result.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from openstl_llmdiff.core.errors import ConfigError, DataError
from openstl_llmdiff.core.sorting import in_order

Members = TypeVar("Members")
"""A DataArray, a tensor or an array. It is not spelt out, so that scores need not import xarray."""

BLOCK_VALUES = 2**19
"""Members are summarised in blocks of this size, which stay in the cache and take little memory."""

OTHER_MEMBER_AXES = ("ens_number", "realization")
"""What pysteps' files and CF call the axis that is `member` here."""


def ensemble_mean(members: Members) -> Members:
    """The members' mean, which has the least squared error but smooths peaks away.

    Args:
        members: A DataArray with a `member` axis, or a tensor or an array (M, ..., H, W).

    Returns:
        The mean, in the members' units.

    Raises:
        DataError: The members have no such axes, or an infinite value.
    """
    (mean,) = _by_pixel(lambda block: [member_mean(block)], _as_tensor(members))
    return _like(members, mean, "ensemble mean of {}")


def probability_matched_mean(members: Members) -> Members:
    """The mean's pattern with the members' intensities, frame by frame (Ebert's method).

    Args:
        members: As for `ensemble_mean`. The last two axes are the grid's.

    Returns:
        The matched mean, in the members' units.

    Raises:
        DataError: As for `ensemble_mean`.
    """
    values = _as_tensor(members)
    (mean,) = _by_pixel(lambda block: [member_mean(block)], values)
    missing = mean.isnan()
    # Missing pixels rank above all others in the mean and in the members, so they match each other.
    matched = match_intensities(mean.masked_fill(missing, math.inf), values.masked_fill(missing, math.inf))
    return _like(members, matched.masked_fill(missing, math.nan), "probability-matched mean of {}")


def ensemble_quantile(members: Members, level: float | Sequence[float]) -> Members:
    """Each pixel's quantile, linear between members as in `numpy.quantile`.

    Args:
        members: As for `ensemble_mean`.
        level: From 0 to 1. Several give the result a first axis, `quantile`.

    Returns:
        The quantiles, in the members' units.

    Raises:
        ConfigError: A level is not from 0 to 1.
        DataError: As for `ensemble_mean`.
    """
    levels = np.atleast_1d(level).tolist()
    for each in levels:
        if not 0 <= each <= 1:
            raise ConfigError(f"A quantile's level is {each!r}; give a number from 0 to 1.")

    def quantiles(block: Tensor) -> list[Tensor]:
        ordered = in_order(block, 0)
        return [interpolate(ordered, each) for each in levels]

    result = _by_pixel(quantiles, _as_tensor(members))
    axis = ("quantile", level, {"long_name": "level of the quantile", "units": "1"})
    return _like(members, result if np.ndim(level) else result[0], "ensemble quantile of {}", axis)


def exceedance_probability(members: Members, threshold: float | Sequence[float]) -> Members:
    """The share of members at or above a threshold.

    Args:
        members: As for `ensemble_mean`.
        threshold: In the members' units. Several give the result a first axis, `threshold`.

    Returns:
        The shares, from 0 to 1.

    Raises:
        DataError: As for `ensemble_mean`.
    """
    thresholds = np.atleast_1d(threshold).tolist()
    result = _by_pixel(lambda block: [_share_reaching(block, t) for t in thresholds], _as_tensor(members))
    axis = ("threshold", threshold, _attributes(members, "threshold of {}"))
    title = "share of members at or above the threshold of {}"
    return _like(members, result if np.ndim(threshold) else result[0], title, axis, units="1")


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
    rank = round(level * (len(ordered) - 1), 9)
    return ordered[math.floor(rank)].lerp(ordered[math.ceil(rank)], round(rank % 1, 9))


def _share_reaching(values: Tensor, threshold: float) -> Tensor:
    """The share of axis 0 that is at or above `threshold`."""
    if values.is_cpu:
        # NumPy compares and counts bytes several times as fast.
        reached = (values.numpy() >= threshold).view(np.uint8)
        counts = torch.from_numpy(reached.sum(0, dtype=np.min_scalar_type(len(values))))
    else:
        counts = (values >= threshold).sum(0)
    return counts.to(values.dtype) / values.new_full((), len(values))


def with_member_axis(labelled: Any) -> Any:
    """An xarray whose members' axis, if it has one, is called `member`."""
    other = next((dim for dim in OTHER_MEMBER_AXES if dim in labelled.dims), None)
    return labelled if other is None or "member" in labelled.dims else labelled.rename({other: "member"})


def _is_labelled(members: Any) -> bool:
    return hasattr(members, "dims")


def _as_tensor(members: Any) -> Tensor:
    """Floats with the members along axis 0 and NaN for missing. They may share the caller's memory."""
    if _is_labelled(members):
        members = with_member_axis(members)
        if "member" not in members.dims or hasattr(members, "data_vars"):
            raise DataError("The members must be one DataArray with an axis named 'member'; give that.")
        members = members.transpose("member", ...).values
    elif np.ndim(members) < 3:
        raise DataError(
            f"The members have shape {tuple(np.shape(members))}; give (members, ..., height, width)."
        )
    if 0 in np.shape(members):
        raise DataError(f"The members have shape {tuple(np.shape(members))}; give them with no axis empty.")
    if isinstance(members, Tensor):
        return members.detach().to(torch.promote_types(members.dtype, torch.float32))
    array = np.ma.asarray(members)
    floats = np.ma.filled(array.astype(np.result_type(array.dtype, np.float32), copy=False), np.nan)
    return torch.from_numpy(np.require(floats, requirements=["C_CONTIGUOUS", "WRITEABLE"]))


def _by_pixel(summarise: Callable[[Tensor], list[Tensor]], values: Tensor) -> Tensor:
    """Members (M, ...) -> (K, ...), where `summarise` turns (M, pixels) into K summaries of each pixel."""
    blocks = []
    for block in values.reshape(len(values), -1).split(max(1, BLOCK_VALUES // len(values)), dim=1):
        total = block.sum(0)
        if total.isinf().any():
            raise DataError("The members hold infinite values; give a number, or NaN for a missing pixel.")
        nan_where_missing = total * 0
        blocks.append(torch.stack(summarise(block)) + nan_where_missing)
    return torch.cat(blocks, dim=1).reshape(-1, *values.shape[1:])


def _attributes(members: Any, title: str) -> dict[str, str]:
    """The long name and units of something that is derived from `members`, whose own name fills `title`."""
    given = getattr(members, "attrs", {})
    attributes = {"long_name": title.format(given.get("long_name", "the forecast"))}
    return attributes | ({"units": given["units"]} if "units" in given else {})


def _like(
    members: Any, result: Tensor, title: str, axis: tuple[str, Any, dict] | None = None, **attributes: str
) -> Any:
    """`result` as the members' kind of array. A DataArray gets `axis`: a name, values and attributes."""
    if not _is_labelled(members):
        return result if isinstance(members, Tensor) else result.numpy()
    product = with_member_axis(members).isel(member=0, drop=True)
    if axis is not None:
        name, values, axis_attributes = axis
        dims = (name,) if np.ndim(values) else ()
        product = product.expand_dims(dict.fromkeys(dims, np.size(values)))
        product = product.assign_coords({name: (dims, np.asarray(values, dtype=float), axis_attributes)})
    kept = {key: members.attrs[key] for key in ("grid_mapping", "cell_methods") if key in members.attrs}
    product = product.copy(deep=False, data=result.numpy())
    product.attrs = {**kept, **_attributes(members, title), **attributes}
    product.encoding = {key: value for key, value in members.encoding.items() if key == "grid_mapping"}
    return product
