"""What the shipped `rain` weights must do, through the interface that users call."""

from importlib.resources import files
from pathlib import Path

import numpy as np
import pytest
import torch
import xarray as xr

import openstl_llmdiff as ol
from openstl_llmdiff.checkpoints.loading import build_method
from openstl_llmdiff.engine import read_config

PAST = [-30, -20, -10, 0]


@pytest.fixture(scope="module")
def forecast():
    model = ol.load("rain")

    def run(frames, minutes=10, pixel_km=2, horizon=30):
        options = {"units": "mm/h", "minutes": minutes, "pixel_km": pixel_km, "horizon": horizon}
        return model.forecast(np.asarray(frames), members=10, **options)

    return run


def error(rates, truth):
    return np.nanmean(abs(np.log1p(rates) - np.log1p(np.asarray(truth))))


def test_the_weights_are_small_credited_and_of_the_shipped_config():
    path = Path(str(files("openstl_llmdiff.checkpoints"))) / "weights" / "rain.pth"
    checkpoint = torch.load(path, weights_only=True)
    assert path.stat().st_size < 5e6
    assert checkpoint["trained_on"]["licence"] == "CC BY-SA 4.0"
    config = read_config(Path("radar_days/rain.py"))
    assert build_method(config["model"]).scene.matches(ol.load("rain").method.scene)


@pytest.mark.parametrize(
    ("minutes", "frames", "pixel_km", "side"), [(2, 2, 1, 128), (6, 6, 0.5, 200), (15, 3, 4, 48)]
)
def test_it_follows_moving_rain_on_any_feed(forecast, drifting_rain, minutes, frames, pixel_km, side):
    times = [*range(-minutes * (frames - 1), 1, minutes), 30]
    *observed, truth = drifting_rain(times, (side, side), (pixel_km, pixel_km))
    members = forecast(torch.stack(observed), minutes, pixel_km)[:, -1]
    assert error(np.median(members, 0), truth) < 0.5 * error(observed[-1].numpy(), truth)


def test_rain_beside_a_lost_radar_keeps_its_intensity(forecast, drifting_rain):
    frames = drifting_rain(PAST)
    whole = forecast(frames)
    frames[:, :, :60] = torch.nan
    cut = forecast(frames)
    assert cut[:, 0, :, 64:70].mean() == pytest.approx(whole[:, 0, :, 64:70].mean(), rel=0.25)
    # This air comes from the lost radar's ground.
    assert (cut[:, -1, :, 60:66] > 0).any(0).mean() > 0.9


def test_a_radar_that_is_back_in_the_newest_frame_is_forecast(forecast, drifting_rain):
    *frames, truth = drifting_rain([*PAST, 10])
    frames = torch.stack(frames)
    frames[:-1, :, :60] = torch.nan
    members = forecast(frames, horizon=10)[:, 0, :, :60]
    assert members.mean() == pytest.approx(truth[:, :60].mean(), rel=0.25)


def test_a_speck_of_clutter_stays_a_speck(forecast):
    frames = np.zeros((4, 100, 100), np.float32)
    frames[:, 50, 50] = 30
    members = forecast(frames, horizon=120)
    assert 0 < members.max() < 3 * 30
    members[..., 40:61, 40:61] = 0
    assert not members.any()


def test_the_amount_of_rain_stays_plausible_for_three_hours(forecast, drifting_rain):
    frames = drifting_rain([-30, -15, 0], (64, 64))
    amounts = forecast(frames, minutes=15, horizon=180).mean((0, 2, 3)) / frames[-1].mean().item()
    assert amounts.min() > 0.5 and amounts.max() < 1.5


def test_it_beats_persistence_on_real_storms(forecast, test_data):
    dbz = xr.load_dataset(test_data / "radar-days/val/usa_200001070000.nc").reflectivity[
        :10, 200:400, 150:350
    ]
    rates = ((10 ** (dbz / 10) / 200) ** (1 / 1.6)).where(dbz > -32, 0).values.astype(np.float32)
    members = forecast(rates[:4], horizon=60)[:, -1]
    assert error(np.median(members, 0), rates[-1]) < 0.85 * error(rates[3], rates[-1])
    assert members.mean() == pytest.approx(rates[-1].mean(), rel=0.3)
