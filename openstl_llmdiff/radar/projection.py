"""Map projections: reading them as files state them, and measuring pixels on the ground."""

from __future__ import annotations

import re
import warnings
from collections.abc import Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import pyproj

LONGITUDE_LATITUDE = "EPSG:4326"
"""Stands for the datum of a grid in degrees that names none."""
TEXT_ATTRIBUTES = ("crs_wkt", "spatial_ref", "proj4", "proj4_params", "proj4text", "proj4string", "epsg_code")
"""Where a grid mapping holds a whole projection as text, which is more exact than CF's parameters."""
_EARTH_KM = 40_000
"""The Earth's circumference. A radius or a false easting that makes no sense in one unit is in the other."""
_TRUE_SCALE = 0.005
"""A projection that is within this share of true scale, such as UTM, keeps its round pixel size."""


@lru_cache(maxsize=16)
def parse_projection(text: str) -> pyproj.CRS:
    """The CRS of a PROJ string, WKT or an authority's code."""
    import pyproj

    # KNMI gets coordinates in km by giving the Earth's axes in km. PROJ would take it for a small planet.
    in_metres = re.sub(r"(\+[abR]=6\d{3}(\.\d*)?)(?=\s|$)", r"\1e3", text)
    if in_metres != text:
        text = re.sub(r"\+units=\S+", "", in_metres) + " +units=km"
    # Older ODIM files write +init=epsg:3035, which means the same code in another axis order.
    return pyproj.CRS(re.sub(r"^\s*\+init=(epsg:\d+).*", r"\1", text, flags=re.IGNORECASE))


def crs_of_mapping(attrs: Mapping[str, Any], unit_km: float | None) -> pyproj.CRS:
    """The CRS of a CF grid mapping.

    Args:
        attrs: The attributes of the mapping's variable.
        unit_km: The unit of the grid's axes, in which CF gives false eastings. None for degrees.
    """
    import pyproj

    for name in TEXT_ATTRIBUTES:
        if str(attrs.get(name, "")).strip():
            return parse_projection(str(attrs[name]))
    parameters = dict(attrs)
    origins = [name for name in ("false_easting", "false_northing") if name in parameters]
    if unit_km and all(abs(float(parameters[name])) * unit_km < _EARTH_KM for name in origins):
        parameters |= {name: float(parameters[name]) * unit_km * 1000 for name in origins}
    radii = [name for name in ("earth_radius", "semi_major_axis", "semi_minor_axis") if name in parameters]
    parameters |= {name: parameters[name] * 1000 for name in radii if parameters[name] < _EARTH_KM}
    if radii and "prime_meridian_name" not in parameters:
        # Without this, pyproj spends 0.3 seconds on finding Greenwich.
        parameters.setdefault("longitude_of_prime_meridian", 0.0)
    if parameters.get("grid_mapping_name") == "oblique_mercator":
        return _with_upright_grid(pyproj.CRS.from_cf(parameters), parameters["azimuth_of_central_line"])
    return pyproj.CRS.from_cf(parameters)


def unit_km_of(crs: pyproj.CRS) -> float | None:
    """The unit of a projection's coordinates, or None for degrees."""
    return None if crs.is_geographic else crs.axis_info[0].unit_conversion_factor / 1000


def in_unit(crs: pyproj.CRS, unit_km: float) -> pyproj.CRS:
    """The same projection, with coordinates in metres or km."""
    if np.isclose(unit_km_of(crs) or 0, unit_km):
        return crs
    whole = crs.to_json_dict()
    projected = whole.get("source_crs", whole)
    kilometre = {"type": "LinearUnit", "name": "kilometre", "conversion_factor": 1000}
    for axis in projected["coordinate_system"]["axis"]:
        axis["unit"] = kilometre if unit_km == 1 else "metre"
    # With its code, other programs would look up the original and ignore the unit.
    projected.pop("id", None)
    projected["name"] += " in km" if unit_km == 1 else " in m"
    return type(crs).from_json_dict(whole)


def grid_mapping(crs: pyproj.CRS) -> dict[str, Any]:
    """The attributes of a CF grid mapping, for axes in the unit of `crs`."""
    with warnings.catch_warnings(action="ignore"):  # of parameters that only the attribute crs_wkt keeps
        attrs = crs.to_cf()
    if attrs.get("grid_mapping_name") == "polar_stereographic" and "standard_parallel" in attrs:
        attrs["latitude_of_projection_origin"] = float(np.copysign(90, attrs["standard_parallel"]))
    if unit_km := unit_km_of(crs):
        conversion = (crs.source_crs if crs.is_bound and crs.source_crs else crs).coordinate_operation
        for parameter in conversion.params if conversion else ():
            if axis := re.search("easting|northing", parameter.name.lower()):
                metres = float(parameter.value) * parameter.unit_conversion_factor
                attrs[f"false_{axis[0]}"] = metres / (unit_km * 1000)
    return attrs


def project(crs: pyproj.CRS, lon: list[float], lat: list[float]) -> tuple[list[float], list[float]]:
    """The x and y of points."""
    import pyproj

    if crs.is_geographic:
        return lon, lat
    return pyproj.Proj(crs)(lon, lat)


def ground_sides(crs: pyproj.CRS, x: float, y: float, sides: tuple[float, float]) -> tuple[float, float]:
    """The height and width in km, on the ground, of the pixel at (x, y) that has `sides` km on the map."""
    import pyproj

    half_tall, half_wide = (side / 2 / (unit_km_of(crs) or 1) for side in sides)
    xs, ys = [x, x - half_wide, x, x + half_wide], [y - half_tall, y, y + half_tall, y]
    lon, lat = pyproj.Proj(crs)(xs, ys, inverse=True)
    earth = crs.get_geod()
    assert earth is not None
    *_, metres = earth.inv(lon[:2], lat[:2], lon[2:], lat[2:])
    scales = np.divide(metres, 1000) / sides
    if not np.isfinite(scales).all() or abs(scales - 1).max() < _TRUE_SCALE:
        return sides
    tall, wide = (float(f"{length / 1000:.3g}") for length in metres)
    return tall, wide


def _with_upright_grid(crs: pyproj.CRS, azimuth: float) -> pyproj.CRS:
    """CF has no attribute for the turn of an oblique grid. It is the azimuth, where pyproj takes 0."""
    whole = crs.to_json_dict()
    for parameter in whole["conversion"]["parameters"]:
        if parameter["name"] == "Angle from Rectified to Skew Grid":
            parameter["value"] = float(azimuth)
    return type(crs).from_json_dict(whole)
