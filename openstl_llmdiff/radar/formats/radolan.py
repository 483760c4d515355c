"""The German Weather Service's RADOLAN composites: a line of text, and then rows from the south."""

import re
from functools import partial

import numpy as np

from openstl_llmdiff.core.errors import DataError
from openstl_llmdiff.radar.axes import image_grid
from openstl_llmdiff.radar.coding import Coding
from openstl_llmdiff.radar.files import HEAD_BYTES, NotObservedError, RadarFile
from openstl_llmdiff.radar.formats.image import not_rain, one_frame
from openstl_llmdiff.radar.frames import Radar
from openstl_llmdiff.radar.grid import Grid
from openstl_llmdiff.radar.projection import parse_projection, project
from openstl_llmdiff.radar.reading import Reading
from openstl_llmdiff.radar.times import from_digits

_START = re.compile(rb"([A-Z%][A-Z\d])(\d\d)(\d{4})\d{5}(\d\d)(\d\d)BY")
"""The product, day, hour and minute, the radar's number, month and year."""
_END_OF_HEADER = b"\x03"
_BYTE_REFLECTIVITY, _WORD_REFLECTIVITY = ("RX", "WX", "EX"), ("WN",)
_SUMS = "RY RZ RW RH RB RL RU RV RS RQ YW EY EZ EH EB EW SQ SH SF S2 S3 D2 D3 W1 W2 W3 W4".split()  # noqa: SIM905
_DBZ_GAIN, _DBZ_OFFSET = 0.5, -32.5
_CLUTTER_BYTE, _MISSING_BYTE = 249, 250
_VALUE_BITS, _MISSING_BIT, _CLUTTER_BIT = 0x0FFF, 0x2000, 0x8000
_MISSING_WORD = 0xFFFF

_ANCHOR = (9.0, 51.0)
"""The longitude and latitude to which every grid is tied."""
_LAYOUTS = {
    (900, 900): (450, 450, 1),
    (1100, 900): (370, 550, 1),
    (1200, 1100): (470, 600, 1),
    (1500, 1400): (600, 800, 1),
    (450, 450): (450, 450, 2),
    (460, 460): (460, 460, 2),
}
"""For each shape: the km from its western and its southern edge to the anchor, and its pixel in km."""
_FIRST_VERSION_ON_WGS84 = 5


def recognises(file: RadarFile, head: bytes) -> bool:
    """By the fixed start of the header."""
    return _START.match(head) is not None


def open_file(file: RadarFile, reading: Reading) -> Radar:
    """Sums in mm over the header's interval, or reflectivity. Clutter counts as no coverage."""
    head = file.head()
    start = _START.match(head)
    assert start is not None
    product, day, clock, month, year = (field.decode() for field in start.groups())
    if product not in (*_BYTE_REFLECTIVITY, *_WORD_REFLECTIVITY, *_SUMS):
        raise not_rain(file, f"RADOLAN's product {product}")
    if _END_OF_HEADER not in head:
        raise ValueError("its header is incomplete")
    length = head.index(_END_OF_HEADER) + 1
    # The list of radars, which follows MS, may hold any letters.
    header = head[start.end() : length].decode("latin-1").partition("<")[0]
    if lead := int(_field(header, "VV", r"\d+", default="0")):
        raise NotObservedError(
            f"{file} is DWD's forecast for {lead} minutes ahead; give the files of lead 0."
        )
    rows, columns = map(int, _field(header, "GP", r"\d+ *x *\d+").split("x"))
    grid = _grid((rows, columns), int(_field(header, "VS", r"\d+", default="0")), reading, file)

    precision = float("1" + _field(header, "PR", r"E[-+]\d\d"))
    if product in _BYTE_REFLECTIVITY:
        units, coding = "dBZ", Coding(_DBZ_GAIN, _DBZ_OFFSET, nodata=(_CLUTTER_BYTE, _MISSING_BYTE))
    elif product in _WORD_REFLECTIVITY:
        units, coding = "dBZ", Coding(_DBZ_GAIN * precision, _DBZ_OFFSET, nodata=(_MISSING_WORD,))
    else:
        units, coding = "mm", Coding(precision, nodata=(_MISSING_WORD,))
    minutes = int(_field(header, "INT", r"\d+")) * (1440 if re.search(r"INT *\d+U1", header) else 1)
    return one_frame(
        file,
        reading,
        grid,
        partial(_read, file, length, (rows, columns), 1 if product in _BYTE_REFLECTIVITY else 2),
        reading.units_of(file, units, minutes=minutes or None),
        coding,
        from_digits(f"{'19' if year >= '90' else '20'}{year}{month}{day}{clock}"),
    )


def _field(header: str, key: str, pattern: str, default: str | None = None) -> str:
    if match := re.search(f"{key} *({pattern})", header):
        return match[1]
    if default is None:
        raise ValueError(f"its header has no {key}")
    return default


def _grid(shape: tuple[int, int], version: int, reading: Reading, file: RadarFile) -> Grid:
    if shape not in _LAYOUTS:
        raise DataError(
            f"{file} declares {shape[0]} x {shape[1]} pixels, which is no RADOLAN grid that we can place; "
            "give the product in ODIM HDF5."
        )
    earth = "+ellps=WGS84" if version >= _FIRST_VERSION_ON_WGS84 else "+R=6370040"
    projection = f"+proj=stere +lat_0=90 +lat_ts=60 +lon_0=10 {earth} +units=m"
    [x], [y] = project(parse_projection(projection), [_ANCHOR[0]], [_ANCHOR[1]])
    to_west, to_south, pixel = (1000 * km for km in _LAYOUTS[shape])
    left, bottom = x - to_west, y - to_south
    x_edges, y_edges = (left, left + shape[1] * pixel), (bottom + shape[0] * pixel, bottom)
    return image_grid(shape, projection, x_edges, y_edges, reading.pixel_km)


def _read(file: RadarFile, start: int, shape: tuple[int, int], pixel_bytes: int) -> np.ndarray:
    """With north up, and with the flags of 16-bit products turned into one number for no coverage."""
    pixels = shape[0] * shape[1]
    end = start + pixels * pixel_bytes
    content = file.content(limit=end + HEAD_BYTES)
    if len(content) != end:
        raise ValueError("it is cut short" if len(content) < end else "it is longer than its header declares")
    stored = np.frombuffer(content, f"<u{pixel_bytes}", pixels, start).reshape(shape)[::-1]
    if pixel_bytes == 1:
        return stored
    return np.where(stored & (_MISSING_BIT | _CLUTTER_BIT), np.uint16(_MISSING_WORD), stored & _VALUE_BITS)
