"""`finetune`, with models of a few weights and seconds of training."""

import re
import signal
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr

import openstl_llmdiff as ol
from openstl_llmdiff.checkpoints.format import write_checkpoint
from openstl_llmdiff.checkpoints.loading import build_method
from openstl_llmdiff.cli import main
from openstl_llmdiff.engine import finetuning
from openstl_llmdiff.engine.hooks import time_limit
from openstl_llmdiff.radar import opening

pytestmark = pytest.mark.usefixtures("on_cpu")

AT_ONCE = 1e-6
BLEND = {
    "type": "DeterministicNowcast",
    "network": {"type": "Blend", "dropout": 0.0},
    "shape": {"observed": 3, "predicted": 2, "height": 16, "width": 16},
    "scale": {"quantity": "rain_rate", "minutes": 10, "pixel_km": 2},
}


def write_archive(path, rainy_hours=8, dry_hours=0, units="mm/h"):
    """A field of showers that stands still from midnight on, and then dry weather."""
    # With more levels, a still field would pass for a frozen feed.
    showers = np.random.default_rng(0).choice([0.0, 2.0, 8.0], (16, 16))
    frames = [showers] * (6 * rainy_hours) + [0 * showers] * (6 * dry_hours)
    coordinates = {
        "time": pd.date_range("2024-06-01", periods=len(frames), freq="10min"),
        "y": ("y", np.arange(16) * -2.0, {"units": "km"}),
        "x": ("x", np.arange(16) * 2.0, {"units": "km"}),
    }
    xr.DataArray(np.stack(frames), coordinates, name=path.stem, attrs={"units": units}).to_netcdf(path)
    return path


def write_model(path, settings, latest_frame=None):
    """With `latest_frame`, a `Blend` that forecasts that multiple of the latest frame."""
    torch.manual_seed(0)
    method = build_method(settings)
    if latest_frame is not None:
        method.network.out.bias.data.zero_()
        method.network.out.weight.data.zero_()[:, -1] = latest_frame
    write_checkpoint(path, method, {"model": settings}, method.state_dict(), trained_on={"credit": "Another"})
    return path


@pytest.fixture
def archive(tmp_path):
    return write_archive(tmp_path / "radar.nc")


@pytest.fixture
def faint(tmp_path, monkeypatch):
    """A model that forecasts half of the rain, and keeps any gain that one epoch brings."""
    monkeypatch.setattr(finetuning, "_MOST_EPOCHS", 1)
    monkeypatch.setattr(finetuning, "_SAMPLE_NOISE", 0)
    return write_model(tmp_path / "faint.pth", BLEND, latest_frame=0.5)


def test_a_model_that_gains_is_written_with_the_gain_and_its_periods(faint, archive, tmp_path, capsys):
    source, out = faint, tmp_path / "tuned.pth"
    main(["finetune", str(source), str(archive), "--out", str(out)])
    codes = ol.load(out).scale.from_physical(xr.load_dataarray(archive).values[-3:]).round()
    before, after = (abs(ol.load(path).forecast(codes) - codes[-1]).mean() for path in (source, out))
    assert after < before
    stored = torch.load(out)
    outcome = stored["config"]["finetune"]
    gain = 1 - outcome["best"] / outcome["before"]
    assert f"from 2024-06-01 06:00 on by {gain:.2%}" in capsys.readouterr().out
    # Half of each code is missing from the forecast, and one member's CRPS is its absolute error.
    assert outcome["before"] == pytest.approx(codes.mean() / 510, rel=0.01)
    history = stored["trained_on"]
    assert history["train"]["period"] == ["2024-06-01T00:00:00", "2024-06-01T04:50:00"]
    assert history["val"]["period"][0] == "2024-06-01T06:00:00"
    assert history["earlier"] == [{"credit": "Another"}]
    assert str(tmp_path) not in repr(stored)


def test_a_model_that_cannot_gain_is_kept_and_only_such_a_result_is_replaced(
    archive, tmp_path, assert_same_weights
):
    source, out = write_model(tmp_path / "right.pth", BLEND, latest_frame=1), tmp_path / "tuned.pth"
    for _again in range(2):
        outcome = ol.finetune(source, archive, out, time_limit=AT_ONCE)
    assert (outcome.improved, outcome.updates, outcome.after) == (False, 1, outcome.before)
    assert "the starting weights are kept" in str(outcome)
    assert_same_weights(out, source)
    assert torch.load(out)["trained_on"] == {"credit": "Another"}
    for taken, message in (out, "is an input"), (source, "is not an earlier output"):
        with pytest.raises(ol.InputError, match=message):
            ol.finetune(out, archive, taken)


def test_a_gain_that_may_be_chance_is_not_taken(archive, tmp_path, assert_same_weights):
    source = write_model(tmp_path / "faint.pth", BLEND, latest_frame=0.5)
    outcome = ol.finetune(source, archive, tmp_path / "tuned.pth", AT_ONCE)
    assert 0.999 * outcome.before < outcome.best < outcome.before == outcome.after
    assert "may be chance, so the starting weights are kept" in str(outcome)
    assert_same_weights(tmp_path / "tuned.pth", source)


def test_tuning_again_takes_the_same_rate_and_keeps_the_first_credit(faint, archive, tmp_path, watch):
    checkpoint = torch.load(faint)
    checkpoint["config"]["optim_wrapper"] = {"optimizer": {"lr": 2e-4}}
    torch.save(checkpoint, faint)
    rates = []
    watch(lambda runner: rates.append(runner.param_schedulers[0].base_values[0]))
    assert ol.finetune(faint, archive, tmp_path / "once.pth", AT_ONCE).improved
    assert ol.finetune(tmp_path / "once.pth", archive, tmp_path / "twice.pth", AT_ONCE).improved
    assert rates == pytest.approx([2e-5, 2e-5])
    assert ol.load(tmp_path / "twice.pth").trained_on["earlier"][0] == {"credit": "Another"}


def test_it_says_if_the_starting_weights_know_the_held_back_period(faint, archive, tmp_path, monkeypatch):
    warnings = []
    monkeypatch.setattr(finetuning, "print_log", lambda text, *_: warnings.append(text))
    ol.finetune(faint, write_archive(tmp_path / "longer.nc", 16), tmp_path / "once.pth", AT_ONCE)
    assert warnings == []
    ol.finetune(tmp_path / "once.pth", archive, tmp_path / "twice.pth", AT_ONCE)
    assert warnings == ["once.pth was trained on the held-back period, which favours the starting weights."]


@pytest.mark.parametrize("has_gained", [False, True])
def test_ctrl_c_keeps_what_has_been_gained(has_gained, faint, archive, tmp_path, watch, weights):
    def validate_and_interrupt(runner):
        runner.train_loop.validation_due = has_gained and runner.iter == 1
        if runner.iter == 3:
            signal.raise_signal(signal.SIGINT)

    watch(validate_and_interrupt)
    out = tmp_path / "tuned.pth"
    with pytest.raises(KeyboardInterrupt):
        ol.finetune(faint, archive, out)
    assert out.exists() is has_gained
    if has_gained:
        assert weights(out)["network.out.weight"].sum() > weights(faint)["network.out.weight"].sum()


def test_files_are_opened_once_and_a_damaged_one_is_left_out(faint, archive, tmp_path, monkeypatch, capsys):
    (tmp_path / "empty.nc").touch()
    opened, open_file = [], opening.open_file
    monkeypatch.setattr(opening, "open_file", lambda path, how: opened.append(path) or open_file(path, how))
    out = tmp_path / "tuned.pth"
    main(["finetune", str(faint), str(tmp_path / "*.nc"), "--out", str(out), "--time-limit", str(AT_ONCE)])
    assert opened.count(archive) == 1 and out.exists()
    assert re.search("empty.nc.*so it is left out", capsys.readouterr().out)


def test_rain_is_tuned_on_files_that_need_reading_options(tmp_path, monkeypatch, weights):
    monkeypatch.setattr(finetuning, "_LEAST_SAMPLES", 2)
    monkeypatch.setattr(finetuning, "_SAMPLE_NOISE", 0)
    archive = write_archive(tmp_path / "radar.nc", units="")
    source = write_model(tmp_path / "rain.pth", {"type": "RainNowcast", "network": {"widths": [8, 8]}})
    outcome = ol.finetune(source, [archive], tmp_path / "tuned.pth", AT_ONCE, units="mm/h")
    assert 0 < outcome.after < outcome.before
    assert (
        ol.load(tmp_path / "tuned.pth")
        .forecast(np.ones((4, 16, 16)), units="mm/h", minutes=10, pixel_km=2)
        .size
    )


def test_both_stages_of_a_model_with_a_llama_folder_are_tuned(trained, tmp_path, watch):
    stages = []
    watch(lambda runner: stages.append(runner.label))
    archive = write_archive(tmp_path / "vil.nc", units="kg/m2")
    outcome = ol.finetune(trained / "model.pth", archive, tmp_path / "tuned.pth", AT_ONCE)
    assert stages == ["Stage 1", "Stage 2"]
    assert outcome.after <= outcome.before
    assert ol.load(tmp_path / "tuned.pth").shape.observed == 3


@pytest.mark.parametrize(
    ("rainy_hours", "options", "message"),
    [
        (0, {}, "about 0.0 hours with rain, .* give at least 6"),
        (5, {}, "about 5.0 hours with rain, .* give at least 6"),
        (8, {"time_limit": 0}, "positive number of minutes"),
        (8, {"pixelkm": 1}, "pixelkm"),
    ],
)
def test_what_cannot_be_tuned_gets_a_sentence_and_no_file(tmp_path, rainy_hours, options, message):
    archive = write_archive(tmp_path / "radar.nc", rainy_hours, dry_hours=8)
    with pytest.raises(ol.InputError, match=message):
        ol.finetune(write_model(tmp_path / "model.pth", BLEND), archive, tmp_path / "tuned.pth", **options)
    assert not (tmp_path / "tuned.pth").exists()


def test_the_last_validation_ends_by_the_deadline(run_small, watch, monkeypatch):
    """By a clock on which an update takes 1 second and a validation 3."""
    clock, validated = SimpleNamespace(now=0), []
    hook = time_limit.TimeLimitHook

    def passing(seconds, then, notes):
        def method(self, runner, **_):
            clock.now += seconds
            notes.append(runner.iter)
            then(self, runner)

        return method

    monkeypatch.setattr(time_limit, "time", SimpleNamespace(time=lambda: clock.now))
    monkeypatch.setattr(hook, "after_train_iter", passing(1, hook.after_train_iter, []))
    monkeypatch.setattr(hook, "after_val", passing(3, hook.after_val, validated))
    limit = {"custom_hooks": [{"type": "TimeLimitHook", "deadline": 40}]}
    run_small({**limit, "train_cfg.max_epochs": 99, "train_cfg.val_interval": 99})
    assert (validated, clock.now) == ([10, 20, 31], 40)
