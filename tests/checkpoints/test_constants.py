"""A checkpoint defines its model, and a config must describe that model."""

import re
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine.registry import MODELS

from openstl_llmdiff.checkpoints.format import read_checkpoint, write_checkpoint
from openstl_llmdiff.checkpoints.loading import build_method, load_method
from openstl_llmdiff.checkpoints.model_settings import require_same_model, with_constants
from openstl_llmdiff.checkpoints.state import load_strictly, load_weights
from openstl_llmdiff.core.errors import CheckpointError
from openstl_llmdiff.methods import Deterministic
from openstl_llmdiff.models import Stem
from openstl_llmdiff.motion.flow import FlowSettings

RELEASED = Path(__file__).parent / "format_1"
FRAMES = np.load(RELEASED / "variants.npz")["storm"][:4]
TASK = {
    "shape": {"observed": 4, "predicted": 4, "height": 8, "width": 8},
    "scale": {"quantity": "vil", "minutes": 5, "pixel_km": 1},
}


@MODELS.register_module(force=True)
class PicksAFrame(torch.nn.Module):
    def __init__(self, source=-1, dropout=0.0):
        super().__init__()
        self.source = source

    def forward(self, observed):
        return observed[:, [self.source] * 4]


@MODELS.register_module(force=True)
class WithItsOwnNetwork(Deterministic):
    def __init__(self, shape, scale):
        super().__init__(shape, scale, {"type": "PicksAFrame", "source": 0})


def saved(folder, settings, method=None):
    method = method or build_method(settings)
    write_checkpoint(folder / "model.pth", method, {"model": settings}, method.state_dict())
    return folder / "model.pth"


@pytest.fixture
def fast(tmp_path):
    """The settings of a small fast model, and its checkpoint in the present format."""
    settings = read_checkpoint(RELEASED / "fast.pth")["config"]["model"]
    return settings, saved(tmp_path, settings, load_method(RELEASED / "fast.pth")[0])


def test_later_defaults_change_new_models_and_not_a_stored_one(fast, monkeypatch):
    settings, path = fast
    before = load_method(path)[0].forecast(FRAMES)
    monkeypatch.setattr(Stem.__init__, "__defaults__", (2, 0.5))
    monkeypatch.setattr(FlowSettings.__init__, "__defaults__", ((4,), ((5, 1),), 2, 0.5, 1, 0.1, 0.1, 1))
    np.testing.assert_array_equal(load_method(path)[0].forecast(FRAMES), before)

    checkpoint = read_checkpoint(path)
    with pytest.raises(CheckpointError, match=r"stem\.leak is 0\.1, and the config's is 0\.5"):
        load_weights(build_method(settings), checkpoint, path)
    method = build_method(with_constants(settings, checkpoint)).eval()
    load_weights(method, checkpoint, path)
    np.testing.assert_array_equal(method.forecast(FRAMES), before)


def test_a_number_that_is_no_setting_cannot_change_under_a_stored_model(fast, monkeypatch):
    monkeypatch.setattr("openstl_llmdiff.models.denoiser.STEP_FREQUENCY_EXPONENTS", (0, -4))
    for path in fast[1], RELEASED / "fast.pth":
        with pytest.raises(CheckpointError, match=r"step_frequency_exponents = \(-1, -3\)"):
            load_method(path)


def test_the_default_of_a_users_network_is_stored_too(tmp_path, monkeypatch):
    path = saved(tmp_path, {**TASK, "type": "DeterministicNowcast", "network": {"type": "PicksAFrame"}})
    monkeypatch.setattr(PicksAFrame.__init__, "__defaults__", (0, 0.0))
    np.testing.assert_allclose(load_method(path)[0].forecast(FRAMES)[0, 0], FRAMES[-1], atol=1e-3)


def test_a_subclass_is_not_given_constants_that_it_does_not_take(tmp_path):
    method, _ = load_method(saved(tmp_path, {**TASK, "type": "WithItsOwnNetwork"}))
    assert method.network.source == 0


@pytest.mark.parametrize("name", ["source", "dropout"])
def test_a_setting_is_not_exempt_by_its_last_name(tmp_path, name):
    settings = {**TASK, "type": "DeterministicNowcast", "network": {"type": "PicksAFrame"}}
    path = saved(tmp_path, settings)
    settings["network"][name] = 1
    with pytest.raises(CheckpointError, match=re.escape(f"its model.network.{name} is")):
        require_same_model(settings, read_checkpoint(path), path)


def test_a_config_may_differ_in_how_it_trains_and_samples_and_may_spell_out_defaults(fast):
    stored, path = fast
    settings = deepcopy(stored) | {"type": "openstl_llmdiff.FastLLMDiff", "draws": 8, "precision": "bf16"}
    settings["sampling"]["members"] = 3
    settings["stage1"]["objective"]["pools"] = []
    settings["stage1"]["network"]["levels"]["dropout"] = 0.3
    settings["perturbation"] = {"band_sigmas": [0.6, 1.5, 4, 10]}
    require_same_model(settings, read_checkpoint(path), path)
    settings["perturbation"]["shift_unit"] = 6
    with pytest.raises(CheckpointError, match=r"its model\.perturbation\.shift_unit is 3"):
        require_same_model(settings, read_checkpoint(path), path)


@pytest.mark.parametrize(
    ("section", "change"),
    [("levels", {"widths": [2**20]}), ("levels", {"feed_forward": [10**12]}), ("stem", {"convs": 10**7})],
)
def test_a_config_far_larger_than_its_weights_is_refused_before_it_is_built(
    fast, section, change, monkeypatch
):
    monkeypatch.setattr("openstl_llmdiff.checkpoints.allocation.SPARE_VALUES", 2**16)
    _, path = fast
    load_method(path)
    content = torch.load(path, weights_only=True)
    content["config"]["model"]["stage1"]["network"][section].update(change)
    torch.save(content, path)
    with pytest.raises(CheckpointError, match="holds another model: its config describes far more"):
        load_method(path)


def test_a_mask_of_infinities_is_not_taken_for_damage():
    masked = torch.nn.Module()
    masked.register_buffer("mask", torch.zeros(1))
    load_strictly(masked, {"mask": torch.tensor([-torch.inf])}, Path("model.pth"))
    assert masked.mask.isneginf().all()
    for damage in torch.nan, torch.inf:
        with pytest.raises(CheckpointError, match=r"not finite \(mask\)"):
            load_strictly(masked, {"mask": torch.tensor([damage])}, Path("model.pth"))


def test_a_model_without_tiles_keeps_its_constants(tmp_path):
    settings = {"type": "RainNowcast"}
    method = build_method(settings)
    path = saved(tmp_path, settings, method)
    assert read_checkpoint(path)["constants"] == load_method(path)[0].constants() == method.constants()
