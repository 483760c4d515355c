"""The one pass over a forecast, which derives its products one valid time after another."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import xarray as xr
from numpy.typing import NDArray

from openstl_llmdiff.products.accumulation import Accumulator
from openstl_llmdiff.products.ensemble import ensemble_mean
from openstl_llmdiff.products.forecast import Forecast, LeadTime
from openstl_llmdiff.products.request import Quantity


@dataclass(frozen=True)
class Snapshot:
    """One quantity at one of its valid times, north up.

    Attributes:
        quantity: What is forecast.
        index: Along the quantity's time axis.
        members: (member, y, x) in the quantity's units.
        linear: The same (M, H, W) before `Quantity.from_linear`, in which means are taken.
        products: Those of the members, by the name of their variable.
        unseen: (H, W), true where the air was unseen at this time, or at any time of a total's period.
    """

    quantity: Quantity
    index: int
    members: xr.DataArray
    linear: NDArray[np.float32]
    products: dict[str, xr.DataArray]
    unseen: NDArray[np.bool_]

    @property
    def lead_minutes(self) -> float:
        """The minutes from the issue time to the valid time."""
        return self.quantity.lead_minutes[self.index]


Receiver = Callable[[Snapshot], None]
"""Takes each snapshot in turn. It keeps no reference to the members, so that memory does not grow."""


def stream_products(forecast: Forecast, quantities: Sequence[Quantity], receive: Receiver) -> None:
    """Compute the forecast, and hand each snapshot of `quantities` to `receive` as soon as it is known.

    Args:
        forecast: It is read to its end.
        quantities: As `Request.quantities` gives them.
        receive: Gets a lead time's snapshot, and then those of the totals that end with it.
    """
    at_lead_times, *totals = quantities
    running = [_RunningTotal(forecast, quantity) for quantity in totals]
    index = 0
    # Not `enumerate`, which would hold on to one lead time's members while the next are computed.
    for lead_time in forecast:
        receive(_snapshot(forecast, at_lead_times, index, lead_time.members, lead_time.unseen))
        for total in running:
            total.add(lead_time, forecast.lead_minutes[index], receive)
        del lead_time
        index += 1  # noqa: SIM113


def example_members(forecast: Forecast, quantity: Quantity) -> xr.DataArray:
    """Members of one dry pixel, whose products have the names, axes and attributes of the real ones."""
    return _labelled(forecast, quantity, np.zeros((forecast.member_count, 1, 1), np.float32))


def _labelled(forecast: Forecast, quantity: Quantity, members: NDArray[np.float32]) -> xr.DataArray:
    return xr.DataArray(members, dims=("member", *forecast.grid.dims), attrs=quantity.attributes)


def _snapshot(
    forecast: Forecast, quantity: Quantity, index: int, linear: NDArray[np.float32], unseen: NDArray[np.bool_]
) -> Snapshot:
    if quantity.is_linear:
        members = _labelled(forecast, quantity, linear)
        return Snapshot(quantity, index, members, linear, quantity.summarise(members), unseen)
    members = _labelled(forecast, quantity, np.empty_like(linear))
    for converted, member in zip(members.values, linear, strict=True):
        converted[...] = quantity.from_linear(member)
    products = quantity.summarise(members)
    # A mean of decibels would all but ignore the members with heavy rain.
    products[f"{quantity.name}_mean"].values = quantity.from_linear(ensemble_mean(linear))
    return Snapshot(quantity, index, members, linear, products, unseen)


class _RunningTotal:
    """Turns lead times into the snapshots of one kind of total."""

    def __init__(self, forecast: Forecast, quantity: Quantity) -> None:
        assert quantity.period is not None
        self._forecast, self._quantity = forecast, quantity
        newest = torch.tensor(forecast.observed[-1].copy()) if len(forecast.observed) else None
        self._accumulator = Accumulator(quantity.period, newest)
        self._unseen = np.zeros(forecast.grid.shape, dtype=bool)
        self._index = 0

    def add(self, lead_time: LeadTime, minutes: float, receive: Receiver) -> None:
        if self._index == len(self._quantity.lead_minutes):
            return
        motion = None
        if lead_time.motion is not None:
            tall, wide = self._forecast.grid.sides
            motion = torch.tensor(lead_time.motion) / torch.tensor([wide, tall]).view(2, 1, 1)
        self._unseen = self._unseen | lead_time.unseen
        for totals in self._accumulator.add(torch.from_numpy(lead_time.members), minutes, motion):
            snapshot = _snapshot(self._forecast, self._quantity, self._index, totals.numpy(), self._unseen)
            receive(snapshot)
            # A step that reaches past the period's end also belongs to the next period.
            self._unseen = lead_time.unseen & (minutes > snapshot.lead_minutes + 1e-3)
            self._index += 1
            del totals, snapshot  # before a second period that ends in this step is computed
