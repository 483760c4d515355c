"""Any other format, through one of pysteps' importers. A file holds one frame, timed by its name."""

import contextlib
import io
import tempfile
import warnings
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from openstl_llmdiff.core.errors import ConfigError
from openstl_llmdiff.core.units import stated_zr
from openstl_llmdiff.radar.axes import image_grid, plain_grid
from openstl_llmdiff.radar.cf import CODED
from openstl_llmdiff.radar.coding import Coding
from openstl_llmdiff.radar.files import HDF5_MARK, RadarFile
from openstl_llmdiff.radar.formats.image import one_frame
from openstl_llmdiff.radar.frames import Radar
from openstl_llmdiff.radar.grid import Grid
from openstl_llmdiff.radar.reading import Reading, option
from openstl_llmdiff.radar.signature import SIGNATURE, is_forecast, refuse_own_forecast

_READ_BY_US = (
    *("odim_hdf5", "opera_hdf5", "dwd_hdf5", "mch_hdf5", "knmi_hdf5", "dwd_radolan"),
    *("fmi_pgm", "fmi_geotiff", "mch_gif", "mrms_grib", "bom_rf3"),
)
"""Our readers stand in for these importers, of which several misread dry pixels or the grid."""
_MRMS_CUTS = {"window_size", "extent"}
_UNITS_KM = {"m": 0.001, "km": 1.0}


def is_asked_for(file: RadarFile, head: bytes, reading: Reading) -> bool:
    """Whether the user names an importer, or options of one, that none of our readers stands in for."""
    wants_cut = head.startswith(b"GRIB") and _MRMS_CUTS & reading.importer_options.keys()
    if not wants_cut and (not reading.importer or reading.importer in _READ_BY_US):
        return False
    if head.startswith(HDF5_MARK):
        # A packed archive takes the place of the files for which a config names the importer.
        with file.hdf5() as root:
            return not ("codes" in root and CODED in root["codes"].attrs)
    return True


def open_file(file: RadarFile, reading: Reading, time: np.datetime64 | None = None) -> Radar:
    """The frame that the importer gives, at `time` or else at the time in the file's name."""
    if is_forecast(file.path):
        refuse_own_forecast(SIGNATURE, file)
    importer, options = reading.importer or "mrms_grib", dict(reading.importer_options)
    if importer == "mrms_grib":
        options.setdefault("window_size", 1)
    values, metadata = _import(file, importer, options)
    minutes = float(metadata.get("accutime") or 0) or None
    return one_frame(
        file,
        reading,
        _grid(values.shape, metadata, reading, file),
        partial(_read, file, importer, options),
        reading.units_of(file, metadata.get("unit"), minutes=minutes, zr=stated_zr(metadata)),
        Coding(),
        time,
    )


def _read(file: RadarFile, importer: str, options: dict[str, Any]) -> np.ndarray:
    return _import(file, importer, options)[0]


def _import(file: RadarFile, importer: str, options: dict[str, Any]) -> tuple[np.ndarray, dict[str, Any]]:
    if not find_spec("pysteps"):
        raise ConfigError(
            f"{file} is read by pysteps' importers, which are optional; "
            'install them with: pip install "openstl-llmdiff[pysteps]"'
        )
    with contextlib.redirect_stdout(io.StringIO()):  # pysteps announces its configuration file
        from pysteps.io import get_method
    try:
        function = get_method(importer, "importer")
    except ValueError as error:
        raise ConfigError(f"pysteps has no importer {importer!r}; correct {option('importer')}.") from error
    # The warnings are of the minimum of an empty frame.
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        path = file.path
        if file.compression and not options.get("gzipped"):
            path = Path(folder, file.path.stem)
            path.write_bytes(file.content())
        values, _, metadata = function(str(path), **options)
    return np.ma.filled(values, np.nan), metadata


def _grid(shape: tuple[int, int], metadata: dict[str, Any], reading: Reading, file: RadarFile) -> Grid:
    if "x1" not in metadata or not metadata.get("projection"):
        return plain_grid(shape, reading.pixel_km, file)
    left, right, bottom, top = (float(metadata[key]) for key in ("x1", "x2", "y1", "y2"))
    y_edges = (top, bottom) if metadata["yorigin"] == "upper" else (bottom, top)
    unit_km = _UNITS_KM.get(metadata.get("cartesian_unit", "m"))
    return image_grid(shape, metadata["projection"], (left, right), y_edges, reading.pixel_km, unit_km)
