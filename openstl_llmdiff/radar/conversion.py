"""Bringing frames to a model's quantity and pixel size, as codes."""

import numpy as np
from einops import reduce
from numpy.typing import NDArray

from openstl_llmdiff.core.encoding import LAST_DRY_CODE, MISSING, VIL_CURVE
from openstl_llmdiff.core.errors import DataError
from openstl_llmdiff.core.scale import Scale
from openstl_llmdiff.core.units import Units
from openstl_llmdiff.radar.frames import Frame, Part, Radar
from openstl_llmdiff.radar.grid import Grid

PIXEL_TOLERANCE = 0.3
"""The share by which an averaged pixel may differ from the model's."""


class Conversion:
    """From the frames of `radar` to codes on a tiled model's `scale`.

    Attributes:
        factor: The side of the blocks of pixels that are averaged.
        grid: That of the blocks. A `part` of it can be asked only of frames that are read `in_parts`.
        units: How the newest frame is read.

    Raises:
        DataError: If the radar's quantity or pixel size cannot be brought to `scale`.
    """

    def __init__(self, radar: Radar, scale: Scale) -> None:
        for frame in radar.frames:
            frame.require_quantity(scale.quantity)
        self.scale = scale
        self.factor = averaging_factor(radar.grid, scale.pixel_km, radar.name)
        self.grid = radar.grid.coarsened(self.factor)
        self.units = radar.frames[-1].in_terms_of(scale.quantity).units
        self._radar_grid = radar.grid

    @property
    def summary(self) -> str:
        """What is converted, for a log."""
        values = str(self.units)
        target = str(Units(self.scale.quantity, minutes=self.scale.minutes))
        if values != target and not self.units.coded:
            values += f", converted to {target}"
        pixels = "taken as they are"
        if self.factor > 1:
            pixels = f"averaged {self.factor} x {self.factor} to {self.grid}"
        return f"{values}; {self._radar_grid}, {pixels} for a {self.scale.pixel_km:g} km model"

    def linear(self, frame: Frame, part: Part | None = None) -> NDArray[np.float32]:
        """(H, W) in mm/h or kg/m². A block with a missing pixel is NaN."""
        if part is not None:
            rows, columns = (slice(cut.start * self.factor, cut.stop * self.factor) for cut in part)
            part = rows, columns
        values = frame.in_terms_of(self.scale.quantity).linear(part)
        return block_means(values, self.factor)

    def whole_codes(self, frame: Frame, part: Part | None = None) -> NDArray[np.uint8]:
        """(H, W) codes with 255 for missing, as datasets give them. Stored codes stay as they are."""
        if frame.units.coded and self.factor == 1:
            return frame.read(part).astype(np.uint8)
        return round_codes(observed_codes(self.linear(frame, part)))


def observed_codes(linear: NDArray[np.floating]) -> NDArray[np.floating]:
    """Values in mm/h or kg/m², NaN for missing -> a tiled model's input, with 255 for missing.

    The codes are not rounded, so that the last digit of a value cannot move a forecast.
    """
    codes = np.nan_to_num(VIL_CURVE.encode(linear), nan=MISSING)
    # What rounds to dry in training is dry here too: 0 dBZ, a common value for no echo, is code 5.3.
    return np.where(codes < LAST_DRY_CODE + 0.5, 0, codes)


def round_codes(codes: NDArray[np.floating]) -> NDArray[np.uint8]:
    """The nearest codes, with 0 for all that are dry."""
    whole = np.rint(codes).astype(np.uint8)
    whole[whole <= LAST_DRY_CODE] = 0
    return whole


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
