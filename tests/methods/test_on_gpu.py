"""Each method trains, is tested and forecasts on a GPU: a real one if there is one, and else a pretended one.

A pretended GPU computes no values. It shows that every tensor is on the right device, and counts the waits.
"""

import numpy as np
import pytest
import torch
import xarray as xr
from torch.utils.data import default_collate

import openstl_llmdiff as ol
from llmdiff_kernels import is_real_gpu
from openstl_llmdiff.benchmarks.a100 import count
from openstl_llmdiff.checkpoints.loading import build_method
from openstl_llmdiff.data.composites import CompositeDataset
from openstl_llmdiff.engine import read_config
from openstl_llmdiff.radar.arrays import from_array
from openstl_llmdiff.radar.observation import observe

SMALL = {"stem": {"widths": [4], "scales": [4], "convs": 1}, "levels": {"widths": [8], "feed_forward": [8]}}
ONE_STAGE = {
    "unet": {"type": "DeterministicNowcast", "network": {"type": "NowcastUNet", "widths": [4, 4]}},
    "extrapolation": {"type": "Extrapolation"},
    "pysteps": {"type": "PystepsExtrapolation"},
    "rainformer": {"type": "DeterministicNowcast", "network": {"type": "Rainformer", "width": 8, "heads": 1}},
}
METHODS = [
    "llmdiff",
    "llmdiff_fast",
    "rain",
    *list(ONE_STAGE)[:-1],
    pytest.param("rainformer", marks=pytest.mark.slow),
]


@pytest.fixture(scope="module")
def overrides():
    """What leaves the tiny config's networks one stage and one level, as each operator is slow to pretend."""
    networks = "model.stage1.network", "model.denoiser"
    changes = {f"{network}.{key}": value for network in networks for key, value in SMALL.items()}
    return (
        changes
        | {f"{network}.levels.pattern": "divided_st" for network in networks}
        | {"model.sampling.steps": 1, "model.scale.quantity": "rain_rate"}
    )


@pytest.fixture(scope="module")
def composite_batch(tmp_path_factory, drifting_rain):
    path = tmp_path_factory.mktemp("composites") / "rain.nc"
    minutes = np.arange(0, 60, 10)
    axis = 4.0 * np.arange(24)
    coords = {
        "time": np.datetime64("2024-06-01T12:00", "ns") + minutes * np.timedelta64(1, "m"),
        "y": ("y", -axis, {"units": "km"}),
        "x": ("x", axis, {"units": "km"}),
    }
    frames = drifting_rain(minutes, (24, 24), (4, 4)).numpy()
    xr.DataArray(frames, coords, ("time", "y", "x"), "rain_rate", {"units": "mm/h"}).to_netcdf(path)
    return default_collate([CompositeDataset(path, "train", 1, side=16)[0]])


@pytest.fixture
def method_and_batch(request, tiny_config, overrides, fast_overrides, composite_batch):
    name = request.param
    if name == "rain":
        settings = {"type": "RainNowcast", "network": {"widths": [8, 8]}, "noise": {"tile": 32}}
        return build_method(settings), composite_batch
    if name == "pysteps":
        pytest.importorskip("pysteps")
    settings = read_config(tiny_config, overrides | (fast_overrides if name == "llmdiff_fast" else {}))[
        "model"
    ]
    if name in ONE_STAGE:
        settings = {"shape": settings["shape"], "scale": settings["scale"], **ONE_STAGE[name]}
    codes = torch.randint(
        200, (2, 5, 1, 16, 16), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
    )
    return build_method(settings), {"observed": codes[:, :3], "target": codes[:, 3:], "id": ["a", "b"]}


def host_waits(call):
    """The operators at which a call waits for the pretended GPU. On a real one it only has to run."""
    if is_real_gpu(torch.device("cuda")):
        call()
        return []
    return list(count(call).host_waits.elements())


@pytest.mark.parametrize("method_and_batch", METHODS, indirect=True)
def test_a_method_trains_is_tested_and_forecasts_on_a_gpu(method_and_batch, drifting_rain, gpu):
    method, batch = method_and_batch
    method.to(gpu)
    on_host = type(method).__name__.startswith("Pysteps")

    def train():
        method(**method.data_preprocessor(batch), mode="loss")["loss"].backward()

    if weights := [weight for weight in method.train().parameters() if weight.requires_grad]:
        assert host_waits(train) == []
        assert {weight.grad.device for weight in weights if weight.grad is not None} == {gpu}

    with method.evaluating():
        samples = method.test_step(batch)
    assert {field.device for sample in samples for field in sample.values()} == {gpu}

    model = ol.Nowcaster(method)
    frames = from_array(drifting_rain([0, 10, 20], (16, 16)).numpy(), "mm/h", 10, 2)
    leads = []
    forecast = model.stream(observe(frames, model.needs), members=4, horizon=20)
    waits = host_waits(lambda: leads.extend(forecast.lead_times))
    assert [lead.members.shape for lead in leads] == [(4, 16, 16)] * 2
    assert on_host or len(waits) <= len(leads), waits


def test_fp32_reaches_both_stages_and_leaves_tf32_alone_on_a_cpu(make_model, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    model = make_model(precision="bf16")
    model.precision = "fp32"
    assert not model.stage1.in_bf16
    with model.autocast():
        assert torch.backends.cudnn.allow_tf32


def test_fp32_turns_tf32_off_during_a_forecast_and_through_a_backward_pass(tiled_doubling, gpu, monkeypatch):
    cudnn = torch.backends.cudnn
    monkeypatch.setattr(cudnn, "allow_tf32", True)
    method = tiled_doubling.method.to(gpu)
    method.precision = "fp32"
    with method.evaluating(), method.autocast():
        assert not cudnn.allow_tf32
    assert cudnn.allow_tf32

    with method.autocast():
        pass
    with method.evaluating():
        pass
    assert not cudnn.allow_tf32


def test_a_method_without_kernels_is_described_without_compiling_them(grid_free_doubling, gpu, monkeypatch):
    monkeypatch.delattr("openstl_llmdiff.methods.interface.resolve_backend")
    assert grid_free_doubling.method.to(gpu).describe().endswith("on cuda:0 in bf16")
