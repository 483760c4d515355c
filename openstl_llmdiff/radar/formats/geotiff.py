"""GeoTIFF, through rasterio. The coding is in GDAL's band attributes, or in FMI's metadata text."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from openstl_llmdiff.core.errors import DataError
from openstl_llmdiff.core.units import Units
from openstl_llmdiff.radar.axes import image_grid, plain_grid
from openstl_llmdiff.radar.coding import Coding
from openstl_llmdiff.radar.files import RadarFile
from openstl_llmdiff.radar.formats.fmi import FMI_ZR
from openstl_llmdiff.radar.formats.image import not_rain, one_frame
from openstl_llmdiff.radar.frames import Radar
from openstl_llmdiff.radar.grid import Grid, check_shape
from openstl_llmdiff.radar.reading import NOT_RAIN, Reading, option
from openstl_llmdiff.radar.signature import refuse_own_forecast
from openstl_llmdiff.radar.times import from_digits, time_in_attributes

_MARKS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_FMI_TAGS = {"gain": "0.5", "offset": "-32", "quantity": "reflectivity"}
"""What naming pysteps' importer says of a file that has no metadata."""
_ITEM = re.compile(r'<Item name="([^"]*)"(?:[^>]*?\bunit="([^"]*)")?[^>]*>([^<]*)</Item>')


def recognises(file: RadarFile, head: bytes) -> bool:
    """By the mark of a TIFF or a BigTIFF."""
    return head.startswith(_MARKS)


def open_file(file: RadarFile, reading: Reading) -> Radar:
    """The only band, or the one whose name or number is `reading.variable`."""
    with _opened(file) as image:
        refuse_own_forecast(image.tags().get("source"), file)
        check_shape(image.shape, file)
        band = _band(image, reading.variable, file)
        check_shape(tuple(max(2, side) for side in image.block_shapes[band - 1]), file)
        tags = (_FMI_TAGS if reading.importer == "fmi_geotiff" else {}) | _tags(image, band)
        is_fmi = "observation time" in tags
        return one_frame(
            file,
            reading,
            _grid(image, reading, file),
            partial(_read, file, band),
            _units(tags, is_fmi, reading, file),
            _coding(image, band, tags),
            from_digits(tags["observation time"]) if is_fmi else time_in_attributes(tags),
        )


@contextmanager
def _opened(file: RadarFile) -> Iterator[Any]:
    import rasterio
    from rasterio.io import MemoryFile

    # GDAL would otherwise list the whole folder, in search of files that go with this one.
    settings = rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN="TRUE")
    with settings, warnings.catch_warnings(action="ignore"):  # of an image that has no place
        if file.compression:
            with MemoryFile(file.content()) as memory, memory.open(driver="GTiff") as image:
                yield image
        else:
            with rasterio.open(file.path, driver="GTiff") as image:
                yield image


def _band(image: Any, wanted: str | None, file: RadarFile) -> int:
    if image.colorinterp[0].name == "red":
        raise not_rain(file, "a picture in colours")
    bands = [band for band in image.indexes if image.colorinterp[band - 1].name != "alpha"]
    names = {image.descriptions[band - 1] or str(band): band for band in bands}
    if len(bands) == 1:
        return bands[0]
    if band := names.get(wanted) or next((band for band in bands if str(band) == wanted), None):
        return band
    raise DataError(f"{file} has several bands ({', '.join(names)}); choose one with {option('variable')}.")


def _tags(image: Any, band: int) -> dict[str, str]:
    """The image's and the band's metadata, under names in lower case."""
    tags = {name.lower(): text for name, text in (image.tags() | image.tags(band)).items()}
    for name, unit, text in _ITEM.findall(tags.get("gdal_metadata", "")):
        tags[name.lower()] = text.strip()
        tags[f"{name.lower()} unit"] = unit
    if image.units[band - 1]:
        tags["units"] = image.units[band - 1]
    tags["description"] = image.descriptions[band - 1] or ""
    return tags


def _units(tags: dict[str, str], is_fmi: bool, reading: Reading, file: RadarFile) -> Units:
    names = " ".join(tags.get(key, "") for key in ("quantity", "description", "standard_name")).strip()
    if NOT_RAIN.search(names):
        raise not_rain(file, names)
    stated = tags.get("units") or tags.get("unit") or tags.get("quantity unit")
    is_reflectivity = re.fullmatch("(corrected |total )?reflectivity|dbzh?", tags.get("quantity", "").lower())
    if not stated and is_reflectivity:
        stated = "dBZ"
    known: dict[str, Any] = {"zr": FMI_ZR} if is_fmi or reading.importer == "fmi_geotiff" else {}
    if "accumulation time" in tags:
        in_minutes = tags.get("accumulation time unit", "h").startswith("min")
        known["minutes"] = float(tags["accumulation time"]) * (1 if in_minutes else 60)
    label = f"{file} ({names})" if names else file
    return reading.units_of(label, stated, f"{names} {tags.get('long_name', '')}", **known)


def _coding(image: Any, band: int, tags: dict[str, str]) -> Coding:
    gain, offset = image.scales[band - 1], image.offsets[band - 1]
    if (gain, offset) == (1, 0):
        gain = float(tags.get("gain") or tags.get("scale_factor") or 1)
        offset = float(tags.get("offset") or tags.get("add_offset") or 0)
    undetect = (float(tags["undetect"]),) if tags.get("undetect") else ()
    nodata = tuple(
        float(number) for number in (image.nodata, tags.get("nodata") or None) if number is not None
    )
    dtype = np.dtype(image.dtypes[band - 1])
    if not nodata and dtype.kind == "u":
        nodata = (np.iinfo(dtype).max,)
    return Coding(gain, offset, nodata, undetect)


def _grid(image: Any, reading: Reading, file: RadarFile) -> Grid:
    transform = image.transform
    if transform.b or transform.d:
        raise DataError(f"{file} is turned against its projection's axes; straighten it with gdalwarp.")
    if not image.crs or transform.is_identity:
        is_south_up = transform.e > 0 and not transform.is_identity
        return replace(plain_grid(image.shape, reading.pixel_km, file), steps=(-1 if is_south_up else 1, 1))
    x_edges = transform.c, transform.c + transform.a * image.width
    y_edges = transform.f, transform.f + transform.e * image.height
    return image_grid(image.shape, image.crs.to_wkt(), x_edges, y_edges, reading.pixel_km)


def _read(file: RadarFile, band: int) -> np.ndarray:
    with _opened(file) as image:
        stored = image.read(band)
        if any(flag.name in ("per_dataset", "alpha") for flag in image.mask_flag_enums[band - 1]):
            return np.where(image.read_masks(band), stored, np.nan)
    return stored
