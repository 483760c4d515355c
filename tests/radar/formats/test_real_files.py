"""The shared feeds and services' own files, against independent readers."""

import gzip
import io

import h5py
import numpy as np
import pyproj
import pytest
import rasterio
import xarray as xr
from PIL import Image

import openstl_llmdiff as ol
from openstl_llmdiff.core.needs import InputNeeds
from openstl_llmdiff.radar.feed import observe_files
from openstl_llmdiff.radar.opening import open_archive

NEEDS = InputNeeds("rain_rate", 2, 30, (2, 15), (0.25, 4), 120, 180)
WITH_RIGHT_ANSWER = """
    creation_time knmi_older_formula latest_is_a_copy mrms_gzipped netcdf_default_fill netcdf_running_total
    netcdf_two_grid_mappings newest_gzipped odim_inherited_gain odim_longlat odim_mercator
    odim_negative_offset odim_time_in_header odim_two_heights odim_variable_length_text
    old_empty_file older_sums_an_hour_apart
"""


def from_dbz(dbz, a=200, b=1.6):
    return (10 ** (dbz / 10) / a) ** (1 / b)


@pytest.mark.parametrize("case", WITH_RIGHT_ANSWER.split())
def test_a_feed_gives_the_rain_of_its_plain_file(case, test_data):
    if "mrms" in case:
        pytest.importorskip("pygrib")
    observation = observe_files(test_data / "inputs" / case / "in", NEEDS)
    right = xr.load_dataarray(test_data / "inputs" / case / "right.nc")
    np.testing.assert_allclose(observation.frames, right, atol=1e-4)
    np.testing.assert_array_equal(observation.times, right.time)
    np.testing.assert_allclose(observation.grid.pixel_km, right.x[1] - right.x[0], rtol=0.05)
    assert not observation.warnings


@pytest.mark.parametrize(("case", "why"), [("frozen_feed", "repeats"), ("netcdf3_half_written", "cut short")])
def test_a_feeds_faulty_last_file_is_named_and_left_out(case, why, test_data):
    observation = observe_files(test_data / "inputs" / case / "in", NEEDS)
    [warning] = observation.warnings
    assert "202406011230" in warning and why in warning
    assert observation.issue_time == np.datetime64("2024-06-01T12:20")


def test_todays_site_is_taken_and_categories_are_refused(test_data):
    folder = test_data / "inputs" / "two_sites" / "in"
    today = xr.load_dataset(folder / "r_202406011230.nc")
    np.testing.assert_array_equal(observe_files(folder, NEEDS).grid.coords.lat, today.lat)
    with pytest.raises(ol.InputError, match="not rain"):
        observe_files(test_data / "inputs" / "mrms_rate_id" / "in", NEEDS)


@pytest.mark.parametrize(
    ("name", "to_rain"),
    [
        ("knmi/RAD_NL25_RAP_5min_201008260400.h5", lambda pv: np.where(pv == 65535, np.nan, pv * 0.12)),
        (
            "samples/RAD_NL25_PCP_CM_202106222000.h5",
            lambda pv: np.where(pv == 255, np.nan, from_dbz(pv / 2 - 32)),
        ),
    ],
)
def test_knmis_files_have_their_values_and_stated_corners(name, to_rain, test_data, corners):
    radar = ol.open_radar(test_data / "archives" / name)
    with h5py.File(test_data / "archives" / name) as file:
        np.testing.assert_allclose(
            radar.rain_rate[0], to_rain(file["image1/image_data"][()]), rtol=1e-5, atol=1e-3
        )
        stated = file["geographic"].attrs["geo_product_corners"].reshape(4, 2)[[1, 2, 0, 3]]
    np.testing.assert_allclose(corners(radar), stated, atol=6e-4)


def test_dwds_odim_has_dry_pixels_and_its_stated_corners(test_data, corners):
    # pysteps' importer gives dry pixels the offset, which is negative.
    path = test_data / "archives" / "samples" / "composite_rv_20250923_0855_000-hd5"
    radar = ol.open_radar(path)
    with h5py.File(path) as file:
        stored, where = file["dataset1/data1/data"][()], dict(file["where"].attrs)
    expected = np.where(stored == 2**32 - 1, np.nan, (stored * 0.001 - 0.001).clip(min=0) * 12)
    np.testing.assert_allclose(radar.rain_rate[0], expected, rtol=1e-5)
    stated = [[where[f"{corner}_lon"], where[f"{corner}_lat"]] for corner in ("UL", "UR", "LL", "LR")]
    np.testing.assert_allclose(corners(radar), stated, atol=1e-6)


def test_fmis_pgm_is_as_pillow_reads_it(test_data):
    radar = open_archive(test_data / "archives" / "fmi", strict=True)
    stored = np.asarray(Image.open(io.BytesIO(gzip.decompress(radar.files[-1].read_bytes()))))
    expected = np.where(stored == 255, np.nan, from_dbz(stored / 2 - 32, 223, 1.53))
    np.testing.assert_allclose(radar.frames[-1].linear(), expected, rtol=1e-5, atol=1e-3)
    assert len(radar.frames) == 15
    np.testing.assert_allclose(
        radar.grid.transform, (999.674053, 0, 0, 0, -999.62859, 1226 * 999.62859), atol=0.1
    )


@pytest.mark.slow
def test_radolan_is_as_wradlib_reads_it(test_data, corners):
    # pysteps' importer takes the first row for the north, and 0.01 mm off every pixel.
    wradlib = pytest.importorskip("wradlib")
    path = test_data / "archives" / "samples" / "raa01-ry_10000-1408102050-dwd---bin.gz"
    depths, header = wradlib.io.read_radolan_composite(str(path), missing=np.nan)
    depths.flat[header["cluttermask"]] = np.nan
    radar = ol.open_radar(path)
    np.testing.assert_allclose(radar.rain_rate[0], depths[::-1] * 12, rtol=1e-6)
    edges = wradlib.georef.get_radolan_grid(900, 900, mode="edge", wgs84=True, crs="trig")
    np.testing.assert_allclose(corners(radar), edges[[-1, -1, 0, 0], [0, -1, 0, -1]], atol=1e-6)
    assert radar.time == [np.datetime64(header["datetime"].replace(tzinfo=None))]


@pytest.mark.parametrize(
    ("name", "options", "to_rain"),
    [
        (
            "201705091045_FINUTM.tif",
            {},
            lambda v: np.where(v == 255, np.nan, from_dbz(v / 2 - 32, 223, 1.53)),
        ),
        (
            "rdr0_d01_20250322Z1200_VMI_cropped.tiff",
            {"units": "dBZ", "nodata": -9999, "undetect": -9998},
            lambda v: np.where(v == -9999, np.nan, from_dbz(v)),
        ),
    ],
)
def test_geotiffs_are_as_gdal_reads_them(name, options, to_rain, test_data, corners):
    radar = ol.open_radar(test_data / "archives" / "samples" / name, **options)
    with rasterio.open(test_data / "archives" / "samples" / name) as image:
        expected, (left, bottom, right, top) = to_rain(image.read(1)[::29]), image.bounds
        crs = pyproj.CRS(image.crs.to_wkt())
    np.testing.assert_allclose(radar.rain_rate[0, ::29], expected, rtol=1e-5, atol=1e-3)
    to_degrees = pyproj.Transformer.from_crs(crs, crs.geodetic_crs, always_xy=True)
    np.testing.assert_allclose(
        corners(radar).T, to_degrees.transform([left, right] * 2, [top, top, bottom, bottom])
    )


def test_netcdf_and_a_packed_archive_of_the_last_release_open(test_data):
    path = test_data / "archives" / "mrms_northern_plains.nc"
    np.testing.assert_allclose(ol.open_radar(path).rain_rate[-1], xr.load_dataarray(path)[-1], rtol=1e-6)
    path = test_data / "archives" / "knmi_packed.nc"
    packed = open_archive(path)
    np.testing.assert_array_equal(packed.frames[-1].read(), xr.load_dataset(path).codes[-1])
    assert (len(packed.frames), packed.grid.pixel_km, packed.grid.transform) == (
        30,
        2,
        (2, 0, 0, 0, -2, -3650),
    )
