"""The Finnish Meteorological Institute's PGM: a grey image, with the header in its comments."""

import re
from functools import partial

import numpy as np

from openstl_llmdiff.core.errors import DataError
from openstl_llmdiff.radar.axes import image_grid, plain_grid
from openstl_llmdiff.radar.coding import Coding
from openstl_llmdiff.radar.files import HEAD_BYTES, RadarFile
from openstl_llmdiff.radar.formats.image import one_frame
from openstl_llmdiff.radar.frames import Radar
from openstl_llmdiff.radar.grid import Grid, check_shape
from openstl_llmdiff.radar.projection import parse_projection, project
from openstl_llmdiff.radar.reading import Reading
from openstl_llmdiff.radar.times import from_digits

FMI_ZR = (223.0, 1.53)
"""The institute's relation for rain."""
_GAIN, _OFFSET = 0.5, -32.0
_SPHERE_AND_ORIGIN = "+a=6371288 +x_0=380886.310 +y_0=3395677.920"
"""The header leaves these out. The origin is the south-west corner of the national composite."""
_GAP = rb"(?:\s|#[^\n]*\n)+"
_HEADER = re.compile(rb"P5" + _GAP + rb"(\d+)" + _GAP + rb"(\d+)" + _GAP + rb"(\d+)\s")


def recognises(file: RadarFile, head: bytes) -> bool:
    """By the mark of a binary PGM."""
    return re.match(rb"P5\s", head) is not None


def open_file(file: RadarFile, reading: Reading) -> Radar:
    """Reflectivity in half steps from -32 dBZ. The highest number is no coverage."""
    header = _HEADER.match(file.head())
    if header is None:
        raise ValueError("its PGM header is incomplete")
    width, height, highest = map(int, header.groups())
    check_shape((height, width), file)
    comments = dict(re.findall(r"#[ \t]*(\w+)[ \t]+([^\r\n]*\S)", header[0].decode("latin-1")))
    parameter = comments.get("param", "reflectivity")
    if not re.search("reflectivity|dbz", parameter, re.IGNORECASE):
        raise DataError(f"{file} holds {parameter}, but only FMI's reflectivity is read from PGM; give that.")
    if highest != 255:
        raise ValueError(f"its highest value is {highest}, where FMI's reflectivity has 255")
    return one_frame(
        file,
        reading,
        _grid(comments, (height, width), reading, file),
        partial(_read, file, header.end(), (height, width)),
        reading.units_of(file, "dBZ", zr=FMI_ZR),
        Coding(_GAIN, _OFFSET, nodata=(highest,)),
        from_digits(comments["obstime"]) if "obstime" in comments else None,
    )


def _grid(comments: dict[str, str], shape: tuple[int, int], reading: Reading, file: RadarFile) -> Grid:
    if comments.get("type") != "stereographic":
        metres = float(comments.get("metersperpixel_x", 0))
        return plain_grid(shape, reading.pixel_km or metres / 1000, file)
    lon_0, lat_0, lat_ts = (
        float(comments[k]) for k in ("centrallongitude", "centrallatitude", "truelatitude")
    )
    projection = f"+proj=stere +lon_0={lon_0} +lat_0={lat_0} +lat_ts={lat_ts} {_SPHERE_AND_ORIGIN}"
    (west, south), (east, north) = (map(float, comments[key].split()) for key in ("bottomleft", "topright"))
    (left, right), (bottom, top) = project(parse_projection(projection), [west, east], [south, north])
    return image_grid(shape, projection, (left, right), (top, bottom), reading.pixel_km)


def _read(file: RadarFile, start: int, shape: tuple[int, int]) -> np.ndarray:
    pixels = shape[0] * shape[1]
    content = file.content(limit=start + pixels + HEAD_BYTES)
    if len(content) < start + pixels:
        raise ValueError("it is cut short")
    if content[start + pixels :].strip():
        raise ValueError("it has more pixels than its header declares")
    return np.frombuffer(content, np.uint8, pixels, start).reshape(shape)
