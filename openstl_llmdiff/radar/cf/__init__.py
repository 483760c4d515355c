"""Radar by the CF conventions: from NetCDF, from Zarr, and from xarray objects, decoded or not."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from openstl_llmdiff.core.errors import DataError
from openstl_llmdiff.core.units import Units
from openstl_llmdiff.radar.cf.clock import Clock, find_clock
from openstl_llmdiff.radar.cf.fields import (
    CODED,
    choose_field,
    coding_of,
    names_of,
    spans_period,
    stated_units,
)
from openstl_llmdiff.radar.cf.placing import find_grid
from openstl_llmdiff.radar.frames import Frame, Part, Radar
from openstl_llmdiff.radar.grid import MAX_PIXELS, check_shape
from openstl_llmdiff.radar.reading import Reading

if TYPE_CHECKING:
    import xarray as xr

__all__ = ["CODED", "Index", "from_dataset", "from_groups"]

Index = tuple[int | slice, ...]
Fetch = Callable[[str, Index], np.ndarray]
"""Reads a part of the variable with a path such as /group/name, as it is stored. It can be pickled."""

_SMALL_CHUNK = 2**19
"""The most values that are worth decompressing for one crop."""
_MAX_LENGTH = 2**22
"""Of any axis: 40 years of frames, five minutes apart."""


def from_dataset(dataset: xr.Dataset, reading: Reading, source: str) -> Radar:
    """The frames of a Dataset in memory, which may itself be lazy."""
    return from_groups({"/": dataset}, reading, source, None, partial(_fetch_from, dataset))


def from_groups(
    groups: Mapping[str, xr.Dataset], reading: Reading, source: str, stamp: np.datetime64 | None, fetch: Fetch
) -> Radar:
    """The frames of the radar variable in one of a file's groups.

    Args:
        groups: By their paths, of which the root's is "/".
        reading: What the file does not say itself.
        source: What messages call the file.
        stamp: The time of a single frame that has none of its own.
        fetch: Reads the variable's values.

    Raises:
        DataError: If the variable, its times, its units or its grid are unclear.
    """
    if any(CODED in variable.attrs for variable in groups["/"].variables.values()):
        reading = Reading()
    path, dataset, name = choose_field(groups, reading.variable, source)
    field, label = dataset.variables[name], f"The variable {name} of {source}"
    if max(field.shape) > _MAX_LENGTH or _chunk_size(field) > MAX_PIXELS * 8:
        raise DataError(f"{label} declares the axes {dict(field.sizes)}; give a file of radar images.")
    clock = find_clock(dataset, field, stamp, label)
    levels = _fixed_levels(dataset, field, clock)
    axes = [dim for dim in field.dims if dim not in levels and dim != clock.dim]
    if len(axes) != 2:
        raise DataError(f"{label} has the axes {dict(field.sizes)}; keep only time and a grid's two axes.")
    check_shape(tuple(field.sizes[dim] for dim in axes), source)

    pixel_km = reading.pixel_km or field.attrs.get("pixel_km")
    grid = find_grid(dataset, field, axes, pixel_km, source)
    units = _units(name, field, clock, reading, label)
    if not units.coded and (units.quantity == "accumulation" or spans_period(field)):
        clock = clock.dated_by_end()
    coding = coding_of(field, reading)
    # The frames must not hold on to the grid, whose coordinates may be larger than they are.
    is_unsigned = str(field.attrs.get("_Unsigned")).lower() == "true"
    read = partial(_read, partial(fetch, path), dict(field.sizes), grid.turn, is_unsigned)
    in_parts = _has_small_chunks(field, grid.dims)
    frames = []
    for index, time in enumerate(clock.times):
        stored = partial(read, levels if clock.dim is None else {**levels, clock.dim: index})
        frame_units, since = clock.with_period(units, index)
        frames.append(Frame(time, stored, frame_units, source, in_parts, coding, since))
    # cfgrib gives the start of running totals as a reference time too.
    return Radar(source, grid, frames, is_forecast=clock.is_forecast and units.quantity != "accumulation")


def _units(name: str, field: xr.Variable, clock: Clock, reading: Reading, label: str) -> Units:
    if CODED in field.attrs:
        return Units(field.attrs[CODED], coded=True)
    units = reading.units_of(label, stated_units(field), names_of(name, field))
    if units.quantity == "accumulation" and clock.lost_bounds and not reading.units:
        # A DataArray leaves its dataset's time bounds behind, and the time step may be another period.
        raise DataError(
            f"{label} is an accumulation whose time bounds ({clock.lost_bounds}) are absent; "
            "give the whole dataset, or units with the period, such as mm/60min."
        )
    return units


def _fixed_levels(dataset: xr.Dataset, field: xr.Variable, clock: Clock) -> dict[Any, int]:
    """The index to take along each axis of length 1, and along an axis of heights: the lowest."""
    levels = {}
    for dim, length in field.sizes.items():
        if length == 1 and dim != clock.dim:
            levels[dim] = 0
        elif dim in dataset.variables and _is_height(str(dim), dataset.variables[dim].attrs):
            levels[dim] = int(dataset.variables[dim].values.argmin())
    return levels


def _is_height(name: str, attrs: Mapping[Any, Any]) -> bool:
    is_vertical = attrs.get("axis") == "Z" or "positive" in attrs
    is_named = name.lower() in ("z", "z0", "height", "altitude", "heightabovesea")
    return (is_vertical or is_named) and attrs.get("positive", "up") == "up" and attrs.get("units") != "hPa"


def _fetch_from(dataset: xr.Dataset, path: str, index: Index) -> np.ndarray:
    return dataset.variables[path.removeprefix("/")][index].values


def _read(
    fetch: Callable[[Index], np.ndarray],
    sizes: dict[Any, int],
    turn: dict[str, slice],
    is_unsigned: bool,
    fixed: dict[Any, int],
    part: Part | None = None,
) -> np.ndarray:
    """One frame, or a `part` of it, with north up. `fixed` is its index along the other axes."""
    index: dict[Any, int | slice] = {**fixed}
    for (dim, order), wanted in zip(turn.items(), part or (), strict=False):
        as_stored = range(sizes[dim])[order][wanted][order]
        index[dim] = slice(as_stored.start, as_stored.stop)
    stored = fetch(tuple(index.get(dim, slice(None)) for dim in sizes))
    if is_unsigned and stored.dtype.kind == "i":
        stored = stored.astype(f"u{stored.dtype.itemsize}")
    is_y_first = [dim for dim in sizes if dim in turn] == list(turn)
    return (stored if is_y_first else stored.T)[tuple(turn.values())]


def _chunk_size(field: xr.Variable) -> int:
    return math.prod(field.encoding.get("preferred_chunks", {}).values())


def _has_small_chunks(field: xr.Variable, dims: tuple[str, str]) -> bool:
    """Or none. A chunk is decompressed whole, however little of it is read."""
    if not (chunks := field.encoding.get("preferred_chunks")):
        return True
    share = math.prod(min(1, chunks.get(dim, math.inf) / field.sizes[dim]) for dim in dims)
    return share <= 1 / 4 and _chunk_size(field) <= _SMALL_CHUNK
