"""A radar archive packed into one NetCDF file, which is fast to train on."""

from pathlib import Path

import h5py
import numpy as np

from openstl_llmdiff.core.errors import ConfigError
from openstl_llmdiff.core.files import claim_output, refuse_inputs, writing
from openstl_llmdiff.core.settings import Settings
from openstl_llmdiff.data.archive import ArchiveDataset
from openstl_llmdiff.data.building import build_dataset
from openstl_llmdiff.products.netcdf import new_netcdf, write_variable
from openstl_llmdiff.radar.cf import CODED
from openstl_llmdiff.radar.conversion import Conversion
from openstl_llmdiff.radar.frames import Radar

CHUNK_SIDE = 128
"""A training crop of 64 pixels lies in at most four such chunks."""


def pack_archive(config: Settings, path: Path) -> int:
    """Pack the archive that a config trains on, with all of its splits.

    Args:
        config: Its training dataset is an `ArchiveDataset`.
        path: The NetCDF file to write. Only an earlier packed archive is replaced.

    Returns:
        The number of frames.

    Raises:
        InputError: The config has no such archive, or `path` cannot be used.
    """
    dataset = build_dataset(config, "train")
    if not isinstance(dataset, ArchiveDataset):
        raise ConfigError("The config does not train on an ArchiveDataset, so there is nothing to pack.")
    refuse_inputs([path], dataset.files)
    claim_output(path, ".nc", _is_pack)
    write_pack(dataset.radar, dataset.conversion, path)
    return len(dataset.radar.frames)


def _is_pack(path: Path) -> bool:
    with h5py.File(path) as file:
        return CODED in file["codes"].attrs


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
