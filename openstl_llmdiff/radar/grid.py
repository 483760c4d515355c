"""Where pixels are: a grid's axes, coordinates and projection, and the size of a pixel."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from openstl_llmdiff.core.errors import DataError
from openstl_llmdiff.radar.reading import option

if TYPE_CHECKING:
    import pyproj
    import xarray as xr

KM_PER_DEGREE = 111.195
_HINTS = {
    "Y": r"(n|ch|dim_?|grid_?)?y(c|0|_?(dim|coord|axis)\w*)?|n?rows?|projection_y_coordinate|north(ing)?|"
    r"south_north|[nr]?lats?|(grid_)?latitudes?|degrees?_?n(orth)?",
    "X": r"(n|ch|dim_?|grid_?)?x(c|0|_?(dim|coord|axis)\w*)?|n?col(umn)?s?|projection_x_coordinate|"
    r"east(ing)?|west_east|[nr]?lon[gs]?|(grid_)?longitudes?|degrees?_?e(ast)?",
}


@dataclass(frozen=True)
class Grid:
    """A grid with north up and east to the right, which is how models see it.

    Attributes:
        coords: The coordinates along `dims`, and the projection as the coordinate `crs`.
        dims, shape: The names and lengths of the axes (y, x).
        steps: For each axis, -1 if the source stores it the other way round, or else 1.
        sides: The height and width of a pixel in km.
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
        if "crs" not in self.coords:
            return None
        import pyproj

        return pyproj.CRS.from_cf(self.coords["crs"].attrs)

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
        axes = [(a, b) for a, b in zip(self.dims, other.dims, strict=True) if a in self.coords]
        return self.shape == other.shape and all(
            b in other.coords and np.allclose(self.coords[a], other.coords[b], rtol=1e-6) for a, b in axes
        )

    def __str__(self) -> str:
        tall, wide = (f"{side:.3g}" for side in self.sides)
        return (
            f"{self.shape[0]} x {self.shape[1]} pixels of {tall if tall == wide else f'{tall} x {wide}'} km"
        )


def grid_of(frame: xr.DataArray, crs: dict | None, pixel_km: float | None, source: object) -> Grid:
    """The grid of one frame. Axes that nothing names are (y, x), and without coordinates north is up."""
    import xarray as xr

    y, x = map(str, frame.dims[::-1] if _is_x_first(frame) else frame.dims)
    kept = {name: c.variable for name, c in frame.coords.items() if c.ndim and c.dtype.kind in "fiu"}
    coords = xr.Dataset(coords=kept).transpose(y, x, missing_dims="ignore").compute().copy(deep=True)
    for name in kept:
        coords[name].encoding = {}
        if axis_of(coords[name]) == "X" and _in_degrees(coords[name]):
            for axis in range(coords[name].ndim):
                coords[name] = coords[name].copy(data=np.unwrap(coords[name], period=360, axis=axis))
    northward, eastward = _along(coords, y, "Y"), _along(coords, x, "X")
    down, across = _spacing(northward, y, source), _spacing(eastward, x, source)
    sides = (pixel_km, pixel_km) if pixel_km else _sides(northward, eastward, (y, x), (down, across), source)
    grid = Grid(
        coords, (y, x), (frame.sizes[y], frame.sizes[x]), (1 - 2 * (down > 0), 1 - 2 * (across < 0)), sides
    )
    coords = coords.isel(grid.turn, missing_dims="ignore")
    for name in kept:
        coords[name].attrs = _cf_attributes(coords[name], {y: "Y", x: "X"}.get(str(name)))
    return replace(grid, coords=coords.assign_coords(crs=((), np.int32(0), crs)) if crs else coords)


def plain_grid(shape: tuple[int, ...], pixel_km: float | None, source: object) -> Grid:
    """The grid of an image that has north up and no coordinates."""
    import xarray as xr

    return grid_of(xr.DataArray(np.broadcast_to(0, shape), dims=("y", "x")), None, pixel_km, source)


def axis_of(coordinate: xr.DataArray) -> str | None:
    """ "Y" or "X", by the first of a coordinate's attributes and name that says so."""
    for word in (*map(coordinate.attrs.get, ("axis", "standard_name", "units")), coordinate.name):
        for axis, hints in _HINTS.items():
            if re.fullmatch(hints, str(word).lower()):
                return axis
    return None


def _is_x_first(frame: xr.DataArray) -> bool:
    """By what the axes or their coordinates are called, or else by the way that latitude changes most."""
    for dim, telling in zip(frame.dims, "XY", strict=True):
        for coordinate in frame[dim], *frame.coords.values():
            if coordinate.dims == (dim,) and (axis := axis_of(coordinate)):
                return axis == telling
    for coordinate in frame.coords.values():
        if coordinate.ndim == 2 and axis_of(coordinate) == "Y":
            north = coordinate.transpose(*frame.dims).values
            first, second = (np.nanmean(abs(np.diff(north, axis=along))) for along in (0, 1))
            return bool(second > first)
    return False


def _in_degrees(coordinate: xr.DataArray) -> bool:
    units = str(coordinate.attrs.get("units", "")).lower()
    return units.startswith("deg") if units else str(coordinate.name).lower().startswith(("lat", "lon"))


def _km_per_unit(coordinate: xr.DataArray) -> float | None:
    match = re.fullmatch(r"(k|kilo)?(m|met(er|re)s?)", str(coordinate.attrs.get("units")).lower())
    return (1 if match[1] else 1e-3) if match else None


def _along(coords: xr.Dataset, dim: str, axis: str) -> xr.DataArray | None:
    """The coordinate that measures an axis: its own if that has units, or else another that has."""
    own = coords[dim] if dim in coords else None  # noqa: SIM401, as `get` would make up row numbers
    if own is not None and (_km_per_unit(own) or _in_degrees(own)):
        return own
    others = [c for c in coords.coords.values() if dim in c.dims and axis_of(c) == axis]
    measures = [*filter(_km_per_unit, others), *filter(_in_degrees, others)]
    # Row numbers grow southwards, so they say nothing of where north is.
    is_counter = own is not None and np.array_equal(own, np.arange(own.size))
    return next(iter(measures), None if is_counter else own)


def _spacing(coordinate: xr.DataArray | None, dim: str, source: object) -> float:
    if coordinate is None:
        return 0
    steps = np.diff(coordinate.values.astype(float), axis=coordinate.get_axis_num(dim))
    step = float(np.nanmean(steps))
    if coordinate.ndim == 1 and not (abs(steps - step) < 0.3 * abs(step)).all():
        raise DataError(f"{source} has uneven steps in {coordinate.name}; put it on a regular grid.")
    return step


def _sides(
    north: xr.DataArray | None,
    east: xr.DataArray | None,
    dims: tuple[str, str],
    spacing: tuple[float, float],
    source: object,
) -> tuple[float, float]:
    if north is not None and east is not None:
        if (tall := _km_per_unit(north)) and (wide := _km_per_unit(east)):
            return abs(spacing[0]) * tall, abs(spacing[1]) * wide
        if _in_degrees(north) and _in_degrees(east):
            lat, lon = (c.transpose(*dims).values for c in (north + 0 * east, east + 0 * north))
            row, column = ((length - 1) // 2 for length in lat.shape)
            shrink = np.cos(np.radians(lat[row, column]))
            tall, wide = (
                KM_PER_DEGREE * np.hypot(lat[to] - lat[row, column], (lon[to] - lon[row, column]) * shrink)
                for to in ((row + 1, column), (row, column + 1))
            )
            return float(tall), float(wide)
    raise DataError(
        f"{source} has no coordinates in m, km or degrees, so its pixel size is unknown; "
        f"give it with {option('pixel_km')}."
    )


def _cf_attributes(coordinate: xr.DataArray, axis: str | None) -> dict[str, object]:
    """The source's attributes that still hold after averaging, completed as CF asks."""
    kept = {
        key: coordinate.attrs[key]
        for key in ("standard_name", "long_name", "units")
        if key in coordinate.attrs
    }
    kind = axis or axis_of(coordinate)
    if kind and _in_degrees(coordinate) and not str(kept.get("standard_name")).startswith("grid_"):
        name, units = ("latitude", "degrees_north") if kind == "Y" else ("longitude", "degrees_east")
        kept |= {"standard_name": name, "units": units}
    elif axis and _km_per_unit(coordinate):
        kept |= {"standard_name": f"projection_{axis.lower()}_coordinate"}
    return {"long_name": str(coordinate.name), **kept, **({"axis": axis} if axis else {})}
