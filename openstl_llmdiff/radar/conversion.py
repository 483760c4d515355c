"""Bringing frames to a model's quantity and pixel size, as codes."""

from dataclasses import replace

import numpy as np
from einops import reduce
from numpy.typing import NDArray

from openstl_llmdiff.core.encoding import MISSING, VIL_CURVE
from openstl_llmdiff.core.errors import DataError
from openstl_llmdiff.core.scale import Scale
from openstl_llmdiff.core.units import MARSHALL_PALMER, Units
from openstl_llmdiff.radar.frames import Frame, Part, Radar, readable
from openstl_llmdiff.radar.grid import Grid
from openstl_llmdiff.radar.reading import option

PIXEL_TOLERANCE = 0.3


class Conversion:
    """From the frames of `radar` to codes on `scale`, on the averaged `grid`.

    A `part` of that grid is only for frames that can be read `in_parts`.
    """

    def __init__(self, radar: Radar, scale: Scale) -> None:
        self.scale = scale
        for units, source in {frame.units: frame.source for frame in radar.frames}.items():
            if not units.converts_to(scale.quantity):
                or_units = f", or correct the units with {option('units')}" * (not units.coded)
                raise DataError(
                    f"{source} holds {units}, which cannot be converted to the model's "
                    f"{Units(scale.quantity)}; use a model trained on that quantity{or_units}."
                )
        self.factor = averaging_factor(radar.grid, scale.pixel_km, radar.name)
        self.grid = radar.grid.coarsened(self.factor)
        self.units = self._units(radar.frames[-1])
        taken = (
            f"averaged {self.factor} x {self.factor} to {self.grid}"
            if self.factor > 1
            else "taken as they are"
        )
        target = Units(scale.quantity, minutes=scale.minutes)
        converted = f", converted to {target}" * (str(self.units) != str(target) and not self.units.coded)
        self.summary = f"{self.units}{converted}; {radar.grid}, {taken} for a {scale.pixel_km:g} km model"

    def linear(self, frame: Frame, part: Part | None = None) -> NDArray[np.floating]:
        """(H, W) in mm/h or kg/m². A block with a missing pixel is NaN."""
        values, units = self._read(frame, part).astype(np.float32), self._units(frame)
        if units.coded:
            linear = np.where(values == MISSING, np.nan, VIL_CURVE.decode(values))
        else:
            linear = units.to_linear(np.where(units.is_possible(values), values, np.nan))
        return block_means(linear, self.factor)

    def codes(self, frame: Frame, part: Part | None = None) -> NDArray[np.floating]:
        """(H, W) codes that are not rounded, so that the last digit of a value cannot move a forecast."""
        if self._is_ready(frame):
            return self._read(frame, part).astype(np.float32)
        codes = np.nan_to_num(VIL_CURVE.encode(self.linear(frame, part)), nan=MISSING)
        # What rounds to dry in training is dry here too. 0 dBZ, a common code for no echo, is 5.3.
        return codes * (codes >= 5.5)

    def whole_codes(self, frame: Frame, part: Part | None = None) -> NDArray[np.uint8]:
        if self._is_ready(frame):
            return self._read(frame, part).astype(np.uint8)
        return round_codes(self.codes(frame, part))

    def _read(self, frame: Frame, part: Part | None) -> np.ndarray:
        with readable(frame.source):
            if part is None:
                return frame.read()
            return frame.read(tuple(slice(cut.start * self.factor, cut.stop * self.factor) for cut in part))

    def _is_ready(self, frame: Frame) -> bool:
        return frame.units.coded and self.factor == 1

    def _units(self, frame: Frame) -> Units:
        # A reflectivity model's codes stand for dBZ, whatever rain the local Z-R relation makes of them.
        return (
            replace(frame.units, zr=MARSHALL_PALMER) if self.scale.quantity == "reflectivity" else frame.units
        )


def round_codes(codes: NDArray[np.floating]) -> NDArray[np.uint8]:
    """The nearest codes, with 0 for all that are dry."""
    whole = np.rint(codes).astype(np.uint8)
    return whole * (whole > 5)


def block_means(fields: NDArray[np.float32], factor: int) -> NDArray[np.float32]:
    """Average (..., H, W) over whole blocks of `factor` pixels a side. A block with a NaN is NaN."""
    height, width = (side // factor * factor for side in fields.shape[-2:])
    return reduce(fields[..., :height, :width], "... (h i) (w j) -> ... h w", "mean", i=factor, j=factor)


def averaging_factor(grid: Grid, pixel_km: float, source: str) -> int:
    """The side of the blocks whose size comes nearest to a model's `pixel_km`.

    Raises:
        DataError: If none comes near enough. It names `source`.
    """
    if max(grid.sides) >= 2 * min(grid.sides):
        raise DataError(f"{source} has {grid}, far from square; regrid it.")
    rounded_down = int(pixel_km / grid.pixel_km)
    candidates = max(1, rounded_down), rounded_down + 1
    factor = min(candidates, key=lambda side: abs(side * grid.pixel_km - pixel_km))
    mismatch = abs(factor * grid.pixel_km / pixel_km - 1)
    if round(mismatch, 6) > PIXEL_TOLERANCE or factor > min(grid.shape):
        raise DataError(
            f"{source} has a pixel size of {grid.pixel_km:.3g} km, and no averaging of it comes within "
            f"{PIXEL_TOLERANCE:.0%} of the model's {pixel_km:g} km; train a model for this pixel size."
        )
    return factor
