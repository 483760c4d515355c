"""Where a CF variable lies: its coordinates, and its projection wherever a writer has put that."""

from __future__ import annotations

import re
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from openstl_llmdiff.radar.axes import axis_of, grid_of
from openstl_llmdiff.radar.cf.fields import linked
from openstl_llmdiff.radar.grid import Grid
from openstl_llmdiff.radar.projection import TEXT_ATTRIBUTES

if TYPE_CHECKING:
    import xarray as xr

_GLOBAL_ATTRIBUTES = ("projection", "gdal_projection", "proj4", "proj4_params", "projdef", "crs", "crs_wkt")
_WHOLE_PROJECTION = re.compile(r"\s*(\+\w+=|epsg:\d|(proj|geog|bound)(cs|crs)\[)", re.IGNORECASE)
_PYART_SPHERE = 6_370_997
_last_grid: dict[Hashable, Grid] = {}
"""The grid that was made last, by all that it was made from. The next file will likely have the same."""


def find_grid(
    dataset: xr.Dataset, field: xr.Variable, axes: Sequence[Hashable], pixel_km: float | None, source: str
) -> Grid:
    """The grid of `field`, whose two `axes` are in the order in which it stores them."""
    import xarray as xr

    named = linked(field, "coordinates").split()
    coords = {
        name: variable.compute()
        for name, variable in dataset.variables.items()
        if variable.ndim and set(variable.dims) <= set(axes) and variable.dtype.kind in "fiu"
        if name in dataset.coords or name in axes or name in named or axis_of(name, variable.attrs)
    }
    mapping = _grid_mapping(dataset, field, axes)
    sizes = {dim: field.sizes[dim] for dim in axes}
    contents = ((name, c.dims, repr(c.attrs), hash(c.values.tobytes())) for name, c in coords.items())
    key = (*sizes.items(), repr(mapping), pixel_km, *contents)
    if (grid := _last_grid.get(key)) is None:
        decoded = xr.decode_cf(xr.Dataset(coords=coords), decode_times=False, decode_coords=False)
        frame = xr.DataArray(np.broadcast_to(0, tuple(sizes.values())), decoded.coords, axes)
        grid = grid_of(frame, mapping, pixel_km, source)
        _last_grid.clear()
        _last_grid[key] = grid
    return grid


def _grid_mapping(dataset: xr.Dataset, field: xr.Variable, axes: Sequence[Hashable]) -> dict[str, Any] | None:
    """The attributes of the variable's mapping, or else of the dataset's only one."""
    if text := _pyart_projection(dataset):
        return {"proj4": text}
    name = _mapping_name(linked(field, "grid_mapping"), dataset, axes)
    marks = {"grid_mapping_name", *TEXT_ATTRIBUTES}
    found = [v for v in dataset.variables.values() if v.size == 1 and marks & v.attrs.keys()]
    if name in dataset.variables:
        found = [dataset.variables[name]]
    # GDAL's GeoTransform repeats the coordinates, and would contradict them once pixels are averaged.
    attrs = dict(found[0].attrs) if len(found) == 1 else {}
    attrs = {key: value for key, value in attrs.items() if key not in ("GeoTransform", "_FillValue")}
    # pysteps writes the whole projection as a global attribute, and a part of it as a mapping.
    texts = (str(owner.attrs.get(key)) for owner in (field, dataset) for key in _GLOBAL_ATTRIBUTES)
    text = next(filter(_WHOLE_PROJECTION.match, texts), None)
    if text and attrs.keys().isdisjoint(TEXT_ATTRIBUTES):
        attrs["proj4"] = text
    return attrs or None


def _mapping_name(attribute: str, dataset: xr.Dataset, axes: Sequence[Hashable]) -> str:
    """In CF's extended form, as in "wgs84: lat lon laea: x y", that which the axes' coordinates have."""
    mappings = re.findall(r"([^\s:]+)\s*:((?:\s*[^\s:]+(?![^\s:]*\s*:))*)", attribute)
    for name, coordinates in mappings:
        variables = [dataset.variables.get(coordinate) for coordinate in coordinates.split()]
        if any(v is not None and v.ndim == 1 and v.dims[0] in axes for v in variables):
            return name
    return (mappings[0][0] if mappings else attribute).strip().rpartition("/")[2]


def _pyart_projection(dataset: xr.Dataset) -> str | None:
    """Py-ART grids on a sphere, although the CF mapping that it may add has an ellipsoid."""
    variable = dataset.variables.get("projection")
    if variable is None or "proj" not in variable.attrs:
        return None
    parameters = {key: value for key, value in variable.attrs.items() if not str(key).startswith("_")}
    for key, name in (("lat_0", "origin_latitude"), ("lon_0", "origin_longitude")):
        if name in dataset.variables and str(variable.attrs.get("_include_lon_0_lat_0")).lower() != "false":
            parameters[key] = float(dataset.variables[name].values.flat[0])
    if parameters["proj"] == "pyart_aeqd":
        parameters = {"R": _PYART_SPHERE, **parameters, "proj": "aeqd"}
    return " ".join(f"+{key}={value}" for key, value in parameters.items())
