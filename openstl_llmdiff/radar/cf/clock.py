"""The times of a CF variable's frames, and the periods of its accumulations."""

from __future__ import annotations

import re
import warnings
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from openstl_llmdiff.core.errors import DataError
from openstl_llmdiff.core.units import Units, parse_units
from openstl_llmdiff.radar.cf.fields import linked
from openstl_llmdiff.radar.times import MINUTE, Times, from_iso, time_in_attributes

if TYPE_CHECKING:
    import xarray as xr

_CALENDARS = ("standard", "gregorian", "proleptic_gregorian")
_TIME_NAME = re.compile(r"((valid|start|end)_?)?(date_?)?time(s|_?stamps?)?", re.IGNORECASE)
_BOOKKEEPING = re.compile("creat|generat|process|modif|written", re.IGNORECASE)
"""In the name of a time at which the file was made."""
_LONGEST_TEXT = 256
_LONGEST_SPAN = 200 * 365 * 86400
"""Seconds. A time further from its epoch is likely a fill value, which xarray refuses."""
_SUM_INTERVAL = re.compile(r"sum\s*\(\s*interval:\s*([\d.]+\s*[a-z]+)", re.IGNORECASE)


@dataclass(frozen=True)
class Clock:
    """When a variable's frames are.

    Attributes:
        dim: The axis of time, or None for a single frame without one.
        times: One for each frame.
        bounds: (frames, 2) the start and the end of each frame's period, if they are stated.
        minutes: The period of all frames, if only that is stated.
        lost_bounds: The name of a variable of bounds that is referred to, but absent.
        is_forecast: Several of the times lie after one reference time, as the lead times of a forecast do.
    """

    dim: Hashable | None
    times: Times
    bounds: Times | None = None
    minutes: float | None = None
    lost_bounds: str = ""
    is_forecast: bool = False

    def dated_by_end(self) -> Clock:
        """For sums and means, which CF may date by any time of their period, but are known at its end."""
        if self.bounds is None:
            return self
        ends = self.bounds[:, 1]
        # A time within a minute of the end is the round, nominal one.
        return replace(self, times=np.where(ends - self.times >= MINUTE, ends, self.times))

    def with_period(self, units: Units, index: int) -> tuple[Units, np.datetime64 | None]:
        """The units of one frame with the period of an accumulation, and when that began."""
        if units.quantity != "accumulation" or units.coded:
            return units, None
        if self.bounds is None or not self.bounds[index, 0] < self.bounds[index, 1]:
            return replace(units, minutes=self.minutes), None
        start, end = self.bounds[index]
        return replace(units, minutes=float((end - start) / MINUTE)), start


def find_clock(dataset: xr.Dataset, field: xr.Variable, stamp: np.datetime64 | None, label: str) -> Clock:
    """The times of `field`: from a variable, or for a single frame from an attribute or else `stamp`.

    Raises:
        DataError: If a frame has no time, or the calendar is not the real one.
    """
    clocks = {}
    for name, variable in dataset.variables.items():
        could_be_clock = variable.ndim <= 1 and set(variable.dims) <= set(field.dims)
        is_characters = variable.dtype == "S1" and variable.ndim == 2 and variable.shape[1] <= _LONGEST_TEXT
        if is_characters and variable.dims[0] in field.dims:
            variable, could_be_clock = _joined_characters(variable), True
        if not could_be_clock or not _may_hold_times(name, variable) or _BOOKKEEPING.search(str(name)):
            continue
        if (times := _decode(variable, variable, label)) is not None:
            clocks[name] = variable, times
    minutes = _sum_interval(field)
    if not clocks:
        stated = time_in_attributes({str(key).lower(): value for key, value in dataset.attrs.items()})
        time = stamp if stated is None else stated
        if time is None or any(_TIME_NAME.fullmatch(str(dim)) and n > 1 for dim, n in field.sizes.items()):
            raise DataError(f"{label} has no times; give it a time coordinate of CF times or ISO 8601 text.")
        return Clock(None, np.array([time], dtype="datetime64[s]"), minutes=minutes)

    name = max(clocks, key=lambda name: _rank(name, clocks[name][0]))
    variable, times = clocks.pop(name)
    if np.isnat(times).any() or not times.size:
        raise DataError(f"{label} has no frames, or one without a time; give every frame its time.")
    times = np.atleast_1d(times)
    bounds_name = linked(variable, "bounds")
    bounds = _bounds(dataset, variable, label)
    if bounds is None:
        bounds = _bounds_from_start(clocks, times, field)
    is_lost = bounds is None and bounds_name not in dataset.variables
    is_forecast = any(
        other.attrs.get("standard_name") == "forecast_reference_time" and (times > issued).sum() > 1
        for other, issued in clocks.values()
        if other.size == 1
    )
    dim = variable.dims[0] if variable.ndim else None
    return Clock(dim, times, bounds, minutes, bounds_name if is_lost else "", is_forecast)


def _joined_characters(variable: xr.Variable) -> xr.Variable:
    """A classic file stores text with an axis of characters."""
    words = np.array([b"".join(characters) for characters in variable.values])
    return type(variable)(variable.dims[:1], words, variable.attrs)


def _may_hold_times(name: Hashable, variable: xr.Variable) -> bool:
    if variable.dtype.kind in "fiu":
        return " since " in str(variable.attrs.get("units"))
    # Other text may read as a date too, such as a product's version.
    is_named = _TIME_NAME.fullmatch(str(name)) or variable.attrs.get("standard_name") == "time"
    return variable.dtype.kind == "M" or bool(is_named) or variable.dims == (name,)


def _rank(name: Hashable, variable: xr.Variable) -> tuple[int | bool, ...]:
    """Times along an axis come before a single one, and the valid time before others."""
    standard_name = variable.attrs.get("standard_name")
    is_start = standard_name == "forecast_reference_time" or re.search("start|begin", str(name)) is not None
    is_named = name in ("time", "valid_time")
    return (
        variable.size,
        not is_start,
        standard_name == "time",
        is_named,
        variable.dims == (name,),
        variable.ndim,
    )


def _decode(variable: xr.Variable, parent: xr.Variable, label: str) -> Times | None:
    """To whole seconds, or None for text that is no time. Bounds take their units from their `parent`."""
    values = variable.values
    if values.dtype.kind in "fiu":
        attrs = {**parent.attrs, **variable.attrs}
        if " since " not in str(attrs.get("units")):
            return None
        if values.dtype.kind == "f":
            values = np.where(values == attrs.get("_FillValue"), np.nan, values.astype(float))
        units, calendar = str(attrs["units"]), str(attrs.get("calendar", "standard"))
        values = _from_numbers(values, units, calendar)
        if variable.dtype == np.float32 and values.dtype.kind == "M" and not np.isnat(values).any():
            next_floats = np.nextafter(variable.values, np.float32(np.inf)).astype(float)
            values = _on_schedule(values, _from_numbers(next_floats, units, calendar) - values)
    times = values if values.dtype.kind == "M" else _from_objects(values, label)
    # Times stored as fractions of a day come back a little off.
    return None if times is None else (times + np.timedelta64(500, "ms")).astype("datetime64[s]")


def _on_schedule(times: np.ndarray, resolution: np.ndarray) -> np.ndarray:
    """Whole five minutes, if `times` are those as nearly as their `resolution` allows.

    In single precision, the seconds since 1970 are off by up to a minute, and so would each sum's period be.
    """
    half_step = np.timedelta64(150, "s")
    scheduled = (times + half_step).astype("datetime64[5m]").astype(times.dtype)
    is_that_schedule = (abs(scheduled - times) <= resolution / 2) & (resolution < 2 * half_step)
    return scheduled if is_that_schedule.all() else times


def _from_numbers(numbers: np.ndarray, units: str, calendar: str) -> np.ndarray:
    """As datetime64, or as cftime's objects where NumPy's calendar would not do."""
    epoch, next_tick = _first_ticks(units, calendar)
    if numbers.dtype.kind in "iu" and isinstance(epoch, np.datetime64):
        seconds = numbers * ((next_tick - epoch) / np.timedelta64(1, "s"))
        if (abs(seconds) < _LONGEST_SPAN).all():
            return np.asarray(epoch + np.rint(seconds * 1000).astype("timedelta64[ms]"))
    return _by_xarray(numbers, units, calendar)


@lru_cache(maxsize=8)
def _first_ticks(units: str, calendar: str) -> np.ndarray:
    """The times 0 and 1. Parsing the units takes as long as reading a small frame."""
    return _by_xarray(np.arange(2), units, calendar)


def _by_xarray(numbers: np.ndarray, units: str, calendar: str) -> np.ndarray:
    import xarray as xr

    encoded = xr.Variable("time", numbers.ravel(), {"units": units, "calendar": calendar})
    with warnings.catch_warnings(action="ignore"):  # of a calendar that NumPy does not have
        return xr.coders.CFDatetimeCoder().decode(encoded).values.reshape(numbers.shape)


def _from_objects(values: np.ndarray, label: str) -> Times | None:
    """From ISO 8601 text, or from cftime's or pandas' objects."""
    calendar = next((value.calendar for value in values.flat if hasattr(value, "calendar")), None)
    if calendar not in (None, *_CALENDARS):
        raise DataError(
            f"{label} has times in the {calendar} calendar, whose dates are not real ones; "
            "convert them to the standard calendar."
        )
    with suppress(ValueError):
        return np.array([from_iso(value) for value in values.flat], "datetime64[us]").reshape(values.shape)
    return None


def _bounds(dataset: xr.Dataset, clock: xr.Variable, label: str) -> Times | None:
    usual_names = (name for name in ("time_bnds", "time_bounds") if name in dataset.variables)
    name = linked(clock, "bounds") or next(usual_names, "")
    variable = dataset.variables.get(name)
    if variable is None or variable.size != 2 * clock.size:
        return None
    bounds = _decode(variable.transpose(*clock.dims, ..., missing_dims="ignore"), clock, label)
    return None if bounds is None else np.sort(bounds.reshape(-1, 2), axis=1)


def _bounds_from_start(
    others: dict[Hashable, tuple[xr.Variable, Times]], times: Times, field: xr.Variable
) -> Times | None:
    """The Australian Bureau of Meteorology has `start_time`. cfgrib's sums begin at the reference time."""
    name = "time" if field.attrs.get("GRIB_stepType") == "accum" else "start_time"
    if name not in others or others[name][1].size not in (1, len(times)):
        return None
    if others[name][1].size < len(times) and name == "start_time":
        return None  # the start of the file, and not of each sum
    return np.stack(np.broadcast_arrays(others[name][1], times), axis=1)


def _sum_interval(field: xr.Variable) -> float | None:
    """The minutes in a `cell_methods` such as "time: sum (interval: 1 hour)"."""
    interval = _SUM_INTERVAL.search(str(field.attrs.get("cell_methods")))
    rate = parse_units(f"mm/{interval[1]}") if interval else None
    return 60 / rate.factor if rate else None
