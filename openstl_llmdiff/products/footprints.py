"""Which pixels make up each place, and the members' values there."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray

from openstl_llmdiff.products.geography import Locator, require_located
from openstl_llmdiff.products.places import Places
from openstl_llmdiff.radar.grid import Grid

ROUNDING = 1e-9
"""A pixel with less of the share that the fullest one has is outside an area, but for rounding."""


class PlaceValues(NamedTuple):
    """What a field holds at P places.

    Attributes:
        members: (M, P), each member's mean over the covered part. NaN for a place without one.
        covered: (P,), the share of the place that has a forecast.
        unseen: (P,), the share of the covered part whose air is unseen.
    """

    members: NDArray[np.float32]
    covered: np.ndarray
    unseen: np.ndarray


class Footprints:
    """The pixels of each place, each with its share of the place's area. A point is the pixel it lies in.

    Args:
        places: In longitude and latitude.
        grid: Whose pixels are meant, north up.

    Attributes:
        outlines: Each place's geometry in columns and rows.
        seemingly_swapped: The names of those off the grid that latitude and longitude would put on it.

    Raises:
        DataError: The grid has no projection.
    """

    def __init__(self, places: Places, grid: Grid) -> None:
        require_located(grid, "places")
        locator = Locator(grid)
        self.names = list(places)
        self.outlines = [locator.project(geometry) for geometry in places.values()]
        pixels, shares = zip(*(_footprint(outline, locator) for outline in self.outlines), strict=True)
        self._pixels, self._shares = np.concatenate(pixels), np.concatenate(shares)
        self._place = np.repeat(np.arange(len(places)), [len(each) for each in pixels])
        off_grid = (name for name, each in zip(places, pixels, strict=True) if not len(each))
        self.seemingly_swapped = [name for name in off_grid if _is_on_grid_if_swapped(places[name], locator)]

    def read(self, members: NDArray[np.floating], unseen: NDArray[np.bool_]) -> PlaceValues:
        """The places' values of members (M, H, W), in which NaN is no coverage, and of a flag (H, W)."""
        is_missing = np.zeros(len(self._pixels), dtype=bool)
        for member in members:
            is_missing |= np.isnan(member.take(self._pixels))
        pixels, shares, place = (each[~is_missing] for each in (self._pixels, self._shares, self._place))
        covered = np.bincount(place, shares, len(self.names))

        def mean(field: np.ndarray) -> np.ndarray:
            with np.errstate(invalid="ignore"):
                return np.bincount(place, shares * field.take(pixels), len(self.names)) / covered

        return PlaceValues(np.array([mean(member) for member in members], np.float32), covered, mean(unseen))


def _is_on_grid_if_swapped(place: shapely.Geometry, locator: Locator) -> bool:
    lat, lon = shapely.get_coordinates(place)[0]
    pixels, _ = _footprint(locator.project(shapely.Point(lon, lat)), locator)
    return len(pixels) > 0


def _footprint(outline: shapely.Geometry, locator: Locator) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    """The flat index of each pixel of a place on the grid, and its share of the whole place."""
    height, width = locator.shape
    nothing = np.empty(0, np.intp), np.empty(0)
    if outline.is_empty:
        return nothing
    if outline.geom_type == "Point":
        column, row = math.floor(outline.x), math.floor(outline.y)
        is_inside = 0 <= row < height and 0 <= column < width
        return (np.array([row * width + column]), np.ones(1)) if is_inside else nothing

    outline = shapely.make_valid(outline, method="structure", keep_collapsed=False)
    on_grid = outline.intersection(shapely.box(0, 0, width, height))
    if on_grid.area == 0:
        return nothing
    left, top = np.floor(on_grid.bounds[:2]).astype(int)
    right, bottom = np.ceil(on_grid.bounds[2:]).astype(int)
    inside = _share_inside(on_grid, (left, top), (bottom - top, right - left))
    rows, columns = np.nonzero(inside > ROUNDING * inside.max())
    ground = _ground_areas(locator, np.arange(left, right + 1), np.arange(top, bottom + 1))
    areas = (inside * ground)[rows, columns]
    return (rows + top) * width + columns + left, areas / areas.sum() * (on_grid.area / outline.area)


def _share_inside(area: shapely.Geometry, corner: tuple[int, int], shape: tuple[int, int]) -> np.ndarray:
    """The exact share of each pixel that lies in `area`, for `shape` pixels from the (column, row) `corner`.

    Each piece of the border adds or takes away, by its direction, all that lies to its right in its row.
    Intersecting every pixel with the area would take a hundred times as long.
    """
    rings = shapely.get_rings(shapely.get_parts(shapely.orient_polygons(shapely.segmentize(area, 1))))
    points, ring = shapely.get_coordinates(rings, return_index=True)
    points -= corner
    is_edge = ring[1:] == ring[:-1]
    start, end = points[:-1][is_edge], points[1:][is_edge]

    # An edge is at most a pixel long, so it crosses at most one line between columns and one between rows.
    run = end - start
    crossings = (np.floor(np.maximum(start, end)) - start) / np.where(run == 0, 1, run)
    cuts = np.sort(np.column_stack([np.zeros(len(run)), crossings.clip(0, 1), np.ones(len(run))]), axis=1)
    middles = (cuts[:, 1:] + cuts[:, :-1]) / 2
    x, y = (start[:, [axis]] + middles * run[:, [axis]] for axis in (0, 1))
    heights = np.diff(cuts, axis=1) * run[:, [1]]

    row, column = y.astype(int).clip(0, shape[0] - 1), x.astype(int).clip(0, shape[1] - 1)
    changes = np.zeros((shape[0], shape[1] + 1))
    np.add.at(changes, (row, column), heights * (column + 1 - x))
    np.add.at(changes, (row, column + 1), heights * (x - column))
    return np.abs(changes.cumsum(axis=1)[:, :-1])


def _ground_areas(locator: Locator, columns: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The areas on a unit sphere of the pixels between these edges, which vary on most grids."""
    lon, lat = np.radians(locator.to_degrees(columns, rows[:, None]))
    corners = np.stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)], axis=-1)
    diagonals = corners[1:, 1:] - corners[:-1, :-1], corners[1:, :-1] - corners[:-1, 1:]
    return np.linalg.norm(np.cross(*diagonals), axis=-1) / 2
