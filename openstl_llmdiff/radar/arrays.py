"""Radar from what is already in memory: an xarray object, or a plain array."""

import sys
from functools import partial
from typing import Any

import numpy as np

from openstl_llmdiff.core.errors import ConfigError, DataError
from openstl_llmdiff.core.units import Units
from openstl_llmdiff.radar.axes import plain_grid
from openstl_llmdiff.radar.cf import from_dataset
from openstl_llmdiff.radar.frames import Frame, Radar, readable
from openstl_llmdiff.radar.joining import join
from openstl_llmdiff.radar.reading import Reading
from openstl_llmdiff.radar.times import after

_NAME = "the input"


def is_xarray(value: object) -> bool:
    """Whether `value` is a DataArray or a Dataset. This does not import xarray."""
    xarray = sys.modules.get("xarray")
    return xarray is not None and isinstance(value, xarray.DataArray | xarray.Dataset)


def from_xarray(data: Any, reading: Reading | None = None) -> Radar:
    """The frames of a DataArray or Dataset.

    Args:
        data: Radar with a time axis, decoded or not.
        reading: What it does not say itself, such as its units.

    Raises:
        DataError: If its variable, times, units or grid are unclear.
    """
    import xarray as xr

    with readable(_NAME):
        dataset = data.to_dataset(name=str(data.name or "radar")) if isinstance(data, xr.DataArray) else data
        zoned = {name: index for name, index in dataset.indexes.items() if getattr(index, "tz", None)}
        in_utc = {name: (dataset[name].dims, index.tz_convert(None)) for name, index in zoned.items()}
        radar = from_dataset(dataset.assign_coords(in_utc), reading or Reading(), _NAME)
    return join([radar], _NAME)


def from_array(
    values: Any,
    units: str | Units,
    minutes: float | None,
    pixel_km: float | None,
    issue_time: np.datetime64 | None = None,
) -> Radar:
    """The frames of a plain array.

    Args:
        values: (T, H, W), oldest first, with north up. NaN or a mask marks missing pixels.
        units: Such as "mm/h" or "dBZ", or `Units(quantity, coded=True)` for codes.
        minutes: Between frames.
        pixel_km: The side of a pixel.
        issue_time: The time of the last frame, if it is known.

    Raises:
        DataError: If the array or its units are not radar's.
        ConfigError: If `minutes` or `pixel_km` is not a positive number.
    """
    if minutes is None or pixel_km is None:
        raise ConfigError("An array does not say its time step and pixel size; give minutes= and pixel_km=.")
    reading = Reading(minutes=minutes, pixel_km=pixel_km)
    array = np.asanyarray(values)
    if array.ndim != 3 or array.dtype.kind not in "fiu" or not array.size:
        raise DataError(
            f"The input holds {array.dtype} of shape {array.shape}; give numbers as (time, height, width)."
        )
    if not isinstance(units, Units):
        units = reading.units_of(_NAME, units)
    end = np.datetime64(0, "s") if issue_time is None else issue_time
    times = after(end, np.arange(1 - len(array), 1) * minutes)
    frames = [Frame(time, partial(_filled, array[i]), units, _NAME) for i, time in enumerate(times)]
    grid = plain_grid(array.shape[1:], pixel_km, _NAME)
    return join([Radar(_NAME, grid, frames, dated=issue_time is not None)], _NAME)


def _filled(frame: np.ndarray) -> np.ndarray:
    return np.ma.filled(frame.astype(np.float32), np.nan)
