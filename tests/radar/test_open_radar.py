import pickle
import subprocess
import sys

import numpy as np
import pytest
import xarray as xr

import openstl_llmdiff as ol
from openstl_llmdiff.radar.frames import Frame
from openstl_llmdiff.radar.times import parse_time, time_in_name


def test_a_frame_is_read_when_it_is_used(make_rain, tmp_path, monkeypatch):
    rain = make_rain(frames=5).sortby("y")
    (rain / 6).assign_attrs(units="mm").to_netcdf(tmp_path / "sums.nc")
    times, linear = [], Frame.linear
    monkeypatch.setattr(Frame, "linear", lambda frame: times.append(frame.time) or linear(frame))
    radar = pickle.loads(pickle.dumps(ol.open_radar(tmp_path)))
    assert radar.rain_rate.dims == ("time", "y", "x") and radar.rain_rate.units == "mm h-1"
    assert sorted(times) == list(rain.time[-3:])
    times.clear()
    np.testing.assert_array_equal(radar.y, rain.y)
    np.testing.assert_allclose(radar.rain_rate[3, 2:9:2, 5], rain[3, 2:9:2, 5], rtol=1e-6)
    assert times == [rain.time[3]]
    for index in {"time": [4, 0], "x": [1, 7, 3]}, {"y": [5, 1], "x": [0, 2]}, {"time": 0, "y": 1, "x": [3]}:
        np.testing.assert_allclose(radar.rain_rate.isel(index), rain.isel(index), rtol=1e-6)


MISREAD = {
    "impossible rain": lambda rain: rain * 1000,
    "impossibly faint rain": lambda rain: rain / 3600,
    "only ever grow": lambda rain: (rain / 6).cumsum("time", skipna=False).assign_attrs(units="mm"),
    "move with the rain": lambda rain: rain.where(rain > 4),
}


@pytest.mark.parametrize("cause", MISREAD)
def test_values_that_cannot_be_in_the_stated_units_are_refused_on_opening(cause, rain, tmp_path):
    with xr.set_options(keep_attrs=True):
        MISREAD[cause](rain).to_netcdf(tmp_path / "rain.nc")
    with pytest.raises(ol.InputError, match=cause):
        ol.open_radar(tmp_path)


def test_a_damaged_file_and_a_copy_are_left_out(rain, tmp_path):
    rain.to_netcdf(tmp_path / "all.nc")
    rain[-1].to_netcdf(tmp_path / "latest.nc")
    (tmp_path / "old.nc").touch()
    with pytest.warns(UserWarning, match=r"old\.nc is empty, so it is left out"):
        np.testing.assert_allclose(ol.open_radar(tmp_path).rain_rate, rain, rtol=1e-6)


def test_a_plain_array_keeps_its_pixel_size_and_wrong_options_are_named(rain, tmp_path):
    np.save(tmp_path / "rain.npy", rain.fillna(7777))
    options = {"units": "mm/h", "minutes": 10, "pixel_km": 3, "nodata": 7777}
    radar = ol.open_radar(tmp_path, start="2020-07-01 12:00", **options)
    xr.testing.assert_allclose(radar.rain_rate, rain.drop_vars(["y", "x"]))
    assert radar.rain_rate.pixel_km == 3
    with pytest.raises(ol.InputError, match="has no date"):
        ol.open_radar(tmp_path, **options)
    with pytest.raises(ol.InputError, match="no option unit; choose from variable, units"):
        ol.open_radar(tmp_path, unit="mm/h")


@pytest.mark.parametrize(
    "name",
    [
        "T_PAAH21_C_EUOC_20240601123000.hdf",
        "MRMS_PrecipRate_00.00_20240601-123000.grib2.gz",
        "composite_rv_20240601_1230_000-hd5",
        "raa01-ry_10000-2406011230-dwd---bin",
        "DE1200_RV2406011230_000",
        "rdr0_d01_20240601Z1230_VMI.tiff",
        "radar_2024-06-01T12:30:00Z.nc",
        "AQC241531230V_00005.801.gif",
    ],
)
def test_services_names_give_their_time(name):
    assert time_in_name(name, None) == np.datetime64("2024-06-01T12:30")


@pytest.mark.parametrize(
    "text",
    [
        "2024-06-01T12:30",
        " 2024-06-01 12:30 UTC",
        "2024-06-01t12:30:00z",
        "202406011230",
        "2024-06-01 14:30+02",
    ],
)
def test_a_time_may_be_typed_in_any_unambiguous_way(text):
    assert parse_time(text, "--issue-time") == np.datetime64("2024-06-01T12:30")


@pytest.mark.slow
def test_reading_loads_no_torch_and_no_other_formats_library(rain, tmp_path):
    rain.to_netcdf(tmp_path / "rain.nc")
    script = (
        f"import sys, openstl_llmdiff as ol; ol.open_radar({str(tmp_path)!r}).load(); print(*sys.modules)"
    )
    loaded = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout.split()
    assert {"torch", "rasterio", "pygrib", "pysteps", "pyproj", "PIL.Image"}.isdisjoint(loaded)
