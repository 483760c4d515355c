"""MeteoSwiss's GIF composites, whose product and time are in the comment or the file's name."""

import io
import re
from dataclasses import replace
from datetime import datetime
from functools import partial

import numpy as np

from openstl_llmdiff.radar.axes import image_grid
from openstl_llmdiff.radar.coding import Coding
from openstl_llmdiff.radar.files import RadarFile
from openstl_llmdiff.radar.formats import UnknownFormatError, importers
from openstl_llmdiff.radar.formats.image import not_rain, one_frame
from openstl_llmdiff.radar.frames import Radar
from openstl_llmdiff.radar.reading import Reading
from openstl_llmdiff.radar.signature import refuse_own_forecast

METEOSWISS_ZR = (316.0, 1.5)
_SHAPE = (640, 710)
_LV03 = (
    "+proj=somerc +lon_0=7.43958333333333 +lat_0=46.9524055555556 +k_0=1 +x_0=600000 +y_0=200000 "
    "+ellps=bessel +towgs84=674.374,15.056,405.346,0,0,0,0 +units=m"
)
_X_EDGES, _Y_EDGES = (255_000.0, 965_000.0), (480_000.0, -160_000.0)
_PRODUCT = re.compile(r"([A-Z]{3})(\d{9})")
"""The product, and the year, day of the year, hour and minute, as in AQC161932045."""
_IN_COLOURS = {"RZC": "mm/h", "AZC": "mm"}
"""Products that are decoded by colour tables, which pysteps has."""
_IN_NUMBERS = ("AQC", "CPC")
_DEPTHS = tuple(
    (10 ** ((number - 71.5) / 20) / METEOSWISS_ZR[0]) ** (1 / METEOSWISS_ZR[1]) if 2 <= number <= 250 else 0
    for number in range(256)
)
"""In mm. Their numbers are half decibels, which the service's Z-R relation turns into a depth."""


def recognises(file: RadarFile, head: bytes) -> bool:
    """By the mark of any GIF."""
    return head.startswith((b"GIF87a", b"GIF89a"))


def open_file(file: RadarFile, reading: Reading) -> Radar:
    """Rain in mm over the period that the comment or the name gives, or else in mm/h."""
    from PIL import Image

    with file.stream() as stream, Image.open(stream, formats=["GIF"]) as image:
        comment, shape = image.info.get("comment", b""), image.size[::-1]
    refuse_own_forecast(comment, file)
    text = comment.decode("latin-1")
    stamp = _PRODUCT.search(text.partition("PRDT=")[2]) or _PRODUCT.match(file.path.name)
    options = reading.importer_options
    product = str(options.get("product") or (stamp[1] if stamp else "")).upper()
    if shape != _SHAPE or not product:
        raise UnknownFormatError(f"{file} is a GIF, but not MeteoSwiss's composite; give radar values.")
    time = np.datetime64(datetime.strptime(stamp[2], "%y%j%H%M"), "s") if stamp else None
    period = re.search(r"ACCUm=(\d+)", text) or re.search(r"_(\d{5})\.", file.path.name)
    minutes = options.get("accutime") or (int(period[1]) if period else None)
    unit = options.get("unit") or _IN_COLOURS.get(product, "mm")
    if product not in _IN_NUMBERS:
        if product not in _IN_COLOURS and "product" not in options:
            raise not_rain(file, f"MeteoSwiss's product {product}")
        arguments = {"product": product, "unit": unit, "accutime": minutes}
        return importers.open_file(
            file, replace(reading, importer="mch_gif", importer_options=arguments), time
        )
    return one_frame(
        file,
        reading,
        image_grid(_SHAPE, _LV03, _X_EDGES, _Y_EDGES, reading.pixel_km),
        partial(_read, file),
        reading.units_of(file, unit, minutes=minutes, zr=METEOSWISS_ZR),
        Coding(nodata=(255,), levels=_DEPTHS),
        time,
    )


def _read(file: RadarFile) -> np.ndarray:
    from PIL import Image

    with Image.open(io.BytesIO(file.content()), formats=["GIF"]) as image:
        return np.asarray(image)
