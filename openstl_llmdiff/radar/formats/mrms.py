"""NOAA's Multi-Radar Multi-Sensor products in GRIB2, through pygrib."""

from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np

from openstl_llmdiff.core.errors import ConfigError, DataError
from openstl_llmdiff.radar.axes import image_grid
from openstl_llmdiff.radar.coding import Coding
from openstl_llmdiff.radar.files import RadarFile
from openstl_llmdiff.radar.formats.image import not_rain, one_frame
from openstl_llmdiff.radar.frames import Radar
from openstl_llmdiff.radar.grid import Grid, check_shape
from openstl_llmdiff.radar.projection import LONGITUDE_LATITUDE
from openstl_llmdiff.radar.reading import Reading
from openstl_llmdiff.radar.times import from_digits

_DISCIPLINE = 209
_REFLECTIVITIES = [
    (3, 57),
    (3, 58),
    (8, 8),
    (9, 0),
    (10, 0),
    (10, 2),
    (10, 4),
    (11, 0),
    (11, 1),
    (11, 2),
    (11, 3),
]
_UNITS = {
    (6, 1): "mm/h",
    (6, 45): "mm/15min",
    **dict.fromkeys([(6, 2), (6, 9), (6, 30), (6, 37)], "mm/60min"),
    **dict.fromkeys(_REFLECTIVITIES, "dBZ"),
    (3, 41): "kg/m2",
}
"""By category and number in the National Severe Storms Laboratory's table."""
_OTHER_NAMES = {
    (6, 0): "PrecipFlag, a category",
    (6, 44): "SyntheticPrecipRateID, a category",
    (8, 0): "RadarQualityIndex",
    (3, 28): "MESH, the size of hail",
    **dict.fromkeys([(3, 44), (3, 45), (3, 46), (3, 47)], "EchoTop"),
}
_CODINGS = {
    "dBZ": Coding(nodata=(-999,), undetect=(-99,)),
    "kg/m2": Coding(nodata=(-3,), undetect=(-1,)),
}
_RAIN_CODING = Coding(nodata=(-3, -1))
_INDICATOR_BYTES, _END = 16, b"7777"
_PNG_PACKING, _PNG_MARK = 41, b"\x89PNG"


def recognises(file: RadarFile, head: bytes) -> bool:
    """By the mark of any GRIB."""
    return head.startswith(b"GRIB")


def open_file(file: RadarFile, reading: Reading) -> Radar:
    """The first message, which is known by its parameter and not by the file's name."""
    content = file.content()
    if len(content) >= _INDICATOR_BYTES and (content[6], content[7]) != (_DISCIPLINE, 2):
        raise DataError(f"{file} is GRIB, but not MRMS; convert it to NetCDF with xarray and cfgrib.")
    message = _message(file, content)
    parameter = message["parameterCategory"], message["parameterNumber"]
    if parameter not in _UNITS:
        name = _OTHER_NAMES.get(parameter, "another product than a rate, a sum up to an hour or reflectivity")
        raise not_rain(file, f"MRMS's parameter {parameter[0]}-{parameter[1]} ({name})")
    units = _UNITS[parameter]
    return one_frame(
        file,
        reading,
        _grid(message, reading, file),
        partial(_read, file),
        reading.units_of(file, units),
        _CODINGS.get(units, _RAIN_CODING),
        from_digits(f"{message['dataDate']:08}{message['dataTime']:04}{message['second']:02}"),
    )


def _message(file: RadarFile, content: bytes) -> Any:
    if not find_spec("pygrib"):
        raise ConfigError(
            f"{file} is GRIB2, whose library is optional; "
            'install it with: pip install "openstl-llmdiff[grib]"'
        )
    import pygrib

    length = _checked_length(content, file)
    return pygrib.fromstring(content[:length])


def _checked_length(content: bytes, file: RadarFile) -> int:
    """Of the first message. ecCodes trusts the sizes in it, and ends the process if they are wrong."""
    length = _number(content, 8, 8)
    if length > len(content) or content[length - len(_END) : length] != _END:
        raise ValueError("it is cut short")
    sections, start = {}, _INDICATOR_BYTES
    while start < length - len(_END):
        size = _number(content, start, 4)
        if size < 5 or start + size > length - len(_END):
            raise ValueError("its sections do not add up")
        sections[content[start + 4]] = content[start : start + size]
        start += size
    if not sections.keys() >= {1, 3, 4, 5, 6, 7}:
        raise ValueError("it lacks a section")
    grid, packing, data = sections[3], sections[5], sections[7]
    if _number(grid, 12, 2) != 0:
        raise ValueError("its grid is not a regular one in degrees")
    columns, rows = _number(grid, 30, 4), _number(grid, 34, 4)
    check_shape((rows, columns), file)
    points, packed = _number(grid, 6, 4), _number(packing, 5, 4)
    has_bitmap = sections[6][5:6] != b"\xff"
    is_complete = packed <= points if has_bitmap else packed == points
    if _number(packing, 9, 2) == _PNG_PACKING and data[5:9] == _PNG_MARK:
        is_complete &= _number(data, 21, 4) * _number(data, 25, 4) == packed
    if points != rows * columns or not is_complete:
        raise ValueError("its sections disagree on the number of pixels")
    return length


def _number(content: bytes, start: int, size: int) -> int:
    return int.from_bytes(content[start : start + size], "big")


def _grid(message: Any, reading: Reading, file: RadarFile) -> Grid:
    if message["iScansNegatively"] or message["jPointsAreConsecutive"] or message["alternativeRowScanning"]:
        raise ValueError("its rows do not run from west to east")
    shape = message["Nj"], message["Ni"]
    first_lon, last_lon, first_lat, last_lat = (
        message[f"{axis}Of{end}GridPointInDegrees"]
        for axis in ("longitude", "latitude")
        for end in ("First", "Last")
    )
    width = (last_lon - first_lon) % 360
    west = (first_lon + 180) % 360 - 180
    half_column, half_row = width / (shape[1] - 1) / 2, (last_lat - first_lat) / (shape[0] - 1) / 2
    x_edges = west - half_column, west + width + half_column
    y_edges = first_lat - half_row, last_lat + half_row
    return image_grid(shape, LONGITUDE_LATITUDE, x_edges, y_edges, reading.pixel_km)


def _read(file: RadarFile) -> np.ndarray:
    return np.ma.filled(_message(file, file.content()).values, np.nan)
