"""Release 0.2.0 wrote the files in format_1/. Never regenerate them: they stand for those that users have."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from openstl_llmdiff.checkpoints.format import read_checkpoint
from openstl_llmdiff.checkpoints.loading import load_method
from openstl_llmdiff.core.settings import first_difference
from openstl_llmdiff.methods.llmdiff_fast.perturbation import Perturbation

FOLDER = Path(__file__).parent / "format_1"
VARIANTS = np.load(FOLDER / "variants.npz")


def load(name, **sampling):
    method, _ = load_method(FOLDER / name, device="cpu")
    method.sampling = replace(method.sampling, **sampling)
    return method


@pytest.mark.parametrize(
    ("name", "result", "sampling", "tolerance"),
    [("model.pth", "forecast.npz", {}, 0.01), ("fast.pth", "fast_forecast.npz", {"steps": 2}, 0.1)],
)
def test_a_released_checkpoint_still_gives_its_forecast(name, result, sampling, tolerance):
    stored = np.load(FOLDER / result)
    forecast = load(name, **sampling).forecast(stored["frames"])
    np.testing.assert_allclose(forecast, stored["forecast"], atol=tolerance)


@pytest.mark.parametrize(
    ("variant", "name", "sampling"),
    [
        ("ddpm", "model.pth", {"sampler": "ddpm", "steps": 5}),
        ("ddim", "model.pth", {"sampler": "ddim", "steps": 4}),
        ("matched", "fast.pth", {"members": 5}),
        ("independent", "fast.pth", {"sampler": "independent", "members": 2, "steps": 3}),
        ("extrapolation", "extrapolation.pth", {}),
        ("unet", "unet.pth", {}),
    ],
)
def test_every_sampler_gives_its_released_members_on_a_tiled_grid(variant, name, sampling):
    frames = VARIANTS["cell"] if name == "model.pth" else VARIANTS["storm"][:4]
    np.testing.assert_allclose(load(name, **sampling).forecast(frames, seed=5), VARIANTS[variant], atol=0.1)


@pytest.mark.parametrize(
    ("result", "name", "stage"),
    [
        ("model_loss", "model.pth", ""),
        ("fast_loss", "fast.pth", ""),
        ("fast_stage1_loss", "fast.pth", "stage1"),
    ],
)
def test_the_same_seed_gives_the_released_loss(result, name, stage):
    method = load(name).get_submodule(stage)
    shape = method.shape
    tile = torch.from_numpy(VARIANTS["storm"])[:, None, : shape.height, 10 : 10 + shape.width]
    frames = torch.stack([tile, tile.flip(-1)])
    frames[:, -1, :, :2] = 255
    torch.manual_seed(0)
    loss = method(frames[:, : shape.observed], frames[:, -shape.predicted :], ["a", "b"], mode="loss")["loss"]
    assert loss.item() == pytest.approx(VARIANTS[result], rel=1e-4)


@pytest.mark.parametrize("name", ["model.pth", "fast.pth", "extrapolation.pth", "unet.pth"])
def test_the_migration_leaves_no_constant_to_a_default(name):
    def leaves(settings, prefix=""):
        for key, value in settings.items():
            yield from leaves(value, f"{prefix}{key}.") if isinstance(value, dict) else [prefix + key]

    checkpoint = read_checkpoint(FOLDER / name)
    stated = {*leaves(checkpoint["constants"]), *leaves(checkpoint["config"]["model"])}
    assert set(leaves(load(name).constants())) - stated == set()


def test_a_later_default_does_not_change_a_released_model(monkeypatch):
    before = load("fast.pth").constants()
    monkeypatch.setattr(Perturbation.__init__, "__defaults__", ((1, 2), 4, 0.2, 6, 16, 0.01))
    assert Perturbation().shift_unit == 6
    assert first_difference(load("fast.pth").constants(), before, ()) is None


@pytest.mark.parametrize(
    ("record", "allowed", "partial"),
    [({}, True, True), ({}, False, False), ({"partial_training": False}, True, False)],
)
def test_allow_partial_counts_only_in_a_checkpoint_without_the_record(tmp_path, record, allowed, partial):
    content = torch.load(FOLDER / "model.pth", weights_only=True) | record
    content["config"]["train_dataloader"]["dataset"].update(allow_partial=allowed, root="/data/sevir")
    torch.save(content, tmp_path / "model.pth")
    checkpoint = read_checkpoint(tmp_path / "model.pth")
    assert checkpoint["partial_training"] is partial
    assert checkpoint["config"]["train_dataloader"]["dataset"]["root"] == "sevir"


def test_a_llama_folder_of_format_1_is_found_by_its_path(trained, tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setenv("LLMDIFF_CACHE", str(tmp_path / "empty"))
    folder = str(shutil.copytree(tiny_llama, tmp_path / "layers"))
    content = torch.load(trained / "model.pth", weights_only=True)
    content = {key: content[key] for key in ("config", "scale", "llama", "state_dict")}
    for section in (content["config"]["model"]["denoiser"]["llama"], *content["llama"].values()):
        section["source"] = folder
    torch.save({**content, "format_version": 1}, tmp_path / "model.pth")
    method, file = load_method(tmp_path / "model.pth")
    assert (method.denoiser.encoder.llama.frozen.record["source"], file.version) == (folder, "0.2.0")
