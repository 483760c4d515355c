"""A cloud-optimised GeoTIFF for each product and valid time."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import rasterio
import rasterio.shutil
import torch
import xarray as xr
from mmengine.logging import print_log

from openstl_llmdiff.core.errors import ConfigError, DataError
from openstl_llmdiff.core.files import refuse_foreign
from openstl_llmdiff.core.text import counted
from openstl_llmdiff.products.drafts import Drafts
from openstl_llmdiff.products.forecast import Forecast
from openstl_llmdiff.products.geography import require_located
from openstl_llmdiff.products.request import Quantity
from openstl_llmdiff.products.stream import Receiver, Snapshot, example_members
from openstl_llmdiff.products.times import time_text
from openstl_llmdiff.radar.grid import Grid
from openstl_llmdiff.radar.projection import in_unit, unit_km_of
from openstl_llmdiff.radar.signature import SIGNATURE

COG_OPTIONS = {"driver": "COG", "compress": "zstd", "level": 1, "blocksize": 256, "resampling": "nearest"}
"""Deflate would take as long as the forecast. Cubic resampling, the default, would make negative rain."""

SMALLEST_OVERVIEW = 512
"""Overviews are halved until no side is longer, which is what validators of the format ask for."""

MISSING_FLAG = 255
"""The no-data value of `unseen`. That of the products is NaN."""


@contextmanager
def geotiff_writer(
    folder: Path, drafts: Drafts, forecast: Forecast, quantities: Sequence[Quantity]
) -> Iterator[Receiver]:
    """Yield what writes each snapshot's files among the `drafts`.

    Raises:
        InputError: The grid has no projection that GeoTIFF can hold, or a name is somebody else's file.
    """
    _check(folder, forecast)
    paths = [folder / name for quantity in quantities for name in _file_names(forecast, quantity)]
    for path in paths:
        refuse_foreign(path, _is_ours)

    def receive(snapshot: Snapshot) -> None:
        fields = dict(snapshot.products)
        if snapshot.quantity.period is None and forecast.flags_unseen:
            flags = np.where(forecast.no_coverage, np.uint8(MISSING_FLAG), snapshot.unseen)
            fields["unseen"] = xr.DataArray(flags, attrs={"long_name": "unseen air", "units": "1"})
        for name, field in fields.items():
            content = _encode(field, forecast, _tags(snapshot, forecast))
            with drafts.writing(folder / _file_name(name, snapshot.lead_minutes)) as draft:
                draft.write_bytes(content)

    yield receive
    # A run with a longer horizon or other products leaves names that would pass for this forecast's.
    if others := sorted(set(folder.glob("[!.]*_+*min.tif")).difference(paths)):
        others_text = f"{counted(len(others), 'GeoTIFF')} of another forecast, such as {others[0].name}"
        print_log(f"{folder} also holds {others_text}.", "current", logging.WARNING)


def _check(folder: Path, forecast: Forecast) -> None:
    require_located(forecast.grid, "GeoTIFFs")
    if forecast.grid.coords["crs"].attrs.get("grid_mapping_name") == "rotated_latitude_longitude":
        raise DataError(
            "The radar's grid has a rotated pole, which GeoTIFF cannot state; use the NetCDF file."
        )
    if folder.exists() and not folder.is_dir():
        raise ConfigError(f"{folder} is a file; name a folder for the GeoTIFFs.")


def _file_names(forecast: Forecast, quantity: Quantity) -> list[str]:
    products = list(quantity.summarise(example_members(forecast, quantity)))
    if quantity.period is None and forecast.flags_unseen:
        products.append("unseen")
    return [_file_name(product, minutes) for product in products for minutes in quantity.lead_minutes]


def _is_ours(path: Path) -> bool:
    with rasterio.open(path, driver="GTiff") as file:
        return file.tags().get("source") == SIGNATURE


def _file_name(product: str, minutes: float) -> str:
    whole, point, fraction = f"{minutes:g}".partition(".")
    return f"{product}_+{whole:0>3}{point}{fraction}min.tif"


def _tags(snapshot: Snapshot, forecast: Forecast) -> dict[str, str]:
    minutes, period = snapshot.lead_minutes, snapshot.quantity.period
    tags = {"source": SIGNATURE, **forecast.provenance.attributes(), "lead_minutes": f"{minutes:g}"}
    if forecast.issue_time is not None:
        tags["issue_time"] = time_text(forecast.issue_time, 0)
        tags["valid_time"] = time_text(forecast.issue_time, minutes)
        if period is not None:
            tags["period_start"] = time_text(forecast.issue_time, minutes - period)
    return tags


def _georeference(grid: Grid) -> dict[str, object]:
    """The CRS and the transform, in metres if projected: rasterio prints errors at GeoTIFFs in km."""
    assert grid.crs is not None and grid.transform is not None
    crs, metres = grid.crs, 1.0
    if unit_km := unit_km_of(crs):
        crs, metres = in_unit(crs, 1e-3), unit_km * 1000
    return {"crs": crs.to_wkt(), "transform": rasterio.Affine(*(metres * term for term in grid.transform))}


def _encode(field: xr.DataArray, forecast: Forecast, tags: dict[str, str]) -> bytes:
    """A file's bytes for (H, W), or for (K, H, W) with a band for each threshold or quantile."""
    grid = forecast.grid
    bands = field.values.reshape(-1, *grid.shape)
    descriptions = [field.attrs["long_name"]]
    if field.ndim == 3:
        axis = field[field.dims[0]]
        units = "" if axis.attrs["units"] == "1" else f" {axis.attrs['units']}"
        descriptions = [f"{axis.name} {value:g}{units}" for value in axis.values]
    profile = {
        "driver": "MEM",
        "count": len(bands),
        "height": grid.shape[0],
        "width": grid.shape[1],
        "dtype": bands.dtype,
        "nodata": np.nan if bands.dtype.kind == "f" else MISSING_FLAG,
        **_georeference(grid),
    }
    overviews = max(0, math.ceil(math.log2(max(grid.shape) / SMALLEST_OVERVIEW)))
    # In memory, GDAL can leave no side file, and a full disk is reported as for any other output.
    with rasterio.open("", "w", **profile) as image, rasterio.MemoryFile() as file:
        image.write(bands)
        image.descriptions = descriptions
        image.units = [field.attrs["units"]] * len(bands)
        image.update_tags(**tags, long_name=field.attrs["long_name"], units=field.attrs["units"])
        # GDAL would otherwise compress the overviews twice.
        with rasterio.Env(COG_TMP_COMPRESSION="NONE"):
            rasterio.shutil.copy(
                image, file.name, overview_count=overviews, num_threads=torch.get_num_threads(), **COG_OPTIONS
            )
        return file.read()
