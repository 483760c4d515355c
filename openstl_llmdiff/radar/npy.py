"""Radar from NumPy's .npy files, which say nothing but their values."""

from functools import partial
from pathlib import Path

import numpy as np

from openstl_llmdiff.core.errors import DataError
from openstl_llmdiff.core.scale import Scale
from openstl_llmdiff.core.units import Units
from openstl_llmdiff.radar.frames import Frame, Part, Radar, readable
from openstl_llmdiff.radar.grid import grid_of
from openstl_llmdiff.radar.reading import Reading, option
from openstl_llmdiff.radar.times import after, parse_time, require_time_in_name, time_in_name


def open_npy(path: Path, reading: Reading, scale: Scale | None, alone: bool) -> Radar:
    """(T, H, W) or (H, W), north up. Like any plain array, uint8 without units is codes on `scale`.

    Only a file that is `alone` can do without a time in its name.
    """
    import xarray as xr

    with readable(path):
        values = np.load(path, mmap_mode="r")
        if values.ndim not in (2, 3) or values.dtype.kind not in "fiu":
            raise DataError(
                f"{path} holds {values.dtype} of shape {values.shape}; save numbers as (time, height, width)."
            )
    scale = scale if values.dtype == np.uint8 and not reading.units else None
    units = Units(scale.quantity, coded=True) if scale else reading.units_of(path)
    minutes = reading.minutes or (scale.minutes if scale else 1 if values.ndim == 2 else None)
    if minutes is None:
        raise DataError(f"{path} does not say its time step; give it with {option('minutes')}.")
    pixel_km = reading.pixel_km or (scale.pixel_km if scale else None)
    grid = grid_of(xr.DataArray(np.broadcast_to(0, values.shape[-2:]), dims=("y", "x")), None, pixel_km, path)

    if not alone:
        start: np.datetime64 | None = require_time_in_name(path, reading.time_format)
    else:
        start = (
            parse_time(reading.start, "start") if reading.start else time_in_name(path, reading.time_format)
        )
    count = len(values) if values.ndim == 3 else 1
    times = after(np.datetime64(0, "s") if start is None else start, np.arange(count) * minutes)
    read = partial(_read, path.absolute())
    frames = [Frame(t, partial(read, i), units, str(path), in_parts=True) for i, t in enumerate(times)]
    return Radar(str(path), grid, frames, dated=start is not None)


def _read(path: Path, index: int, part: Part | None = None) -> np.ndarray:
    values = np.load(path, mmap_mode="r")
    return np.array((values[index] if values.ndim == 3 else values)[part or ...])
