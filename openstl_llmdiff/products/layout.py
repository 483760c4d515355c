"""A forecast and its products as one Dataset on the input's coordinates, by the CF conventions."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

import numpy as np
import xarray as xr

from openstl_llmdiff.products.forecast import Forecast
from openstl_llmdiff.products.request import Quantity, Request
from openstl_llmdiff.products.stream import Snapshot, example_members, stream_products
from openstl_llmdiff.radar.signature import SIGNATURE


def to_dataset(forecast: Forecast, **products: Any) -> xr.Dataset:
    """Compute a forecast, and hold all of it in memory with the variables of `forecast.nc`.

    Args:
        forecast: It is read to its end.
        **products: The attributes of `Request`, such as `accumulate=[60]` or `members=False`.

    Returns:
        The members, their products and the flags, with y and x in the input's direction.

    Raises:
        ConfigError: The forecast cannot give a product that is asked for.
    """
    request = Request(**products)
    quantities = request.quantities(forecast)
    dataset = empty_dataset(forecast, quantities, request.members)
    for variable in dataset.data_vars.values():
        variable.values = variable.values.copy()

    def receive(snapshot: Snapshot) -> None:
        for name, values in fields_of(snapshot, forecast).items():
            if name in dataset.data_vars:
                dataset[name].values[..., snapshot.index, :, :] = values

    stream_products(forecast, quantities, receive)
    return dataset


def members_array(forecast: Forecast) -> xr.DataArray:
    """Compute a forecast, and return its members (member, time, y, x) as `to_dataset` has them."""
    (quantity,) = quantities = Request().quantities(forecast)
    members = empty_dataset(forecast, quantities, with_members=True)[quantity.name]
    values = np.empty(members.shape, dtype=np.float32)
    for index, lead_time in enumerate(forecast):
        values[:, index] = quantity.from_linear(as_stored(lead_time.members, forecast))
    return members.copy(deep=False, data=values)


def empty_dataset(forecast: Forecast, quantities: Sequence[Quantity], with_members: bool) -> xr.Dataset:
    """The Dataset before any lead time is known. What is still to come is read-only, and takes no memory."""
    grid = forecast.grid
    coordinates: dict[Any, Any] = dict(grid.coords.isel(grid.turn, missing_dims="ignore").variables)
    variables = {}

    def declare(name: str, example: xr.DataArray, quantity: Quantity) -> None:
        dims = (*example.dims[:-2], quantity.axis.dim, *grid.dims)
        shape = (*example.shape[:-2], len(quantity.lead_minutes), *grid.shape)
        placeholder = np.broadcast_to(np.zeros((), example.dtype), shape)
        variables[name] = xr.Variable(dims, placeholder, example.attrs | grid.mapping)
        coordinates.update(example.coords.variables)

    for quantity in quantities:
        members = example_members(forecast, quantity)
        if with_members and quantity.period is None:
            numbers = np.arange(forecast.member_count, dtype=np.int32)
            coordinates["member"] = ("member", numbers, {"standard_name": "realization", "units": "1"})
            # They say what made them even when they are taken out of the Dataset.
            declare(quantity.name, members.assign_attrs(forecast.provenance.attributes()), quantity)
        for name, product in quantity.summarise(members).items():
            declare(name, product, quantity)
        coordinates.update(quantity.axis.coordinates | quantity.axis.bounds)

    if forecast.flags_unseen:
        unseen = _flag_attributes("the air comes from where no radar looked", "seen unseen")
        declare("unseen", xr.DataArray(np.zeros((1, 1), np.int8), attrs=unseen), quantities[0])
    variables["no_coverage"] = xr.Variable(
        grid.dims,
        as_stored(forecast.no_coverage, forecast).astype(np.int8),
        _flag_attributes("no radar coverage, and so no forecast", "covered no_coverage") | grid.mapping,
    )
    dataset = xr.Dataset(variables, coordinates, _global_attributes(forecast)).copy()
    for quantity in quantities:
        for name in quantity.axis.bounds:
            dataset[quantity.axis.dim].attrs["bounds"] = name
    if grid.mapping:
        dataset["crs"].attrs.setdefault("long_name", "map projection")
    if grid.mapping and "azimuth_of_central_line" in dataset["crs"].attrs:
        # That is CF's name, but IOOS's checker demands this one. CF allows further attributes.
        dataset["crs"].attrs["azimuth"] = dataset["crs"].attrs["azimuth_of_central_line"]
    return dataset


def fields_of(snapshot: Snapshot, forecast: Forecast) -> dict[str, np.ndarray]:
    """What a snapshot adds to each variable, (..., H, W) in the input's direction."""
    fields = {name: product.values for name, product in snapshot.products.items()}
    if snapshot.quantity.period is None:
        fields[snapshot.quantity.name] = snapshot.members.values
        fields["unseen"] = snapshot.unseen.astype(np.int8)
    return {name: as_stored(values, forecast) for name, values in fields.items()}


def as_stored(north_up: np.ndarray, forecast: Forecast) -> np.ndarray:
    """A view of (..., H, W) with rows and columns in the input's direction."""
    rows, columns = forecast.grid.turn.values()
    return north_up[..., rows, columns]


def _flag_attributes(long_name: str, meanings: str) -> dict[str, Any]:
    return {"long_name": long_name, "flag_values": np.arange(2, dtype=np.int8), "flag_meanings": meanings}


def _global_attributes(forecast: Forecast) -> dict[str, str]:
    provenance = forecast.provenance
    return {
        "Conventions": "CF-1.8",
        "title": "Radar nowcast",
        "source": SIGNATURE,
        "history": f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ} forecast from {provenance.summary or 'radar'}",
        **provenance.attributes(),
    }
