"""Radar from xarray objects, and so from NetCDF and Zarr."""

from __future__ import annotations

import math
import re
from collections.abc import Hashable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from openstl_llmdiff.core.errors import DataError
from openstl_llmdiff.core.units import Units, parse_units
from openstl_llmdiff.radar.frames import Frame, Part, Radar, readable
from openstl_llmdiff.radar.grid import axis_of, grid_of
from openstl_llmdiff.radar.reading import Reading, option
from openstl_llmdiff.radar.times import MINUTE, from_iso, time_in_name

if TYPE_CHECKING:
    import xarray as xr

CODED = "coded_quantity"
"""The attribute of a variable that `llmdiff pack` wrote. Nothing in a `Reading` applies to such a file."""
_CALENDARS = ("standard", "gregorian", "proleptic_gregorian")
_TIME_NAME = re.compile(r"((valid|start)_?)?(date_?)?time(s|_?stamps?)?", re.IGNORECASE)
_SMALL_CHUNK = 2**19
"""The most values that are worth decompressing for one crop."""


def open_cf(path: Path, reading: Reading) -> Radar:
    import xarray as xr

    with readable(path):
        engine = "zarr" if path.is_dir() else "netcdf4"
        dataset = xr.open_dataset(path, engine=engine, cache=False, decode_timedelta=False)
    with dataset:
        return from_dataset(dataset, reading, str(path), time_in_name(path, reading.time_format))


def from_dataset(
    dataset: xr.Dataset, reading: Reading, source: str, stamp: np.datetime64 | None = None
) -> Radar:
    """`stamp` is the time of a single frame that has none of its own."""
    if any(CODED in variable.attrs for variable in dataset.data_vars.values()):
        reading = Reading()
    dataset = _with_datetimes(dataset, source)
    dataset = dataset.set_coords([name for name, v in dataset.data_vars.items() if v.ndim and axis_of(v)])
    array = dataset[_choose_variable(dataset, reading.variable, source)]
    label = f"The variable {array.name} of {source}"
    clock = _find_clock(dataset, array)
    axes = [dim for dim in array.dims if array.sizes[dim] > 1 and (clock is None or dim not in clock.dims)]
    if clock is None and (stamp is None or len(axes) > 2):
        raise DataError(f"{label} has no times; give it a time coordinate of CF times or ISO 8601 text.")
    if len(axes) != 2:
        raise DataError(f"{label} has the axes {dict(array.sizes)}; keep only time and a grid's two axes.")
    times = np.atleast_1d(np.asarray(stamp) if clock is None else clock.values)
    if np.isnat(times).any() or not len(times):
        raise DataError(f"{label} has no frames, or one without a time; give every frame its time.")
    # Times stored as fractions of a day come back a little off.
    times = (times + np.timedelta64(500, "ms")).astype("datetime64[s]")
    time_axis = clock.dims if clock is not None else ()
    array = array.squeeze([dim for dim in array.dims if dim not in (*axes, *time_axis)], drop=True)

    pixel_km = reading.pixel_km or array.attrs.get("pixel_km")
    grid = grid_of(array.isel(dict.fromkeys(time_axis, 0)), _projection(dataset, array), pixel_km, source)
    if CODED in array.attrs:
        units = Units(array.attrs[CODED], coded=True)
    else:
        units = reading.units_of(
            label, array.attrs.get("units"), _names(array), minutes=_period(dataset, clock)
        )
    if units.quantity == "accumulation" and not (units.coded or units.minutes or reading.units):
        _refuse_lost_bounds(dataset, clock, label)
    # The frames must not hold on to the grid, whose coordinates may be larger than they are.
    read = partial(_read, dataset, array, grid.turn)
    reads = (partial(read, dict.fromkeys(time_axis, i)) for i in range(len(times)))
    in_parts = _has_small_chunks(array, grid.dims)
    frames = [Frame(t, read, units, source, in_parts) for t, read in zip(times, reads, strict=True)]
    return Radar(source, grid, frames)


def _read(
    dataset: xr.Dataset,
    array: xr.DataArray,
    turn: dict[str, slice],
    time: dict[Hashable, int],
    part: Part | None = None,
) -> np.ndarray:
    stored: dict[Hashable, int | slice] = {**time}
    for (dim, order), wanted in zip(turn.items(), part or (), strict=False):
        places = range(array.sizes[dim])[order][wanted][order]
        stored[dim] = slice(places.start, places.stop)
    # xarray opens the file again when needed. Closing it keeps loader workers from sharing one handle.
    with dataset:
        return array.variable.isel(stored).compute().isel(turn).transpose(*turn).values


def _has_small_chunks(array: xr.DataArray, dims: tuple[str, str]) -> bool:
    """Or none. A chunk is decompressed whole, however little of it is read."""
    if not (chunks := array.encoding.get("preferred_chunks")):
        return True
    share = math.prod(min(1, chunks.get(dim, math.inf) / array.sizes[dim]) for dim in dims)
    return share <= 1 / 4 and math.prod(chunks.values()) <= _SMALL_CHUNK


def _with_datetimes(dataset: xr.Dataset, source: str) -> xr.Dataset:
    """Times that are held as text or as cftime objects become datetime64."""
    bounds = {_link(dataset[name], "bounds") for name in dataset.coords}
    for name, variable in dataset.variables.items():
        if variable.dtype.kind not in "OSU" or variable.ndim > 2:
            continue
        values = variable.values.ravel()
        calendar = next((value.calendar for value in values[:1] if hasattr(value, "calendar")), None)
        if calendar not in (None, *_CALENDARS):
            raise DataError(
                f"The times of {source} are in the {calendar} calendar, whose dates are not real ones; "
                "convert them to the standard calendar."
            )
        # Other text may read as a date too, such as when the file was made.
        is_named = _TIME_NAME.fullmatch(str(name)) or variable.attrs.get("standard_name") == "time"
        if calendar or is_named or name in bounds or (name in dataset.coords and variable.ndim):
            with suppress(ValueError):
                times = np.array([*map(from_iso, values)], dtype="datetime64[us]").reshape(variable.shape)
                converted = (variable.dims, times, variable.attrs, variable.encoding)
                dataset = dataset.assign_coords({name: converted})
    return dataset


def _link(variable: xr.DataArray, attribute: str) -> str:
    """The name of the variable that an attribute refers to. CF allows `crs: x y` for a projection."""
    return str(variable.attrs.get(attribute) or variable.encoding.get(attribute) or "").partition(":")[0]


def _projection(dataset: xr.Dataset, array: xr.DataArray) -> dict | None:
    """That which the variable names, or else the dataset's only one."""
    name = _link(array, "grid_mapping")
    found = (
        [dataset.variables[name]]
        if name in dataset.variables
        else [v for v in dataset.variables.values() if {"grid_mapping_name", "crs_wkt"} & v.attrs.keys()]
    )
    # GDAL's GeoTransform repeats the coordinates, and would contradict them once pixels are averaged.
    return {k: v for k, v in found[0].attrs.items() if k != "GeoTransform"} if len(found) == 1 else None


def _names(array: xr.DataArray) -> str:
    return f"{array.name} {array.attrs.get('standard_name', '')} {array.attrs.get('long_name', '')}"


def _choose_variable(dataset: xr.Dataset, wanted: str | None, source: str) -> str:
    fields = {
        str(name): field
        for name, field in dataset.data_vars.items()
        if field.dtype.kind in "fiu" and sum(length != 1 for length in field.shape) >= 2
        if not str(name).endswith(("bnds", "bounds"))
    }
    if not fields:
        raise DataError(f"{source} has no variable on a grid; give a file of radar images.")
    if wanted is not None:
        if wanted not in fields:
            raise DataError(f"{source} has no variable {wanted}; choose from {', '.join(fields)}.")
        return wanted
    candidates = [n for n, f in fields.items() if parse_units(str(f.attrs.get("units")), _names(f))] or [
        *fields
    ]
    if len(candidates) > 1:
        raise DataError(
            f"{source} has several variables that could be the radar ({', '.join(candidates)}); "
            f"choose one with {option('variable')}."
        )
    return candidates[0]


def _find_clock(dataset: xr.Dataset, array: xr.DataArray) -> xr.DataArray | None:
    """The frames' times: those along an axis before a single one, and the valid time before others."""
    clocks = [
        dataset[name]
        for name, variable in dataset.variables.items()
        if variable.dtype.kind == "M" and variable.ndim <= 1 and set(variable.dims) <= set(array.dims)
    ]
    return max(
        clocks,
        key=lambda c: (
            c.size,
            c.attrs.get("standard_name") == "time",
            c.name in ("time", "valid_time"),
            c.ndim,
        ),
        default=None,
    )


def _refuse_lost_bounds(dataset: xr.Dataset, clock: xr.DataArray | None, label: str) -> None:
    """A DataArray leaves its dataset's time bounds behind, and the time step may be another period."""
    if clock is not None and (bounds := _link(clock, "bounds")) and bounds not in dataset.variables:
        raise DataError(
            f"{label} is an accumulation whose time bounds ({bounds}) are absent; "
            "give the whole dataset, or units with the period, such as mm/60min."
        )


def _period(dataset: xr.Dataset, clock: xr.DataArray | None) -> float | None:
    """The minutes that a frame covers, if the times have bounds or a start."""
    if clock is None:
        return None
    bounds = _link(clock, "bounds")
    if bounds in dataset.variables and dataset[bounds].dtype.kind == "M":
        return (
            float(np.median(abs(dataset[bounds].values[..., 1] - dataset[bounds].values[..., 0]) / MINUTE))
            or None
        )
    if "start_time" in dataset.variables and dataset["start_time"].dims == clock.dims:
        return float(np.median((clock.values - dataset["start_time"].values) / MINUTE)) or None
    return None
