import gzip

import numpy as np
import pytest
import rasterio
import rasterio.warp
from rasterio import Affine

import openstl_llmdiff as ol
from openstl_llmdiff.radar.opening import open_archive
from openstl_llmdiff.radar.reading import Reading

NORTH_UP = Affine(1000, 0, 400_000, 0, -1000, 7_000_000)
FMI_ITEMS = """<GDALMetadata>
<Item name="Observation time" format="YYYYMMDDhhmm">202406011155</Item>
<Item name="Quantity" unit="{}">{}</Item>
<Item name="Gain">0.010000</Item><Item name="Offset">17.000000</Item>
<Item name="Nodata">65535</Item><Item name="Undetect">0</Item>
</GDALMetadata>"""


@pytest.fixture
def write(tmp_path):
    def write(bands, transform=NORTH_UP, crs="EPSG:3067", tags=None, **attributes):
        bands = np.array(bands, ndmin=3)
        count, height, width = bands.shape
        path = tmp_path / "radar_20240601Z1200"
        with rasterio.open(path, "w", "GTiff", width, height, count, crs, transform, bands.dtype) as image:
            image.write(bands)
            image.update_tags(**tags or {})
            for name, value in attributes.items():
                setattr(image, name, value)
        return path

    return write


def test_the_bands_own_attributes_decode_it(write, stored, hundredths, read):
    path = write(stored, nodata=65535, scales=[0.01], units=["mm/h"])
    np.testing.assert_allclose(read(path), hundredths, rtol=1e-6)
    path.write_bytes(gzip.compress(path.read_bytes()))
    np.testing.assert_allclose(read(path), hundredths, rtol=1e-6)
    assert open_archive(path).grid.transform == NORTH_UP[:6]


def test_fmis_metadata_text_gives_the_time_and_the_coding(write, stored):
    stored[0, 2] = 300
    radar = ol.open_radar(
        write(stored, tags={"GDAL_METADATA": FMI_ITEMS.format("dBZ", "Corrected reflectivity")})
    )
    np.testing.assert_allclose(radar.rain_rate[0, 0, :3], [0, np.nan, (100 / 223) ** (1 / 1.53)], rtol=1e-5)
    assert radar.time == [np.datetime64("2024-06-01T11:55")]


def test_what_italys_files_do_not_say_is_asked_for(write, read):
    path = write(np.array([[-9999, -9998, -9998], [-9998, 39.0103, 10]], "f4"))
    with pytest.raises(ol.InputError, match=r"has no units; .*--units"):
        read(path)
    for options in {}, {"nodata": -9999}:
        with pytest.raises(ol.InputError, match=r"-9998, and does not say what is dry.*--undetect"):
            read(path, units="dBZ", **options)
    rain = read(path, units="dBZ", nodata=-9999, undetect=-9998)
    np.testing.assert_allclose(rain.ravel()[:5], [np.nan, 0, 0, 0, 10], rtol=1e-5)


@pytest.mark.parametrize("crs", ["EPSG:3067", None])
def test_an_image_with_south_up_is_turned(crs, write):
    path = write(np.array([[1, 1], [2, 2]], "f4"), Affine(1000, 0, 400_000, 0, 1000, 7_000_000), crs)
    radar = open_archive(path, Reading(units="mm/h", pixel_km=1))
    np.testing.assert_array_equal(radar.frames[0].linear()[:, 0], [2, 1])


def test_a_grid_in_feet_comes_out_in_metres_at_the_same_place(write, stored, corners):
    path = write(stored, Affine(3000, 0, 1_000_000, 0, -3000, 200_000), "EPSG:2263")
    [lon], [lat] = rasterio.warp.transform("EPSG:2263", "EPSG:4269", [1_000_000], [200_000])
    np.testing.assert_allclose(corners(ol.open_radar(path, units="mm/h"))[0], [lon, lat], atol=1e-7)
    np.testing.assert_allclose(open_archive(path, Reading(units="mm/h")).grid.sides, 0.9144, rtol=1e-4)


def test_one_of_several_bands_is_chosen_by_name(write, read):
    path = write(
        np.arange(2, dtype="f4")[:, None, None] + np.ones((4, 4), "f4"), descriptions=["quality", "rain"]
    )
    with pytest.raises(ol.InputError, match=r"several bands \(quality, rain\)"):
        read(path, units="mm/h")
    np.testing.assert_array_equal(read(path, units="mm/h", variable="rain"), 2)


@pytest.mark.parametrize(
    ("cause", "arguments"),
    [
        ("Echo top, which is not rain", {"tags": {"GDAL_METADATA": FMI_ITEMS.format("km", "Echo top")}}),
        ("is turned", {"transform": NORTH_UP * Affine.rotation(10)}),
        ("only forecasts", {"tags": {"source": "openstl-llmdiff"}}),
    ],
)
def test_other_images_are_refused(cause, arguments, write, stored, tmp_path):
    write(stored, **arguments)
    with pytest.raises(ol.InputError, match=cause):
        ol.open_radar(tmp_path, units="mm/h")
