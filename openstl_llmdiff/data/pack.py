"""A radar archive packed into one NetCDF file, which is fast to train on."""

from pathlib import Path

import numpy as np

from openstl_llmdiff.core.files import writing
from openstl_llmdiff.products.netcdf import new_netcdf, write_variable
from openstl_llmdiff.radar.cf import CODED
from openstl_llmdiff.radar.conversion import Conversion
from openstl_llmdiff.radar.frames import Radar

CHUNK_SIDE = 128
"""A training crop of 64 pixels lies in at most four such chunks."""


def write_pack(radar: Radar, conversion: Conversion, path: Path) -> None:
    """Write every frame as codes on the model's grid, in compressed chunks.

    Args:
        radar: The archive.
        conversion: From its frames to the model's scale.
        path: Replaced only once the new file is complete.

    Raises:
        DataError: A frame cannot be read, or the file cannot be written.
    """
    grid = conversion.grid
    chunks = (1, *(min(side, CHUNK_SIDE) for side in grid.shape))
    coordinates = grid.coords.assign_coords(time=radar.times)
    sizes = {"time": len(radar.times), **dict(zip(grid.dims, grid.shape, strict=True))}
    with writing(path) as draft, new_netcdf(draft, sizes) as file:
        for name, variable in coordinates.variables.items():
            write_variable(file, str(name), variable)
        codes = file.createVariable(
            "codes", np.uint8, ("time", *grid.dims), zlib=True, complevel=1, chunksizes=chunks
        )
        codes.setncatts({CODED: conversion.scale.quantity, "pixel_km": grid.pixel_km, **grid.mapping})
        codes.coordinates = " ".join(str(name) for name in grid.coords.coords if name not in (*sizes, "crs"))
        for index, frame in enumerate(radar.frames):
            codes[index] = conversion.whole_codes(frame)
