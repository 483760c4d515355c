import importlib.util
import json
import subprocess
import sys

import numpy as np
import pytest
import xarray as xr

import openstl_llmdiff as ol
from openstl_llmdiff.checkpoints.format import write_checkpoint
from openstl_llmdiff.cli import main
from openstl_llmdiff.hindcast import hindcast
from openstl_llmdiff.hindcast.journal import Journal
from openstl_llmdiff.hindcast.replay import Replay
from openstl_llmdiff.methods.pysteps import BASELINES, PystepsError
from openstl_llmdiff.methods.rain.method import RainNowcast

SHORT = {"every": 20, "horizon": 20, "members": 2}


def archive_of(rates, km=2):
    """Frames 10 minutes apart from midnight, in mm/h."""
    frames, height, width = rates.shape
    coords = {
        "time": np.datetime64("2024-06-01", "ns") + np.arange(frames) * np.timedelta64(10, "m"),
        "y": ("y", -km * np.arange(height, dtype=float), {"units": "km"}),
        "x": ("x", km * np.arange(width, dtype=float), {"units": "km"}),
    }
    return xr.Dataset({"rain": (("time", "y", "x"), rates, {"units": "mm/h"})}, coords)


@pytest.fixture
def archive():
    """The rain doubles every 10 minutes. With `SHORT`, the issue times are 00:30, 00:50 and 01:10."""
    pattern = np.random.default_rng(0).uniform(0.04, 0.08, (16, 16))
    return archive_of(pattern * 2.0 ** np.arange(10)[:, None, None])


def times_of(result):
    return [case["time"][11:16] for case in result["by_case"]]


@pytest.mark.parametrize("model", ["tiled_doubling", "grid_free_doubling"])
def test_a_perfect_model_scores_zero_and_persistence_its_mean_error(model, archive, request):
    result = hindcast(request.getfixturevalue(model), archive, **SHORT)
    assert result["cases"] == 3 and times_of(result) == ["00:30", "00:50", "01:10"]
    assert result["forecast"]["crps_mm"] == pytest.approx(0, abs=1e-3)
    # Persistence misses once and then three times the newest frame's rain.
    assert result["persistence"]["crps_mm"] == pytest.approx(
        2 * float(archive.rain[[3, 5, 7]].mean()), rel=1e-4
    )
    assert "steps" not in result and "too few days" in result["verdict"]


def test_a_tiled_model_is_scored_on_its_averaged_grid(tiled_doubling, archive):
    fine = archive_of(archive.rain.values.repeat(2, axis=1).repeat(2, axis=2), km=1)
    found, coarse = (hindcast(tiled_doubling, radar, **SHORT) for radar in (fine, archive))
    assert found["settings"]["pixel_km"] == pytest.approx(2)
    assert found["persistence"] == pytest.approx(coarse["persistence"], rel=1e-5)


def test_the_model_sees_nothing_after_the_issue_time(grid_free_doubling, archive):
    hindcast(grid_free_doubling, archive, start="2024-06-01T00:50", until="2024-06-01T00:50", **SHORT)
    np.testing.assert_allclose(grid_free_doubling.method.given["frames"], archive.rain[2:6], rtol=1e-6)


def test_missing_truth_is_left_out_for_all(grid_free_doubling, archive):
    archive.rain[5, :8] = np.nan
    result = hindcast(grid_free_doubling, archive, until="2024-06-01T00:30", **SHORT)
    assert result["forecast"]["crps_mm"] == pytest.approx(0, abs=1e-5)
    assert result["persistence"]["crps_mm"] == pytest.approx(2 * float(archive.rain[3, 8:].mean()), rel=1e-4)


def test_dry_spells_gaps_and_faulty_frames_are_counted_and_skipped(grid_free_doubling, archive):
    wet = archive.rain.values[:6]
    broken = wet.copy()
    broken[-1] = np.nan
    stretches = archive_of(np.concatenate([0 * wet, wet[:1], wet, wet[:1], broken])).drop_isel(time=[6, 13])
    result = hindcast(grid_free_doubling, stretches, **SHORT)
    assert result["skipped"] == {"dry": 1, "faulty": 1, "failed": 0, "gaps": 2}
    assert times_of(result) == ["01:40"] and "Every pixel of" in result["dropped"][0]["reason"]
    assert result["dropped"][0]["reason"] in result["warnings"][0]


@pytest.mark.parametrize("fault", ["suddenly empty", "repeats the picture", "with different values"])
def test_a_frame_that_the_feed_got_wrong_is_no_truth(fault, grid_free_doubling, archive):
    if fault == "with different values":
        archive = xr.concat([archive, 2 * archive.isel(time=[9]).drop_attrs()], "time")
    else:
        archive.rain[9] = 0 if fault == "suddenly empty" else archive.rain.values[8]
    result = hindcast(grid_free_doubling, archive, **SHORT)
    assert times_of(result) == ["00:30", "00:50"] and fault in result["dropped"][0]["reason"]


def test_a_long_outage_is_not_taken_for_dry_weather(grid_free_doubling):
    rates = np.random.default_rng(0).gamma(1, 3, (17, 16, 16))
    rates[4:] = 0
    with pytest.raises(ol.InputError, match="suddenly empty"):
        hindcast(grid_free_doubling, archive_of(rates), start="2024-06-01T02:20", **SHORT)


def test_copies_and_late_frames_change_no_score(grid_free_doubling, archive):
    clean = hindcast(grid_free_doubling, archive, **SHORT)
    lateness = np.array([0, 0, 0, 0, 40, 0, 70, 0, 0, 50], "timedelta64[s]")
    late = archive.assign_coords(time=archive.time + lateness)
    result = hindcast(grid_free_doubling, xr.concat([late, late], "time"), **SHORT)
    assert result["cases"] == 3 and result["persistence"] == clean["persistence"]


def test_a_period_at_another_step_is_named_and_can_be_scored_by_itself(grid_free_doubling):
    radar = archive_of(np.random.default_rng(0).gamma(1, 3, (30, 16, 16)))
    minutes = np.concatenate([5 * np.arange(20), 100 + 10 * np.arange(10)]).astype("timedelta64[m]")
    radar["time"] = radar.time.values[0] + minutes
    assert "8 frames lie more than 5 minutes" in hindcast(grid_free_doubling, radar, **SHORT)["warnings"][0]
    later = hindcast(grid_free_doubling, radar, start="2024-06-01T02:10", **SHORT)
    assert later["settings"]["minutes"] == 10 and times_of(later) == ["02:10", "02:30", "02:50"]


def test_a_new_grid_that_hides_the_archive_is_explained(grid_free_doubling, archive, tmp_path):
    for index in range(9):
        archive.isel(time=[index]).to_netcdf(tmp_path / f"{index}.nc")
    archive.isel(time=[9], x=slice(8)).to_netcdf(tmp_path / "9.nc")
    with pytest.raises(ol.InputError, match=r"9\.nc has no run .* another grid .* In all, 9 files"):
        hindcast(grid_free_doubling, tmp_path, **SHORT)


def test_progress_reaches_a_log_file(grid_free_doubling, archive, monkeypatch, capsys):
    monkeypatch.setattr("openstl_llmdiff.hindcast.run.LOG_SECONDS", 0)
    hindcast(grid_free_doubling, archive, **SHORT)
    assert "3/3" in capsys.readouterr().err


def test_a_case_on_which_steps_fails_is_named_and_dropped_for_all(grid_free_doubling, archive, monkeypatch):
    pytest.importorskip("pysteps")

    def persist_or_fail(rates, minutes, pixel_km, leads, members, receive, **options):
        if np.allclose(rates, archive.rain[2:6]):
            raise PystepsError("Singular matrix")
        for _ in range(leads):
            receive(np.stack([rates[-1]] * members))

    monkeypatch.setitem(BASELINES, "steps", persist_or_fail)
    result = hindcast(grid_free_doubling, archive, baseline="steps", **SHORT)
    assert times_of(result) == ["00:30", "01:10"] and result["skipped"]["failed"] == 1
    assert "00:50" in result["warnings"][0] and "Singular matrix" in result["warnings"][0]
    assert result["steps"]["crps_mm"] == pytest.approx(2 * float(archive.rain[[3, 7]].mean()), rel=1e-4)
    assert "Against STEPS" in result["verdict"]


def test_it_says_how_many_cases_the_model_was_trained_on(grid_free_doubling, archive):
    assert hindcast(grid_free_doubling, archive, **SHORT)["warnings"] == []
    periods = [["2020-01-01T00:00", "2024-06-01T00:35"], ["2024-06-02T00:00", "2024-06-03T00:00"]]
    earlier = {"train": {"period": ["2024-06-01T01:25", "2024-06-01T02:00"]}}
    grid_free_doubling.trained_on = {"train": {"periods": periods}, "earlier": [earlier]}
    (warning,) = hindcast(grid_free_doubling, archive, **SHORT)["warnings"]
    assert "trained on the period of 2 of these 3 cases, on another grid" in warning
    earlier["train"]["place"] = "4 x 4 pixels of 1 km; 16 x 16 pixels of 2 km around x = 15, y = -15"
    (warning,) = hindcast(grid_free_doubling, archive, **SHORT)["warnings"]
    assert "2 of these 3 cases, so the scores may flatter it" in warning


@pytest.mark.parametrize(("change", "again"), [("nothing", 1), ("seed", 3), ("weights", 3), ("frame", 2)])
def test_a_killed_run_repeats_only_what_has_changed(
    change, again, grid_free_doubling, archive, tmp_path, monkeypatch
):
    score, scored = Replay.score, []

    def die_on_the_third(replay, time):
        scored.append(time)
        if len(scored) == 3:
            raise KeyboardInterrupt
        return score(replay, time)

    grid_free_doubling.sha256, out = "a", tmp_path / "out.json"
    monkeypatch.setattr(Replay, "score", die_on_the_third)
    with pytest.raises(KeyboardInterrupt):
        hindcast(grid_free_doubling, archive, out, **SHORT)
    grid_free_doubling.sha256 = "b" if change == "weights" else "a"
    archive.rain[3] *= 1.1 if change == "frame" else 1
    options = SHORT | {"seed": int(change == "seed")}
    result = hindcast(grid_free_doubling, archive, out, **options)
    assert len(scored) == 3 + again
    assert json.loads(out.read_text()) == result == hindcast(grid_free_doubling, archive, **options)
    assert list(tmp_path.iterdir()) == [out]


def test_a_killed_run_scores_a_case_again_if_any_of_its_files_is_replaced(
    grid_free_doubling, archive, tmp_path, monkeypatch
):
    for index in range(10):
        archive.isel(time=[index]).to_netcdf(tmp_path / f"{index}.nc")
    grid_free_doubling.sha256, out = "a", tmp_path / "out.json"
    monkeypatch.setattr(Journal, "remove", lambda journal: None)
    before = hindcast(grid_free_doubling, tmp_path, out, **SHORT)
    archive.rain[4] *= 1.1
    archive.isel(time=[4]).to_netcdf(tmp_path / "4.nc")
    after = hindcast(grid_free_doubling, tmp_path, out, **SHORT)
    assert after == hindcast(grid_free_doubling, tmp_path, **SHORT) != before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"horizon": 120}, "no case to score: an issue time needs a frame every 10 minutes from 30 before"),
        ({"every": 0}, "--every is 0"),
        ({"until": "noon"}, "--until is 'noon'"),
        ({"thresholds": [0]}, "rain rates above 0"),
        ({"baseline": "sprog"}, "choose from steps"),
    ],
)
def test_what_cannot_be_scored_is_refused(options, message, grid_free_doubling, archive):
    with pytest.raises(ol.InputError, match=message):
        hindcast(grid_free_doubling, archive, **SHORT | options)


def test_another_file_is_not_replaced(grid_free_doubling, archive, tmp_path):
    (tmp_path / "mine.json").write_text('{"cases": 1}')
    with pytest.raises(ol.InputError, match="not replaced"):
        hindcast(grid_free_doubling, archive, tmp_path / "mine.json", **SHORT)


@pytest.fixture
def checkpoint(tmp_path):
    """The rain method without training: advection with some spread."""
    method = RainNowcast()
    write_checkpoint(
        tmp_path / "untrained.pth", method, {"model": {"type": "RainNowcast"}}, method.state_dict()
    )
    return str(tmp_path / "untrained.pth")


@pytest.fixture
def command(checkpoint, archive, tmp_path):
    archive.to_netcdf(tmp_path / "radar.nc")
    options = ["--every", "20", "--horizon", "20", "--ensemble", "2", "--from", "2024-06-01T00:00"]
    return ["hindcast", checkpoint, str(tmp_path / "radar.nc"), *options, "--out"]


def test_the_command_writes_json_and_prints_a_table_and_the_verdict(command, tmp_path, capsys):
    main([*command, str(tmp_path / "out.json"), "--thresholds", "2"])
    result, printed = json.loads((tmp_path / "out.json").read_text()), capsys.readouterr().out
    assert "3 cases of 2 members and 20 minutes" in printed and printed.endswith(result["verdict"] + "\n")
    assert {"crps_log", "csi_at_2"} <= result["forecast"].keys() == result["persistence"].keys()
    assert not any(isinstance(value, dict | list) for value in result["forecast"].values())


@pytest.mark.slow
def test_two_processes_give_the_scores_of_one(command, tmp_path):
    main([*command, str(tmp_path / "one.json")])
    (tmp_path / "run.py").write_text("from openstl_llmdiff.cli import main; main()")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    printed = subprocess.check_output(
        [*torchrun, tmp_path / "run.py", *command, tmp_path / "two.json"], text=True
    )
    one, two = (json.loads((tmp_path / f"{name}.json").read_text()) for name in ("one", "two"))
    assert two["forecast"] == pytest.approx(one["forecast"], rel=1e-5) and times_of(two) == times_of(one)
    assert printed.count("too few days") == 1


@pytest.mark.slow
def test_linda_is_a_baseline_that_beats_persistence_on_real_storms(test_data):
    pytest.importorskip("pysteps")
    with xr.open_dataset(test_data / "radar-days" / "val" / "usa_200001070000.nc") as usa:
        crop = usa.isel(time=slice(7), y=slice(200, 264), x=slice(280, 344)).load()
    result = hindcast("rain", crop, baseline="linda", members=4, horizon=30)
    assert result["linda"]["crps_log"] < result["persistence"]["crps_log"]
    assert "Against LINDA" in result["verdict"]


@pytest.mark.slow
def test_on_real_radar_the_losses_are_those_of_an_independent_scorer(test_data, checkpoint):
    pytest.importorskip("pysteps")
    spec = importlib.util.spec_from_file_location("verify", test_data / "tools" / "verify.py")
    verify = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(verify)
    with xr.open_dataset(test_data / "radar-days" / "test" / "finland_201609281445.nc") as finland:
        crop = finland.isel(time=slice(0, 31, 3), y=slice(580, 644), x=slice(350, 414)).load()
    dbz = crop.reflectivity
    rates = ((10 ** (dbz / 10) / 200) ** (1 / 1.6)).where(dbz != -32, 0).astype(np.float32)
    observed, truth = rates.values[:3], rates.values[3:]
    model = ol.load(checkpoint)
    result = hindcast(model, crop, baseline="steps")
    members = {"forecast": model.forecast(dbz[:3]).values, "steps": verify.steps(observed, 15, 1)}
    for name, ensemble in members.items():
        expected = verify.score(ensemble, observed, truth, 15, 1)
        for loss in verify.LOSSES:
            assert result[name][loss] == pytest.approx(expected[loss], rel=0.01), (name, loss)
