"""Making a `Grid` from what a file has: coordinates of any name and direction, or an image's edges."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from openstl_llmdiff.core.errors import DataError
from openstl_llmdiff.radar.grid import Grid, check_shape
from openstl_llmdiff.radar.projection import (
    LONGITUDE_LATITUDE,
    TEXT_ATTRIBUTES,
    crs_of_mapping,
    grid_mapping,
    ground_sides,
    in_unit,
    parse_projection,
    unit_km_of,
)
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


def grid_of(
    frame: xr.DataArray, mapping: Mapping[str, Any] | None, pixel_km: float | None, source: object
) -> Grid:
    """The grid of one frame. Axes that nothing names are (y, x), and without coordinates north is up.

    Args:
        frame: Two axes, with their coordinates. Its values are not read.
        mapping: The attributes of its CF grid mapping, if it has one.
        pixel_km: The size of a pixel, in place of what the coordinates give.
        source: What errors call the frame.

    Raises:
        DataError: If the steps are uneven, or the pixel size is unknown.
    """
    y, x = map(str, frame.dims[::-1] if _is_x_first(frame) else frame.dims)
    coords = _numeric_coordinates(frame, y, x)
    _complete_units(coords, (y, x), mapping)
    north, east = _along(coords, y, "Y"), _along(coords, x, "X")
    row_step = -1 if _spacing(north, y, source) > 0 else 1
    column_step = -1 if _spacing(east, x, source) < 0 else 1
    crs = _crs(mapping, north, east)
    sides = (pixel_km, pixel_km) if pixel_km else _sides(north, east, (y, x), crs, source)
    if not all(0 < side < np.inf for side in sides):
        raise DataError(
            f"{source} has coordinates that give no pixel size; give it with {option('pixel_km')}."
        )
    grid = Grid(coords, (y, x), (frame.sizes[y], frame.sizes[x]), (row_step, column_step), sides)

    if crs is not None and north is not None and east is not None:
        # Other programs place a grid by its axes' own coordinates.
        coords = coords.assign_coords(
            {y: north.variable.to_base_variable(), x: east.variable.to_base_variable()}
        )
        mapping = grid_mapping(crs)
    elif mapping:
        # No coordinates are in this projection, so it is passed on without the text that would place them.
        mapping = {key: value for key, value in mapping.items() if key not in TEXT_ATTRIBUTES}
    coords = coords.isel(grid.turn, missing_dims="ignore")
    for name in coords.coords:
        coords[name].attrs = _cf_attributes(coords[name], {y: "Y", x: "X"}.get(str(name)))
    if mapping and (crs is not None or "grid_mapping_name" in mapping):
        coords = coords.assign_coords(crs=((), np.int32(0), mapping))
    return replace(grid, coords=coords)


def plain_grid(shape: tuple[int, ...], pixel_km: float | None, source: object) -> Grid:
    """The grid of an image that has north up and no coordinates."""
    import xarray as xr

    check_shape(shape, source)
    return grid_of(xr.DataArray(np.broadcast_to(0, shape), dims=("y", "x")), None, pixel_km, source)


@lru_cache(maxsize=8)
def image_grid(
    shape: tuple[int, int],
    projection: str,
    x_edges: tuple[float, float],
    y_edges: tuple[float, float],
    pixel_km: float | None,
    unit_km: float | None = None,
) -> Grid:
    """The grid of an image that a projection and its outer edges place. Files of one product share it.

    Args:
        shape: Rows and columns.
        projection: A PROJ string, WKT or an authority's code.
        x_edges: The outer edges of the first and the last column.
        y_edges: The outer edges of the first and the last row.
        pixel_km: The size of a pixel, in place of what the edges give.
        unit_km: The unit of the edges, if it is not the projection's own.
    """
    import xarray as xr

    crs = parse_projection(projection)
    if not (crs.is_geographic or crs.is_projected):
        raise ValueError("its projection is not a map's")
    if not np.isfinite([x_edges, y_edges]).all() or x_edges[0] == x_edges[1] or y_edges[0] == y_edges[1]:
        raise ValueError("its corners enclose no area")
    if crs.is_geographic:
        dims, units, factor = ("lat", "lon"), "degrees", 1.0
    else:
        unit_km = unit_km or unit_km_of(crs) or 1
        dims = "y", "x"
        units, factor = ("km", 1.0) if unit_km == 1 else ("m", unit_km * 1000)
    coords = {}
    for dim, edges, length in zip(dims, (y_edges, x_edges), shape, strict=True):
        centres = np.linspace(*edges, 2 * length + 1)[1::2]
        coords[dim] = (dim, centres * factor, {"units": units})
    frame = xr.DataArray(np.broadcast_to(0, shape), coords, dims)
    return grid_of(frame, {"crs_wkt": projection}, pixel_km, "The image")


def _numeric_coordinates(frame: xr.DataArray, y: str, x: str) -> xr.Dataset:
    """Copies, with y before x, and with longitudes that do not jump by 360 degrees."""
    import xarray as xr

    kept = {name: c.variable for name, c in frame.coords.items() if c.ndim and c.dtype.kind in "fiu"}
    coords = xr.Dataset(coords=kept).transpose(y, x, missing_dims="ignore").compute().copy(deep=True)
    for name in kept:
        coords[name].encoding = {}
        if (
            _axis(coords[name]) == "X"
            and _in_degrees(coords[name])
            and np.isfinite(coords[name].values).all()
        ):
            for axis in range(coords[name].ndim):
                coords[name] = coords[name].copy(data=np.unwrap(coords[name], period=360, axis=axis))
    return coords


def _complete_units(coords: xr.Dataset, dims: tuple[str, str], mapping: Mapping[str, Any] | None) -> None:
    """Axes that state no units are in those of their projection's WKT."""
    axes = [coords[dim] for dim in dims if dim in coords and "units" not in coords[dim].attrs]
    if len(axes) < 2 or not mapping or "crs_wkt" not in mapping or any(map(_is_counter, axes)):
        return
    unit_km = unit_km_of(parse_projection(mapping["crs_wkt"]))
    if units := {None: "degrees", 0.001: "m", 1: "km"}.get(unit_km):
        for dim in dims:
            coords[dim].attrs.setdefault("units", "degrees" if _in_degrees(coords[dim]) else units)


def _is_counter(coordinate: xr.DataArray) -> bool:
    return np.array_equal(coordinate.values, np.arange(coordinate.size))


def axis_of(name: object, attrs: Mapping[Any, Any]) -> str | None:
    """The axis Y or X that a coordinate measures, by the first of its attributes and name that says so."""
    for word in (attrs.get("axis"), attrs.get("standard_name"), attrs.get("units"), name):
        for axis, hints in _HINTS.items():
            if word is not None and re.fullmatch(hints, str(word).lower()):
                return axis
    return None


def _axis(coordinate: xr.DataArray) -> str | None:
    return axis_of(coordinate.name, coordinate.attrs)


def _is_x_first(frame: xr.DataArray) -> bool:
    """By what the axes or their coordinates are called, or else by the way that latitude changes most."""
    for dim, telling in zip(frame.dims, "XY", strict=True):
        for coordinate in frame[dim], *frame.coords.values():
            if coordinate.dims == (dim,) and (axis := _axis(coordinate)):
                return axis == telling
    for coordinate in frame.coords.values():
        if coordinate.ndim == 2 and _axis(coordinate) == "Y":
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
    others = [c for c in coords.coords.values() if dim in c.dims and _axis(c) == axis]
    measures = [*filter(_km_per_unit, others), *filter(_in_degrees, others)]
    # Row numbers grow southwards, so they say nothing of where north is.
    is_counter = own is not None and _is_counter(own)
    return next(iter(measures), None if is_counter else own)


def _spacing(coordinate: xr.DataArray | None, dim: str, source: object) -> float:
    if coordinate is None:
        return 0
    steps = np.diff(coordinate.values.astype(float), axis=coordinate.get_axis_num(dim))
    step = float(np.nanmean(steps))
    if coordinate.ndim == 1 and not (abs(steps - step) < 0.3 * abs(step)).all():
        raise DataError(f"{source} has uneven steps in {coordinate.name}; put it on a regular grid.")
    return step


def _crs(
    stated: Mapping[str, Any] | None, north: xr.DataArray | None, east: xr.DataArray | None
) -> pyproj.CRS | None:
    """The projection in which these two coordinates are given."""
    if north is None or east is None or north.ndim != 1 or east.ndim != 1:
        return None
    unit_km = _km_per_unit(east)
    try:
        crs = crs_of_mapping(stated, unit_km) if stated else None
    except (RuntimeError, KeyError, TypeError, ValueError):  # pyproj's, for an incomplete mapping
        return None
    if unit_km:
        if crs is None or crs.is_geographic or unit_km != _km_per_unit(north):
            return None
        return in_unit(crs, unit_km)
    if not _in_degrees(east):
        return None
    if crs is not None and crs.is_geographic:
        return crs
    is_rotated = str(east.attrs.get("standard_name")).startswith("grid_") or east.name == "rlon"
    return None if is_rotated else parse_projection(LONGITUDE_LATITUDE)


def _sides(
    north: xr.DataArray | None,
    east: xr.DataArray | None,
    dims: tuple[str, str],
    crs: pyproj.CRS | None,
    source: object,
) -> tuple[float, float]:
    """The height and width of the central pixel in km."""
    if north is not None and east is not None:
        if _in_degrees(north) and _in_degrees(east):
            return _sides_on_sphere(north, east, dims)
        if (north_km := _km_per_unit(north)) and (east_km := _km_per_unit(east)):
            tall = abs(_spacing(north, dims[0], source)) * north_km
            wide = abs(_spacing(east, dims[1], source)) * east_km
            if crs is None:
                return tall, wide
            return ground_sides(crs, float(east.values.mean()), float(north.values.mean()), (tall, wide))
    raise DataError(
        f"{source} has no coordinates in m, km or degrees, so its pixel size is unknown; "
        f"give it with {option('pixel_km')}."
    )


def _sides_on_sphere(north: xr.DataArray, east: xr.DataArray, dims: tuple[str, str]) -> tuple[float, float]:
    sizes = {**north.sizes, **east.sizes}
    row, column = ((sizes[dim] - 1) // 2 for dim in dims)
    # The central pixel, and its neighbours along each axis.
    pixels = [
        dict(zip(dims, at, strict=True)) for at in ((row, column), (row + 1, column), (row, column + 1))
    ]
    lat, lon = (
        np.array([coordinate.variable.isel(pixel, missing_dims="ignore").values for pixel in pixels])
        for coordinate in (north, east)
    )
    tall, wide = KM_PER_DEGREE * np.hypot(lat[1:] - lat[0], (lon[1:] - lon[0]) * np.cos(np.radians(lat[0])))
    return float(tall), float(wide)


def _cf_attributes(coordinate: xr.DataArray, axis: str | None) -> dict[str, object]:
    """The source's attributes that still hold after averaging, completed as CF asks."""
    kept = {
        key: coordinate.attrs[key]
        for key in ("standard_name", "long_name", "units")
        if key in coordinate.attrs
    }
    kind = axis or _axis(coordinate)
    if kind and _in_degrees(coordinate) and not str(kept.get("standard_name")).startswith("grid_"):
        name, units = ("latitude", "degrees_north") if kind == "Y" else ("longitude", "degrees_east")
        kept |= {"standard_name": name, "units": units}
    elif axis and _km_per_unit(coordinate):
        kept |= {"standard_name": f"projection_{axis.lower()}_coordinate"}
        kept["units"] = "km" if _km_per_unit(coordinate) == 1 else "m"
    if axis and not (axis == "X" and _misleads_gdal(coordinate)):
        kept["axis"] = axis
    return {"long_name": str(coordinate.name), **kept}


def _misleads_gdal(x: xr.DataArray) -> bool:
    """GDAL takes an axis X in km for a longitude, and moves it by 360 if it lies between 180 and 540."""
    # The margin allows for pixels that are averaged later.
    return _km_per_unit(x) == 1 and bool(x.values.min() > 170 and x.values.max() < 550)
