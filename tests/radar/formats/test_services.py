"""KNMI, FMI, RADOLAN, MRMS and MeteoSwiss, from files written here. Values are worked out by hand."""

import bz2
import gzip
import io
import struct

import numpy as np
import pytest
from PIL import Image

import openstl_llmdiff as ol
from openstl_llmdiff.benchmarks import radar_files
from openstl_llmdiff.radar.opening import open_archive


@pytest.fixture
def saved(tmp_path):
    def save(content, name="radar"):
        (tmp_path / name).write_bytes(content)
        return tmp_path / name

    return save


@pytest.fixture
def knmi(stored, noon, tmp_path):
    def write(**changes):
        groups = radar_files.knmi_groups(stored, noon)
        for attrs in (content for content in groups.values() if isinstance(content, dict)):
            attrs |= {key: value for key, value in changes.items() if key in attrs}
        radar_files.write_hdf5(tmp_path / "radar", groups)
        return tmp_path / "radar"

    return write


@pytest.mark.parametrize(
    "projection",
    [
        radar_files.KNMI_PROJECTION,
        "+proj=stere +lat_0=90 +lon_0=0 +lat_ts=60 +a=6378.14 +b=6356.75 +x_0=0 y_0=0",
        "+proj=stere +lat_0=90 +lon_0=0 +lat_ts=60 +a=6378137 +b=6356752 +x_0=0 +y_0=0 +units=km",
        "+proj=stere +lat_0=90 +lon_0=0 +lat_ts=60 +a=6378137 +b=6356752 +x_0=0 +y_0=0",
    ],
)
def test_knmis_grid_starts_at_its_known_corner_however_the_earth_is_given(
    projection, knmi, hundredths, corners
):
    radar = ol.open_radar(knmi(projection_proj4_params=projection))
    np.testing.assert_allclose(corners(radar)[0], [0, 55.9736], atol=5e-4)
    np.testing.assert_allclose(radar.rain_rate[0], hundredths * 12, rtol=1e-6)
    assert radar.time == [np.datetime64("2024-06-01T12:00")]


@pytest.mark.parametrize("formula", ["GEO=0.5*PV+-20.9897", "GEO = 0.500000 * PV - 20.989700"])
def test_knmis_own_formula_counts_and_its_zero_is_dry(formula, knmi, stored, read):
    stored[1:] = 120
    path = knmi(
        image_geo_parameter="REFLECTIVITY_[DBZ]", calibration_formulas=formula, calibration_missing_data=0
    )
    np.testing.assert_allclose(read(path)[0, :3], [0, np.nan, 10], rtol=1e-5)


@pytest.mark.parametrize(
    "parameter", ["ECHO_TOP_HEIGHT_[KM]", "HAIL_PROBABILITY_[%]", "PRECIPITATION_TYPE_[-]"]
)
def test_knmis_other_products_are_refused_by_name(parameter, knmi):
    with pytest.raises(ol.InputError, match=f"holds {parameter[:8]}.* not rain"):
        ol.open_radar(knmi(image_geo_parameter=parameter))


@pytest.mark.parametrize("pack", [bytes, gzip.compress, bz2.compress])
def test_fmis_reflectivity_is_rain_by_its_own_relation(pack, saved, noon, corners):
    stored = np.array([[0, 255, 104], [10, 32, 13]], "u1")  # 10, 32 and 13 are also white space
    radar = ol.open_radar(saved(pack(radar_files.fmi_pgm(stored, noon))))
    np.testing.assert_allclose(radar.rain_rate[0, 0], [0, np.nan, (100 / 223) ** (1 / 1.53)], rtol=1e-5)
    np.testing.assert_allclose(corners(radar)[[2, 1]], [[18.6, 57.93], [34.903, 69.005]], atol=1e-6)
    assert radar.time == [np.datetime64("2024-06-01T12:00")]


def test_radolans_first_row_is_the_south_and_its_flags_are_not_rain(saved, noon, corners):
    stored = np.zeros((900, 900), "u2")
    stored[0, :4] = 150, 0x1000 | 25, 0x2000 | 2500, 0x8000 | 2490
    radar = ol.open_radar(saved(radar_files.radolan(stored, noon)))
    np.testing.assert_allclose(radar.rain_rate[0, 0, :5], [18, 3, np.nan, np.nan, 0], rtol=1e-6)
    # From the table in DWD's description of the format.
    described = [[2.0715, 54.5877], [15.7208, 54.7405], [3.5889, 46.9526], [14.6209, 47.0705]]
    np.testing.assert_allclose(corners(radar), described, atol=2e-4)


def test_radolans_bytes_are_reflectivity_and_its_newer_grid_is_on_wgs84(saved, noon, corners):
    stored = np.zeros((1200, 1100), "u1")
    stored[0, :3] = 143, 249, 250
    radar = ol.open_radar(saved(radar_files.radolan(stored, noon, "WX", version=5)))
    np.testing.assert_allclose(radar.rain_rate[0, 0, :4], [9.985, np.nan, np.nan, 0], rtol=1e-4)
    # As DWD's ODIM files of this grid state it.
    np.testing.assert_allclose(corners(radar)[0], [1.463301510, 55.862087108], atol=1e-6)


@pytest.mark.parametrize(
    ("product", "more", "cause"), [("RE", "", "RE, which is not rain"), ("RV", "VV 060", "forecast")]
)
def test_radolans_other_products_and_forecasts_are_refused(product, more, cause, saved, noon):
    with pytest.raises(ol.InputError, match=cause):
        ol.open_radar(saved(radar_files.radolan(np.zeros((9, 9), "u2"), noon, product, more=more)))


@pytest.mark.parametrize(
    ("parameter", "values", "expected"),
    [
        ((6, 1), [0, -3, 2.5], [0, np.nan, 2.5]),
        ((6, 45), [0, -3, 2.5], [0, np.nan, 10]),
        ((8, 8), [-99, -999, 39], [0, np.nan, 9.985]),
    ],
)
def test_mrms_is_known_by_its_parameter(parameter, values, expected, saved, noon, corners):
    radar = ol.open_radar(
        saved(gzip.compress(radar_files.mrms_grib(np.array([values] * 2), noon, parameter)))
    )
    np.testing.assert_allclose(radar.rain_rate[0, 0], expected, rtol=1e-4)
    np.testing.assert_allclose(corners(radar)[[0, 3]], [[-130, 55], [-129.97, 54.98]], atol=1e-6)


@pytest.mark.parametrize(("bits", "packing"), [(8, None), (16, None), (24, None), (16, "grid_simple")])
def test_mrms_is_as_eccodes_reads_it(bits, packing, saved, noon, read):
    pygrib = pytest.importorskip("pygrib")
    values = np.random.default_rng(0).uniform(0.5, bits * 3, (6, 8))
    written = pygrib.fromstring(radar_files.mrms_grib(values, noon, bits=bits))
    if packing:
        written["packingType"] = packing
    path = saved(written.tostring())
    np.testing.assert_allclose(read(path), written.values, rtol=1e-6)
    lat, lon = written.latlons()
    radar = ol.open_radar(path)
    np.testing.assert_allclose([*radar.lat, *radar.lon], [*lat[:, 0], *lon[0] - 360], atol=1e-6)


def test_mrms_categories_are_refused_whatever_the_name(saved, noon):
    content = radar_files.mrms_grib(np.eye(4) * 5, noon, (6, 44))
    with pytest.raises(ol.InputError, match=r"a category.* not rain"):
        ol.open_radar(saved(content, "MRMS_PrecipRate_00.00_20240601-120000.grib2"))


def test_a_missing_extra_is_named_with_its_command(saved, noon, monkeypatch):
    for module in "mrms", "importers":
        monkeypatch.setattr(f"openstl_llmdiff.radar.formats.{module}.find_spec", lambda name: None)
    as_png, as_jpeg = (struct.pack(">IH", 16, packing) for packing in (41, 40))
    path = saved(radar_files.mrms_grib(np.eye(4), noon).replace(as_png, as_jpeg))
    with pytest.raises(ol.InputError, match=r'pip install "openstl-llmdiff\[grib\]"'):
        ol.open_radar(path).load()
    with pytest.raises(ol.InputError, match=r'pip install "openstl-llmdiff\[pysteps\]"'):
        ol.open_radar(path, importer="saf_crri")


def test_meteoswiss_needs_no_options(saved, noon):
    stored = np.zeros((640, 710), "u1")
    stored[0, :3] = 1, 255, 121
    path = saved(radar_files.meteoswiss_gif(stored, noon))
    radar = open_archive(path)
    depth = (10 ** (49.5 / 20) / 316) ** (1 / 1.5)
    np.testing.assert_allclose(radar.frames[0].linear()[0, :3], [0, np.nan, 12 * depth], rtol=1e-5)
    assert radar.times == [np.datetime64("2024-06-01T12:00")]
    assert radar.grid.transform == (1000, 0, 255_000, 0, -1000, 480_000)
    with pytest.raises(ol.InputError, match="BZC, which is not rain"):
        ol.open_radar(saved(radar_files.meteoswiss_gif(stored, noon, "BZC")))


@pytest.mark.slow
def test_meteoswiss_colours_are_decoded_by_pysteps_table(saved):
    pytest.importorskip("pysteps")
    image = Image.new("P", (710, 640))
    image.putpalette([0, 0, 55, 251, 46, 50, 145, 161, 161])
    image.putpixel((1, 0), 1)
    image.putpixel((2, 0), 2)
    gif = io.BytesIO()
    image.save(gif, "GIF")
    radar = ol.open_radar(saved(gif.getvalue(), "RZC241531200VL.801.gif"))
    np.testing.assert_allclose(
        radar.rain_rate.sel(time="2024-06-01T12:00")[0, :3], [np.nan, 340.05, 0.1], rtol=1e-6
    )


@pytest.mark.slow
def test_any_other_importer_of_pysteps_can_be_named(saved, monkeypatch):
    pysteps = pytest.importorskip("pysteps")
    edges = {
        "x1": 0,
        "x2": 3000,
        "y1": 0,
        "y2": 2000,
        "projection": "+proj=laea +lat_0=50",
        "yorigin": "lower",
    }

    def importer(path, factor):
        return np.loadtxt(path) * factor, None, {"unit": "mm", "accutime": 30, **edges}

    monkeypatch.setattr(pysteps.io, "get_method", lambda *_: importer)
    path = saved(gzip.compress(b"1 2 3\n4 5 6"), "R241531200.txt.gz")
    options = {"importer": "mine", "importer_options": {"factor": 10}}
    with pytest.raises(ol.InputError, match="--time-format"):
        ol.open_radar(path, **options)
    rain = ol.open_radar(path, time_format="R%y%j%H%M", **options).rain_rate
    assert rain.sel(time="2024-06-01T12:00", y=1500, x=500) == 80
