"""NOAA's Multi-Radar Multi-Sensor products in GRIB2.

NOAA packs the values as PNG, which Pillow decodes. Any other packing needs pygrib. The sections are read
here, since pygrib's ecCodes trusts them, and ends the whole process at a damaged file.
"""

import io
import struct
from datetime import datetime
from functools import partial
from importlib.util import find_spec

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
_SUM_MINUTES = {(6, 45): 15, (6, 2): 60, (6, 9): 60, (6, 30): 60, (6, 37): 60}
_UNITS = {
    (6, 1): "mm/h",
    **dict.fromkeys(_SUM_MINUTES, "mm"),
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
_IDENTIFICATION, _GRID, _PRODUCT, _PACKING, _BITMAP, _DATA = 1, 3, 4, 5, 6, 7
"""The numbers of the sections. Offsets into them count from 0, where the WMO's manual counts from 1."""
_PNG_PACKING = 41
_ROWS_FROM_WEST = (0x00, 0x40)
"""The scanning modes whose rows run from west to east, starting in the north or in the south."""


def recognises(file: RadarFile, head: bytes) -> bool:
    """By the mark of any GRIB."""
    return head.startswith(b"GRIB")


def open_file(file: RadarFile, reading: Reading) -> Radar:
    """The first message, which is known by its parameter and not by the file's name."""
    content = file.content()
    if len(content) >= _INDICATOR_BYTES and (content[6], content[7]) != (_DISCIPLINE, 2):
        raise DataError(f"{file} is GRIB, but not MRMS; convert it to NetCDF with xarray and cfgrib.")
    sections = _sections(content)
    parameter = sections[_PRODUCT][9], sections[_PRODUCT][10]
    if parameter not in _UNITS:
        name = _OTHER_NAMES.get(parameter, "another product than a rate, a sum up to an hour or reflectivity")
        raise not_rain(file, f"MRMS's parameter {parameter[0]}-{parameter[1]} ({name})")
    units = _UNITS[parameter]
    return one_frame(
        file,
        reading,
        _grid(sections[_GRID], reading, file),
        partial(_read, file),
        reading.units_of(file, units, minutes=_SUM_MINUTES.get(parameter)),
        _CODINGS.get(units, _RAIN_CODING),
        np.datetime64(datetime(*struct.unpack_from(">HBBBBB", sections[_IDENTIFICATION], 12)), "s"),
    )


def _sections(content: bytes) -> dict[int, bytes]:
    """Those of the first message, by their numbers."""
    end = _unsigned(content, 8, 8) - len(_END)
    if content[end : end + len(_END)] != _END:
        raise ValueError("it is cut short")
    sections, start = {}, _INDICATOR_BYTES
    while start < end:
        size = _unsigned(content, start, 4)
        if size < 5 or start + size > end or content[start + 4] in sections:
            raise ValueError("its sections do not add up")
        sections[content[start + 4]] = content[start : start + size]
        start += size
    if not sections.keys() >= {_IDENTIFICATION, _GRID, _PRODUCT, _PACKING, _BITMAP, _DATA}:
        raise ValueError("it lacks a section")
    return sections


def _shape(grid: bytes, file: RadarFile) -> tuple[int, int]:
    if _unsigned(grid, 12, 2) != 0 or grid[71] not in _ROWS_FROM_WEST:
        raise ValueError("its grid is not a regular one in degrees, with rows from west to east")
    rows, columns = _unsigned(grid, 34, 4), _unsigned(grid, 30, 4)
    check_shape((rows, columns), file)
    if _unsigned(grid, 6, 4) != rows * columns:
        raise ValueError("its grid disagrees with its number of pixels")
    return rows, columns


def _grid(grid: bytes, reading: Reading, file: RadarFile) -> Grid:
    """The header has the centres of the first and the last pixel, in millionths of a degree."""
    rows, columns = _shape(grid, file)
    first_lat, first_lon, last_lat, last_lon = (_signed(grid, start, 4) / 1e6 for start in (46, 50, 55, 59))
    width = (last_lon - first_lon) % 360
    west = (first_lon + 180) % 360 - 180
    half_column, half_row = width / (columns - 1) / 2, (last_lat - first_lat) / (rows - 1) / 2
    x_edges = west - half_column, west + width + half_column
    y_edges = first_lat - half_row, last_lat + half_row
    return image_grid((rows, columns), LONGITUDE_LATITUDE, x_edges, y_edges, reading.pixel_km)


def _read(file: RadarFile) -> np.ndarray:
    content = file.content()
    sections = _sections(content)
    rows, columns = _shape(sections[_GRID], file)
    packing, has_bitmap = sections[_PACKING], sections[_BITMAP][5] != 255
    count, bits = _unsigned(packing, 5, 4), packing[19]
    if count > rows * columns or (count < rows * columns and not has_bitmap):
        raise ValueError("its sections disagree on the number of pixels")
    if _unsigned(packing, 9, 2) != _PNG_PACKING or has_bitmap:
        return _read_by_pygrib(content, file)
    # A field of one value has no bits.
    numbers = _png_numbers(sections[_DATA][5:], count) if bits else np.zeros(count, np.uint8)
    [lowest] = struct.unpack_from(">f", packing, 11)
    step, decimal_scale = 2.0 ** _signed(packing, 15, 2), 10.0 ** -_signed(packing, 17, 2)
    levels = (np.arange(int(numbers.max()) + 1) * step + lowest) * decimal_scale
    return levels.astype(np.float32)[numbers].reshape(rows, columns)


def _png_numbers(png: bytes, count: int) -> np.ndarray:
    from PIL import Image

    with Image.open(io.BytesIO(png), formats=["PNG"]) as image:
        if image.width * image.height != count or image.mode not in ("L", "I;16", "RGB"):
            raise ValueError("its PNG is not that which its header declares")
        image.verify()
    with Image.open(io.BytesIO(png), formats=["PNG"]) as image:
        numbers = np.asarray(image)
    # 24 bits are stored as red, green and blue.
    return numbers if numbers.ndim == 2 else numbers @ np.array([2**16, 2**8, 1], dtype=np.uint32)


def _read_by_pygrib(content: bytes, file: RadarFile) -> np.ndarray:
    if not find_spec("pygrib"):
        raise ConfigError(
            f"{file} is GRIB2 in a packing that needs the optional pygrib; "
            'install it with: pip install "openstl-llmdiff[grib]"'
        )
    import pygrib

    return np.ma.filled(pygrib.fromstring(content).values, np.nan).astype(np.float32)


def _unsigned(content: bytes, start: int, size: int) -> int:
    return int.from_bytes(content[start : start + size], "big")


def _signed(content: bytes, start: int, size: int) -> int:
    """GRIB's first bit is the sign, and the others are the magnitude."""
    is_negative, magnitude = divmod(_unsigned(content, start, size), 2 ** (8 * size - 1))
    return -magnitude if is_negative else magnitude
