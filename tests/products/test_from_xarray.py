from datetime import datetime

import numpy as np
import pyproj
import pytest
import shapely
import xarray as xr

from openstl_llmdiff import InputError
from openstl_llmdiff.core.units import Units
from openstl_llmdiff.products import accumulate, ensemble_mean, place_series, write_forecast, write_map
from openstl_llmdiff.products.layout import members_array

TO_DEGREES = pyproj.Transformer.from_crs("EPSG:3067", "EPSG:4326", always_xy=True)
PLACES = {"A": shapely.Point(TO_DEGREES.transform(407_500, 6_795_500))}  # row 5, column 7


def test_our_file_opened_again_keeps_its_place_its_maker_and_its_relation(make_forecast, tmp_path):
    rates, unseen = np.full((2, 2, 12, 16), 30), np.ones((2, 12, 16), bool)
    forecast = make_forecast(rates, unseen=unseen, units=Units("rain_rate", zr=(300, 1.4)))
    write_forecast(forecast, tmp_path / "f.nc", quantity="reflectivity")
    stored = xr.load_dataset(tmp_path / "f.nc")
    for ensemble, flag in (stored, 1), (stored["reflectivity"], np.nan):
        total = place_series(ensemble, PLACES, accumulate=[20]).iloc[-1]
        np.testing.assert_allclose([total["mean"], total["unseen"]], [10, flag], rtol=1e-4)
    write_forecast(stored["reflectivity"], tmp_path / "again.nc")
    again = xr.load_dataset(tmp_path / "again.nc")
    assert (again.model, again.seed) == ("rain", "7") and "unseen" not in again


def test_the_file_of_pysteps_exporter_is_read_on_its_own_sphere(tmp_path):
    exporters = pytest.importorskip("pysteps.io.exporters")
    projection = "+proj=stere +lon_0=25 +lat_0=90 +lat_ts=60 +a=6371288 +x_0=380886.31 +y_0=3395677.92"
    metadata = {"projection": projection, "unit": "mm/h", "cartesian_unit": "m", "yorigin": "upper"}
    metadata |= {"x1": 0, "x2": 16_000, "y1": 0, "y2": 12_000}
    rates = np.zeros((2, 2, 12, 16))
    rates[..., 5, 7] = 6
    exporter = exporters.initialize_forecast_exporter_netcdf(
        tmp_path, "steps", datetime(2024, 6, 1), 10, 2, (12, 16), metadata, n_ens_members=2
    )
    exporters.export_forecast_dataset(rates, exporter)
    exporters.close_forecast_files(exporter)

    steps = xr.load_dataset(tmp_path / "steps.nc")
    places = {"A": shapely.Point(pyproj.Proj(projection)(7500, 6500, inverse=True))}
    assert place_series(steps, places)["mean"].tolist() == [6, 6]
    assert place_series(accumulate(steps, 20, np.zeros((2, 1, 1))), places)["mean"].tolist() == [2]
    np.testing.assert_array_equal(ensemble_mean(steps["precip_intensity"]), rates[0])


def test_lead_times_are_read_in_their_own_units(make_forecast):
    members = members_array(make_forecast(np.full((1, 2, 3, 3), 6), minutes=30))
    members["forecast_period"] = ("time", [1800, 3600], {"units": "seconds"})
    assert accumulate(members, 60).values.tolist() == [[[[6] * 3] * 3]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda members: members.copy(data=members.values - 15), "undo any transform to dB"),
        (lambda members: members.assign_attrs(transform="sqrt"), "pysteps' sqrt transform"),
        (lambda members: members[:, 2:], "starts 30 minutes after its issue time"),
        (lambda members: members.values, "not an xarray"),
    ],
)
def test_members_that_would_give_wrong_totals_are_refused(change, message, make_forecast, showers):
    members = change(members_array(make_forecast(showers)))
    with pytest.raises(InputError, match=message):
        accumulate(members, 60)
    with pytest.raises(InputError, match=message):
        place_series(members, PLACES, accumulate=[60])


def test_observed_frames_that_run_the_other_way_are_not_drawn_upside_down(make_forecast, showers, tmp_path):
    members = members_array(make_forecast(showers))
    with pytest.raises(InputError, match="the members' grid"):
        write_map(members, tmp_path / "map.html", observed=members[0, :, ::-1])
