"""Any ensemble in an xarray as a `Forecast`, so that it gets the products and files that ours get."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import xarray as xr

from openstl_llmdiff.core.errors import DataError
from openstl_llmdiff.core.units import ROUNDING, Units, parse_units, stated_zr
from openstl_llmdiff.products.ensemble import with_member_axis
from openstl_llmdiff.products.forecast import Forecast, LeadTime, Provenance
from openstl_llmdiff.products.times import lead_minutes_of
from openstl_llmdiff.radar.arrays import from_xarray
from openstl_llmdiff.radar.grid import Grid
from openstl_llmdiff.radar.reading import Reading
from openstl_llmdiff.radar.times import MINUTE

Ensemble = Forecast | xr.DataArray | xr.Dataset

OBSERVED_MINUTES = 60
"""How far back the observed frames are kept."""

PYSTEPS_TRANSFORMS = ("dB", "BoxCox", "log", "NQT", "sqrt")
"""pysteps' metadata keeps the unit mm/h for values that have one of these."""


def as_forecast(ensemble: Ensemble, observed: xr.DataArray | None = None) -> Forecast:
    """A forecast that reads an xarray one lead time after another.

    Args:
        ensemble: Members (member, time, y, x) with `units`, or a Dataset that holds them, as `forecast.nc`
            does. Lead times are found as by `accumulate`. A `Forecast` is returned as it is.
        observed: Radar (time, y, x) with `units` on the same grid. Its last frames before the forecast are
            shown in pictures.

    Raises:
        DataError: The members, their units, their times or their grid cannot be told.
    """
    if isinstance(ensemble, Forecast):
        return ensemble
    members = variable_of(ensemble)
    if "member" not in members.dims or members.ndim != 4:
        raise DataError(f"The ensemble has the axes {members.dims}; give (member, time, y, x).")
    time_dim, lead_minutes, issue_time = lead_minutes_of(members)
    units = units_of(members, lead_minutes[0])
    grid = _grid_of(members.isel({"member": 0, time_dim: 0}, drop=True))
    has_flag = isinstance(ensemble, xr.Dataset) and "unseen" in ensemble
    unseen = ensemble["unseen"] if has_flag else None

    def lead_time(index: int) -> LeadTime:
        linear = _linear(members.isel({time_dim: index}), units, grid)
        if unseen is None:
            return LeadTime(linear, np.zeros(grid.shape, dtype=bool))
        return LeadTime(linear, _north_up(unseen.isel({time_dim: index}), grid) > 0)

    frames, ages = _last_frames(observed, members, issue_time, grid, lead_minutes[0])
    return Forecast(
        grid=grid,
        issue_time=issue_time,
        lead_minutes=tuple(lead_minutes),
        member_count=members.sizes["member"],
        units=Units(units.quantity, minutes=lead_minutes[0], zr=units.zr),
        no_coverage=np.logical_and.reduce(np.isnan(lead_time(0).members)),
        observed=frames,
        observed_ages=ages,
        provenance=Provenance.from_attributes(members.attrs),
        lead_times=map(lead_time, range(len(lead_minutes))),
        flags_unseen=has_flag,
    )


def variable_of(forecast: xr.DataArray | xr.Dataset) -> xr.DataArray:
    """A DataArray, or a Dataset's members with its projection and attributes. Their axis is `member`.

    Raises:
        DataError: It is no xarray, or a Dataset with no members or with several kinds.
    """
    if not isinstance(forecast, xr.DataArray | xr.Dataset):
        raise DataError("The ensemble is not an xarray; give it as a DataArray (member, time, y, x).")
    forecast = with_member_axis(forecast)
    if isinstance(forecast, xr.DataArray):
        return forecast
    found = [array for array in forecast.data_vars.values() if "member" in array.dims and array.ndim == 4]
    if len(found) != 1:
        raise DataError(f"The Dataset has {len(found)} variables (member, time, y, x); give one such.")
    # pysteps states the Earth's shape only in a global attribute.
    members = found[0].assign_attrs({**forecast.attrs, **found[0].attrs})
    mapping = members.attrs.get("grid_mapping")
    return members.assign_coords({mapping: forecast[mapping]}) if mapping in forecast.data_vars else members


def units_of(values: xr.DataArray, step: float, default: str | None = None) -> Units:
    """The units that CF's or pysteps' attributes state.

    Args:
        values: Radar or members.
        step: The minutes that an accumulation sums.
        default: The units of values that state none.

    Raises:
        DataError: They are not radar's, or pysteps has transformed the values.
    """
    name, attributes = values.name or "the array", values.attrs
    stated = attributes.get("units", attributes.get("unit", default))
    units = parse_units(str(stated), f"{values.name} {attributes.get('long_name')}")
    if units is None:
        raise DataError(f"The units of {name} are {stated!r}; set its attribute `units`, such as to mm/h.")
    if str(attributes.get("transform")) in PYSTEPS_TRANSFORMS and units.quantity != "reflectivity":
        raise DataError(
            f"The values of {name} have pysteps' {attributes['transform']} transform; "
            "undo it, as pysteps.utils.to_rainrate does."
        )
    return replace(units, minutes=step, zr=stated_zr(attributes))


def to_linear(values: np.ndarray, units: Units) -> np.ndarray:
    """A contiguous float32 copy in mm/h, or in kg/m² for VIL.

    Raises:
        DataError: Some are negative, and so cannot be in these units.
    """
    if units.quantity != "reflectivity" and (values < -ROUNDING).any():
        raise DataError(
            f"The values go down to {np.nanmin(values):g}, which {units} cannot; "
            "undo any transform to dB, and give missing pixels as NaN."
        )
    return np.ascontiguousarray(units.to_linear(values), dtype=np.float32)


def _grid_of(frame: xr.DataArray) -> Grid:
    """The grid as the radar's readers find it, which take only frames with a time."""
    dated = frame.reset_coords([name for name in frame.coords if "forecast_" in str(name)], drop=True)
    return from_xarray(dated.expand_dims(time=[np.datetime64(0, "s")]), Reading(units="mm/h")).grid


def _north_up(values: xr.DataArray, grid: Grid) -> np.ndarray:
    return values.transpose(..., *grid.dims).isel(grid.turn).values


def _linear(values: xr.DataArray, units: Units, grid: Grid) -> np.ndarray:
    return to_linear(_north_up(values, grid), units)


def _last_frames(
    observed: xr.DataArray | None,
    members: xr.DataArray,
    issue_time: np.datetime64 | None,
    grid: Grid,
    step: float,
) -> tuple[np.ndarray, tuple[float, ...]]:
    """The observed frames up to the issue time in linear units, and their ages in minutes."""
    if observed is None:
        return np.empty((0, *grid.shape), np.float32), ()
    sizes = dict(zip(grid.dims, grid.shape, strict=True))
    axes = [dim for dim in grid.dims if dim in observed.coords and dim in members.coords]
    is_on_grid = dict(observed.sizes) == {"time": observed.sizes.get("time"), **sizes} and all(
        np.allclose(observed[dim].values, members[dim].values, rtol=1e-6) for dim in axes
    )
    if issue_time is None or not is_on_grid:
        raise DataError("The observed frames need dates and the members' grid; give such, or none.")
    observed = observed.sortby("time").sel(time=slice(issue_time - OBSERVED_MINUTES * MINUTE, issue_time))
    ages = (issue_time - observed["time"].values) / MINUTE
    return _linear(observed, units_of(observed, step), grid), tuple(ages.tolist())
