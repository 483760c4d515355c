"""Forecasts on other grids and for other lead times than the model's."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from openstl_llmdiff.methods.horizon import gather_codes, roll_out
from openstl_llmdiff.methods.sampling import Sampling
from openstl_llmdiff.models import Shape


@pytest.fixture(params=["make_model", "make_fast"])
def model(request):
    return request.getfixturevalue(request.param)()


@pytest.mark.parametrize("size", [(1, 1), (9, 40), (37, 21)])
def test_any_grid_gets_a_forecast_that_does_not_depend_on_batches(model, size, monkeypatch):
    model.sampling = replace(model.sampling, steps=2, chunk=100)
    frames = np.random.RandomState(0).randint(1, 200, (3, *size))
    together = model.forecast(frames, members=3)
    assert together.shape == (3, 2, *size)
    monkeypatch.setattr("openstl_llmdiff.methods.tiles.CPU_PIXELS", 1)
    np.testing.assert_allclose(model.forecast(frames, members=3), together, atol=0.05)


def test_tiles_leave_no_seam_in_the_members_or_their_spread(model):
    model.sampling = replace(model.sampling, steps=1 if model.sampling.sampler == "paired" else 3)
    members = model.forecast(np.full((3, 64, 64), 128), members=12)[..., 4:-4]
    for by_column in members.std(0).mean((0, 1)), np.abs(np.diff(members)).mean((0, 1, 2)):
        assert by_column.max() / by_column.min() < 1.35


def test_pixels_far_from_all_rain_stay_dry(model):
    frames = np.zeros((3, 16, 60))
    frames[:, :, 50:] = 5  # 0 kg/m² on SEVIR's curve
    assert not model.forecast(frames).any()
    frames[:, :, :4] = 150
    forecast = model.forecast(frames)
    assert forecast[..., :20].any()
    assert not forecast[..., 20:].any()


def test_each_member_goes_on_from_its_own_frames():
    def keep_growing(observed, _ids, sampling):
        """Each member adds its number to the latest growth."""
        last, growth = observed[:, -1], observed[:, -1] - observed[:, -2]
        members = [[last + lead * (growth + m / 255) for lead in (1, 2)] for m in range(sampling.members)]
        return {"forecast": torch.stack([torch.stack(frames, 1) for frames in members], 1)}

    observed = torch.tensor([5, 10, 11]).view(3, 1, 1) / 255
    rounds = roll_out(keep_growing, Shape(3, 2, 1, 1), observed, Sampling(members=2), leads=5)
    codes = gather_codes(rounds, members=2, leads=5)
    np.testing.assert_allclose(codes[..., 0, 0], [[12, 13, 14, 15, 16], [13, 15, 17, 19, 21]], atol=1e-3)


def test_a_longer_horizon_starts_with_the_usual_forecast(model, monkeypatch):
    logged = []
    monkeypatch.setattr("openstl_llmdiff.methods.base.print_log", lambda text, *_: logged.append(text))
    frames = np.random.RandomState(0).randint(200, size=(3, 16, 16))
    assert np.array_equal(model.forecast(frames, leads=5)[:, :2], model.forecast(frames))
    assert np.array_equal(model.forecast(frames, leads=1), model.forecast(frames)[:, :1])
    assert logged == ["Lead times 3 to 5 are past the model's trained range."]
