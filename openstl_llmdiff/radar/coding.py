"""From the numbers that a file stores to the values that they stand for."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from openstl_llmdiff.core.units import Units


@dataclass(frozen=True)
class Coding:
    """value = gain * stored + offset, but for the stored numbers that have a meaning of their own.

    Attributes:
        gain: The step between neighbouring stored numbers.
        offset: The value of a stored 0.
        nodata: Stored numbers that mean no coverage.
        undetect: Stored numbers that mean dry, which may include NaN. These win over `nodata`.
        valid: Stored numbers outside this range, both ends included, mean no coverage.
        levels: The value of each stored number from 0, for a scale that is not linear.
    """

    gain: float = 1
    offset: float = 0
    nodata: tuple[float, ...] = ()
    undetect: tuple[float, ...] = ()
    valid: tuple[float, float] = (-np.inf, np.inf)
    levels: tuple[float, ...] = ()

    def corrected(self, nodata: float | None, undetect: float | None) -> Self:
        """With the two numbers that a user may state. They overrule what the file says of them."""
        coding = self
        if nodata is not None:
            others = tuple(number for number in self.undetect if number != nodata)
            coding = replace(coding, nodata=(*self.nodata, nodata), undetect=others)
        if undetect is not None:
            coding = replace(coding, undetect=(*coding.undetect, undetect))
        return coding

    def decode(self, stored: np.ndarray, units: Units) -> NDArray[np.float32]:
        """A new array of values in `units`. No coverage is NaN, and dry is 0, or -inf in dBZ."""
        with np.errstate(over="ignore", invalid="ignore"):
            is_scaled = (self.gain, self.offset) != (1, 0)
            values = stored * np.float64(self.gain) + self.offset if is_scaled else stored
            values = (np.take(self.levels, stored) if self.levels else values).astype(np.float32)
            for number in self.nodata:
                values[_equals(stored, number)] = np.nan
            if np.isfinite(self.valid).any():
                values[(stored < self.valid[0]) | (stored > self.valid[1])] = np.nan
            for number in self.undetect:
                values[_equals(stored, number)] = -np.inf if units.quantity == "reflectivity" else 0
        return values


def _equals(stored: np.ndarray, number: float) -> NDArray[np.bool_]:
    # A Python float is compared in the precision of a float array, so that -999.9 matches in float32.
    return np.isnan(stored) if np.isnan(number) else stored == float(number)
