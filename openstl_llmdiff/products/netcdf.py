"""The forecast's NetCDF file, written one lead time after another.

It is plain NetCDF-4 with shuffle and deflate. But HDF5 compresses on one thread with zlib, which would take
longer than the forecast. So netCDF4 only lays the file out, and ISA-L compresses the chunks on all cores.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Final

import h5py
import netCDF4
import numpy as np
import torch
import xarray as xr
from isal import isal_zlib

from openstl_llmdiff.core.files import claim_output
from openstl_llmdiff.products.drafts import Drafts
from openstl_llmdiff.products.forecast import Forecast, LeadTime
from openstl_llmdiff.products.layout import empty_dataset, fields_of
from openstl_llmdiff.products.request import Quantity
from openstl_llmdiff.products.stream import Receiver, Snapshot
from openstl_llmdiff.radar.signature import is_forecast

STEPS_PER_UNIT = 64
"""Members are 16-bit integers in steps of 1/64 mm/h or kg/m². A power of two unpacks without any rounding."""

MISSING_CODE, ZERO_CODE, HIGHEST_CODE = -32768, -32767, 32767
"""CF 1.8 packs into signed integers only, so an offset puts their negative half to use."""

HIGHEST_VALUE = (HIGHEST_CODE - ZERO_CODE) / STEPS_PER_UNIT
"""1,024 mm/h, which is 71 dBZ."""

DEFLATE_LEVEL: Final = 1


def round_as_stored(forecast: Forecast) -> Forecast:
    """The forecast with members rounded to what the file holds, so that all products agree with those."""

    def rounded(lead_time: LeadTime) -> LeadTime:
        for member in torch.from_numpy(lead_time.members):
            member.clamp_(0, HIGHEST_VALUE).mul_(STEPS_PER_UNIT).round_().mul_(1 / STEPS_PER_UNIT)
        return lead_time

    return replace(forecast, lead_times=map(rounded, forecast))


@contextmanager
def netcdf_writer(
    path: Path, drafts: Drafts, forecast: Forecast, quantities: Sequence[Quantity], with_members: bool
) -> Iterator[Receiver]:
    """Yield what writes each snapshot to a new file. Linear members must be as `round_as_stored` leaves them.

    Args:
        path: The file.
        drafts: Where it waits for the forecast's other files.
        forecast: It is not read here.
        quantities: As `Request.quantities` gives them.
        with_members: Whether the members are written beside their products.
    """
    claim_output(path, ".nc", is_forecast)
    dataset = empty_dataset(forecast, quantities, with_members)
    with ExitStack() as stack:
        draft = stack.enter_context(drafts.writing(path))
        _lay_out(draft, dataset, packed=quantities[0].name if quantities[0].is_linear else None)
        file = h5py.File(draft, "r+")
        stack.callback(_as_os_error()(file.close))
        pool = stack.enter_context(ThreadPoolExecutor(torch.get_num_threads()))

        @_as_os_error()
        def receive(snapshot: Snapshot) -> None:
            for name, values in fields_of(snapshot, forecast).items():
                if name not in dataset.data_vars:
                    continue
                variable = file[name]
                frames = values if values.ndim == 3 else values[None]
                for number, chunk in enumerate(pool.map(partial(_compress, dtype=variable.dtype), frames)):
                    corner = (number, snapshot.index, 0, 0)[-variable.ndim :]
                    variable.id.write_direct_chunk(corner, chunk)

        yield receive


@contextmanager
def new_netcdf(path: Path, sizes: Mapping[Any, int]) -> Iterator[netCDF4.Dataset]:
    """Yield a new file with these dimensions. If it cannot be written, that is an OSError."""
    with _as_os_error(), netCDF4.Dataset(path, "w") as file:
        for dim, size in sizes.items():
            file.createDimension(dim, size)
        yield file


@contextmanager
def _as_os_error() -> Iterator[None]:
    """netCDF4 and h5py report a full disk as a RuntimeError."""
    try:
        yield
    except RuntimeError as error:
        raise OSError(" ".join(str(error).split())) from error


def write_variable(file: netCDF4.Dataset, name: str, variable: xr.Variable) -> netCDF4.Variable:
    """Write a variable that has no missing values, such as a coordinate, in a type that CF allows."""
    encoded = xr.coders.CFDatetimeCoder().encode(variable)
    is_time_or_long = variable.dtype.kind == "M" or variable.dtype == np.int64
    dtype = np.dtype(np.float64) if is_time_or_long else variable.dtype.newbyteorder("=")
    dims = tuple(map(str, variable.dims))
    stored = file.createVariable(name, dtype, dims, zlib=variable.ndim > 1, complevel=DEFLATE_LEVEL)
    # Bounds have the units of their axis, and CF asks that they do not repeat them.
    stored.setncatts({} if name.endswith("_bounds") else encoded.attrs)
    stored[...] = encoded.values
    return stored


def _lay_out(path: Path, dataset: xr.Dataset, packed: str | None) -> None:
    """Write all but the values that change with time. The variable named `packed` is of integers."""
    bounds = [name for name in dataset.coords if str(name).endswith("_bounds")]
    with new_netcdf(path, dataset.sizes) as file:
        file.setncatts(dataset.attrs)
        for name in dataset.coords:
            write_variable(file, str(name), dataset[name].variable)
        for name, values in dataset.data_vars.items():
            if values.ndim == 2:
                stored = write_variable(file, str(name), values.variable)
            else:
                stored = _declare(file, str(name), values, is_packed=name == packed)
            # With `crs` among them, a variable that xarray takes out of the file keeps its projection.
            if auxiliary := [str(c) for c in values.coords if c not in (*values.dims, *bounds)]:
                stored.coordinates = " ".join(auxiliary)


def _declare(file: netCDF4.Dataset, name: str, values: xr.DataArray, is_packed: bool) -> netCDF4.Variable:
    """A variable whose chunks are single frames."""
    attributes = dict(values.attrs)
    dtype: Any = values.dtype
    fill_value: Any = np.nan if values.dtype.kind == "f" else None
    if is_packed:
        dtype, fill_value = np.int16, MISSING_CODE
        attributes["scale_factor"] = np.float32(1 / STEPS_PER_UNIT)
        attributes["add_offset"] = np.float32(-ZERO_CODE / STEPS_PER_UNIT)
    stored = file.createVariable(
        name,
        dtype,
        tuple(map(str, values.dims)),
        compression="zlib",
        complevel=DEFLATE_LEVEL,
        shuffle=is_packed,
        chunksizes=(1,) * (values.ndim - 2) + values.shape[-2:],
        fill_value=fill_value,
    )
    stored.setncatts(attributes)
    return stored


def _compress(frame: np.ndarray, dtype: np.dtype) -> bytes:
    """(H, W) -> a chunk as HDF5's filters would leave it."""
    if dtype != np.int16:
        return isal_zlib.compress(np.ascontiguousarray(frame, dtype), DEFLATE_LEVEL)
    scaled = frame * STEPS_PER_UNIT
    scaled += ZERO_CODE
    codes = np.fmax(scaled, MISSING_CODE, out=scaled).astype("<i2", order="C")  # fmax replaces NaN
    # The shuffle filter puts all low bytes before all high bytes.
    shuffled = np.empty((2, *codes.shape), np.uint8)
    np.copyto(shuffled[0], codes, casting="unsafe")
    np.copyto(shuffled[1], codes >> 8, casting="unsafe")
    return isal_zlib.compress(shuffled, DEFLATE_LEVEL)
