from dataclasses import replace

import numpy as np
import pytest
import rasterio
import rasterio.warp
import shapely
import xarray as xr

from openstl_llmdiff import InputError
from openstl_llmdiff.products import write_forecast, write_geotiffs


def test_gdal_finds_a_marker_where_it_is_in_the_geotiff_and_the_netcdf(marked, tmp_path, capfd):
    members, lon, lat = marked
    write_forecast(members, tmp_path / "f.nc", geotiff=tmp_path)
    for name in tmp_path / "rain_rate_mean_+010min.tif", f"netcdf:{tmp_path / 'f.nc'}:rain_rate_mean":
        with rasterio.open(name) as file:
            ((row, column),) = np.argwhere(file.read(1) == 12)
            x, y = file.xy(row, column)
            (found_lon,), (found_lat,) = rasterio.warp.transform(file.crs, "EPSG:4326", [x], [y])
            assert ((found_lon + 180) % 360 - 180, found_lat) == pytest.approx((lon, lat), abs=1e-6), name
            assert file.transform.e < 0
    assert capfd.readouterr().err == ""


def test_each_product_has_a_file_for_each_time_that_says_what_it_holds(make_forecast, showers, tmp_path):
    forecast = make_forecast(showers[:, :2], minutes=2.5)
    write_forecast(forecast, tmp_path / "f.nc", geotiff=tmp_path / "tiffs", accumulate=[5], thresholds=[1, 5])
    rates = "exceedance_probability", "rain_rate_mean", "unseen"
    expected = {f"{name}_+{lead}min.tif" for name in rates for lead in ("002.5", "005")}
    expected |= {"accumulation_5min_mean_+005min.tif", "accumulation_5min_probability_+005min.tif"}
    assert {path.name for path in (tmp_path / "tiffs").iterdir()} == expected

    stored = xr.load_dataset(tmp_path / "f.nc")
    with rasterio.open(tmp_path / "tiffs" / "exceedance_probability_+005min.tif") as file:
        np.testing.assert_array_equal(file.read(), stored.exceedance_probability[:, 1])
        assert file.descriptions == ("threshold 1 mm h-1", "threshold 5 mm h-1")
    with rasterio.open(tmp_path / "tiffs" / "accumulation_5min_mean_+005min.tif") as file:
        assert file.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG"
        assert np.isnan(file.nodata) and file.units == ("mm",) and file.crs.to_epsg() == 3067
        times = {"period_start": "2024-06-01T12:30:00Z", "valid_time": "2024-06-01T12:35:00Z"}
        assert file.tags().items() >= {**times, "model": "rain", "seed": "7"}.items()


def test_a_forecast_that_fails_leaves_every_earlier_file(make_forecast, showers, tmp_path):
    def fail_at_the_second(lead_times):
        yield next(lead_times)
        raise KeyboardInterrupt

    files = {"out": tmp_path / "f.nc", "geotiff": tmp_path, "map": tmp_path / "map.html"}
    write_forecast(make_forecast(showers[:, :2]), **files)
    earlier = {path: path.read_bytes() for path in tmp_path.iterdir()}
    forecast = make_forecast(2 * showers)
    with pytest.raises(KeyboardInterrupt):
        write_forecast(replace(forecast, lead_times=fail_at_the_second(forecast.lead_times)), **files)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == earlier


def test_a_grid_without_a_projection_is_refused(make_forecast, make_grid, showers, tmp_path):
    with pytest.raises(InputError, match="no projection, which GeoTIFFs need"):
        write_geotiffs(make_forecast(showers, grid=make_grid(np.arange(12.0), np.arange(16.0))), tmp_path)


def test_a_large_grid_gets_overviews(make_forecast, tmp_path):
    write_geotiffs(make_forecast(np.ones((1, 1, 8, 1100))), tmp_path)
    with rasterio.open(tmp_path / "rain_rate_mean_+010min.tif") as file:
        assert file.overviews(1) == [2, 4]


def test_a_disk_that_fills_at_the_last_file_leaves_the_whole_earlier_set(
    make_forecast, showers, tmp_path, monkeypatch
):
    def fill_the_disk(*_, **__):
        raise OSError(28, "No space left on device")

    files = {"out": tmp_path / "f.nc", "geotiff": tmp_path, "series": tmp_path / "s.csv"}
    places = {"A": shapely.Point(25.2, 61.3)}
    write_forecast(make_forecast(showers[:, :1]), **files, places=places)
    earlier = {path: path.read_bytes() for path in tmp_path.iterdir()}
    monkeypatch.setattr("pandas.DataFrame.to_csv", fill_the_disk)
    with pytest.raises(InputError, match=r"s\.csv cannot be written"):
        write_forecast(make_forecast(2 * showers[:, :2]), **files, places=places)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == earlier


def test_the_files_that_a_longer_forecast_left_stay_and_are_named(
    make_forecast, showers, tmp_path, monkeypatch
):
    lines = []
    monkeypatch.setattr("openstl_llmdiff.products.geotiff.print_log", lambda line, *_: lines.append(line))
    for leads in 2, 1:
        write_geotiffs(make_forecast(showers[:, :leads]), tmp_path)
    (line,) = lines
    assert "3 GeoTIFFs of another forecast" in line and len(list(tmp_path.iterdir())) == 6
