"""OpenSTL's networks in our methods. Most of these need the real OpenSTL, and skip without it."""

import sys
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from openstl_llmdiff import InputError
from openstl_llmdiff.methods import Deterministic
from openstl_llmdiff.methods.openstl import TeacherForcingHook, import_openstl
from openstl_llmdiff.methods.openstl.teacher_forcing import Recurrent

SHAPE = {"observed": 2, "predicted": 3, "height": 8, "width": 12, "channels": 2}
LSTM = {"width": 4, "layers": 2, "patch": 2}
RECURRENT = {"ConvLSTM": LSTM, "PredRNN": LSTM, "E3DLSTM": LSTM, "PhyDNet": {}}
NETWORKS = RECURRENT | {"SimVP": {"width": 8, "hidden": 16}}


def method_of(name, **shape):
    pytest.importorskip("openstl", reason="needs OpenSTL")
    torch.manual_seed(0)
    scale = {"quantity": "vil", "minutes": 5, "pixel_km": 1}
    return Deterministic(SHAPE | shape, scale, {"type": f"OpenSTL{name}", **NETWORKS[name]})


@pytest.fixture
def frames():
    return torch.rand(2, 5, 2, 8, 12, generator=torch.Generator().manual_seed(0)).split([2, 3], dim=1)


def by_openstl(name, model, observed, target, forcing):
    """The forecast and the loss, as OpenSTL's methods get them from `model`."""
    if name == "PhyDNet":
        constraints = torch.eye(49).view(49, 7, 7)
        return model.inference(observed, target, constraints)[0], model(
            observed, target, constraints, forcing
        )
    utils = import_module("openstl.utils")
    patches = utils.reshape_patch(torch.cat([observed, target], dim=1).permute(0, 1, 3, 4, 2), 2)
    estimate, loss = model(patches, torch.full_like(patches[:, :2], forcing))
    return utils.reshape_patch_back(estimate, 2)[:, -3:].permute(0, 1, 4, 2, 3), loss


@pytest.mark.parametrize("name", RECURRENT)
def test_the_loss_and_the_forecast_are_openstls(name, frames):
    method, (observed, target) = method_of(name), frames
    for forcing in (1.0, 0.0):
        method.network.teacher_forcing = forcing
        forecast, loss = by_openstl(name, method.network.model, observed, target, forcing)
        torch.testing.assert_close(method.loss(observed, target, target >= 0), loss, rtol=1e-6, atol=0)
    torch.testing.assert_close(method.network(observed), forecast)


@pytest.mark.parametrize("name", NETWORKS)
def test_no_future_frame_reaches_a_forecast(name, frames):
    method = method_of(name).eval()
    method.network.teacher_forcing = 1.0  # as in a validation early in training
    observed, target = ((254 * x).to(torch.uint8) for x in frames)
    first = method(observed, target, ["a", "b"])[0]["forecast"]
    method.loss(frames[0], frames[1], frames[1] >= 0)  # PhyDNet keeps its state between calls
    assert torch.equal(method(observed, 254 - target, ["a", "b"])[0]["forecast"], first)
    assert not torch.equal(method(254 - observed, target, ["a", "b"])[0]["forecast"], first)
    assert first.shape == (1, 3, 2, 8, 12)


@pytest.mark.parametrize("name", NETWORKS)
def test_a_missing_pixel_has_no_loss(name, frames):
    method, (observed, target) = method_of(name), frames
    valid = target < 0.8
    assert method.loss(observed, target, valid) == method.loss(observed, target * valid, valid)


@pytest.mark.parametrize("name", NETWORKS)
def test_a_grid_that_the_network_cannot_divide_is_named(name):
    with pytest.raises(InputError, match="does not divide 7 x 12 pixels"):
        method_of(name, height=7)


class Echo(Recurrent):
    """Returns the frames that it is asked to estimate, as a network that peeked would."""

    def next_frames(self, frames, teacher_forcing):
        return frames[:, 1:] + teacher_forcing

    def error(self, estimate, wanted, valid):
        return (estimate - wanted)[valid].mean()


def test_teacher_forcing_falls_linearly_and_only_in_the_loss(frames):
    network, hook, (observed, target) = Echo(SHAPE), TeacherForcingHook(updates=4), frames
    for update, forcing in (0, 1), (1, 0.75), (4, 0), (9, 0):
        hook.before_train_iter(SimpleNamespace(model=nn.Sequential(network), iter=update))
        assert network.training_loss(observed, target, target >= 0).item() == pytest.approx(forcing)
        assert torch.equal(network(observed), torch.zeros_like(target))


def test_an_openstl_that_lacks_a_requirement_is_told_from_an_absent_one(tmp_path, monkeypatch):
    (tmp_path / "models.py").write_text("import a_requirement")
    monkeypatch.setitem(sys.modules, "openstl", SimpleNamespace(__path__=[str(tmp_path)], __spec__=None))
    monkeypatch.delitem(sys.modules, "openstl.models", raising=False)
    with pytest.raises(InputError, match=r"installed but cannot be imported.*a_requirement"):
        import_openstl("models")
