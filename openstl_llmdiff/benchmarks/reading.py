"""Part of the data benchmark: the frames of one forecast from a service's files, beside pysteps."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import torch

from openstl_llmdiff.benchmarks import radar_files
from openstl_llmdiff.benchmarks.contest import contest, require_close, storms
from openstl_llmdiff.benchmarks.report import OURS, Options, Result
from openstl_llmdiff.core.encoding import VIL_CURVE
from openstl_llmdiff.core.shape import Shape
from openstl_llmdiff.methods.pysteps import import_pysteps
from openstl_llmdiff.methods.rain.method import RainNowcast
from openstl_llmdiff.radar.feed import observe_files

FRAMES = 7
_TILE = 256
"""Storms are simulated at this size, and repeated over the grid."""


@dataclass(frozen=True)
class Product:
    """A service's product.

    Attributes:
        shape: Its grid.
        write: Writes a frame of mm/h, at a time, to a path.
        importer: pysteps' name for its importer.
        arguments: What that importer must be told.
    """

    shape: tuple[int, int]
    write: Callable[[Path, np.ndarray, datetime], object]
    importer: str
    arguments: dict[str, Any] = field(default_factory=dict)


def _steps(values: np.ndarray, step: float, dtype: str = "u2") -> np.ndarray:
    return np.rint(values / step).astype(dtype)


def _half_dbz(rain: np.ndarray) -> np.ndarray:
    return _steps(10 * np.log10(200 * rain.clip(min=1e-4) ** 1.6).clip(min=-3.2) + 32, 0.5, "u1")


def _write_odim(path: Path, rain: np.ndarray, time: datetime) -> None:
    radar_files.write_hdf5(path, radar_files.odim_groups(_steps(rain, 0.01), time))


def _write_knmi(path: Path, rain: np.ndarray, time: datetime) -> None:
    radar_files.write_hdf5(path, radar_files.knmi_groups(_steps(rain, 0.12), time))


PRODUCTS = {
    "ODIM-HDF5": Product((2200, 1900), _write_odim, "odim_hdf5"),
    "KNMI-HDF5": Product((765, 700), _write_knmi, "knmi_hdf5"),
    # Not gzipped, as pysteps cannot read that under Pillow 13.1.
    "FMI-PGM": Product(
        (1226, 760),
        lambda path, rain, time: path.write_bytes(radar_files.fmi_pgm(_half_dbz(rain), time)),
        "fmi_pgm",
    ),
    "RADOLAN": Product(
        (900, 900),
        lambda path, rain, time: path.write_bytes(radar_files.radolan(_steps(rain, 0.12), time)),
        "dwd_radolan",
        {"product_name": "RY"},
    ),
    "MRMS-GRIB2": Product(
        (1750, 3500),
        lambda path, rain, time: path.write_bytes(radar_files.mrms_grib(rain, time)),
        "mrms_grib",
        {"window_size": 1},
    ),
    "MeteoSwiss-GIF": Product(
        (640, 710),
        lambda path, rain, time: path.write_bytes(radar_files.meteoswiss_gif(_half_dbz(rain), time)),
        "mch_gif",
        {"product": "AQC", "unit": "mm", "accutime": 5},
    ),
    "BoM-NetCDF": Product(
        (512, 512), lambda path, rain, time: radar_files.write_bom(path, _steps(rain, 0.6), time), "bom_rf3"
    ),
}


def compare_reading(case: str, folder: Path, options: Options) -> list[Result]:
    """Time the way from a folder of one of `PRODUCTS` to a stack of frames in mm/h."""
    pysteps = import_pysteps()
    product = PRODUCTS[case]
    paths = _write_frames(product, folder)
    importer = pysteps.io.get_method(product.importer, "importer")

    needs = RainNowcast().needs

    def read_ours() -> np.ndarray:
        return observe_files(folder, needs).frames

    def read_theirs() -> np.ndarray:
        frames, _, metadata = zip(*(importer(str(path), **product.arguments) for path in paths), strict=True)
        if product.importer == "dwd_radolan":
            # This importer gives no units, puts the south first, and takes 0.01 mm off every pixel.
            return (np.stack(frames)[:, ::-1] + 0.01) * 12
        return pysteps.utils.to_rainrate(np.stack(frames), metadata[-1])[0]

    ours, theirs = (torch.from_numpy(np.array(read())) for read in (read_ours, read_theirs))
    require_close(ours, theirs, 1e-3, "Our rain")
    return contest(f"{FRAMES} frames", case, {OURS: read_ours, "pysteps": read_theirs}, options)


def _write_frames(product: Product, folder: Path) -> list[Path]:
    height, width = product.shape
    [codes] = storms(1, FRAMES, Shape(1, 1, _TILE, _TILE)).numpy()
    paths = []
    for index, tile in enumerate(VIL_CURVE.decode(codes.astype(np.float32))):
        rain = np.pad(tile, ((0, height - _TILE), (0, width - _TILE)), mode="symmetric")
        time = datetime(2024, 6, 1, 12) + index * radar_files.PERIOD
        paths.append(folder / f"radar_{time:%Y%m%d%H%M}")
        product.write(paths[-1], rain, time)
    return paths
