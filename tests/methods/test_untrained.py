"""Extrapolation and pysteps, against the published figures of pysteps 1.21.5 on radar-mini."""

from pathlib import Path

import numpy as np
import pytest

from openstl_llmdiff.checkpoints.loading import build_method
from openstl_llmdiff.core.errors import ConfigError
from openstl_llmdiff.engine import Test as Scoring
from openstl_llmdiff.engine import read_config

CONFIGS = Path(__file__).parents[2] / "configs" / "radar_mini"


@pytest.fixture
def scored(test_data, tmp_path):
    def scores(name, split="val", options=None):
        options = {"work_dir": str(tmp_path), **(options or {})}
        config = read_config(CONFIGS / name, options, root=str(test_data / "radar-mini"))
        config["test_evaluator"] = config["val_evaluator"]
        return Scoring(config, None, members=None, split=split).score().summary["forecast"]

    return scores


def test_our_extrapolation_is_as_skilful_as_pysteps(scored):
    pytest.importorskip("pysteps")
    assert scored("pysteps_extrapolation.py")["csi_m"] == pytest.approx(0.402, abs=0.001)
    assert scored("extrapolation.py")["csi_m"] > 0.402


@pytest.mark.slow
def test_steps_has_its_known_crps(scored):
    pytest.importorskip("pysteps")
    assert scored("pysteps_steps.py")["crps"] == pytest.approx(0.0326, abs=0.0006)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options", "published"),
    [
        ("pysteps_extrapolation.py", {}, (0.0375, 0.00852, 0.391)),
        ("pysteps_steps.py", {"model.options.seed": 1}, (0.0275, 0.00711, 0.332)),
    ],
)
def test_pysteps_has_its_published_scores_to_the_last_digit(scored, name, options, published):
    pytest.importorskip("pysteps")
    scores = scored(name, "test", options)
    assert (round(scores["crps"], 4), round(scores["mse"], 5), round(scores["csi_m"], 3)) == published


def test_steps_is_seeded_and_survives_dry_frames():
    pytest.importorskip("pysteps")
    model = build_method(read_config(CONFIGS / "pysteps_steps.py")["model"])
    frames = np.random.RandomState(0).randint(150, size=(4, 16, 16)).repeat(4, 1).repeat(4, 2)
    first, again, other = (model.forecast(frames, members=2, seed=seed) for seed in (0, 0, 1))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)
    drizzle = model.forecast(np.full((4, 64, 64), 3), members=2)
    assert (drizzle.shape, drizzle.max()) == ((2, 4, 64, 64), 0)


def test_steps_extrapolates_what_it_cannot_fit_and_blames_only_bad_options():
    pytest.importorskip("pysteps")
    still_echo = np.zeros((4, 64, 64))
    still_echo[:, 30:33, 30:33] = 80
    settings = read_config(CONFIGS / "pysteps_steps.py")["model"]
    members = build_method(settings).forecast(still_echo, members=2)
    np.testing.assert_allclose(members, np.broadcast_to(still_echo, (2, 4, 64, 64)), atol=0.01)
    for options in {"noise_method": "loud"}, {"sead": 1}:
        with pytest.raises(ConfigError, match=r"options cannot be used.*(loud|sead)"):
            build_method({**settings, "options": options}).forecast(still_echo, members=2)


@pytest.mark.parametrize("quantity", ["rain_rate", "accumulation", "reflectivity"])
def test_pysteps_keeps_a_still_field_and_its_drizzle_on_any_scale(quantity):
    pytest.importorskip("pysteps")
    config = read_config(CONFIGS / "pysteps_extrapolation.py", {"model.scale.quantity": quantity})
    frames = np.broadcast_to(np.repeat([0, 8, 40, 200], 16), (4, 64, 64))
    np.testing.assert_allclose(build_method(config["model"]).forecast(frames)[0], frames, atol=0.01)
