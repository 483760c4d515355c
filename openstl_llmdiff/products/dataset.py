"""A forecast in physical units on the input's coordinates, laid out by the CF conventions."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from openstl_llmdiff.core.encoding import MISSING, VIL_CURVE
from openstl_llmdiff.core.errors import ConfigError
from openstl_llmdiff.core.scale import Scale
from openstl_llmdiff.core.units import QUANTITIES, Units
from openstl_llmdiff.radar.cf import from_dataset
from openstl_llmdiff.radar.frames import join, readable
from openstl_llmdiff.radar.latest import Observation, observe
from openstl_llmdiff.radar.reading import Reading
from openstl_llmdiff.radar.signature import SIGNATURE
from openstl_llmdiff.radar.times import after, show

if TYPE_CHECKING:
    import xarray as xr

Forecaster = Callable[[NDArray[np.floating]], NDArray[np.float32]]
"""Observed codes (T, H, W) -> forecast codes (members, leads, H, W), in an array that we may overwrite."""


def is_xarray(value: object) -> bool:
    xarray = sys.modules.get("xarray")
    return xarray is not None and isinstance(value, xarray.DataArray | xarray.Dataset)


def forecast_xarray(frames: Any, scale: Scale, observed: int, forecaster: Forecaster) -> Any:
    """A Dataset gives what `llmdiff predict` writes, and a DataArray gives the members alone."""
    import xarray as xr

    is_array = isinstance(frames, xr.DataArray)
    with readable("The input"):
        dataset = frames.to_dataset(name=frames.name or "radar") if is_array else frames
        zoned = {name: index for name, index in dataset.indexes.items() if getattr(index, "tz", None)}
        in_utc = {name: (dataset[name].dims, index.tz_convert(None)) for name, index in zoned.items()}
        dataset = xr.decode_cf(dataset.assign_coords(in_utc))
    radar = join([from_dataset(dataset, Reading(), "the input")], "The input")
    product = make_product(observe(radar, scale, observed), forecaster)
    return product[scale.quantity] if is_array else product


def linear_members(observation: Observation, forecaster: Forecaster) -> NDArray[np.float32]:
    """(members, leads, H, W) in mm/h or kg/m², with NaN where no radar looked."""
    members, uncovered = forecaster(observation.codes), observation.uncovered
    for index in np.ndindex(members.shape[:2]):
        members[index] = np.where(uncovered, np.nan, VIL_CURVE.decode(members[index]))
    return members


def output_units(observation: Observation, quantity: str | None) -> Units:
    """Those of `quantity`, or of the model. dBZ goes out by the Z-R relation that it came in by."""
    scale = observation.conversion.scale
    units = Units(quantity or scale.quantity, minutes=scale.minutes, zr=observation.conversion.units.zr)
    if not units.converts_to(scale.quantity):
        raise ConfigError(
            f"The model's {Units(scale.quantity)} cannot be converted to {quantity}; choose another."
        )
    return units


def make_product(
    observation: Observation,
    forecaster: Forecaster,
    quantity: str | None = None,
    thresholds: Sequence[float] | None = None,
) -> xr.Dataset:
    """The members, their mean, and the share of them at or above `thresholds`, in the units of `quantity`."""
    import xarray as xr

    units, grid = output_units(observation, quantity), observation.conversion.grid
    kind = QUANTITIES[units.quantity]
    levels = _levels(units, thresholds)
    members, uncovered = linear_members(observation, forecaster), observation.uncovered
    mean: NDArray[np.float32] = np.empty(members.shape[1:], dtype=np.float32)
    shares: NDArray[np.float32] = np.empty((len(levels), *mean.shape), dtype=np.float32)
    for lead in range(len(mean)):
        mean[lead] = units.from_linear(members[:, lead].mean(axis=0))
        for member in range(len(members)):
            members[member, lead] = units.from_linear(members[member, lead])
        for index, level in enumerate(levels):
            shares[index, lead] = np.where(
                uncovered, np.nan, (members[:, lead] >= level).mean(axis=0, dtype=np.float32)
            )

    physical = {
        "units": kind.cf_units,
        **({"standard_name": kind.standard_name} if kind.standard_name else {}),
    }
    field = ("time", *grid.dims)
    title = str(units)
    flags = {"flag_values": np.arange(2, dtype=np.int8), "flag_meanings": "covered no_coverage"}
    variables: dict[str, tuple] = {
        units.quantity: (("member", *field), members, {**physical, "long_name": title}),
        f"{units.quantity}_mean": (
            field,
            mean,
            {"units": kind.cf_units, "long_name": f"ensemble mean of {title}"},
        ),
        "exceedance_probability": (
            ("threshold", *field),
            shares,
            {"units": "1", "long_name": "share of members at or above the threshold"},
        ),
        "no_coverage": (
            grid.dims,
            uncovered.astype(np.int8),
            {"long_name": "missing in an input frame", **flags},
        ),
    }
    coords = {
        "member": (
            "member",
            np.arange(len(members), dtype=np.int32),
            {"standard_name": "realization", "units": "1"},
        ),
        "threshold": ("threshold", levels, {"units": kind.cf_units, "long_name": f"threshold of {title}"}),
    }
    product = xr.Dataset(
        {
            name: (dims, values, {**attrs, **grid.mapping})
            for name, (dims, values, attrs) in variables.items()
        },
        {**coords, **grid.coords.variables},
        {
            "Conventions": "CF-1.8",
            "title": "Radar nowcast",
            "source": SIGNATURE,
            "history": f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ} forecast from {observation.summary}",
        },
    )
    if grid.mapping and (azimuth := product.crs.attrs.get("azimuth_of_central_line")) is not None:
        # That is CF's name, but IOOS's checker demands this one. CF allows further attributes.
        product = product.assign_coords(crs=product.crs.assign_attrs(azimuth=azimuth))
    return _with_times(product.isel(grid.turn), observation)


def _levels(units: Units, thresholds: Sequence[float] | None) -> NDArray[np.float64]:
    low, high = units.from_linear(VIL_CURVE.decode(np.array([0.0, MISSING])))
    if thresholds is None:
        return np.array(
            [level for level in QUANTITIES[units.quantity].thresholds if level <= high], dtype=float
        )
    for level in thresholds:
        if not low < level <= high:
            raise ConfigError(
                f"The threshold {level:g} is outside the model's range for {units}; "
                f"choose one above {low:g} and up to {high:.3g}."
            )
    return np.unique(np.array(thresholds, dtype=float))


def _with_times(product: xr.Dataset, observation: Observation) -> xr.Dataset:
    """Add lead, valid and issue times. Frames without a date give lead times alone."""
    minutes = np.arange(1, product.sizes["time"] + 1) * observation.conversion.scale.minutes
    period = {"standard_name": "forecast_period", "units": "minutes"}
    product = product.assign_coords(forecast_period=("time", minutes, period))
    if (issued := observation.time) is None:
        return product.swap_dims(time="forecast_period")
    product = product.assign_coords(
        time=(
            "time",
            after(issued, minutes).astype("datetime64[ns]"),
            {"standard_name": "time", "axis": "T"},
        ),
        forecast_reference_time=(
            (),
            issued.astype("datetime64[ns]"),
            {"standard_name": "forecast_reference_time"},
        ),
    )
    for name in "time", "forecast_reference_time":
        product[name].encoding = {
            "units": f"seconds since {show(issued)}",
            "calendar": "standard",
            "dtype": "f8",
        }
    return product


def write_product(product: xr.Dataset, path: Any) -> None:
    from openstl_llmdiff.core.files import writing

    with writing(path) as draft:
        _write(product, draft)


def _write(dataset: xr.Dataset, path: Any) -> None:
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
