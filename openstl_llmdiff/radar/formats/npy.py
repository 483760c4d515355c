"""NumPy's .npy files, which say nothing but their values."""

import io
from functools import partial

import numpy as np

from openstl_llmdiff.core.errors import DataError
from openstl_llmdiff.core.units import Units
from openstl_llmdiff.radar.axes import plain_grid
from openstl_llmdiff.radar.coding import Coding
from openstl_llmdiff.radar.files import RadarFile
from openstl_llmdiff.radar.frames import Frame, Part, Radar
from openstl_llmdiff.radar.reading import Reading, option
from openstl_llmdiff.radar.times import after, parse_time, time_in_name


def recognises(file: RadarFile, head: bytes) -> bool:
    """By NumPy's mark."""
    return head.startswith(b"\x93NUMPY")


def open_file(file: RadarFile, reading: Reading) -> Radar:
    """(T, H, W) or (H, W), north up. uint8 without units is codes, if the model has a scale for them."""
    values = _load(file)
    if values.ndim not in (2, 3) or values.dtype.kind not in "fiu":
        raise DataError(
            f"{file} holds {values.dtype} of shape {values.shape}; save numbers as (time, height, width)."
        )
    count = len(values) if values.ndim == 3 else 1
    scale = reading.scale if values.dtype == np.uint8 and not reading.units else None
    if scale is None:
        units, minutes, pixel_km = reading.units_of(file), reading.minutes, reading.pixel_km
    else:
        units = Units(scale.quantity, coded=True)
        minutes, pixel_km = reading.minutes or scale.minutes, reading.pixel_km or scale.pixel_km
    if minutes is None and values.ndim == 3:
        raise DataError(f"{file} does not say its time step; give it with {option('minutes')}.")
    grid = plain_grid(values.shape[-2:], pixel_km, file)

    start = time_in_name(file.path, reading.time_format)
    if reading.start:
        start = parse_time(reading.start, "--start")
    times = after(np.datetime64(0, "s") if start is None else start, np.arange(count) * (minutes or 0))
    coding = Coding().corrected(reading.nodata, reading.undetect)
    frames = [
        Frame(time, partial(_read, file, index), units, file.name, in_parts=True, coding=coding)
        for index, time in enumerate(times)
    ]
    return Radar(file.name, grid, frames, dated=start is not None)


def _load(file: RadarFile) -> np.ndarray:
    """Without a copy, so that a header that declares too much fails before anything is allocated."""
    if not file.compression:
        return np.load(file.path, mmap_mode="r")
    content = file.content()
    stream = io.BytesIO(content)
    if np.lib.format.read_magic(stream) == (1, 0):
        shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(stream)
    else:
        shape, is_fortran, dtype = np.lib.format.read_array_header_2_0(stream)
    values = np.frombuffer(content, dtype, offset=stream.tell())
    return values.reshape(shape, order="F" if is_fortran else "C")


def _read(file: RadarFile, index: int, part: Part | None = None) -> np.ndarray:
    values = _load(file)
    return np.array((values[index] if values.ndim == 3 else values)[part or ...])
