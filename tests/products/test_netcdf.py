import io
import threading
import weakref
from dataclasses import replace

import h5py
import numpy as np
import pyproj
import pytest
import xarray as xr

import openstl_llmdiff as ol
from openstl_llmdiff.core.units import Units
from openstl_llmdiff.products.layout import members_array, to_dataset
from openstl_llmdiff.products.writing import write_forecast

pytestmark = pytest.mark.filterwarnings("ignore:The ioos_sos checker is deprecated")
EVERYTHING = {"quantiles": [0.1, 0.9], "accumulate": [20, 30], "accumulation_thresholds": [1, 2]}


def assert_products_are_those_of_the_members(dataset):
    members = dataset.rain_rate.values
    missing = np.isnan(members[0])
    np.testing.assert_allclose(dataset.rain_rate_mean, members.mean(0), rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(dataset.rain_rate_quantile, np.quantile(members, [0.1, 0.9], 0), rtol=1e-5)
    for threshold in 0.5, 2, 10, 30:
        shares = np.where(missing, np.nan, (members >= threshold).mean(0, dtype=np.float32))
        np.testing.assert_array_equal(dataset.exceedance_probability.sel(threshold=threshold), shares)


def test_the_dataset_holds_the_members_and_their_products(make_forecast, showers):
    unseen = showers[0] > 10
    dataset = to_dataset(make_forecast(showers, unseen=unseen), **EVERYTHING)
    assert dataset.rain_rate.dims == ("member", "time", "y", "x")
    np.testing.assert_array_equal(dataset.rain_rate, showers)
    np.testing.assert_array_equal(dataset.unseen, unseen)
    np.testing.assert_array_equal(dataset.no_coverage, np.isnan(showers[0, 0]))
    assert_products_are_those_of_the_members(dataset)
    assert dataset.time[-1] == np.datetime64("2024-06-01T13:30")
    assert dataset.accumulation_30min_probability.dims == ("accumulation_threshold", "time_30min", "y", "x")
    xr.testing.assert_equal(members_array(make_forecast(showers)), dataset.rain_rate)


def test_the_file_follows_cf_and_its_products_are_those_of_its_members(
    make_forecast, showers, assert_follows_cf, tmp_path
):
    showers[0, 0, 5, :3] = 0.01, 499.99, 1000
    write_forecast(make_forecast(showers, warnings=("One frame is late.",)), tmp_path / "f.nc", **EVERYTHING)
    assert_follows_cf(tmp_path / "f.nc")
    dataset = xr.load_dataset(tmp_path / "f.nc")
    np.testing.assert_allclose(dataset.rain_rate, showers, atol=0.008, rtol=0)
    assert (dataset.rain_rate.values[showers == 0] == 0).all()
    assert_products_are_those_of_the_members(dataset)
    bounds = dataset[dataset.time_30min.bounds].values
    assert bounds.astype("M8[m]").astype(str).tolist()[1] == ["2024-06-01T13:00", "2024-06-01T13:30"]
    made_by = [dataset.attrs[key] for key in ("version", "model", "seed", "input_frames", "warnings")]
    assert made_by == [ol.__version__, "rain", "7", "a.nc, b.nc", "One frame is late."]
    with h5py.File(tmp_path / "f.nc") as file:
        assert (file["rain_rate"].dtype, file["rain_rate"].compression) == (np.int16, "gzip")


def test_the_file_and_the_dataset_agree_and_keep_the_inputs_directions(
    make_forecast, make_grid, showers, tmp_path
):
    showers = np.round(showers * 4) / 4
    grid = make_grid(np.arange(12.0) + 50, 100 - np.arange(16.0))
    write_forecast(make_forecast(showers, grid=grid), tmp_path / "f.nc", **EVERYTHING)
    stored = xr.load_dataset(tmp_path / "f.nc", decode_coords="all", decode_timedelta=False)
    xr.testing.assert_allclose(stored, to_dataset(make_forecast(showers, grid=grid), **EVERYTHING))
    assert (stored.y[0], stored.x[0]) == (50, 100)
    np.testing.assert_array_equal(stored.rain_rate, showers[..., ::-1, ::-1])


def test_without_members_the_products_are_the_same(make_forecast, showers, tmp_path):
    write_forecast(make_forecast(showers), tmp_path / "all.nc")
    write_forecast(make_forecast(showers), tmp_path / "lean.nc", members=False)
    whole = xr.load_dataset(tmp_path / "all.nc")
    xr.testing.assert_equal(xr.load_dataset(tmp_path / "lean.nc"), whole.drop_dims("member"))


def test_reflectivity_follows_the_inputs_relation_and_its_mean_is_that_of_rain(make_forecast, tmp_path):
    rates = np.ones((2, 1, 2, 2)) * np.reshape([0, 20], (2, 1, 1, 1))
    forecast = make_forecast(rates, units=Units("rain_rate", zr=(300, 1.4)))
    write_forecast(forecast, tmp_path / "f.nc", quantity="reflectivity")
    dataset = xr.load_dataset(tmp_path / "f.nc").isel(time=0, y=0, x=0)
    np.testing.assert_allclose(dataset.reflectivity, [-32, 10 * np.log10(300 * 20**1.4)], rtol=1e-6)
    np.testing.assert_allclose(dataset.reflectivity_mean, 10 * np.log10(300 * 10**1.4), rtol=1e-6)


def test_an_accumulation_for_each_step_has_time_bounds(make_forecast, assert_follows_cf, tmp_path):
    write_forecast(make_forecast(np.full((2, 2, 2, 2), 6)), tmp_path / "f.nc", quantity="accumulation")
    assert_follows_cf(tmp_path / "f.nc")
    dataset = xr.load_dataset(tmp_path / "f.nc")
    assert (dataset.accumulation == 1).all() and dataset.accumulation.cell_methods == "time: sum"
    np.testing.assert_array_equal(
        dataset[dataset.time.bounds][0], np.array(["2024-06-01T12:30", "2024-06-01T12:40"], "M8[ns]")
    )


def test_frames_without_a_date_give_lead_times_alone(make_forecast, showers, tmp_path):
    write_forecast(make_forecast(showers, issue_time=None), tmp_path / "f.nc", accumulate=30)
    dataset = xr.load_dataset(tmp_path / "f.nc", decode_timedelta=False)
    assert "time" not in dataset.variables and list(dataset.forecast_period[:2]) == [10, 20]
    assert dataset.forecast_period_30min_bounds.values.tolist() == [[0, 30], [30, 60]]


@pytest.mark.filterwarnings("ignore:.*skew grid")
def test_the_swiss_grid_follows_cf_and_keeps_its_projection(
    make_forecast, make_grid, showers, assert_follows_cf, tmp_path
):
    swiss = pyproj.CRS(  # as pysteps' importer of MeteoSwiss' files gives it
        "+proj=somerc +lon_0=7.43958333333333 +lat_0=46.9524055555556 +k_0=1 +x_0=600000 +y_0=200000 "
        "+ellps=bessel +towgs84=674.374,15.056,405.346,0,0,0,0 +units=m +no_defs"
    )
    grid = make_grid(2e5 - 1e3 * np.arange(12), 6e5 + 1e3 * np.arange(16), "m", swiss)
    write_forecast(make_forecast(showers, grid=grid), tmp_path / "f.nc")
    assert_follows_cf(tmp_path / "f.nc")
    written = xr.load_dataset(tmp_path / "f.nc").crs.attrs
    assert written["azimuth_of_central_line"] == written["azimuth"] == 90
    assert pyproj.CRS.from_cf(written) == swiss


def test_no_lead_time_is_held_while_the_next_is_computed(make_forecast, showers, tmp_path):
    forecast = make_forecast(showers)
    handed_out = []

    def watch(lead_time):
        # A writer's thread lets go of its task just after it has reported.
        assert all(released.wait(timeout=10) for released in handed_out)
        handed_out.append(threading.Event())
        weakref.finalize(lead_time.members, handed_out[-1].set)
        return lead_time

    write_forecast(replace(forecast, lead_times=map(watch, forecast)), tmp_path / "f.nc", **EVERYTHING)
    assert len(handed_out) == 6


@pytest.mark.parametrize(
    ("products", "message"),
    [
        ({"thresholds": [200]}, "threshold 200 is outside"),
        ({"thresholds": [0]}, "threshold 0 is outside"),
        ({"thresholds": [np.nan]}, "finite numbers"),
        ({"thresholds": []}, "give 1 to 32"),
        ({"quantity": "vil"}, "cannot be converted to vil"),
        ({"quantiles": [90]}, "from 0 to 1"),
        ({"accumulate": [90]}, "does not fit a forecast of 60 minutes"),
        ({"accumulate": [0]}, "does not fit"),
        ({"accumulation_thresholds": [5]}, "add --accumulate"),
        ({"accumulate": [30], "accumulation_thresholds": [-1]}, "above 0"),
    ],
)
def test_a_product_that_cannot_be_given_is_refused(products, message, make_forecast, showers, tmp_path):
    with pytest.raises(ol.InputError, match=message):
        write_forecast(make_forecast(showers, highest_value=80), tmp_path / "f.nc", **products)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("room", [3000, 200_000], ids=["for no layout", "for some lead times"])
def test_a_full_disk_ends_in_one_sentence_and_leaves_nothing(room, make_forecast, tmp_path):
    resource = pytest.importorskip("resource")
    forecast = make_forecast(np.random.default_rng(0).gamma(0.7, 4, (4, 6, 80, 80)))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(ol.InputError, match=r"^[^\n]*f\.nc cannot be written[^\n]*$"):
            write_forecast(forecast, tmp_path / "f.nc")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("is_terminal", [True, False])
def test_only_a_terminal_gets_a_progress_bar(is_terminal, make_forecast, showers, tmp_path, monkeypatch):
    screen = io.StringIO()
    screen.isatty = lambda: is_terminal
    monkeypatch.setattr("sys.stderr", screen)
    write_forecast(make_forecast(showers), tmp_path / "f.nc")
    assert ("0/6" in screen.getvalue()) if is_terminal else screen.getvalue() == ""
