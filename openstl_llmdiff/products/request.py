"""Which products are wanted of a forecast, and the quantities that they summarise."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pkgutil import resolve_name
from typing import Any

import numpy as np
import xarray as xr

from openstl_llmdiff.core.errors import ConfigError
from openstl_llmdiff.core.units import QUANTITIES, Units
from openstl_llmdiff.products.accumulation import period_ends, period_suffix, total_attributes
from openstl_llmdiff.products.forecast import Forecast
from openstl_llmdiff.products.times import TimeAxis, time_axis

ACCUMULATION_THRESHOLDS = (1, 5, 10, 20)
"""In mm: from a wet road to the hourly total at which towns begin to flood."""

MOST_VALUES = 32
"""Of thresholds, quantiles or periods. Each adds a whole field to every lead time."""

PRODUCTS = {
    "mean": "summaries:mean",
    "probability": "summaries:probability",
    "quantile": "summaries:quantile",
}
"""Each product's `module:function` in this package. A line here puts it into every output of a forecast.

The function takes the members (member, y, x) and their `Quantity`. It returns None if it is not wanted, or a
DataArray with a `long_name` and `units`, and at most one new axis before the grid's.
"""


@dataclass(frozen=True)
class Quantity:
    """Something that each member forecasts: its rate at each lead time, or its total over each period.

    Attributes:
        name: Of its variable, such as "rain_rate" or "accumulation_60min".
        units: What its values are. A total over `period` is linear in mm.
        attributes: CF's attributes of its members.
        lead_minutes: When it is valid. For a total, these are the periods' ends.
        axis: The same times as CF's coordinates.
        thresholds: Of its probabilities.
        quantiles: The levels of its quantiles.
        period: The minutes of a total, or None for the quantity at each lead time.
    """

    name: str
    units: Units
    attributes: dict[str, Any]
    lead_minutes: tuple[float, ...]
    axis: TimeAxis
    thresholds: tuple[float, ...]
    quantiles: tuple[float, ...]
    period: float | None = None

    @property
    def is_linear(self) -> bool:
        """Whether its values are as a model or an accumulation gives them, in mm/h, kg/m² or mm."""
        return self.period is not None or self.name in ("rain_rate", "vil")

    def from_linear(self, values: np.ndarray) -> np.ndarray:
        """Values as a model or an accumulation gives them -> the same in `units`."""
        return values if self.is_linear else self.units.from_linear(values)

    def summarise(self, members: xr.DataArray) -> dict[str, xr.DataArray]:
        """Every product of `members`, by the name of its variable."""
        products = {}
        for kind, function_name in PRODUCTS.items():
            derive = resolve_name(f"openstl_llmdiff.products.{function_name}")
            if (product := derive(members, self)) is not None:
                products[f"{self.name}_{kind}"] = product
        probability = f"{self.name}_probability"
        if self.period is None:
            return {"exceedance_probability" if n == probability else n: p for n, p in products.items()}
        # Every period shares this axis, and so its description.
        thresholds = products[probability]["threshold"].assign_attrs(long_name="threshold of a rain total")
        products[probability] = products[probability].assign_coords(threshold=thresholds)
        products[probability] = products[probability].rename(threshold="accumulation_threshold")
        return products


@dataclass(frozen=True)
class Request:
    """The products that are wanted. Each attribute is the option of `llmdiff predict` with that name.

    The default thresholds are 0.5, 2, 10 and 30 mm/h; 0.1, 0.5 and 1 mm; 20, 30, 40 and 45 dBZ; or 0.15,
    0.75, 3.5 and 12 kg/m². Those of totals are 1, 5, 10 and 20 mm.

    Attributes:
        quantity: Of the members and their products. The default is the model's.
        thresholds: Of the probabilities, in the quantity's units. The default depends on the quantity.
        quantiles: Levels from 0 to 1, for the members and for each total.
        accumulate: The minutes of each kind of total.
        accumulation_thresholds: Of the totals' probabilities, in mm.
        members: Whether the members themselves are kept.
    """

    quantity: str | None = None
    thresholds: Sequence[float] | None = None
    quantiles: Sequence[float] = ()
    accumulate: Sequence[float] = ()
    accumulation_thresholds: Sequence[float] | None = None
    members: bool = True

    def __post_init__(self) -> None:
        for name in "thresholds", "quantiles", "accumulate", "accumulation_thresholds":
            if getattr(self, name) is None:
                continue
            values = np.unique(np.asarray(getattr(self, name), dtype=float))
            fewest = 1 if name.endswith("thresholds") else 0
            if not (fewest <= len(values) <= MOST_VALUES and np.isfinite(values).all()):
                option = "--" + name.replace("_", "-")
                raise ConfigError(f"{option} is {values.tolist()}; give 1 to {MOST_VALUES} finite numbers.")
            object.__setattr__(self, name, tuple(values.tolist()))
        if self.accumulation_thresholds is not None and not self.accumulate:
            raise ConfigError(
                "--accumulation-thresholds has no totals to apply to; add --accumulate MINUTES."
            )

    def quantities(self, forecast: Forecast) -> list[Quantity]:
        """The quantity at each lead time, and then each total.

        Raises:
            ConfigError: The forecast cannot give what is wanted.
        """
        totals = [self._total(forecast, minutes) for minutes in self.accumulate]
        return [self._at_lead_times(forecast), *totals]

    def _at_lead_times(self, forecast: Forecast) -> Quantity:
        quantity = self.quantity or forecast.units.quantity
        step = forecast.lead_minutes[0]
        units = Units(quantity, minutes=step, zr=forecast.units.zr)
        if quantity not in QUANTITIES or not units.converts_to(forecast.units.quantity):
            raise ConfigError(
                f"The model's {forecast.units} cannot be converted to {quantity}; choose another."
            )
        kind = QUANTITIES[quantity]
        is_total = quantity == "accumulation"
        axis = time_axis(forecast.issue_time, forecast.lead_minutes, period=step if is_total else None)
        attributes: dict[str, Any] = {"long_name": str(units), "units": kind.cf_units}
        if kind.standard_name:
            attributes["standard_name"] = kind.standard_name
        if quantity == "reflectivity":
            attributes["zr_a"], attributes["zr_b"] = units.zr
        if is_total:
            attributes["cell_methods"] = f"{axis.dim}: sum"
        thresholds = self._thresholds(units, forecast.highest_value)
        return Quantity(
            quantity, units, attributes, forecast.lead_minutes, axis, thresholds, tuple(self.quantiles)
        )

    def _thresholds(self, units: Units, highest_value: float) -> tuple[float, ...]:
        low, high = units.from_linear(np.array([0.0, highest_value]))
        if self.thresholds is None:
            return tuple(level for level in QUANTITIES[units.quantity].thresholds if level <= high)
        for level in self.thresholds:
            if not low < level <= high:
                upper = f" and up to {high:.3g}" if np.isfinite(high) else ""
                raise ConfigError(
                    f"The threshold {level:g} is outside the model's range for {units}; "
                    f"choose one above {low:g}{upper}."
                )
        return tuple(self.thresholds)

    def _total(self, forecast: Forecast, minutes: float) -> Quantity:
        if not forecast.units.converts_to("rain_rate"):
            raise ConfigError(
                f"The model's {forecast.units} is not rain, so it has no total; drop --accumulate."
            )
        given = self.accumulation_thresholds
        thresholds = tuple(ACCUMULATION_THRESHOLDS if given is None else given)
        if min(thresholds) <= 0:
            raise ConfigError(f"Every total reaches {min(thresholds):g} mm; choose thresholds above 0.")
        ends, suffix = period_ends(minutes, forecast.lead_minutes), period_suffix(minutes)
        axis = time_axis(forecast.issue_time, ends, period=minutes, suffix=suffix)
        attributes = total_attributes(minutes, axis.dim)
        units = replace(forecast.units, quantity="accumulation", minutes=minutes)
        quantiles = tuple(self.quantiles)
        return Quantity(
            f"accumulation{suffix}", units, attributes, ends, axis, thresholds, quantiles, minutes
        )
