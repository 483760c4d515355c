"""Where pixels are: a grid's axes, coordinates and projection, and the size of a pixel."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from openstl_llmdiff.core.errors import DataError
from openstl_llmdiff.radar.projection import parse_projection

if TYPE_CHECKING:
    import pyproj
    import xarray as xr

MAX_PIXELS = 2**27
"""134 million. The largest composites, MRMS at half a kilometre, have 98 million."""
MAX_SIDE = 2**16


@dataclass(frozen=True)
class Grid:
    """A grid with north up and east to the right, which is how models see it.

    Attributes:
        coords: The coordinates along `dims`, and the projection as the coordinate `crs`, a CF grid mapping
            in the units of the axes.
        dims: The names of the axes (y, x).
        shape: Their lengths.
        steps: For each axis, -1 if the source stores it the other way round, or else 1.
        sides: The height and width of the central pixel on the ground, in km.
    """

    coords: xr.Dataset
    dims: tuple[str, str]
    shape: tuple[int, int]
    steps: tuple[int, int]
    sides: tuple[float, float]

    @property
    def pixel_km(self) -> float:
        """The side of a square of the pixel's area."""
        return float(np.sqrt(self.sides[0] * self.sides[1]))

    @property
    def turn(self) -> dict[str, slice]:
        """For `isel`: from the stored order to north up, and back."""
        return {dim: slice(None, None, step) for dim, step in zip(self.dims, self.steps, strict=True)}

    @property
    def mapping(self) -> dict[str, str]:
        """The attribute that ties a variable to the projection."""
        return {"grid_mapping": "crs"} if "crs" in self.coords else {}

    @cached_property
    def crs(self) -> pyproj.CRS | None:
        """The projection, if it is known. Take x and y in that order, as with pyproj's `always_xy`."""
        text = self.coords["crs"].attrs.get("crs_wkt") if "crs" in self.coords else None
        return parse_projection(text) if text else None

    @property
    def transform(self) -> tuple[float, float, float, float, float, float] | None:
        """The affine map (a, b, c, d, e, f) as rasterio orders it, or None if an axis has no coordinate.

        x = a column + c and y = e row + f in the units of `crs`, counted from the north-west corner of
        the north-west pixel.
        """
        if not all(dim in self.coords for dim in self.dims):
            return None
        y, x = (self.coords[dim].values.astype(float) for dim in self.dims)
        down, across = (float(axis[-1] - axis[0]) / (len(axis) - 1) for axis in (y, x))
        return across, 0.0, float(x[0]) - across / 2, 0.0, down, float(y[0]) - down / 2

    @property
    def place(self) -> str:
        """What tells one radar from another: the centre on Earth, or without a projection the whole grid."""
        if self.transform is None:
            return str(self)
        x, y = (float(self.coords[dim].values.mean()) for dim in reversed(self.dims))
        if self.crs is None:
            return f"{self} around x = {x:g}, y = {y:g}"
        import pyproj

        to_degrees = pyproj.Transformer.from_crs(self.crs, self.crs.geodetic_crs, always_xy=True)
        lon, lat = to_degrees.transform(x, y)
        # Not the pixels, which depend on the model's scale and on what a packed file states.
        return f"{lat:.1f} N, {lon:.1f} E"

    def coarsened(self, factor: int) -> Grid:
        """The grid of whole `factor` x `factor` blocks, counted from the north-west corner."""
        if factor == 1:
            return self
        blocks = {dim: factor for dim in self.dims if dim in self.coords.dims}
        coords = self.coords.coarsen(blocks, boundary="trim").reduce(np.mean) if blocks else self.coords
        (height, width), (tall, wide) = self.shape, self.sides
        return replace(
            self,
            coords=coords,
            shape=(height // factor, width // factor),
            sides=(tall * factor, wide * factor),
        )

    def matches(self, other: Grid) -> bool:
        """Whether the pixels of both grids lie in the same places."""
        if self is other:
            return True
        if self.shape != other.shape or not np.allclose(self.sides, other.sides, rtol=0.01):
            return False
        if self.crs is not None and other.crs is not None and self.crs != other.crs:
            return False
        return all(
            name in other.coords and _are_close(coordinate.values, other.coords[name].values)
            for name, coordinate in self.coords.variables.items()
            if coordinate.ndim
        )

    def __str__(self) -> str:
        tall, wide = (f"{side:.3g}" for side in self.sides)
        return (
            f"{self.shape[0]} x {self.shape[1]} pixels of {tall if tall == wide else f'{tall} x {wide}'} km"
        )


def check_shape(shape: tuple[int, ...], source: object) -> None:
    """Refuse a frame of a size that no radar has, before anything of that size is allocated."""
    if len(shape) != 2 or not 2 <= min(shape) <= max(shape) <= MAX_SIDE or math.prod(shape) > MAX_PIXELS:
        raise DataError(
            f"{source} declares a frame of {' x '.join(map(str, shape))} pixels; "
            f"give two sides of 2 to {MAX_SIDE:,} pixels, and at most {MAX_PIXELS:,} in all."
        )


def _are_close(first: np.ndarray, second: np.ndarray) -> bool:
    """To a tenth of a pixel, which allows for coordinates that were rounded."""
    if first.shape != second.shape:
        return False
    pixel = max(np.nanmax(abs(np.diff(first, axis=axis))) for axis in range(first.ndim))
    return bool(np.allclose(first, second, rtol=0, atol=pixel / 10, equal_nan=True))
