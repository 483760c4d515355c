"""NetCDF files that we write: forecasts, and archives packed for training."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from openstl_llmdiff.core.errors import DataError
from openstl_llmdiff.core.files import replacing
from openstl_llmdiff.radar.cf import CODED
from openstl_llmdiff.radar.conversion import Conversion
from openstl_llmdiff.radar.frames import Radar

if TYPE_CHECKING:
    import xarray as xr

CHUNK_SIDE = 128


def write_product(product: xr.Dataset, path: Path) -> None:
    with _draft(path) as draft:
        _write(product, draft)


def write_pack(radar: Radar, conversion: Conversion, path: Path) -> None:
    """Every frame as codes on the model's grid, in compressed chunks of which a crop needs only a few."""
    import netCDF4

    grid = conversion.grid
    chunks = (1, *(min(side, CHUNK_SIDE) for side in grid.shape))
    with _draft(path) as draft:
        _write(grid.coords.assign_coords(time=radar.times), draft)
        with netCDF4.Dataset(draft, "a") as file:
            for dim, length in zip(grid.dims, grid.shape, strict=True):
                if dim not in file.dimensions:
                    file.createDimension(dim, length)
            codes = file.createVariable(
                "codes", np.uint8, ("time", *grid.dims), zlib=True, complevel=1, chunksizes=chunks
            )
            codes.setncatts({CODED: conversion.scale.quantity, "pixel_km": grid.pixel_km, **grid.mapping})
            for index, frame in enumerate(radar.frames):
                codes[index] = conversion.whole_codes(frame)


def _write(dataset: xr.Dataset, path: Path) -> None:
    # In CF the projection is a variable of its own, and a coordinate has no fill value and is not int64.
    dataset = (dataset.reset_coords("crs") if "crs" in dataset.coords else dataset).copy()
    for name, variable in dataset.variables.items():
        if name in dataset.coords:
            variable.encoding |= {"_FillValue": None} | (
                {"dtype": "f8"} if variable.dtype == np.int64 else {}
            )
        elif variable.ndim >= 2:
            chunks = (1,) * (variable.ndim - 2) + variable.shape[-2:]
            variable.encoding |= {"zlib": True, "complevel": 1, "chunksizes": chunks}
    dataset.to_netcdf(path, engine="netcdf4")


@contextmanager
def _draft(path: Path) -> Iterator[Path]:
    try:
        with replacing(path) as draft:
            yield draft
    except (OSError, RuntimeError) as error:
        raise DataError(
            f"{path} cannot be written ({error}); free some space, or choose another place."
        ) from error
