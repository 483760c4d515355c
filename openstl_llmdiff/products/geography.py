"""From longitude and latitude to a grid's pixels, and back."""

from __future__ import annotations

import numpy as np
import pyproj
import shapely
from numpy.typing import ArrayLike, NDArray

from openstl_llmdiff.core.errors import DataError
from openstl_llmdiff.radar.grid import Grid

LONGEST_EDGE = 0.05
"""Degrees. An edge that is straight in longitude and latitude bends by under a metre over this length."""

_FAR = 1e12
"""Stands for a point that the projection cannot hold, since GEOS takes only finite ones."""


def is_located(grid: Grid) -> bool:
    """Whether the grid says where on the Earth its pixels are."""
    return grid.crs is not None and grid.transform is not None


def require_located(grid: Grid, what: str) -> None:
    """Refuse `what`, such as "GeoTIFFs", for a grid that does not say where it is."""
    if not is_located(grid):
        raise DataError(
            f"The radar's grid has no projection, which {what} need; "
            "give the radar a CF grid mapping or axes in degrees, or do without them."
        )


class Locator:
    """Converts WGS 84 degrees to and from columns and rows, counted from a grid's north-west corner.

    Args:
        grid: One that `is_located`.
    """

    def __init__(self, grid: Grid) -> None:
        assert grid.crs is not None and grid.transform is not None
        self.shape = grid.shape
        self.area_km2 = grid.pixel_km**2 * grid.shape[0] * grid.shape[1]
        self._across, _, self._west, _, self._down, self._north = grid.transform
        self._in_degrees = grid.crs.is_geographic
        self._projection = pyproj.Transformer.from_crs("EPSG:4326", grid.crs, always_xy=True)

    def to_degrees(self, columns: ArrayLike, rows: ArrayLike) -> tuple[NDArray, NDArray]:
        """The longitudes and latitudes of columns and rows, which are broadcast against each other."""
        columns, rows = np.broadcast_arrays(columns, rows)
        x, y = self._west + self._across * columns, self._north + self._down * rows
        return self._projection.transform(x, y, direction="INVERSE")

    def mesh(self, nodes: int, margin: float = 0) -> tuple[NDArray, NDArray]:
        """The degrees (nodes, nodes) from corner to corner of the grid, with `margin` pixels around it.

        Longitudes do not jump at the date line. Where the projection ends, both are NaN.
        """
        rows, columns = (np.linspace(-margin, side + margin, nodes) for side in self.shape)
        degrees = np.array(self.to_degrees(columns, rows[:, None]))
        lon, lat = np.where(np.isfinite(degrees), degrees, np.nan)
        return _near_longitude(lon, lon[nodes // 2, nodes // 2]), lat

    def project(self, geometry: shapely.Geometry) -> shapely.Geometry:
        """A geometry in degrees -> the same in pixels, or an empty one if the projection cannot hold it."""
        detailed = shapely.segmentize(geometry, LONGEST_EDGE)
        if detailed.geom_type == "MultiPolygon":
            projected = shapely.MultiPolygon([shapely.transform(p, self._pixels) for p in detailed.geoms])
        else:
            projected = shapely.transform(detailed, self._pixels)
        return shapely.Point() if (np.abs(projected.bounds) >= _FAR).any() else projected

    def _pixels(self, points: NDArray) -> NDArray:
        """The longitudes and latitudes (N, 2) along one outline -> its columns and rows."""
        x, y = self._projection.transform(*points.T)
        if self._in_degrees and len(points):
            # It moves as a whole: cut on the far side of the Earth, it would stretch across the grid.
            x = np.unwrap(x, period=360)
            middle = (x.min() + x.max()) / 2
            x += _near_longitude(middle, self._west + self._across * self.shape[1] / 2) - middle
        pixels = np.stack([(x - self._west) / self._across, (y - self._north) / self._down], axis=-1)
        return np.nan_to_num(pixels, nan=_FAR, posinf=_FAR, neginf=_FAR)


def _near_longitude(longitude: NDArray, centre: float) -> NDArray:
    """The same meridians, numbered within 180 degrees of `centre`."""
    with np.errstate(invalid="ignore"):
        return longitude - 360 * np.round((longitude - centre) / 360)
