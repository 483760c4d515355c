"""Other people's modules as a method and as stage 1."""

import sys

import numpy as np
import pytest
import torch
from mmengine.registry import MODELS
from torch import nn

import openstl_llmdiff as ol
from openstl_llmdiff.engine import read_config, train
from openstl_llmdiff.methods import Deterministic
from openstl_llmdiff.methods.networks.builders import build_network

SHAPE = {"observed": 3, "predicted": 2, "height": 4, "width": 4}
SCALE = {"quantity": "vil", "minutes": 5, "pixel_km": 1}

USERS_MODULE = """
from mmengine.registry import MODELS
from torch import nn

@MODELS.register_module()
class FrameMixer(nn.Conv3d):
    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs, 1)
"""
USERS_CONFIG = """
_base_ = {base!r}
custom_imports = dict(imports=["users_networks"])
model = dict(
    stage1=dict(network=dict(_delete_=True, type="FrameMixer", inputs=3, outputs=2)),
    denoiser=dict(llama=None),
)
"""


@pytest.fixture
def method_of(monkeypatch):
    def make(network, **options):
        monkeypatch.setitem(MODELS.module_dict, "Users", network)
        return Deterministic(SHAPE, SCALE, {"type": "Users", **options})

    return make


class Latest(nn.Module):
    """It has no constructor of its own."""

    def forward(self, observed):
        return observed[:, -2:]


def test_a_module_that_takes_no_shape_forecasts(method_of):
    frames = np.arange(48).reshape(3, 4, 4)
    np.testing.assert_array_equal(method_of(Latest).forecast(frames), frames[None, 1:])


def test_a_module_that_names_shape_is_given_it(method_of):
    method = method_of(
        lambda shape, bias: nn.Conv3d(shape["observed"], shape["predicted"], 1, bias=bias), bias=False
    )
    assert method.network.state_dict()["weight"].shape == (2, 3, 1, 1, 1)
    assert method.network.bias is None


def test_a_networks_own_loss_replaces_the_mean_squared_error(method_of):
    class Absolute(Latest):
        def training_loss(self, observed, target, valid):
            return (self(observed) - target).abs()[valid].mean()

    observed, target = torch.zeros(1, 3, 1, 4, 4), torch.full((1, 2, 1, 4, 4), 0.5)
    assert method_of(Latest).loss(observed, target, target > 0) == 0.25
    assert method_of(Absolute).loss(observed, target, target > 0) == 0.5


def test_an_output_that_would_broadcast_is_refused(method_of):
    method = method_of(lambda: nn.Conv3d(3, 1, 1))
    target = torch.ones(1, 2, 1, 4, 4)
    with pytest.raises(ol.InputError, match=r"Conv3d returns the shape \(1, 1, 1, 4, 4\).*\(1, 2, 1, 4, 4\)"):
        method.loss(torch.ones(1, 3, 1, 4, 4), target, target > 0)


def test_a_type_that_is_no_module_is_refused(method_of):
    with pytest.raises(ol.InputError, match=r"not a torch\.nn\.Module"):
        method_of(lambda: 3)


def test_a_users_module_is_stage_1_and_a_checkpoint_does_not_import_it(tiny_config, tmp_path, monkeypatch):
    (tmp_path / "users_networks.py").write_text(USERS_MODULE)
    (tmp_path / "config.py").write_text(USERS_CONFIG.format(base=str(tiny_config)))
    monkeypatch.syspath_prepend(tmp_path)
    try:
        changes = {"work_dir": str(tmp_path), "train_cfg.max_iters": 1}
        path = train(read_config(tmp_path / "config.py", changes))
        model = ol.load(path)
        assert isinstance(model.method.stage1.network, nn.Conv3d)
        members = model.forecast(np.full((3, 16, 16), 100), members=2)
        assert members.shape == (2, 2, 16, 16)
        assert (members[0] != members[1]).any()
    finally:
        MODELS.module_dict.pop("FrameMixer", None)
        sys.modules.pop("users_networks", None)
    with pytest.raises(ol.InputError, match="'FrameMixer', which is not registered"):
        ol.load(path)
    assert "users_networks" not in sys.modules


def test_a_subclass_that_hands_its_keywords_on_is_given_the_shape():
    class Sized(torch.nn.Module):
        def __init__(self, shape):
            super().__init__()
            self.leads = shape["predicted"]

    class Child(Sized):
        def __init__(self, **options):
            super().__init__(**options)

    MODELS.register_module("HandsOn", module=Child, force=True)
    assert build_network({"type": "HandsOn"}, {"predicted": 3}).leads == 3
