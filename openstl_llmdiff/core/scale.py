"""Codes on 0..255, the models' 0..1 scale, and the physical quantity behind both."""

from __future__ import annotations

import math
from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, NDArray

from openstl_llmdiff.core.checks import require_choice
from openstl_llmdiff.core.errors import ConfigError
from openstl_llmdiff.core.units import QUANTITIES, Units

if TYPE_CHECKING:
    from torch import Tensor

MISSING = 255
"""The code of an observed pixel that no radar covered. In a forecast it is an ordinary value."""


def to_unit(codes: Tensor) -> Tensor:
    """Observed codes -> float32 on 0..1, with missing pixels dry."""
    values = codes.float().masked_fill(codes == MISSING, 0)
    # CUDA would multiply by a Python scalar's reciprocal, and `to_codes` could not undo that rounding.
    return values / values.new_full((), 255)


def to_codes(unit: Tensor) -> Tensor:
    """Values on 0..1 -> float32 codes, clipped to 0..255 and not rounded."""
    return (unit.float() * 255).clamp(0, 255)


def decode(codes: NDArray[np.floating]) -> NDArray[np.floating]:
    """Codes -> mm/h, or kg/m² for VIL, by SEVIR's curve."""
    return np.where(codes <= 18, (codes > 5) * (codes - 2).clip(min=0) / 90.66, np.exp((codes - 83.9) / 38.9))


def encode(linear: NDArray[np.floating]) -> NDArray[np.floating]:
    """The inverse of `decode`, not rounded and at most 254. NaN stays NaN."""
    bend = (18 - 2) / 90.66
    # The curve's two parts do not quite meet; what lies between them is code 18.
    curve = (83.9 + 38.9 * np.log(np.maximum(linear, bend))).clip(18, MISSING - 1)
    return np.where(linear <= (5 - 2) / 90.66, 0, np.where(linear <= bend, linear * 90.66 + 2, curve))


@dataclass(frozen=True)
class Scale:
    """What a sequence of codes shows: its quantity, the time between frames and the size of a pixel."""

    quantity: str
    minutes: float
    pixel_km: float

    def __post_init__(self) -> None:
        require_choice("The scale's quantity", self.quantity, QUANTITIES)
        for name in ("minutes", "pixel_km"):
            value = getattr(self, name)
            if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
                raise ConfigError(f"The scale's {name} is {value!r}; give a positive number.")
            # A checkpoint holds plain data, which a NumPy scalar is not.
            object.__setattr__(self, name, float(value))

    def check(self, dataset: object) -> None:
        """Refuse a dataset that knows its scale to be another than this one, a model's."""
        if (theirs := getattr(dataset, "scale", self)) != self:
            raise ConfigError(f"The dataset has {theirs}, and the model {self}; give both the same.")

    @property
    def units(self) -> str:
        return QUANTITIES[self.quantity].units

    def to_physical(self, codes: ArrayLike) -> NDArray[np.floating]:
        """Codes -> `units`, by SEVIR's curve. 255 is the top of the curve, so mask observations first."""
        linear = decode(np.asarray(codes, dtype=np.float64))
        return Units(self.quantity, minutes=self.minutes).from_linear(linear)

    def from_physical(self, values: ArrayLike) -> NDArray[np.floating]:
        """`units` -> codes, not rounded. They stop at 254, since an observed 255 is missing."""
        units = Units(self.quantity, minutes=self.minutes)
        return encode(units.to_linear(np.asarray(values, dtype=np.float64)))
