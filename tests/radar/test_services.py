import h5py
import numpy as np
import pytest

from openstl_llmdiff import InputError
from openstl_llmdiff.data import Scale
from openstl_llmdiff.radar.conversion import Conversion
from openstl_llmdiff.radar.opening import find_files, open_radar
from openstl_llmdiff.radar.reading import Reading

pysteps = pytest.importorskip("pysteps")
pyproj = pytest.importorskip("pyproj")
SCALE = Scale("rain_rate", minutes=10, pixel_km=2)


def opened(folder, **options):
    reading = Reading(**options)
    radar = open_radar(find_files([folder], reading), reading, SCALE)
    return radar, Conversion(radar, SCALE)


@pytest.mark.parametrize(("name", "importer"), [("knmi", "knmi_hdf5"), ("fmi", "fmi_pgm")])
def test_rain_rates_are_those_of_pysteps(name, importer, test_data):
    radar, conversion = opened(test_data / "archives" / name)
    values, _, metadata = pysteps.io.get_method(importer, "importer")(radar.frames[-1].source, gzipped=True)
    rates, _ = pysteps.utils.to_rainrate(values, metadata)
    expected = pysteps.utils.aggregate_fields(rates, [2, 2], axis=[0, 1], trim=True)
    np.testing.assert_allclose(conversion.linear(radar.frames[-1]), expected, rtol=1e-4, atol=1e-3)


def test_knmis_grid_has_the_corner_that_its_files_state(test_data):
    radar, _ = opened(test_data / "archives" / "knmi")
    with h5py.File(radar.frames[0].source) as file:
        north_west = file["geographic"].attrs["geo_product_corners"][2:4]
    coords = radar.grid.coords
    assert coords.crs.semi_major_axis == pytest.approx(6378137)
    corner = pyproj.Proj(pyproj.CRS.from_cf(coords.crs.attrs))(
        coords.x[0] - 0.5, coords.y[0] + 0.5, inverse=True
    )
    np.testing.assert_allclose(corner, north_west, atol=0.01)


def write_odim(path, quantity, value):
    """An 8 x 8 composite of 2 km pixels that covers an hour. Its first pixel has no data."""
    projection = "+proj=laea +lat_0=55 +lon_0=10 +ellps=WGS84"
    (west, east), (south, north) = pyproj.Proj(projection)([0, 16000], [0, 16000], inverse=True)
    corners = {"LL_lon": west, "LL_lat": south, "UR_lon": east, "UR_lat": north}
    period = {"startdate": "20200701", "starttime": "110000", "enddate": "20200701", "endtime": "120000"}
    with h5py.File(path, "w") as file:
        file.create_group("where").attrs.update(projdef=projection, xscale=2000.0, yscale=2000.0, **corners)
        file.create_group("dataset1/what").attrs.update(
            {key: np.bytes_(text) for key, text in period.items()}
        )
        file.create_group("dataset1/data1/what").attrs.update(quantity=np.bytes_(quantity), nodata=-1.0)
        file["dataset1/data1/data"] = np.where(np.arange(64).reshape(8, 8), value, -1.0)


@pytest.mark.parametrize(("quantity", "value"), [("RATE", 10), ("ACRR", 10), ("DBZH", 39.0103)])
def test_an_odim_file_says_its_own_quantity_and_period(quantity, value, tmp_path):
    write_odim(tmp_path / "T_PAAH21_C_EUOC_20200701120000.hdf", quantity, value)
    radar, conversion = opened(tmp_path)
    assert radar.times == [np.datetime64("2020-07-01T12:00")]
    np.testing.assert_allclose(conversion.linear(radar.frames[0])[0, :2], [np.nan, 10], rtol=1e-4)


def test_odd_names_need_a_pattern_and_mixed_products_are_refused(tmp_path):
    write_odim(tmp_path / "R201831200.h5", "RATE", 1)
    write_odim(tmp_path / "R201831210.h5", "DBZH", 30)
    with pytest.raises(InputError, match="--time-format"):
        opened(tmp_path)
    radar, conversion = opened(tmp_path, time_format="R%y%j%H%M")
    assert radar.times[1] == np.datetime64("2020-07-01T12:10")
    with pytest.raises(InputError, match="another grid or quantity"):
        conversion.linear(radar.frames[1])
