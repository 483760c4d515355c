"""A forecast's time axes by the CF conventions: writing them, and reading them from any ensemble."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from openstl_llmdiff.core.errors import DataError
from openstl_llmdiff.radar.times import MINUTE, after


class TimeAxis(NamedTuple):
    """An axis' name, the coordinates along it, and the bounds of its periods, which have another axis too."""

    dim: str
    coordinates: dict[str, xr.Variable]
    bounds: dict[str, xr.Variable]


def valid_time(issue_time: np.datetime64, minutes: float | np.ndarray) -> np.ndarray:
    """The times that lie `minutes` after the issue time, to the second."""
    return after(issue_time.astype("datetime64[s]"), np.asarray(minutes))


def time_text(issue_time: np.datetime64 | None, minutes: float) -> str:
    """A valid time in ISO 8601, or the lead time if the frames have no date."""
    return f"{minutes:+g} min" if issue_time is None else f"{valid_time(issue_time, minutes)}Z"


def time_axis(
    issue_time: np.datetime64 | None, minutes: Sequence[float], period: float | None = None, suffix: str = ""
) -> TimeAxis:
    """The axis `time`, with lead and issue times. Without an issue time it is `forecast_period`.

    Args:
        issue_time: In UTC.
        minutes: The lead times.
        period: The minutes that each value sums up to its lead time, which give the axis bounds.
        suffix: Ends the names of the axis and its coordinates.
    """
    lead_name = f"forecast_period{suffix}"
    dim = lead_name if issue_time is None else f"time{suffix}"
    leads = np.array(minutes, dtype=float)
    coordinates = {
        lead_name: xr.Variable(dim, leads, {"standard_name": "forecast_period", "units": "minutes"})
    }

    def times(dims: str | tuple[str, ...], minutes: np.ndarray, **attributes: str) -> xr.Variable:
        if issue_time is None:
            return xr.Variable(dims, minutes)
        start = str(valid_time(issue_time, 0)).replace("T", " ")
        encoding = {"units": f"seconds since {start}", "calendar": "standard", "dtype": "f8"}
        return xr.Variable(
            dims, valid_time(issue_time, minutes).astype("datetime64[ns]"), attributes, encoding
        )

    if issue_time is not None:
        coordinates[dim] = times(dim, leads, standard_name="time", axis="T")
        reference = "forecast_reference_time"
        coordinates[reference] = times((), np.array(0), standard_name=reference)
    if period is None:
        return TimeAxis(dim, coordinates, {})
    bounds = times((dim, "bound"), np.stack([leads - period, leads], axis=1))
    return TimeAxis(dim, coordinates, {f"{dim}_bounds": bounds})


def _in_minutes(period: xr.DataArray) -> np.ndarray:
    """Lead times, whether or not xarray has decoded them. Numbers without units are minutes."""
    if period.dtype.kind == "m":
        return period.values / MINUTE
    units = str(period.attrs.get("units", "minutes"))
    try:
        return period.values * (pd.Timedelta(1, units) / MINUTE)
    except ValueError as error:
        raise DataError(f"The lead times are in {units!r}; give them in minutes.") from error


def lead_minutes_of(values: xr.DataArray) -> tuple[str, list[float], np.datetime64 | None]:
    """The time axis of any forecast, its lead times in minutes, and the issue time if it has dates.

    Raises:
        DataError: It has no such axis, or its times do not rise from the issue time.
    """
    dim = next((str(dim) for dim in values.dims if str(dim).startswith(("time", "forecast_period"))), "")
    times = values[dim].values if dim in values.coords else np.array([])
    dated = times.dtype.kind == "M"
    period = values.coords.get(dim.replace("time", "forecast_period"))
    if period is not None:
        leads = _in_minutes(period)
    elif times.dtype.kind == "m":
        leads = times / MINUTE
    elif dated and "forecast_reference_time" in values.coords:
        leads = (times - values["forecast_reference_time"].values) / MINUTE
    elif dated and len(times) > 1:
        leads = (times - times[0] + (times[1] - times[0])) / MINUTE
    else:
        raise DataError(
            "The forecast's lead times are unknown; give it an axis `time` with two or more dates, "
            "or a coordinate `forecast_period` in minutes."
        )
    if not (np.diff(leads, prepend=0) > 0).all():
        raise DataError("The forecast's times do not rise from its issue time; sort them, and drop repeats.")
    issue_time = np.datetime64(valid_time(times[0], -leads[0]).item(), "s") if dated else None
    return dim, leads.astype(float).tolist(), issue_time
