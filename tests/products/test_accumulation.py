import numpy as np
import pytest
import xarray as xr

from openstl_llmdiff import InputError
from openstl_llmdiff.products.accumulation import accumulate
from openstl_llmdiff.products.layout import members_array, to_dataset


def labelled(rates, step):
    times = np.datetime64("2024-06-01T12:00") + np.arange(1, rates.shape[1] + 1) * np.timedelta64(step, "m")
    return xr.DataArray(rates, {"time": times}, ("member", "time", "y", "x"))


def moving_cell(step, south=0.0):
    """An hour of a cell that is 4 km wide and moves at 60 km/h, on pixels of 1 km."""
    y, x = np.mgrid[:64, :96]
    minutes = np.arange(step, 61, step)[:, None, None]
    distance = np.hypot(x - 15 - minutes * np.sqrt(1 - south**2), y - 14 - minutes * south)
    return 30 * np.clip(2.5 - distance, 0, 1)[None]


@pytest.mark.parametrize("step", [2, 5, 7, 15, 25])
@pytest.mark.parametrize("motion", [None, np.full((2, 3, 3), 2.5)])
def test_a_steady_6_mm_an_hour_gives_6_mm_in_an_hour_at_any_step(step, motion):
    rates = np.full((2, -(-120 // step), 8, 9), 6.0)
    rates[..., 3:5, 4] = np.nan
    totals = accumulate(labelled(rates, step), 60, motion)
    np.testing.assert_allclose(totals, rates[:, :2], rtol=1e-5)
    assert totals.time_60min.values[-1] == np.datetime64("2024-06-01T14:00")


def test_a_step_is_shared_between_the_periods_that_it_spans():
    rates = np.reshape([6.0, 12, 18], (1, 3, 1, 1)) * np.ones((4, 4))
    np.testing.assert_allclose(accumulate(labelled(rates, 10), 15)[0, :, 0, 0], [1 + 1, 1 + 3], rtol=1e-6)
    np.testing.assert_allclose(accumulate(labelled(rates, 10), 5)[0, :, 0, 0], [0.5, 0.5, 1, 1, 1.5, 1.5])


@pytest.mark.parametrize("step", [5, 10, 15])
@pytest.mark.parametrize("south", [0, 0.6])
@pytest.mark.parametrize("is_given", [True, False])
def test_a_fast_small_cell_leaves_an_even_track_and_all_its_rain(step, south, is_given):
    rates = moving_cell(step, south)
    east = np.sqrt(1 - south**2)
    motion = np.reshape([east * step, south * step], (2, 1, 1)) if is_given else None
    total = accumulate(labelled(rates, step), 60, motion)[0, 0]
    along = xr.DataArray(np.arange(5.0, 56))
    track = total.interp(x=15 + along * east, y=14 + along * south)
    assert np.ptp(track.values) < 0.2 * track.mean()
    assert total.sum() == pytest.approx(rates.sum() * step / 60, rel=0.03)


def test_the_models_motion_is_in_km_east_and_south_whatever_the_pixels(make_forecast, make_grid):
    rates = moving_cell(10, south=0.6)
    grid = make_grid(np.arange(64) * 1.5, np.arange(96.0))
    dataset = to_dataset(make_forecast(rates, grid=grid, motion=[0.8, 0.9]), accumulate=[60])
    expected = accumulate(labelled(rates, 10), 60, np.reshape([8, 6], (2, 1, 1)))
    np.testing.assert_allclose(dataset.accumulation_60min_mean[:, ::-1], expected[0], atol=1e-4)


def test_totals_are_summed_for_each_member_and_then_summarised(make_forecast):
    rates = np.zeros((2, 2, 3, 3))
    rates[0, 0] = rates[1, 1] = 12  # 2 mm in each member, but never in both at once
    forecast = make_forecast(rates, motion=[0, 0])
    dataset = to_dataset(forecast, accumulate=[20], accumulation_thresholds=[2, 3], quantiles=[0.1])
    assert dataset.accumulation_20min_probability[:, 0, 0, 0].values.tolist() == [1, 0]
    assert (dataset.accumulation_20min_quantile == 2).all()


def test_our_own_members_keep_their_coordinates(make_forecast, showers):
    members = members_array(make_forecast(showers))
    totals = accumulate(members.transpose("y", "member", "x", "time"), 30)
    assert totals.dims == ("member", "time_30min", "y", "x") and totals.units == "mm"
    assert totals.crs.attrs == members.crs.attrs and totals.x.equals(members.x)
    np.testing.assert_array_equal(totals.isnull(), np.isnan(showers[:, :2]))
    assert accumulate(members[0], 60).dims == ("time_60min", "y", "x")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rates: rates.assign_attrs(units="dBZ"), "in mm/h"),
        (lambda rates: rates.drop_vars("time"), "lead times are unknown"),
        (lambda rates: rates[:, ::-1], "do not rise"),
        (lambda rates: rates[:, :2], "does not fit"),
    ],
)
def test_rates_that_give_no_total_are_refused(change, message, showers):
    with pytest.raises(InputError, match=message):
        accumulate(change(labelled(showers, 10)), 30)


def test_a_large_sum_on_disk_and_in_bands_gives_the_same_totals(monkeypatch):
    rates = np.random.default_rng(0).gamma(0.7, 4, (6, 3, 90, 12))
    rates[..., 30:35, 3:7] = np.nan
    motion = np.random.default_rng(1).uniform(-3, 3, (2, 4, 2))
    whole = accumulate(labelled(rates, 10), 15, motion)
    monkeypatch.setattr("openstl_llmdiff.products.tracks.MOST_BYTES_IN_MEMORY", 9000)
    monkeypatch.setattr("openstl_llmdiff.products.tracks.BAND_VALUES", 1)
    np.testing.assert_allclose(accumulate(labelled(rates, 10), 15, motion), whole, atol=1e-4)


def test_a_steady_rate_reaches_the_threshold_that_it_sums_to(make_forecast):
    rates = np.arange(1, 25).reshape(4, 6) * np.ones((1, 12, 1, 1))
    forecast = make_forecast(rates, minutes=5, motion=[0, 0])
    dataset = to_dataset(forecast, accumulate=[60], accumulation_thresholds=range(1, 25))
    assert dataset.accumulation_60min_probability.sum(["x", "y"]).squeeze().values.tolist() == [
        *range(24, 0, -1)
    ]


@pytest.mark.parametrize("step", [6, 15])
def test_a_period_that_ends_within_a_step_holds_the_track_of_its_own_minutes(step):
    totals = accumulate(labelled(moving_cell(step), step), 20, np.reshape([step, 0], (2, 1, 1)))[0]
    along = totals.sum("y").values
    np.testing.assert_allclose(along.sum(1), moving_cell(step)[0, 0].sum() / 3, rtol=1e-3)
    # The cell starts at column 15 and moves one column a minute.
    np.testing.assert_allclose(along @ np.arange(96) / along.sum(1), [25, 45, 65], atol=0.5)
