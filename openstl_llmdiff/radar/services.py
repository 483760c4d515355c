"""Weather services' own formats, through pysteps' importers. A file holds one frame, timed by its name."""

import contextlib
import io
import re
import warnings
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from openstl_llmdiff.core.errors import ConfigError, DataError
from openstl_llmdiff.radar.frames import Frame, Radar, readable
from openstl_llmdiff.radar.grid import Grid, grid_of
from openstl_llmdiff.radar.reading import Reading, option
from openstl_llmdiff.radar.times import require_time_in_name

_PRODUCT = ("unit", "accutime", "projection", "x1", "y1", "x2", "y2", "yorigin")
"""What the metadata of all files of one product have in common."""
_INSTALL = 'install them with: pip install "openstl-llmdiff[pysteps]"'


def importer_for(path: Path) -> str | None:
    """The importer of a file whose name or groups leave no doubt."""
    name = path.name.lower()
    if name.endswith((".pgm", ".pgm.gz")):
        return "fmi_pgm"
    if name.endswith(".grib2") and "preciprate" in name:
        return "mrms_grib"
    if name.endswith((".h5", ".hdf", ".hdf5")):
        with readable(path), h5py.File(path) as file:
            return "knmi_hdf5" if "image1" in file else "odim_hdf5" if "dataset1" in file else None
    return None


def open_service(paths: Sequence[Path], importer: str, reading: Reading) -> Radar:
    """Only the first file is read now. The others are compared with it when they are read."""
    times = [require_time_in_name(path, reading.time_format) for path in paths]
    options = dict(reading.importer_options)
    values, metadata = _import(paths[0], importer, options)
    grid = _grid(values, metadata, reading, paths[0])
    units = reading.units_of(paths[0], metadata.get("unit"), **stated_conversion(metadata))
    read = partial(_read, importer=importer, options=options, first=(paths[0], _product(values, metadata)))
    frames = [
        Frame(time, partial(read, path.absolute(), grid.steps[0]), units, str(path))
        for time, path in zip(times, paths, strict=True)
    ]
    return Radar(str(paths[0]), grid, frames)


def stated_conversion(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of `Units` that pysteps' metadata give."""
    zr = {"zr": (float(metadata["zr_a"]), float(metadata["zr_b"]))} if "zr_a" in metadata else {}
    return {"minutes": float(metadata.get("accutime") or 0) or None, **zr}


def _product(values: np.ndarray, metadata: dict[str, Any]) -> tuple:
    return values.shape, *map(metadata.get, _PRODUCT)


def _read(
    path: Path, step: int, importer: str, options: dict[str, Any], first: tuple[Path, tuple]
) -> np.ndarray:
    values, metadata = _import(path, importer, options)
    if _product(values, metadata) != first[1]:
        raise DataError(
            f"{path} has another grid or quantity than {first[0]}; give files of one product only."
        )
    return values[::step]


def _import(path: Path, importer: str, options: dict[str, Any]) -> tuple[np.ndarray, dict[str, Any]]:
    if not (find_spec("pysteps") and find_spec("pyproj")):
        raise ConfigError(f"{path} is read by pysteps' importers, which are optional; {_INSTALL}")
    with contextlib.redirect_stdout(io.StringIO()):  # pysteps announces its configuration file
        from pysteps.io import get_method
    try:
        function = get_method(importer, "importer")
    except ValueError as error:
        raise ConfigError(f"pysteps has no importer {importer!r}; correct {option('importer')}.") from error
    with readable(path), warnings.catch_warnings(action="ignore"):  # of the minimum of an empty frame
        values, _, metadata = function(str(path), **{**_own_options(path, importer, options), **options})
    return np.ma.filled(values, np.nan), metadata


def _own_options(path: Path, importer: str, given: dict[str, Any]) -> dict[str, Any]:
    """What an importer would otherwise assume, often wrongly, although the file says it."""
    if importer == "fmi_pgm":
        return {"gzipped": path.suffix.lower() == ".gz"}
    if importer == "mrms_grib":
        return {"window_size": 1}
    if importer == "knmi_hdf5":
        with h5py.File(path) as file:
            is_dbz = "DBZ" in _text(file["image1"], "image_geo_parameter").upper()
            stamps = [_text(file["overview"], f"product_datetime_{end}") for end in ("start", "end")]
        # The month is an English abbreviation, which strptime would read in the user's language.
        months = "JAN FEB MAR APR MAY JUN JUL AUG SEP OCT NOV DEC"
        stamps = [f"{s[:3]}{months.index(s[3:6].upper()) // 4 + 1}{s[6:20]}" for s in stamps]
        return {"qty": "DBZH" if is_dbz else "ACRR", "accutime": _minutes(stamps, "%d-%m-%Y;%H:%M:%S")}
    if importer in ("odim_hdf5", "opera_hdf5"):
        with h5py.File(path) as file:
            names: list[str] = []
            file.visit(names.append)
            held = {_text(file[name], "quantity"): name for name in names if "quantity" in file[name].attrs}
            quantity = given.get("qty") or next((q for q in ("RATE", "ACRR", "DBZH") if q in held), "RATE")
            if quantity != "ACRR":
                return {"qty": quantity}
            what = file[held[quantity].partition("/")[0]]["what"]
            stamps = [_text(what, f"{end}date") + _text(what, f"{end}time") for end in ("start", "end")]
        return {"qty": quantity, "accutime": _minutes(stamps, "%Y%m%d%H%M%S")}
    return {}


def _text(group: h5py.Group, attribute: str) -> str:
    return str(np.asarray(group.attrs[attribute]).astype(str).item())


def _minutes(stamps: list[str], pattern: str) -> float:
    start, end = (datetime.strptime(stamp, pattern) for stamp in stamps)
    return round((end - start).total_seconds() / 60)


def _grid(values: np.ndarray, metadata: dict[str, Any], reading: Reading, source: Path) -> Grid:
    import xarray as xr

    if "x1" not in metadata:
        return grid_of(xr.DataArray(values, dims=("y", "x")), None, reading.pixel_km, source)
    units = metadata.get("cartesian_unit", "m")
    dims = ("lat", "lon") if units == "degrees" else ("y", "x")
    rows = ("y2", "y1") if metadata["yorigin"] == "upper" else ("y1", "y2")
    coords = {
        dim: (dim, np.linspace(metadata[first], metadata[last], 2 * length + 1)[1::2], {"units": units})
        for dim, (first, last), length in zip(dims, (rows, ("x1", "x2")), values.shape, strict=True)
    }
    with readable(source):
        crs = _grid_mapping(metadata["projection"], units)
    return grid_of(xr.DataArray(values, coords, dims), crs, reading.pixel_km, source)


def _grid_mapping(projection: str, units: str) -> dict[str, Any]:
    import pyproj

    if units == "km" and "+units" not in projection:
        # KNMI gets coordinates in km by giving the Earth's axes in km. CF wants those in metres.
        in_metres = re.sub(r"(\+[abR]=6\d{3}(\.\d*)?)(?=\s|$)", r"\1e3", projection)
        projection = f"{in_metres} +units=km"
    with warnings.catch_warnings(action="ignore"):  # of parameters that only the attribute crs_wkt keeps
        mapping = pyproj.CRS(projection).to_cf()
    if mapping.get("grid_mapping_name") == "polar_stereographic" and "standard_parallel" in mapping:
        mapping["latitude_of_projection_origin"] = float(np.copysign(90, mapping["standard_parallel"]))
    return mapping
