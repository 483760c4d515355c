"""A live folder, and a feed that stumbles."""

import gzip
import os
import shutil
from datetime import UTC, datetime

import numpy as np
import pytest

from openstl_llmdiff import InputError
from openstl_llmdiff.core.needs import InputNeeds
from openstl_llmdiff.core.scale import Scale
from openstl_llmdiff.radar import opening
from openstl_llmdiff.radar.arrays import from_array, from_xarray
from openstl_llmdiff.radar.feed import observe_files
from openstl_llmdiff.radar.observation import observe

ANY = InputNeeds(
    "rain_rate", 2, history=30, minutes=(2, 15), pixel_km=(0.25, 4), horizon=120, max_horizon=180
)
THREE = InputNeeds.fixed(Scale("rain_rate", minutes=10, pixel_km=2), 3, horizon=20, max_horizon=20)


def at(clock):
    return np.datetime64(f"2020-07-01T{clock}")


@pytest.fixture
def feed(tmp_path):
    """Writes each frame to a file of its own, and returns the paths."""

    def write(rain, name="r_%Y%m%d%H%M.nc"):
        paths = [tmp_path / time.strftime(name) for time in rain.indexes["time"]]
        for path, frame in zip(paths, rain, strict=True):
            frame.to_netcdf(path, format="NETCDF3_CLASSIC")
        return paths

    return write


@pytest.fixture
def opened(monkeypatch):
    """The names of the files whose headers are read."""
    names, open_file = [], opening.open_file
    monkeypatch.setattr(
        opening, "open_file", lambda path, reading: names.append(path.name) or open_file(path, reading)
    )
    return names


@pytest.mark.parametrize(
    ("minutes", "ages", "step"), [(15, [30, 15, 0], 15), (6, range(30, -1, -6), 6), (1, range(30, -1, -2), 2)]
)
def test_the_last_half_hour_is_taken_at_the_feeds_own_step(minutes, ages, step, make_rain):
    rain = make_rain(frames=40, minutes=minutes)
    observation = observe(from_xarray(rain), ANY)
    assert (list(observation.ages), observation.minutes, observation.warnings) == (list(ages), step, ())
    np.testing.assert_allclose(observation.frames[-1], rain[-1], rtol=1e-6)


@pytest.mark.parametrize(("needs", "count"), [(ANY, 4), (THREE, 3)])
def test_times_may_jitter(needs, count, make_rain):
    rain = make_rain(frames=4)
    observation = observe(
        from_xarray(rain.assign_coords(time=rain.time + np.array([-20, 40, -35, 25], "m8[s]"))), needs
    )
    assert (len(observation.frames), observation.minutes, observation.warnings) == (count, 10, ())
    assert observation.issue_time == at("12:30:25")


@pytest.mark.parametrize("seconds", [150, 200, 420])
def test_an_unusual_but_steady_step_is_the_period_of_a_sum(seconds, rain):
    times = rain.time.values[0] + np.arange(3) * np.timedelta64(seconds, "s")
    observation = observe(from_xarray(rain.assign_coords(time=times).assign_attrs(units="mm")), ANY)
    np.testing.assert_allclose(observation.frames, rain * 3600 / seconds, rtol=1e-6)


def test_an_absent_frame_is_named_and_done_without(make_rain):
    observation = observe(from_xarray(make_rain(frames=7, minutes=5).drop_isel(time=5)), ANY)
    assert (list(observation.ages), observation.minutes) == ([30, 25, 20, 15, 10, 0], 5)
    assert observation.warnings == ("There is no frame at 2020-07-01 12:25.",)


FAULTS = {
    "is suddenly empty": lambda rain: rain[-2] * 0,
    "repeats the picture": lambda rain: rain[-2],
    "is missing": lambda rain: rain[-1] * np.nan,
}


@pytest.mark.parametrize("needs", [ANY, THREE])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_newest_frame_moves_the_issue_time_back(fault, needs, make_rain):
    rain = make_rain(frames=5)
    rain.values[-1] = FAULTS[fault](rain)
    observation = observe(from_xarray(rain), needs)
    [warning] = observation.warnings
    assert f"12:40 {fault}" in warning and observation.issue_time == at("12:30")
    np.testing.assert_allclose(observation.frames[-1], rain[-2], rtol=1e-6)
    with pytest.raises(InputError, match=f"12:40 {fault}"):
        observe(from_xarray(rain), needs, at("12:40"))
    with pytest.raises(InputError, match=f"{fault}.* too few frames"):
        observe(from_xarray(rain[-3:]), THREE)


def test_dry_frames_and_a_last_small_shower_are_no_faults(make_rain):
    rain = make_rain(frames=4).copy(data=np.zeros((4, 16, 16)))
    rain[0, :3, :3] = 5
    observation = observe(from_xarray(rain), ANY)
    assert len(observation.frames) == 4 and not observation.warnings


@pytest.mark.parametrize("dry_frames", [1, 3, 6, 7])
def test_a_band_that_drifts_off_the_grid_leaves_dry_weather(dry_frames, feed, make_rain, tmp_path):
    rain = make_rain(frames=4 + dry_frames, minutes=5, km=1, shape=(32, 32)) + 1
    for step in range(len(rain)):
        rain[step, :, : 8 + 6 * step] = 0
    feed(rain)
    observation = observe_files(tmp_path, ANY)
    assert observation.issue_time == rain.time[-1] and not observation.warnings


def test_an_empty_oldest_frame_is_an_outage_only_if_rain_came_before_it(feed, make_rain, tmp_path):
    rain = make_rain(frames=6)
    rain[2] = 0
    feed(rain)
    observation = observe_files(tmp_path, ANY)
    [warning] = observation.warnings
    assert list(observation.ages) == [20, 10, 0] and "12:20 is suddenly empty" in warning
    rain[:2] = 0
    feed(rain)
    observation = observe_files(tmp_path, ANY)
    assert list(observation.ages) == [30, 20, 10, 0] and not observation.warnings


def test_a_feed_that_stays_blank_after_widespread_rain_is_not_dry_weather(feed, make_rain, tmp_path):
    rain = make_rain(frames=20)
    rain[3:] = 0
    paths = feed(rain)
    observation = observe_files(paths[:8], ANY)
    [warning] = observation.warnings
    assert observation.issue_time == at("12:20") and "12:30 is suddenly empty" in warning
    with pytest.raises(InputError, match="12:30 is suddenly empty after widespread rain, as is each frame"):
        observe_files(tmp_path, ANY)


@pytest.mark.parametrize("ending", ["a last shower", "a gap", "a new echo"])
def test_a_long_dry_spell_after_widespread_rain_is_no_fault(ending, make_rain):
    rain = make_rain(frames=16)
    rain[3:] = 0
    if ending == "a gap":
        rain = rain.drop_isel(time=[3, 4, 5])
    else:
        rain[3 if ending == "a last shower" else -1, 8, 8] = 2
    observation = observe(from_xarray(rain), ANY)
    assert observation.issue_time == at("14:30") and not observation.warnings


def test_gaps_in_the_last_half_hour_do_not_lengthen_the_period_of_sums(feed, make_rain, tmp_path):
    rain = make_rain(frames=16, minutes=5).drop_isel(time=[9, 11, 13])
    paths = feed((rain / 12).assign_attrs(units="mm"))
    np.testing.assert_allclose(observe_files(tmp_path, ANY).frames, rain[-4:], rtol=1e-6)
    np.testing.assert_allclose(observe_files(paths[-4:], ANY).frames[-1], rain[-1], rtol=1e-6)


def test_rain_that_shrinks_far_from_the_edge_does_not_vanish_at_once(make_rain):
    rain = make_rain(frames=3, minutes=5, km=1, shape=(32, 32)) + 1
    rain[1:] = 0
    rain[1, 10:22, 10:22] = 5
    [warning] = observe(from_xarray(rain), ANY).warnings
    assert "12:10 is suddenly empty" in warning


def test_an_array_without_dates_cannot_fall_back_on_an_earlier_frame(rain):
    rain[-1] = 0
    with pytest.raises(InputError, match="frame 3 of the input is suddenly empty"):
        observe(from_array(rain.values, "mm/h", 10, 2), ANY)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"minutes": 20}, "time step of 20"),
        ({"km": 6}, "pixel size of 6 km"),
        ({"frames": 1}, "too few frames"),
    ],
)
def test_a_feed_outside_the_models_range_is_refused(arguments, cause, make_rain):
    with pytest.raises(InputError, match=cause):
        observe(from_xarray(make_rain(**arguments)), ANY)


def test_only_the_newest_files_are_opened(feed, make_rain, opened, tmp_path):
    paths = feed(make_rain(frames=6))
    for day in range(1, 30):
        (tmp_path / f"r_202006{day:02}1200.nc").touch()
    observation = observe_files(tmp_path, ANY)
    assert opened == [path.name for path in paths[:1:-1]]
    assert observation.sources == tuple(map(str, paths[2:])) and not observation.warnings


def test_copies_and_foreign_files_do_not_matter(feed, make_rain, tmp_path):
    rain = make_rain(frames=4)
    paths = feed(rain)
    shutil.copy(paths[-1], tmp_path / "latest.nc")
    paths[-1].with_suffix(".nc.gz").write_bytes(gzip.compress(paths[-1].read_bytes()))
    for name in "README", "r_202007011230.png", "log_209901010000.txt", "r_202007011240.nc.part":
        (tmp_path / name).write_text("not radar")
    rain.to_dataset().assign_attrs(source="openstl-llmdiff").to_netcdf(tmp_path / "forecast.nc")
    observation = observe_files(tmp_path, ANY)
    np.testing.assert_allclose(observation.frames, rain, rtol=1e-6)
    assert not observation.warnings


@pytest.mark.parametrize("kept", [0, 100, 2000])
def test_a_newest_file_that_is_still_being_written_is_named_and_left_out(kept, feed, make_rain, tmp_path):
    paths = feed(make_rain(frames=4))
    paths[-1].write_bytes(paths[-1].read_bytes()[:kept])
    observation = observe_files(tmp_path, THREE)
    [warning] = observation.warnings
    assert paths[-1].name in warning and observation.issue_time == at("12:20")


def test_a_frozen_feed_is_followed_back_for_an_hour_and_then_refused(feed, make_rain, tmp_path):
    rain = make_rain(frames=10)
    rain.values[3:] = rain[2]
    paths = feed(rain)
    with pytest.raises(InputError, match="repeats the picture"):
        observe_files(tmp_path, THREE)
    assert observe_files(paths[:8], THREE).issue_time == at("12:20")


def test_yesterdays_files_do_not_stand_in_for_todays_that_cannot_be_used(feed, make_rain, tmp_path):
    rain = make_rain()
    feed(rain)
    feed(rain.assign_coords(time=rain.time + np.timedelta64(1, "D")).assign_attrs(units="K"))
    with pytest.raises(InputError, match=r"r_202007021220.nc has the units 'K'"):
        observe_files(tmp_path, ANY)


def test_a_forecast_takes_its_place_from_its_own_frames(feed, make_rain, tmp_path):
    rain = make_rain(frames=6)
    feed(rain[:3])
    feed(rain[3:].assign_coords(x=("x", rain.x.values + 500, {"units": "km"})))
    assert observe_files(tmp_path, THREE).grid.coords.x[0] == 501
    assert observe_files(tmp_path, THREE, issue_time=at("12:20")).grid.coords.x[0] == 1


@pytest.mark.parametrize("name", ["other.nc", "other_202007011300.cdf"])
@pytest.mark.parametrize("frames", [[6], [3, 4, 5, 6]])
def test_a_newer_lone_file_on_another_grid_does_not_displace_the_feed(
    name, frames, feed, make_rain, tmp_path
):
    rain = make_rain(frames=4)
    feed(rain)
    make_rain(frames=7, km=1)[frames].to_netcdf(tmp_path / name)
    observation = observe_files(tmp_path, ANY)
    np.testing.assert_allclose(observation.frames, rain, rtol=1e-6)
    [warning] = observation.warnings
    assert name in warning and "another grid" in warning


def test_two_products_side_by_side_are_refused(feed, make_rain, tmp_path):
    feed(make_rain(), "a_%Y%m%d%H%M.nc")
    others = feed(make_rain(km=1), "b_%Y%m%d%H%M.nc")
    with pytest.raises(InputError, match="another grid"):
        observe_files(tmp_path, ANY)
    assert feed(make_rain().copy(data=make_rain() * 2), "b_%Y%m%d%H%M.nc") == others
    with pytest.raises(InputError, match=r"is repeated in .*b_2020.* and .*a_2020"):
        observe_files(tmp_path, ANY)


@pytest.mark.parametrize("quantity", ["mm/h", "mm"])
def test_hourly_sums_beside_the_feed_are_left_out_even_if_they_arrive_first(
    quantity, feed, make_rain, tmp_path
):
    rain = make_rain(frames=5)
    feed((rain[:4] / (6 if quantity == "mm" else 1)).assign_attrs(units=quantity))
    hourly = rain[[1, 4]].assign_attrs(units="mm", cell_methods="time: sum (interval: 1 hour)")
    feed(hourly, "r_60_%Y%m%d%H%M.nc")
    observation = observe_files(tmp_path, ANY)
    np.testing.assert_allclose(observation.frames, rain[:4], rtol=1e-6)
    [warning] = observation.warnings
    assert "per 60 minutes, as in" in warning and "r_60_202007011240.nc" in warning


def test_another_programs_forecast_is_passed_over_unless_it_is_named(feed, make_rain, tmp_path):
    rain = make_rain(frames=6)
    feed(rain[:3])
    issued = (), rain.time.values[2], {"standard_name": "forecast_reference_time"}
    rain[3:].assign_coords(reference=issued).to_netcdf(tmp_path / "steps.nc")
    assert observe_files(tmp_path, ANY).issue_time == at("12:20")
    assert observe_files(tmp_path / "steps.nc", ANY).issue_time == at("12:50")


def test_a_rate_is_taken_before_the_reflectivity_beside_it(feed, rain, tmp_path):
    feed(rain)
    feed(rain.assign_attrs(units="dBZ"), "dbz_%Y%m%d%H%M.nc")
    np.testing.assert_allclose(observe_files(tmp_path, THREE).frames, rain, rtol=1e-6)


def test_an_issue_time_is_found_by_headers_when_names_are_in_local_time(feed, make_rain, tmp_path):
    for path in feed(make_rain(frames=6)):
        path.rename(path.with_name(path.name.replace("0112", "0114")))
    observation = observe_files(tmp_path, THREE, issue_time=at("12:30"))
    assert list(observation.times) == [at("12:10"), at("12:20"), at("12:30")]


def test_an_issue_time_is_the_end_of_a_sum_that_is_named_by_its_start(make_rain, tmp_path):
    rain = make_rain(frames=6)
    for index, start in enumerate(rain.indexes["time"]):
        sums = (rain[[index]] / 6).assign_attrs(units="mm").to_dataset()
        sums["time_bnds"] = ("time", "ends"), rain.time.values[index] + np.array([[0, 10]], "m8[m]")
        sums.to_netcdf(tmp_path / f"r_{start:%Y%m%d%H%M}.nc")
    assert observe_files(tmp_path, THREE).issue_time == at("13:00")
    observation = observe_files(tmp_path, THREE, issue_time=at("12:40"))
    np.testing.assert_allclose(observation.frames, rain[1:4], rtol=1e-6)


def test_frames_come_from_as_many_long_files_as_needed(make_rain, opened, tmp_path):
    rain = make_rain(frames=14)
    for hour in range(3):
        rain[6 * hour : 6 * hour + 6].to_netcdf(tmp_path / f"r_20200701{12 + hour}00.nc")
    np.testing.assert_allclose(observe_files(tmp_path, ANY).frames, rain[-4:], rtol=1e-6)
    assert len(opened) == 2


@pytest.mark.parametrize("is_copied", [False, True])
def test_without_times_in_names_modification_times_choose_and_headers_confirm(
    is_copied, make_rain, opened, tmp_path
):
    rain = make_rain(frames=40, shape=(4, 6))
    # A copy is made in the order of the names: 0, 1, 10, 11 ... 8, 9.
    for moment, index in enumerate(sorted(range(40), key=str if is_copied else int)):
        rain[index].to_netcdf(tmp_path / f"{index}.nc", format="NETCDF3_CLASSIC")
        os.utime(tmp_path / f"{index}.nc", (moment, moment))
    np.testing.assert_allclose(observe_files(tmp_path, THREE).frames, rain[-3:], rtol=1e-6)
    assert is_copied or len(opened) < 30


def test_older_sums_at_another_step_do_not_change_todays_period(make_rain):
    rain = make_rain(frames=10)
    minutes = np.array([0, 60, 120, 180, 240, 300, 360, 370, 380, 390], "m8[m]")
    sums = rain.assign_coords(time=rain.time.values[0] + minutes).assign_attrs(units="mm")
    radar = from_xarray(sums)
    np.testing.assert_allclose(observe(radar, ANY).frames, rain[-4:] * 6, rtol=1e-6)
    np.testing.assert_allclose(radar.frames[0].linear(), rain[0], rtol=1e-6)


def test_max_age_fails_on_a_stale_feed(feed, rain, tmp_path):
    now = np.datetime64(datetime.now(UTC).replace(tzinfo=None), "m")
    feed(rain.assign_coords(time=rain.time - rain.time[-1] + now - np.timedelta64(20, "m")))
    assert len(observe_files(tmp_path, ANY, max_age=30).frames) == 3
    with pytest.raises(InputError, match=r"stale: .* is 2\d minutes old"):
        observe_files(tmp_path, ANY, max_age=15)
    with pytest.raises(InputError, match="--max-age is -1"):
        observe_files(tmp_path, ANY, max_age=-1)


def test_max_age_fails_on_times_that_are_ahead_of_the_clock(feed, rain, tmp_path):
    now = np.datetime64(datetime.now(UTC).replace(tzinfo=None), "m")
    feed(rain.assign_coords(time=rain.time - rain.time[-1] + now + np.timedelta64(9, "h")))
    assert len(observe_files(tmp_path, ANY).frames) == 3
    with pytest.raises(InputError, match="ahead of the clock"):
        observe_files(tmp_path, ANY, max_age=20)


def test_a_file_from_the_future_does_not_stop_the_feed(feed, rain, tmp_path):
    in_future = rain.assign_coords(time=rain.time + np.timedelta64(150 * 365, "D"))
    paths = feed(in_future)
    assert observe_files(tmp_path, ANY).issue_time == in_future.time[-1]
    observation = observe_files([*feed(rain), paths[0]], ANY)
    [warning] = observation.warnings
    assert observation.issue_time == at("12:20") and f"{paths[0]} is dated 2170" in warning
    paths[0].write_bytes(b"")
    assert observe_files([*feed(rain), paths[0]], ANY).issue_time == at("12:20")
