"""How a physical quantity is shown to a network, and the way back."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, TypeVar

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

Values = TypeVar("Values")

CODES = "codes"
"""The `units` of values that are codes on 0..255."""

TOP_CODE = 255
"""The code that 1 stands for on the 0..1 scale of tiled models and of published scores."""

MISSING = 255
"""The code of an observed pixel that no radar covered. In a forecast it is an ordinary value."""
LAST_DRY_CODE = 5
"""This code and all below it stand for no rain."""

# SEVIR's curve, from the dataset's documentation: a line up to code 18, and an exponential above it.
_LAST_LINEAR_CODE = 18
_LINEAR_OFFSET, _LINEAR_SLOPE = 2, 90.66
_LOG_OFFSET, _LOG_SLOPE = 83.9, 38.9


class Encoding(Protocol[Values]):
    """A rising map from linear units (mm/h, or kg/m² for VIL) to a network's values. NaN stays NaN."""

    def encode(self, linear: Values) -> Values:
        """Linear units -> what a network sees, in the same shape."""

    def decode(self, encoded: Values) -> Values:
        """What a network gives -> linear units, in the same shape."""


class VILEncoding(Encoding[np.ndarray]):
    """SEVIR's codes on 0..255, for arrays. They reach 79 kg/m², or 79 mm/h when they hold rain."""

    def encode(self, linear: np.ndarray) -> np.ndarray:
        """Linear units -> codes, not rounded. They stop at 254, since an observed 255 is missing."""
        last_dry = (LAST_DRY_CODE - _LINEAR_OFFSET) / _LINEAR_SLOPE
        last_linear = (_LAST_LINEAR_CODE - _LINEAR_OFFSET) / _LINEAR_SLOPE
        on_line = linear * _LINEAR_SLOPE + _LINEAR_OFFSET
        on_exponential = self.logarithmic_codes(np.maximum(linear, last_linear))
        # The two pieces do not quite meet; what lies between them is code 18.
        on_exponential = on_exponential.clip(_LAST_LINEAR_CODE, MISSING - 1)
        codes = np.where(linear <= last_linear, on_line, on_exponential)
        return np.where(linear <= last_dry, 0, codes)

    def decode(self, encoded: np.ndarray) -> np.ndarray:
        """Codes -> linear units. 255 is the top of the curve, so mask observations first."""
        is_wet = encoded > LAST_DRY_CODE
        on_line = is_wet * (encoded - _LINEAR_OFFSET).clip(min=0) / _LINEAR_SLOPE
        on_exponential = np.exp((encoded - _LOG_OFFSET) / _LOG_SLOPE)
        return np.where(encoded <= _LAST_LINEAR_CODE, on_line, on_exponential)

    @staticmethod
    def logarithmic_codes(linear: np.ndarray) -> np.ndarray:
        """Positive linear values -> codes by the curve's upper piece alone, without limits."""
        return _LOG_OFFSET + _LOG_SLOPE * np.log(linear)


VIL_CURVE = VILEncoding()


@dataclass(frozen=True)
class LogRainEncoding(Encoding["Tensor"]):
    """`log(1 + R / knee) / divisor` of a rain rate R, for tensors. It has no upper limit, and dry is 0.

    Attributes:
        knee: The rate in mm/h at which the map turns from linear to logarithmic.
        divisor: Brings ordinary rain to values near 1.
    """

    knee: float = 0.5
    divisor: float = 3.0

    def encode(self, linear: Tensor) -> Tensor:
        """Rates in mm/h -> the network's values."""
        return (linear / self.knee).log1p() / self.divisor

    def decode(self, encoded: Tensor) -> Tensor:
        """The network's values -> rates in mm/h. Negative values are dry."""
        return (encoded.clamp(min=0) * self.divisor).expm1() * self.knee
