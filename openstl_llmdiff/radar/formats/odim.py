"""ODIM HDF5, in which OPERA and most European services publish composites."""

import re
from collections import ChainMap
from collections.abc import Iterator, Mapping
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from openstl_llmdiff.core.errors import DataError
from openstl_llmdiff.radar.axes import image_grid, plain_grid
from openstl_llmdiff.radar.coding import Coding
from openstl_llmdiff.radar.files import NotObservedError, RadarFile
from openstl_llmdiff.radar.formats.hdf5 import Attributes, read_dataset
from openstl_llmdiff.radar.formats.image import not_rain, one_frame
from openstl_llmdiff.radar.formats.meteoswiss import METEOSWISS_ZR
from openstl_llmdiff.radar.frames import Radar
from openstl_llmdiff.radar.grid import Grid, check_shape
from openstl_llmdiff.radar.projection import parse_projection, project, unit_km_of
from openstl_llmdiff.radar.reading import Reading
from openstl_llmdiff.radar.times import MINUTE, from_digits, period_minutes

_UNITS = {
    "RATE": "mm/h",
    "ACRR": "mm",
    "DBZH": "dBZ",
    "DBZ": "dBZ",
    "DBZV": "dBZ",
    "TH": "dBZ",
    "TV": "dBZ",
    "URATE": "mm/h",
    "VIL": "kg/m2",
}
"""The quantities that we forecast, the best first."""
_POLAR_OBJECTS = ("PVOL", "SCAN", "RAY", "AZIM", "ELEV", "XSEC", "VP")
_NOT_RAIN_PRODUCTS = ("ETOP", "EBASE", "RHI", "XSEC", "VSP", "HSP", "VP")
_SCAN_TIME = 5 * MINUTE
"""The layers of one observation lie within this of the file's time."""
_CORNERS = ("LL", "UL", "UR", "LR")


class _Layer(NamedTuple):
    """One array, with the attributes that hold for it: its own, and those of the groups above it."""

    name: str
    shape: tuple[int, int]
    what: Mapping[str, Any]
    where: Mapping[str, Any]
    is_simulated: bool

    @property
    def quantity(self) -> str:
        return str(self.what.get("quantity", "")).upper()

    @property
    def height(self) -> float:
        """A CAPPI's height or a PPI's elevation."""
        parameter = self.what.get("prodpar")
        return parameter if isinstance(parameter, int | float) else 0


def recognises(file: RadarFile, head: bytes) -> bool:
    """By its numbered datasets. A tool that extracts one may keep its number."""
    has_dataset = any(re.fullmatch(r"dataset\d+", name) for name in file.hdf5_names)
    return has_dataset and not file.hdf5_names.isdisjoint({"what", "where"})


def open_file(file: RadarFile, reading: Reading) -> Radar:
    """The lowest layer of the best quantity, or of the one that `reading.variable` names."""
    wanted = reading.variable or reading.importer_options.get("qty")
    with file.hdf5() as root:
        return _open_layer(_choose(list(_layers(root)), wanted, file), file, reading)


def _open_layer(layer: _Layer, file: RadarFile, reading: Reading) -> Radar:
    check_shape(layer.shape, file)
    what = layer.what
    nominal, start, end = (_time(what, prefix) for prefix in ("", "start", "end"))
    starts_later = nominal is not None and start is not None and start - nominal >= _SCAN_TIME
    if layer.is_simulated or starts_later:
        raise NotObservedError(f"{file} is a forecast or a simulation; give observed radar.")

    known: dict[str, Any] = {
        "minutes": reading.importer_options.get("accutime") or period_minutes(start, end)
    }
    if reading.importer == "mch_hdf5":
        known["zr"] = METEOSWISS_ZR
    nodata, undetect = ((float(what[name]),) if name in what else () for name in ("nodata", "undetect"))
    if np.array_equal(nodata, undetect, equal_nan=True):
        # One number for both: a zero is the foot of the scale, and any other marks no coverage.
        undetect = undetect if nodata == (0,) else ()
    # A sum may be dated by the start of its period, but it is known only at the end.
    is_dated_by_start = layer.quantity == "ACRR" and nominal == start and period_minutes(start, end)
    return one_frame(
        file,
        reading,
        _grid(layer, reading, file),
        partial(read_dataset, file, layer.name),
        reading.units_of(file, _UNITS.get(layer.quantity), **known),
        Coding(float(what.get("gain", 1)), float(what.get("offset", 0)), nodata, undetect),
        end if nominal is None or is_dated_by_start else nominal,
        start if known["minutes"] else None,
    )


def _layers(root: Any) -> Iterator[_Layer]:
    """Quality layers are in groups of other names, or have a quantity that is never chosen."""
    for dataset in _numbered(root, "dataset"):
        is_simulated = str(Attributes(dataset, "how").get("simulated")).lower() == "true"
        for data in _numbered(dataset, "data"):
            what, where = (_inherited(name, data, dataset, root) for name in ("what", "where"))
            array = data["data"]
            yield _Layer(array.name, array.shape, what, where, is_simulated)


def _inherited(name: str, *groups: Any) -> Mapping[str, Any]:
    """Each attribute from the first of `groups` whose subgroup `name` has it."""
    nearest_first: list[Any] = [Attributes(group, name) for group in groups]
    return ChainMap(*nearest_first)


def _numbered(group: Any, stem: str) -> list[Any]:
    names = [name for name in group if re.fullmatch(rf"{stem}\d+", name)]
    return [group[name] for name in sorted(names, key=lambda name: int(name.removeprefix(stem)))]


def _choose(layers: list[_Layer], wanted: str | None, file: RadarFile) -> _Layer:
    if not layers:
        raise ValueError("it has no data")
    if (kind := layers[0].what.get("object")) in _POLAR_OBJECTS or "nbins" in layers[0].where:
        raise DataError(f"{file} holds polar data ({kind}), not a map; give a Cartesian image or composite.")
    held = ", ".join(dict.fromkeys(layer.quantity or "an unnamed quantity" for layer in layers))
    if wanted and not any(layer.quantity == wanted.upper() for layer in layers):
        raise DataError(f"{file} has no quantity {wanted}; choose from {held}.")
    maps = [layer for layer in layers if layer.what.get("product") not in _NOT_RAIN_PRODUCTS]
    for quantity in [wanted.upper()] if wanted else _UNITS:
        found = [layer for layer in maps if layer.quantity == quantity]
        if found and quantity in _UNITS:
            return found[0] if len(found) == 1 else min(found, key=_remoteness)
    product = layers[0].what.get("product")
    raise not_rain(file, f"the quantity {wanted or held}" + (f" of the product {product}" if product else ""))


def _remoteness(layer: _Layer) -> tuple[bool, float, float]:
    """Least for an observation, at the file's own time, near the ground."""
    nominal, end = _time(layer.what, ""), _time(layer.what, "end")
    steps_away = 0 if nominal is None or end is None else int(abs(end - nominal) // _SCAN_TIME)
    return layer.is_simulated, steps_away, layer.height


def _time(what: Mapping[str, Any], prefix: str) -> np.datetime64 | None:
    date, time = what.get(f"{prefix}date"), what.get(f"{prefix}time")
    return from_digits(f"{date}{time}") if date and time else None


def _grid(layer: _Layer, reading: Reading, file: RadarFile) -> Grid:
    where = layer.where
    corners = tuple(
        (name, float(where[f"{name}_lon"]), float(where[f"{name}_lat"]))
        for name in _CORNERS
        if f"{name}_lon" in where and f"{name}_lat" in where
    )
    scales = float(where.get("xscale", 0)), float(where.get("yscale", 0))
    if not where.get("projdef") or not corners:
        return plain_grid(layer.shape, reading.pixel_km or (scales[0] * scales[1]) ** 0.5 / 1000, file)
    x_edges, y_edges = _edges(where["projdef"], corners, scales, layer.shape)
    return image_grid(layer.shape, where["projdef"], x_edges, y_edges, reading.pixel_km)


@lru_cache(maxsize=8)
def _edges(
    projection: str,
    corners: tuple[tuple[str, float, float], ...],
    scales: tuple[float, float],
    shape: tuple[int, int],
) -> tuple[tuple[float, float], tuple[float, float]]:
    """West and east, and north and south, in the projection's units. The first row is the northern one."""
    crs = parse_projection(projection)
    names, lon, lat = zip(*corners, strict=True)
    x, y = map(np.array, project(crs, list(lon), list(lat)))
    is_left, is_upper = np.array([[name[1] == "L", name[0] == "U"] for name in names]).T
    if crs.is_geographic and is_left.any():
        x = np.where(~is_left & (x < x[is_left].min()), x + 360, x)
    # The scales are in metres, but in degrees on a grid in degrees.
    unit = 1000 * (unit_km_of(crs) or 0.001)
    left, right = _outer_edges(x[is_left], x[~is_left], scales[0] / unit, shape[1])
    bottom, top = _outer_edges(y[~is_upper], y[is_upper], scales[1] / unit, shape[0])
    return (left, right), (top, bottom)


def _outer_edges(lows: np.ndarray, highs: np.ndarray, pixel: float, count: int) -> tuple[float, float]:
    """Along one axis, from the corners on each side. A side without any follows from the pixel size."""
    low = float(lows.mean() if len(lows) else highs.mean() - count * pixel)
    high = float(highs.mean() if len(highs) else low + count * pixel)
    # ODIM's corners are the image's outer ones, but some services give the corner pixels' centres.
    if pixel > 0 and abs((high - low) / pixel - (count - 1)) < 0.25:
        return low - pixel / 2, high + pixel / 2
    return low, high
