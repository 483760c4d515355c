"""Zarr stores by the CF conventions."""

import warnings
from functools import partial
from pathlib import Path

import numpy as np

from openstl_llmdiff.radar.cf import Index, from_groups
from openstl_llmdiff.radar.files import RadarFile
from openstl_llmdiff.radar.frames import Radar
from openstl_llmdiff.radar.listing import is_store
from openstl_llmdiff.radar.reading import Reading
from openstl_llmdiff.radar.times import time_in_name


def recognises(file: RadarFile, head: bytes) -> bool:
    """By the metadata file in its folder."""
    return not head and is_store(file.path)


def open_file(file: RadarFile, reading: Reading) -> Radar:
    """The radar variable of any group."""
    import xarray as xr

    with warnings.catch_warnings(action="ignore"):  # of metadata that are not consolidated
        groups = xr.open_groups(file.path, engine="zarr", decode_cf=False, create_default_indexes=False)
    stamp = time_in_name(file.path, reading.time_format)
    return from_groups(groups, reading, file.name, stamp, partial(_fetch, file.path))


def _fetch(path: Path, name: str, index: Index) -> np.ndarray:
    import zarr

    return np.asarray(zarr.open_array(path / name.strip("/"), mode="r")[index])
