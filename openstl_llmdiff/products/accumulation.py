"""Rain totals over periods, in which a moving cell leaves a track and not a row of beads.

A rate stands for the step that ends at its time, during which the rain moved to where it is. So each rate is
spread back along its motion. That is linear, and motion changes slowly: the rates of a period are summed
first, and the sum is spread once.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import torch
import xarray as xr
from numpy.typing import ArrayLike
from torch import Tensor

from openstl_llmdiff.core.errors import ConfigError, DataError
from openstl_llmdiff.core.units import QUANTITIES
from openstl_llmdiff.products.forecast import PROVENANCE_KEYS
from openstl_llmdiff.products.from_xarray import to_linear, units_of, variable_of
from openstl_llmdiff.products.times import lead_minutes_of, time_axis
from openstl_llmdiff.products.tracks import RateSum, estimate_motion, motion_pattern

MINUTE_DIGITS = 3
"""Times are compared to this many decimals of a minute, so that steps of 1/3 minute end a period."""

_KEPT_ATTRIBUTES = ("grid_mapping", "projection", *PROVENANCE_KEYS)


def accumulate(
    rates: xr.DataArray | xr.Dataset, minutes: float, motion: ArrayLike | None = None
) -> xr.DataArray:
    """Each member's rain total over periods that follow each other from the issue time.

    Args:
        rates: (member, time, y, x) or (time, y, x), in mm/h unless their `units` say otherwise, or a
            Dataset that holds members. Lead times come from `forecast_period` or
            `forecast_reference_time`, or else the first is one step.
        minutes: The length of a period, which need not be whole steps. A last one that is cut short is
            left out.
        motion: (2, H, W) in pixels a step along the last axis and the one before, as pysteps' velocity.
            By default it is estimated from the rates.

    Returns:
        Totals in mm along `time_{minutes}min`, the periods' ends. NaN where any rate of the period is NaN.

    Raises:
        ConfigError: The period is not positive, or is longer than the forecast.
        DataError: The rates have other axes or units, or lack their first steps.
    """
    rates = variable_of(rates)
    time_dim, lead_minutes, issue_time = lead_minutes_of(rates)
    ensemble = rates if "member" in rates.dims else rates.expand_dims("member")
    ensemble = ensemble.transpose("member", time_dim, ...)
    units = units_of(rates.rename("rain"), lead_minutes[0], default="mm/h")
    if ensemble.ndim != 4 or units.quantity != "rain_rate":
        raise DataError(
            f"The rates have axes {rates.dims} and hold {units}; give (member, time, y, x), in mm/h."
        )
    ends = period_ends(minutes, lead_minutes)
    step = float(np.median(np.diff(lead_minutes))) if len(lead_minutes) > 1 else lead_minutes[0]
    given = None if motion is None else _motion_tensor(motion) / step

    def rates_at(index: int) -> Tensor:
        return torch.from_numpy(to_linear(ensemble[:, index].values, units))

    first_motion = given
    if given is None and minutes <= lead_minutes[0] and len(lead_minutes) > 1:
        # The first period holds one frame, and none comes before it.
        first_motion = estimate_motion([motion_pattern(rates_at(0)), motion_pattern(rates_at(1))]) / step
    accumulator = Accumulator(minutes)
    totals: list[Tensor] = []
    for index, lead in enumerate(lead_minutes):
        totals.extend(accumulator.add(rates_at(index), lead, given if index else first_motion))

    axis = time_axis(issue_time, ends, period=minutes, suffix=period_suffix(minutes))
    kept = {
        name: coordinate for name, coordinate in ensemble.coords.items() if time_dim not in coordinate.dims
    }
    result = xr.DataArray(
        torch.stack(totals, dim=1).numpy(),
        dims=("member", axis.dim, *ensemble.dims[2:]),
        coords={**kept, **axis.coordinates},
        name=f"accumulation{period_suffix(minutes)}",
        attrs=total_attributes(minutes, axis.dim),
    )
    result.attrs |= {key: rates.attrs[key] for key in _KEPT_ATTRIBUTES if key in rates.attrs}
    return result if "member" in rates.dims else result.isel(member=0, drop=True)


def period_suffix(minutes: float) -> str:
    """What ends the names of a period's variables and axes, such as "_60min"."""
    return f"_{minutes:g}min".replace(".", "p")


def total_attributes(minutes: float, time_dim: str) -> dict[str, str]:
    """CF's attributes of rain totals over `minutes` each, along the axis `time_dim`."""
    return {
        "long_name": f"rain in {minutes:g} minutes",
        "units": QUANTITIES["accumulation"].cf_units,
        "cell_methods": f"{time_dim}: sum",
    }


def period_ends(minutes: float, lead_minutes: Sequence[float]) -> tuple[float, ...]:
    """The lead times at which the whole periods of a forecast end.

    Raises:
        ConfigError: The period is under a minute, or longer than the forecast.
        DataError: The forecast lacks its first steps, whose rain the first rate would stand in for.
    """
    first, *later = lead_minutes
    if later and first > 1.5 * (later[0] - first):  # a step is missing, and not just jittering
        raise DataError(
            f"The forecast starts {first:g} minutes after its issue time, and totals count from that time; "
            "give it from its first step, and select among the totals."
        )
    horizon = round(lead_minutes[-1], MINUTE_DIGITS)
    if not 1 <= minutes <= horizon:
        raise ConfigError(
            f"An accumulation over {minutes:g} minutes does not fit a forecast of {horizon:g} minutes; "
            f"give a period from 1 to {horizon:g} minutes, or a longer horizon."
        )
    ends = (round(count * minutes, MINUTE_DIGITS) for count in range(1, int(horizon / minutes) + 2))
    return tuple(end for end in ends if end <= horizon)


class Accumulator:
    """Sums rates as they come, and gives each period's totals when it ends.

    Args:
        minutes: The length of a period.
        observed: (H, W) in mm/h at the issue time, which helps to estimate the first period's motion.
    """

    def __init__(self, minutes: float, observed: Tensor | None = None) -> None:
        self._minutes = minutes
        self._finished = 0
        self._lead = 0.0
        # Keyed by the part of a step that lies in the period, in minutes before the step's end.
        self._sums: dict[tuple[float, float], RateSum] = {}
        self._motion_sum: Tensor | float = 0.0
        self._motion_count = 0
        self._patterns = [] if observed is None else [motion_pattern(observed[None])]

    def add(self, rates: Tensor, lead: float, motion: Tensor | None) -> Iterator[Tensor]:
        """Take the next step.

        Args:
            rates: (M, H, W) in mm/h.
            lead: Their lead time in minutes.
            motion: (2, h, w) over the same area, in pixels of `rates` a minute along x and y. If None, it
                is estimated.

        Yields:
            (M, H, W) in mm, for each period that ends within the step.
        """
        lead = round(lead, MINUTE_DIGITS)
        start, step = self._lead, lead - self._lead
        self._lead = lead
        if motion is None:
            self._patterns.append(motion_pattern(rates))
        while start < lead:
            period_end = round((self._finished + 1) * self._minutes, MINUTE_DIGITS)
            end = min(lead, period_end)
            self._add_part(rates, (round(lead - end, MINUTE_DIGITS), round(lead - start, MINUTE_DIGITS)))
            if motion is not None:
                self._motion_sum = self._motion_sum + motion
                self._motion_count += 1
            if end == period_end:
                yield self._finish(rates.shape, step)
                self._patterns = self._patterns[-1:] if end == lead else self._patterns[-2:]
            start = end

    def _add_part(self, rates: Tensor, part: tuple[float, float]) -> None:
        if part not in self._sums:
            self._sums[part] = RateSum(rates.shape, *part)
        self._sums[part].add(rates)

    def _finish(self, shape: torch.Size, step: float) -> Tensor:
        if self._motion_count:
            motion = torch.as_tensor(self._motion_sum) / self._motion_count
        else:
            motion = estimate_motion(self._patterns) / step
        total = torch.zeros(shape)
        for rate_sum in self._sums.values():
            rate_sum.spread_onto(total, motion)
        self._sums, self._motion_sum, self._motion_count = {}, 0.0, 0
        self._finished += 1
        # Divided last, a steady rate gives exactly its total, and so reaches a threshold of that size.
        return total.div_(60)


def _motion_tensor(motion: ArrayLike) -> Tensor:
    values = np.array(motion, dtype=np.float32)
    if values.ndim != 3 or len(values) != 2 or not np.isfinite(values).all():
        raise DataError(f"The motion has shape {values.shape}; give finite numbers as (2, height, width).")
    return torch.from_numpy(values)
