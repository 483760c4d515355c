"""Any ensemble in an xarray as a `Forecast`, so that it gets the products and files that ours get."""

from __future__ import annotations

import numpy as np
import xarray as xr

from openstl_llmdiff.core.errors import DataError
from openstl_llmdiff.core.units import Units, parse_units
from openstl_llmdiff.products.forecast import Forecast, LeadTime, Provenance
from openstl_llmdiff.products.times import lead_minutes_of
from openstl_llmdiff.radar.arrays import from_xarray
from openstl_llmdiff.radar.grid import Grid
from openstl_llmdiff.radar.reading import Reading
from openstl_llmdiff.radar.times import MINUTE

Ensemble = Forecast | xr.DataArray | xr.Dataset

OBSERVED_MINUTES = 60
"""How far back the observed frames are kept."""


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
    members = _members_of(ensemble)
    time_dim, lead_minutes, issue_time = lead_minutes_of(members)
    units = _units_of(members, lead_minutes[0])
    grid = _grid_of(members.isel({"member": 0, time_dim: 0}, drop=True))
    has_flag = isinstance(ensemble, xr.Dataset) and "unseen" in ensemble
    unseen = ensemble["unseen"] if has_flag else None

    def lead_time(index: int) -> LeadTime:
        linear = _linear(members.isel({time_dim: index}), units, grid)
        if unseen is None:
            return LeadTime(linear, np.zeros(grid.shape, dtype=bool))
        return LeadTime(linear, _north_up(unseen.isel({time_dim: index}), grid) > 0)

    frames, ages = _last_frames(observed, issue_time, grid, lead_minutes[0])
    return Forecast(
        grid=grid,
        issue_time=issue_time,
        lead_minutes=tuple(lead_minutes),
        member_count=members.sizes["member"],
        units=Units(units.quantity, minutes=lead_minutes[0]),
        no_coverage=np.logical_and.reduce(np.isnan(lead_time(0).members)),
        observed=frames,
        observed_ages=ages,
        provenance=Provenance.from_attributes(ensemble.attrs),
        lead_times=map(lead_time, range(len(lead_minutes))),
    )


def _members_of(ensemble: xr.DataArray | xr.Dataset) -> xr.DataArray:
    arrays = ensemble.data_vars.values() if isinstance(ensemble, xr.Dataset) else [ensemble]
    found = [array for array in arrays if "member" in getattr(array, "dims", ()) and array.ndim == 4]
    if len(found) != 1:
        raise DataError("The ensemble must be one xarray variable (member, time, y, x); give that.")
    members = found[0]
    mapping = members.attrs.get("grid_mapping")
    if isinstance(ensemble, xr.Dataset) and mapping in ensemble.data_vars:
        members = members.assign_coords({mapping: ensemble[mapping]})
    return members


def _units_of(values: xr.DataArray, step: float) -> Units:
    units = parse_units(str(values.attrs.get("units")), f"{values.name} {values.attrs.get('long_name')}")
    if units is None:
        raise DataError(
            f"The units of {values.name or 'the array'} are {values.attrs.get('units')!r}; "
            "set its attribute `units`, such as to mm/h."
        )
    return Units(units.quantity, units.factor, minutes=step)


def _grid_of(frame: xr.DataArray) -> Grid:
    """The grid as the radar's readers find it, which take only frames with a time."""
    dated = frame.reset_coords([name for name in frame.coords if "forecast_" in str(name)], drop=True)
    return from_xarray(dated.expand_dims(time=[np.datetime64(0, "s")]), Reading(units="mm/h")).grid


def _north_up(values: xr.DataArray, grid: Grid) -> np.ndarray:
    return values.transpose(..., *grid.dims).isel(grid.turn).values


def _linear(values: xr.DataArray, units: Units, grid: Grid) -> np.ndarray:
    return np.ascontiguousarray(units.to_linear(_north_up(values, grid)), dtype=np.float32)


def _last_frames(
    observed: xr.DataArray | None, issue_time: np.datetime64 | None, grid: Grid, step: float
) -> tuple[np.ndarray, tuple[float, ...]]:
    """The observed frames up to the issue time in linear units, and their ages in minutes."""
    if observed is None:
        return np.empty((0, *grid.shape), np.float32), ()
    sizes = dict(zip(grid.dims, grid.shape, strict=True))
    if issue_time is None or dict(observed.sizes) != {"time": observed.sizes.get("time"), **sizes}:
        raise DataError("The observed frames need dates and the members' grid; give such, or none.")
    observed = observed.sortby("time").sel(time=slice(issue_time - OBSERVED_MINUTES * MINUTE, issue_time))
    ages = (issue_time - observed["time"].values) / MINUTE
    return _linear(observed, _units_of(observed, step), grid), tuple(ages.tolist())
