"""Codes on 0..255, the models' 0..1 scale, and the physical quantity behind both."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, NDArray

from openstl_llmdiff.core.checks import is_positive_number, require_choice
from openstl_llmdiff.core.encoding import MISSING, TOP_CODE, VIL_CURVE
from openstl_llmdiff.core.errors import ConfigError
from openstl_llmdiff.core.units import QUANTITIES, Units

if TYPE_CHECKING:
    from torch import Tensor


def to_unit(codes: Tensor) -> Tensor:
    """Observed codes -> float32 on 0..1, with missing pixels dry."""
    return forecast_to_unit(codes.float().masked_fill(codes == MISSING, 0))


def forecast_to_unit(codes: Tensor) -> Tensor:
    """Float codes -> the 0..1 scale, where 255 is rain like any other."""
    # CUDA would multiply by a Python scalar's reciprocal, and `to_codes` could not undo that rounding.
    return codes / codes.new_full((), TOP_CODE)


def to_codes(unit: Tensor) -> Tensor:
    """Values on 0..1 -> float32 codes, clipped to 0..255 and not rounded."""
    return (unit.float() * TOP_CODE).clamp(0, TOP_CODE)


@dataclass(frozen=True)
class Scale:
    """What a sequence of codes shows: its quantity, the time between frames and the size of a pixel.

    A code x stands for 0 up to 5, for `(x - 2) / 90.66` up to 18, and then for `exp((x - 83.9) / 38.9)`, in
    kg/m² or mm/h. So rain under 0.039 mm/h is dry. An accumulation (mm a time step) and a reflectivity (dBZ
    by Z = 200 R^1.6, with dry at -32) follow from that rain rate.

    Attributes:
        quantity: "vil", "rain_rate", "accumulation" or "reflectivity".
        minutes: The time from one frame to the next.
        pixel_km: The side of a pixel.
    """

    quantity: str
    minutes: float
    pixel_km: float

    def __post_init__(self) -> None:
        require_choice("The scale's quantity", self.quantity, QUANTITIES)
        for name in ("minutes", "pixel_km"):
            value = getattr(self, name)
            if not is_positive_number(value):
                raise ConfigError(f"The scale's {name} is {value!r}; give a positive number.")
            # A checkpoint holds plain data, which a NumPy scalar is not.
            object.__setattr__(self, name, float(value))

    def check(self, dataset: object) -> None:
        """Refuse a dataset that knows its scale to be another than this one, a model's."""
        dataset_scale = getattr(dataset, "scale", self)
        if dataset_scale != self:
            raise ConfigError(f"The dataset has {dataset_scale}, and the model {self}; give both the same.")

    @property
    def units(self) -> str:
        """The units of the quantity, such as mm/h."""
        return QUANTITIES[self.quantity].units

    def to_physical(self, codes: ArrayLike) -> NDArray[np.floating]:
        """Codes -> `units`, by SEVIR's curve. 255 is the top of the curve, so mask observations first."""
        linear = VIL_CURVE.decode(np.asarray(codes, dtype=np.float64))
        return Units(self.quantity, minutes=self.minutes).from_linear(linear)

    def from_physical(self, values: ArrayLike) -> NDArray[np.floating]:
        """`units` -> codes, not rounded. They stop at 254, since an observed 255 is missing."""
        units = Units(self.quantity, minutes=self.minutes)
        return VIL_CURVE.encode(units.to_linear(np.asarray(values, dtype=np.float64)))
