"""The Royal Netherlands Meteorological Institute's HDF5, with its own calibration and projection."""

import re
from functools import partial
from typing import Any

import numpy as np

from openstl_llmdiff.core.units import parse_units
from openstl_llmdiff.radar.axes import image_grid
from openstl_llmdiff.radar.coding import Coding
from openstl_llmdiff.radar.files import NotObservedError, RadarFile
from openstl_llmdiff.radar.formats.hdf5 import Attributes, read_dataset
from openstl_llmdiff.radar.formats.image import not_rain, one_frame
from openstl_llmdiff.radar.frames import Radar
from openstl_llmdiff.radar.grid import Grid, check_shape
from openstl_llmdiff.radar.reading import Reading
from openstl_llmdiff.radar.times import from_digits, period_minutes

_MONTHS = ("JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC")
"""strptime would read these in the user's language."""
_NUMBER = r"[-+]?\d*\.?\d+(?:E[-+]?\d+)?"
_FORMULA = re.compile(rf"GEO=(?:({_NUMBER})\*)?PV(?:\+?({_NUMBER}))?")
_UNITS_KM = {"KM": 1.0, "M": 0.001}


def recognises(file: RadarFile, head: bytes) -> bool:
    """By the groups of its first image."""
    return file.hdf5_names >= {"image1", "geographic"}


def open_file(file: RadarFile, reading: Reading) -> Radar:
    """The first image, which is the rain. Any others hold its quality or its adjustment."""
    with file.hdf5() as root:
        return _open_image(root, file, reading)


def _open_image(root: Any, file: RadarFile, reading: Reading) -> Radar:
    image, overview = Attributes(root, "image1"), Attributes(root, "overview")
    later_time = Attributes(root, "image2").get("image_datetime_valid")
    if later_time and later_time != image.get("image_datetime_valid"):
        raise NotObservedError(f"{file} is KNMI's forecast, with several lead times; give observed radar.")
    shape = root["image1/image_data"].shape
    check_shape(shape, file)

    parameter = image["image_geo_parameter"]
    # As in ACCUMULATED_PRECIPITATION_[MM], or REFLECTIVITY_[DBZ].
    stated_units = parameter.rpartition("[")[2].removesuffix("]")
    is_named_rain = re.search("PRECIP|RAIN|REFLECTIVITY|DBZ", parameter.upper())
    has_radar_units = reading.units or parse_units(stated_units, parameter)
    if not (is_named_rain and has_radar_units):
        raise not_rain(file, parameter)
    start, end = (_time(overview.get(f"product_datetime_{name}")) for name in ("start", "end"))
    minutes = reading.importer_options.get("accutime") or period_minutes(start, end)
    return one_frame(
        file,
        reading,
        _grid(root, shape, reading),
        partial(read_dataset, file, "image1/image_data"),
        reading.units_of(file, stated_units, parameter, minutes=minutes),
        _coding(Attributes(root, "image1/calibration")),
        end,
    )


def _time(text: str | None) -> np.datetime64 | None:
    """From text such as 26-AUG-2010;04:05:00.000."""
    if not text:
        return None
    day, month, year, hour, minute, second = re.split("[-;:.]", text)[:6]
    return from_digits(f"{year}{_MONTHS.index(month.upper()) + 1:02}{day:0>2}{hour}{minute}{second}")


def _coding(calibration: Attributes) -> Coding:
    formula = _FORMULA.fullmatch(re.sub(r"[\s()]", "", calibration["calibration_formulas"].upper()))
    if formula is None:
        raise ValueError(f"its calibration, {calibration['calibration_formulas']}, is not linear")
    markers = [calibration.get(f"calibration_{name}") for name in ("missing_data", "out_of_image")]
    # The 8-bit products call 0 missing, but write it wherever the radars see no echo.
    undetect = (0,) if markers[0] == 0 else ()
    nodata = tuple(marker for marker in markers if marker is not None)
    return Coding(float(formula[1] or 1), float(formula[2] or 0), nodata, undetect)


def _grid(root: Any, shape: tuple[int, int], reading: Reading) -> Grid:
    """The offsets are counted in pixels, from the projection's origin to the first pixel's corner."""
    geographic = Attributes(root, "geographic")
    projection = Attributes(root, "geographic/map_projection")["projection_proj4_params"]
    to_corner = 0.5 if geographic.get("geo_pixel_def") in ("CC", "CENTRE") else 0
    edges = []
    for offset, size, length in (("column_offset", "x", shape[1]), ("row_offset", "y", shape[0])):
        first, pixel = geographic[f"geo_{offset}"] - to_corner, geographic[f"geo_pixel_size_{size}"]
        edges.append((first * pixel, (first + length) * pixel))
    unit_km = _UNITS_KM.get(geographic.get("geo_dim_pixel", "KM").partition(",")[0].upper())
    return image_grid(shape, projection, edges[0], edges[1], reading.pixel_km, unit_km)
