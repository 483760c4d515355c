"""A grid lies where its input lay, whichever way the projection was written."""

import numpy as np
import pyproj
import pytest
import rasterio
import rasterio.warp
import xarray as xr

import openstl_llmdiff as ol
from openstl_llmdiff.radar.arrays import from_xarray

UTM = pyproj.CRS("EPSG:32635")
UTM_PARAMETERS = {
    "grid_mapping_name": "transverse_mercator",
    "scale_factor_at_central_meridian": 0.9996,
    "longitude_of_central_meridian": 27.0,
    "latitude_of_projection_origin": 0.0,
    "semi_major_axis": 6378137.0,
    "inverse_flattening": 298.257223563,
}
NORTH_WEST = pyproj.Proj(UTM)(400_000, 7_000_000, inverse=True)


def in_utm(rain, units="m"):
    scale = 1 if units == "km" else 1000
    attrs = {"units": units} if units else {}
    x, y = (rain.x.values + 400) * scale, (rain.y.values + 6500) * scale
    return rain.assign_coords(x=("x", x, attrs), y=("y", y, attrs)).to_dataset()


def mapped(dataset, attrs, link="crs"):
    return dataset.assign(rain=dataset.rain.assign_attrs(grid_mapping=link), crs=((), 0, attrs))


def with_two_mappings(rain):
    dataset = mapped(in_utm(rain), UTM.to_cf(), "wgs84: lat lon crs: x y")
    lon, lat = pyproj.Proj(UTM)(*np.meshgrid(dataset.x, dataset.y), inverse=True)
    dataset = dataset.assign_coords(lat=(("y", "x"), lat), lon=(("y", "x"), lon))
    return dataset.assign(wgs84=((), 0, {"grid_mapping_name": "latitude_longitude"}))


def as_pyart(rain):
    """Its axes start at the radar, on a sphere."""
    rain = rain.assign_coords(y=("y", (rain.y.values - 500) * 1000, {"units": "m"}))
    rain = rain.assign_coords(x=("x", rain.x.values * 1000, {"units": "m"}))
    origin = {
        f"origin_{name}": ("time", [value] * 3)
        for name, value in zip(("longitude", "latitude"), NORTH_WEST, strict=True)
    }
    projection = (), 1, {"proj": "pyart_aeqd", "_include_lon_0_lat_0": "true"}
    return rain.sortby("y").to_dataset().assign(**origin, projection=projection)


def in_degrees(rain):
    lon, lat = NORTH_WEST[0] + 0.04 * (np.arange(16) + 0.5), NORTH_WEST[1] - 0.02 * (np.arange(16) + 0.5)
    return rain.rename(y="lat", x="lon").assign_coords(lat=lat, lon=lon).to_dataset()


FORMS = {
    "WKT": lambda r: mapped(in_utm(r), UTM.to_cf()),
    "WKT, and axes in km": lambda r: mapped(in_utm(r, "km"), UTM.to_cf()),
    "WKT, and axes without units": lambda r: mapped(in_utm(r, None), {"crs_wkt": UTM.to_wkt()}),
    "GDAL's attribute": lambda r: mapped(in_utm(r), {"spatial_ref": UTM.to_wkt("WKT1_GDAL")}),
    "CF's parameters": lambda r: mapped(in_utm(r), {**UTM_PARAMETERS, "false_easting": 500_000.0}),
    "a false easting in km": lambda r: mapped(in_utm(r, "km"), {**UTM_PARAMETERS, "false_easting": 500.0}),
    "a false easting left in m": lambda r: mapped(in_utm(r, "km"), {**UTM_PARAMETERS, "false_easting": 5e5}),
    "pysteps' global attribute": lambda r: in_utm(r).assign_attrs(
        projection="+proj=utm +zone=35 +ellps=WGS84"
    ),
    "PROJ in km, and axes in m": lambda r: mapped(
        in_utm(r), {"proj4": "+proj=utm +zone=35 +ellps=WGS84 +units=km"}
    ),
    "south up, x first": lambda r: mapped(in_utm(r), UTM.to_cf()).sortby("y").transpose("x", "y", "time"),
    "coordinates beside the axes": lambda r: mapped(in_utm(r), UTM.to_cf()).swap_dims(y="row", x="column"),
    "two mappings": with_two_mappings,
    "Py-ART": as_pyart,
    "plain degrees": in_degrees,
}


@pytest.mark.parametrize("form", FORMS)
def test_the_corner_is_in_its_place_for_pyproj_and_for_gdal(form, rain, tmp_path):
    FORMS[form](rain).to_netcdf(tmp_path / "in.nc")
    radar = ol.open_radar(tmp_path / "in.nc")
    grid = from_xarray(radar).grid
    _, _, west, _, _, north = grid.transform
    corner = pyproj.Transformer.from_crs(grid.crs, grid.crs.geodetic_crs, always_xy=True).transform(
        west, north
    )
    np.testing.assert_allclose(corner, NORTH_WEST, atol=1e-6)
    np.testing.assert_allclose(grid.pixel_km, 2, rtol=0.07)

    radar.reset_coords("crs").to_netcdf(tmp_path / "out.nc")
    with rasterio.open(f"netcdf:{tmp_path / 'out.nc'}:rain_rate") as image:
        lon, lat = rasterio.warp.transform(image.crs, "EPSG:4326", [image.bounds.left], [image.bounds.top])
        np.testing.assert_allclose([*lon, *lat], NORTH_WEST, atol=1e-5)
        np.testing.assert_allclose(image.read(3), rain[2], rtol=1e-6)


def test_cfs_parameters_alone_place_the_grid_in_the_unit_of_its_axes(rain):
    attrs = from_xarray(FORMS["WKT, and axes in km"](rain)).grid.coords.crs.attrs
    assert attrs["false_easting"] == 500


def test_the_swiss_grid_is_upright_without_its_wkt(rain):
    with pytest.warns(UserWarning, match="skew grid"):
        attrs = pyproj.CRS("EPSG:21781").to_cf()
    del attrs["crs_wkt"], attrs["horizontal_datum_name"]
    grid = from_xarray(mapped(in_utm(rain), attrs)).grid
    expected = pyproj.Proj("EPSG:21781")(700_000, 250_000, inverse=True)
    np.testing.assert_allclose(pyproj.Proj(grid.crs)(700_000, 250_000, inverse=True), expected, atol=1e-6)


def test_axes_that_are_not_in_the_stated_projection_are_not_placed_by_it(rain):
    assert from_xarray(mapped(in_utm(rain), pyproj.CRS("EPSG:4326").to_cf())).grid.crs is None
    assert from_xarray(xr.Dataset({"rain": rain})).grid.crs is None
