"""The tables and files of a forecast, any number of them in one pass over its lead times."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
import xarray as xr
from mmengine.logging import print_log
from tqdm import tqdm

from openstl_llmdiff.core.errors import ConfigError
from openstl_llmdiff.products.animation import gif_writer
from openstl_llmdiff.products.drafts import Drafts
from openstl_llmdiff.products.forecast import Forecast
from openstl_llmdiff.products.from_xarray import Ensemble, as_forecast
from openstl_llmdiff.products.netcdf import netcdf_writer, round_as_stored
from openstl_llmdiff.products.request import Quantity, Request
from openstl_llmdiff.products.stream import Receiver, Snapshot, stream_products

if TYPE_CHECKING:
    from openstl_llmdiff.products.places import Places
    from openstl_llmdiff.products.series import Series

File = str | Path

MOST_NAMES_LOGGED = 20


def write_forecast(
    ensemble: Ensemble,
    out: File | None = None,
    *,
    gif: File | None = None,
    geotiff: File | None = None,
    map: File | None = None,
    series: File | None = None,
    places: File | Places | None = None,
    observed: xr.DataArray | None = None,
    **products: Any,
) -> None:
    """Write a forecast's files as `llmdiff predict` does, holding one lead time in memory at a time.

    No file is replaced until all are complete, and then only if it is an earlier one of ours.

    Args:
        ensemble: Any members (member, time, y, x) with `units`, a Dataset that holds them, or a `Forecast`.
        out: The NetCDF file.
        gif: An animation of one member beside the mean.
        geotiff: A folder, for a file of each product and valid time.
        map: An HTML file that needs no network.
        series: A CSV file of the forecast at `places`.
        places: For the series and the map: a CSV or GeoJSON file, or shapely geometries by name.
        observed: Radar (time, y, x) on the grid of an xarray, for the animation and the map.
        **products: `quantity`, `thresholds`, `quantiles`, `accumulate`, `accumulation_thresholds` and
            `members`, as the command's options.

    Raises:
        InputError: A product cannot be given, or a file cannot be written.
    """
    if series is not None and places is None:
        raise ConfigError("--series needs places; add --places FILE.csv or FILE.geojson.")
    if places is not None and series is None and map is None:
        raise ConfigError("--places is for a series or a map; add --series FILE.csv or --map FILE.html.")
    forecast, request = as_forecast(ensemble, observed), Request(**products)
    quantities = request.quantities(forecast)
    if out is not None and quantities[0].is_linear:
        forecast = round_as_stored(forecast)

    # A writer's libraries are imported only if its file is wanted.
    at_places = None if places is None else _series_at(forecast, places)
    drafts = Drafts()
    writers: list[AbstractContextManager[Receiver]] = []
    if at_places is not None:
        table = nullcontext(at_places.add) if series is None else at_places.writer(_path(series), drafts)
        writers.append(table)
    if gif is not None:
        writers.append(gif_writer(_path(gif), drafts, forecast, quantities[0]))
    if map is not None:
        from openstl_llmdiff.products.map.page import map_writer

        writers.append(map_writer(_path(map), drafts, forecast, quantities, at_places))
    if geotiff is not None:
        from openstl_llmdiff.products.geotiff import geotiff_writer

        writers.append(geotiff_writer(_path(geotiff), drafts, forecast, quantities))
    if out is not None:
        writers.append(netcdf_writer(_path(out), drafts, forecast, quantities, request.members))
    with drafts:
        _run(forecast, quantities, writers)
    if at_places is not None:
        _name_uncovered(at_places)


def write_map(ensemble: Ensemble, path: File, **options: Any) -> None:
    """Write the map of any ensemble: one HTML file that needs no network.

    Its layers take at most 8 MB. Those that would not fit are coarsened to the highest value of each block,
    and the pointer's readout says so. It plays in a browser, but not in a mail program's preview.

    Args:
        ensemble: As for `write_forecast`.
        path: The .html file.
        **options: `observed`, `places` and the products, as for `write_forecast`.
    """
    write_forecast(ensemble, map=path, **options)


def write_geotiffs(ensemble: Ensemble, folder: File, **products: Any) -> None:
    """Write a cloud-optimised GeoTIFF for each product and valid time of any ensemble.

    A file has a band for each threshold or quantile. The compression is Zstandard, and axes in km become
    metres. GeoTIFF cannot state a rotated pole.

    Args:
        ensemble: As for `write_forecast`, with a projection.
        folder: It is made if need be, and its other files are left alone.
        **products: As for `write_forecast`.
    """
    write_forecast(ensemble, geotiff=folder, **products)


def place_series(ensemble: Ensemble, places: File | Places, **products: Any) -> pd.DataFrame:
    """The forecast of any ensemble at points and over areas.

    A point takes its pixel. An area takes each member's mean, weighted by ground area, and its edges take the
    short way, over the date line too. Only our Dataset knows where the air is unseen, so for other ensembles
    that column is empty.

    Args:
        ensemble: As for `write_forecast`, with a projection.
        places: A CSV or GeoJSON file, or shapely geometries in longitude and latitude by name.
        **products: As for `write_forecast`.

    Returns:
        A row for each place, variable and valid time, with the columns of `--series`. Times are in UTC.

    Raises:
        InputError: The places cannot be read, or the grid has no projection.
    """
    forecast = as_forecast(ensemble)
    series = _series_at(forecast, places)
    stream_products(forecast, Request(**products).quantities(forecast), series.add)
    _name_uncovered(series)
    return series.table()


def _path(file: File) -> Path:
    return Path(file).expanduser()


def _series_at(forecast: Forecast, places: File | Places) -> Series:
    from openstl_llmdiff.products.places import as_places
    from openstl_llmdiff.products.series import Series

    return Series(forecast, as_places(places))


def _run(
    forecast: Forecast, quantities: Sequence[Quantity], writers: Sequence[AbstractContextManager[Receiver]]
) -> None:
    """Open the writers, which refuse what they cannot write, and only then compute the forecast."""
    with ExitStack() as stack:
        receivers = [stack.enter_context(writer) for writer in writers]
        on_terminal_only = None
        bar = tqdm(desc="Forecast", total=len(forecast.lead_minutes), disable=on_terminal_only, leave=False)
        stack.enter_context(bar)
        # The writers work side by side, but not beside the model: that would hold a second lead time.
        pool = stack.enter_context(ThreadPoolExecutor(max(1, len(receivers))))

        def receive(snapshot: Snapshot) -> None:
            for task in [pool.submit(receiver, snapshot) for receiver in receivers]:
                task.result()
            if snapshot.quantity.period is None:
                bar.update()

        stream_products(forecast, quantities, receive)


def _name_uncovered(series: Series) -> None:
    if names := series.uncovered():
        listed = ", ".join(names[:MOST_NAMES_LOGGED])
        if len(names) > MOST_NAMES_LOGGED:
            listed += f" and {len(names) - MOST_NAMES_LOGGED} more"
        warning = f"Outside radar coverage, and so without values: {listed}."
        if swapped := series.footprints.seemingly_swapped:
            warning += f" {swapped[0]} would lie on the grid with its longitude and latitude swapped."
        print_log(warning, "current", logging.WARNING)
