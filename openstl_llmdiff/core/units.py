"""The quantities that radar comes in, and the way from each to linear units: mm/h, or kg/m² for VIL."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class QuantityKind(NamedTuple):
    """How a quantity is named in pictures and in CF files."""

    title: str
    units: str
    cf_units: str
    standard_name: str | None
    thresholds: tuple[float, ...]
    """For exceedance probabilities, unless the user has others."""


QUANTITIES = {
    "vil": QuantityKind("Vertically integrated liquid", "kg/m²", "kg m-2", None, (0.15, 0.75, 3.5, 12)),
    "rain_rate": QuantityKind("Rain rate", "mm/h", "mm h-1", "lwe_precipitation_rate", (0.5, 2, 10, 30)),
    "accumulation": QuantityKind(
        "Accumulation", "mm", "mm", "lwe_thickness_of_precipitation_amount", (0.1, 0.5, 1)
    ),
    "reflectivity": QuantityKind(
        "Reflectivity", "dBZ", "dBZ", "equivalent_reflectivity_factor", (20, 30, 40, 45)
    ),
}
MARSHALL_PALMER = (200.0, 1.6)
DRY_DBZ = -32.0
"""Stands for no rain, whose logarithm is not finite."""

ROUNDING = 1e-3
"""Interpolation and unpacking may leave a dry pixel this far below zero."""

# No radar measures anything beyond these. 95.5 dBZ is the byte 255 on the usual scale of half steps from -32.
_LOWEST_DBZ, _HIGHEST_DBZ = -100, 95
_HIGHEST_LINEAR = 5000
_USUAL_FILL = 999

_MILLIMETRES = {"mm": 1.0, "millimeter": 1, "millimetre": 1, "kgm-2": 1, "kg/m2": 1, "cm": 10, "m": 1000}
_MILLIMETRES |= {"in": 25.4, "inch": 25.4, "inche": 25.4}
_MINUTES = {"s": 1 / 60, "sec": 1 / 60, "second": 1 / 60, "min": 1, "minute": 1}
_MINUTES |= {"h": 60, "hr": 60, "hour": 60, "d": 1440, "day": 1440}
_DEPTH, _TIME = "|".join(_MILLIMETRES), "|".join(_MINUTES)
_SPELLING = re.compile(rf"({_DEPTH})s??(?:(/|per)?([1-9]\d*(?:\.\d+)?)?({_TIME})(?(2)s?|-1))?")
_PUNCTUATION = re.compile(r"[\s*^·(){}_]|(?<!\d)\.|\.(?!\d)")


@dataclass(frozen=True)
class Units:
    """What stored values mean.

    Attributes:
        factor: Stored values times this are in the quantity's own units.
        minutes: The period of an accumulation, once it is known.
        zr: `a` and `b` of Z = a R^b.
        coded: The values are codes on 0..255.
    """

    quantity: str
    factor: float = 1
    minutes: float | None = None
    zr: tuple[float, float] = MARSHALL_PALMER
    coded: bool = False

    def converts_to(self, quantity: str) -> bool:
        """Whether these values can be given as `quantity`. VIL and rain do not convert into each other."""
        return (self.quantity == "vil") == (quantity == "vil")

    def is_possible(self, values: NDArray[np.floating]) -> NDArray[np.bool_]:
        """False for NaN, and for a fill value that the file does not declare, such as -999 or 999."""
        if self.quantity == "reflectivity":
            return ((values >= _LOWEST_DBZ) & (values < _HIGHEST_DBZ)) | np.isneginf(values)
        lowest, highest = -ROUNDING / self._to_linear, _HIGHEST_LINEAR / self._to_linear
        return (values > lowest) & (values < highest) & (values != _USUAL_FILL)

    def to_linear(self, values: NDArray[np.floating]) -> NDArray[np.floating]:
        """Stored values -> mm/h, or kg/m² for VIL."""
        if self.quantity == "reflectivity":
            a, b = self.zr
            return (10 ** (values / 10) / a) ** (1 / b)
        return np.maximum(values, 0) * self._to_linear

    def from_linear(self, values: NDArray[np.floating]) -> NDArray[np.floating]:
        """The inverse of `to_linear`. Dry is `DRY_DBZ` as a reflectivity."""
        if self.quantity == "reflectivity":
            a, b = self.zr
            with np.errstate(divide="ignore"):
                return np.maximum(10 * np.log10(a * values**b), DRY_DBZ)
        return values / self._to_linear

    @property
    def _to_linear(self) -> float:
        if self.quantity != "accumulation":
            return self.factor
        assert self.minutes is not None
        return self.factor * 60 / self.minutes

    def __str__(self) -> str:
        if self.coded:
            return f"codes of {self.quantity.replace('_', ' ')}"
        units = QUANTITIES[self.quantity].units
        units = units if self.factor == 1 else f"units of {self.factor:g} {units}"
        if self.quantity == "reflectivity":
            return f"reflectivity in {units} (Z = {self.zr[0]:g} R^{self.zr[1]:g})"
        if self.quantity == "accumulation" and self.minutes:
            return f"accumulation in {units} per {self.minutes:g} minutes"
        return f"{'VIL' if self.quantity == 'vil' else self.quantity.replace('_', ' ')} in {units}"


def stated_zr(metadata: Mapping[Any, Any]) -> tuple[float, float]:
    """The Z-R relation that pysteps' metadata state as `zr_a` and `zr_b`, or else Marshall and Palmer's."""
    a, b = MARSHALL_PALMER
    return float(metadata.get("zr_a", a)), float(metadata.get("zr_b", b))


def parse_units(text: str, names: str = "") -> Units | None:
    """The units that `text` spells, if they are radar's.

    A variable's `names` settle two cases: unless it is called rain, kg m-2 is VIL and m s-1 is not radar.
    """
    plain = _PUNCTUATION.sub("", text.lower().translate(str.maketrans("\N{MINUS SIGN}⁻¹²", "--12")))
    if plain in ("dbz", "dbze", "dbzh"):
        return Units("reflectivity")
    if not (match := _SPELLING.fullmatch(plain)):
        return None
    depth, count, time = match[1], float(match[3] or 1), match[4]
    names = names.lower()
    is_rain = re.search("rain|precip|accum", names) and not re.search("vil|integrated", names)
    if depth == "m" and not is_rain:
        return None
    if time:
        return Units("rain_rate", _MILLIMETRES[depth] * 60 / (count * _MINUTES[time]))
    return Units("vil") if "kg" in depth and not is_rain else Units("accumulation", _MILLIMETRES[depth])
