"""Rain totals over periods, in which a moving cell leaves a track and not a row of beads.

A rate stands for the step that ends at its time, during which the rain moved to where it is. So each rate is
spread back along its motion. That is linear, and motion changes slowly: the rates of a period are summed
first, and the sum is spread once.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
import xarray as xr
from numpy.typing import ArrayLike
from torch import Tensor

from openstl_llmdiff.core.errors import ConfigError, DataError
from openstl_llmdiff.core.units import QUANTITIES, parse_units
from openstl_llmdiff.motion.advection import pixel_coordinates, sample_at
from openstl_llmdiff.motion.flow import optical_flow, resize_flow
from openstl_llmdiff.motion.smoothing import enlarge, shrink, smooth
from openstl_llmdiff.products.times import lead_minutes_of, time_axis

MINUTE_DIGITS = 3
"""Times are compared to this many decimals of a minute, so that steps of 1/3 minute end a period."""

MEMBERS_AT_ONCE = 5
"""Members that are moved together share the interpolation's weights, and each costs a copy of the grid."""

COARSENINGS = (1, 4)
"""Motion is estimated on grids this much coarser. The second finds small cells that jump far in a step."""


def accumulate(rates: xr.DataArray, minutes: float, motion: ArrayLike | None = None) -> xr.DataArray:
    """Each member's rain total over periods that follow each other from the issue time.

    Args:
        rates: (member, time, y, x) or (time, y, x), in mm/h unless their `units` say otherwise. Lead times
            come from `forecast_period` or `forecast_reference_time`, or else the first is one step.
        minutes: The length of a period, which need not be whole steps. A last one that is cut short is
            left out.
        motion: (2, H, W) in pixels a step along the last axis and the one before, as pysteps' velocity.
            By default it is estimated from the rates.

    Returns:
        Totals in mm along `time_{minutes}min`, the periods' ends. NaN where any rate of the period is NaN.

    Raises:
        ConfigError: The period is not positive, or is longer than the forecast.
        DataError: The rates have other axes or units.
    """
    time_dim, lead_minutes, issue_time = lead_minutes_of(rates)
    ensemble = rates if "member" in rates.dims else rates.expand_dims("member")
    ensemble = ensemble.transpose("member", time_dim, ...)
    units = parse_units(rates.attrs.get("units", "mm/h"), "rain")
    if ensemble.ndim != 4 or units is None or units.quantity != "rain_rate":
        raise DataError(
            f"The rates have axes {rates.dims} and units {rates.attrs.get('units')!r}; "
            "give (member, time, y, x), in mm/h."
        )
    ends = period_ends(minutes, lead_minutes)
    step = float(np.median(np.diff(lead_minutes))) if len(lead_minutes) > 1 else lead_minutes[0]
    given = None if motion is None else _motion_tensor(motion) / step

    def rates_at(index: int) -> Tensor:
        return torch.from_numpy(ensemble[:, index].values.astype(np.float32, order="C")) * units.factor

    first_motion = given
    if given is None and minutes <= lead_minutes[0] and len(lead_minutes) > 1:
        # The first period holds one frame, and none comes before it.
        first_motion = estimate_motion([_pattern(rates_at(0)), _pattern(rates_at(1))]) / step
    accumulator = Accumulator(minutes)
    totals = []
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
        attrs=total_attributes(minutes) | {"cell_methods": f"{axis.dim}: sum"},
    )
    if "grid_mapping" in rates.attrs:
        result.attrs["grid_mapping"] = rates.attrs["grid_mapping"]
    return result if "member" in rates.dims else result.isel(member=0, drop=True)


def period_suffix(minutes: float) -> str:
    """What ends the names of a period's variables and axes, such as "_60min"."""
    return f"_{minutes:g}min".replace(".", "p")


def total_attributes(minutes: float) -> dict[str, str]:
    """CF's attributes of a rain total over `minutes`."""
    kind = QUANTITIES["accumulation"]
    return {"long_name": f"rain in {minutes:g} minutes", "units": kind.cf_units}


def period_ends(minutes: float, lead_minutes: Sequence[float]) -> tuple[float, ...]:
    """The lead times at which the whole periods of a forecast end.

    Raises:
        ConfigError: The period is under a minute, or longer than the forecast.
    """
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
        self._sums: dict[tuple[float, float], Tensor] = {}
        self._motion_sum: Tensor | float = 0.0
        self._motion_count = 0
        self._patterns = [] if observed is None else [_pattern(observed[None])]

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
            self._patterns.append(_pattern(rates))
        while start < lead:
            period_end = round((self._finished + 1) * self._minutes, MINUTE_DIGITS)
            end = min(lead, period_end)
            self._add_part(rates, (round(lead - end, MINUTE_DIGITS), round(lead - start, MINUTE_DIGITS)))
            if motion is not None:
                self._motion_sum = self._motion_sum + motion
                self._motion_count += 1
            if end == period_end:
                yield self._finish(step)
                self._patterns = self._patterns[-1:] if end == lead else self._patterns[-2:]
            start = end

    def _add_part(self, rates: Tensor, part: tuple[float, float]) -> None:
        hours = (part[1] - part[0]) / 60
        if part in self._sums:
            self._sums[part].add_(rates, alpha=hours)
        else:
            self._sums[part] = rates * hours

    def _finish(self, step: float) -> Tensor:
        if self._motion_count:
            motion = torch.as_tensor(self._motion_sum) / self._motion_count
        else:
            motion = estimate_motion(self._patterns) / step
        total, *others = (_spread_back(sums, motion, *part) for part, sums in self._sums.items())
        for other in others:
            total += other
        self._sums, self._motion_sum, self._motion_count = {}, 0.0, 0
        self._finished += 1
        return total


def estimate_motion(patterns: Sequence[Tensor]) -> Tensor:
    """Frames (H, W) on about 0..1, one step apart -> motion (2, H, W) in pixels a step along x and y."""
    frames = torch.stack(list(patterns))[None]
    size = frames.shape[-2:]
    candidates = []
    for factor in COARSENINGS:
        # Without the blur, a small cell would seem to jump from one coarse pixel to the next.
        coarse = shrink(smooth(frames, 2 * factor), factor)
        candidates.append(resize_flow(optical_flow(coarse), size))
    if len(patterns) == 1:
        return candidates[0][0]

    def mismatch(flow: Tensor) -> float:
        moved = sample_at(frames[:, :-1], pixel_coordinates(flow) - flow)
        return float((moved - frames[:, 1:]).abs().mean())

    return min(candidates, key=mismatch)[0]


def _pattern(rates: Tensor) -> Tensor:
    """Members (M, H, W) in mm/h -> what motion is estimated from: light rain counts, and 50 mm/h is 1."""
    return rates.mean(0).nan_to_num_().clamp_(min=0).log1p_() / math.log1p(50)


def _motion_tensor(motion: ArrayLike) -> Tensor:
    values = np.array(motion, dtype=np.float32)
    if values.ndim != 3 or len(values) != 2 or not np.isfinite(values).all():
        raise DataError(f"The motion has shape {values.shape}; give finite numbers as (2, height, width).")
    return torch.from_numpy(values)


def _spread_back(totals: Tensor, motion: Tensor, shortest: float, longest: float) -> Tensor:
    """Replace (M, H, W) by its mean over where the rain was from `shortest` to `longest` minutes before."""
    path = float(motion.square().sum(0).max().sqrt()) * (longest - shortest)
    if path == 0:
        return totals
    # Each pass averages with a copy that is shifted half as far as the last, which doubles the samples
    # along the path, until they are about a pixel apart.
    passes = math.ceil(math.log2(max(path, 1)))
    shifts = [((longest - shortest) / 2**count, 0.5) for count in range(1, passes + 1)]
    if shortest > 0:
        shifts.append((shortest, 1.0))

    motion = enlarge(motion[None], totals.shape[-2:])
    missing = totals.sum(0).isnan()[None, None].float()
    present = 1 - missing
    for minutes, weight in shifts:
        downwind = pixel_coordinates(motion) + motion * minutes
        # Where the rain has gone out of coverage, the pixel's own total stands in for it.
        lost = sample_at(missing, downwind)
        for members in totals[None].split(MEMBERS_AT_ONCE, dim=1):
            shifted = sample_at(members.nan_to_num().mul_(present), downwind).addcmul_(members, lost)
            members.lerp_(shifted, weight)
    return totals
