import hashlib
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine.registry import MODELS

import openstl_llmdiff as ol
from openstl_llmdiff.checkpoints.format import write_checkpoint
from openstl_llmdiff.checkpoints.loading import load_method
from openstl_llmdiff.checkpoints.paths import without_paths
from openstl_llmdiff.core.errors import CheckpointError, InputError
from openstl_llmdiff.engine import read_config, train

FRAMES = np.random.default_rng(0).integers(0, 255, (3, 16, 16))


def changed(trained, tmp_path, change):
    checkpoint = torch.load(trained / "model.pth", weights_only=True)
    change(checkpoint)
    torch.save(checkpoint, tmp_path / "changed.pth")
    return tmp_path / "changed.pth"


def test_a_checkpoint_records_its_format_scale_and_block_but_not_the_blocks_weights(trained, tiny_llama):
    checkpoint = torch.load(trained / "model.pth", weights_only=True)
    assert (checkpoint["format_version"], checkpoint["version"]) == (2, ol.__version__)
    assert checkpoint["scale"] == {"quantity": "vil", "minutes": 10, "pixel_km": 2}
    (record,) = checkpoint["llama"].values()
    assert (record["source"], record["layer"], len(record["sha256"])) == (tiny_llama.name, 1, 64)
    assert not any("frozen" in name for name in checkpoint["state_dict"])


def test_a_moved_block_is_accepted_and_another_is_refused(trained, tiny_llama, save_llama, tmp_path):
    moved = shutil.copytree(tiny_llama, tmp_path / "moved")
    forecast = ol.load(trained / "model.pth").forecast(FRAMES)
    assert np.array_equal(ol.load(trained / "model.pth", llama=moved).forecast(FRAMES), forecast)
    with pytest.raises(CheckpointError, match=r"was trained with layer 1 of .* has other weights"):
        ol.load(trained / "model.pth", llama=save_llama(seed=1))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: c.update(format_version=3), "has format 3"),
        (
            lambda c: c["state_dict"]["denoiser.leave.bias"].fill_(torch.nan),
            r"not finite \(denoiser.leave.bias",
        ),
        (lambda c: c.pop("format_version"), "not an openstl-llmdiff checkpoint"),
        (lambda c: c["state_dict"].pop("denoiser.leave.bias"), "its denoiser.leave.bias is absent"),
        (lambda c: c["state_dict"].update(extra=torch.ones(1)), "its extra is of shape"),
        (lambda c: c["config"]["model"].update(type="wave.open"), "'wave.open', which is not registered"),
        (lambda c: c["config"]["model"]["denoiser"].update(type="wave.open"), "not registered"),
        (lambda c: c.update(note=Path("not plain data")), "not a PyTorch file of tensors and plain data"),
    ],
)
def test_a_changed_checkpoint_is_refused(trained, tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        ol.load(changed(trained, tmp_path, change))


@pytest.mark.parametrize("keep", [0, 1, 100, 50_000])
def test_a_truncated_checkpoint_is_refused(trained, tmp_path, keep):
    (tmp_path / "cut.pth").write_bytes((trained / "model.pth").read_bytes()[:keep])
    with pytest.raises(CheckpointError, match="is damaged"):
        ol.load(tmp_path / "cut.pth")


def test_one_flipped_bit_in_a_weight_is_refused(trained, tmp_path):
    content = bytearray((trained / "model.pth").read_bytes())
    with zipfile.ZipFile(trained / "model.pth") as archive:
        weight = max((archive.read(name) for name in archive.namelist() if "/data/" in name), key=len)
    content[content.index(weight)] ^= 1
    (tmp_path / "flipped.pth").write_bytes(content)
    with pytest.raises(CheckpointError, match="is damaged"):
        ol.load(tmp_path / "flipped.pth")


def test_damaged_progress_stops_a_resume_and_spoils_nothing(tiny_config, trained, tmp_path):
    shutil.copy(trained / "stage1.pth", tmp_path)
    (tmp_path / "last.pth").write_bytes((trained / "last.pth").read_bytes()[:-100])
    with pytest.raises(CheckpointError, match=r"last\.pth is damaged.* an unfinished stage starts again"):
        train(read_config(tiny_config, {"work_dir": str(tmp_path)}), resume=True)
    assert (tmp_path / "stage1.pth").read_bytes() == (trained / "stage1.pth").read_bytes()


def test_weights_that_are_not_finite_are_not_written(trained, tmp_path):
    model = ol.load(trained / "stage1.pth").method
    model.network.out.bias.data.fill_(torch.nan)
    with pytest.raises(CheckpointError, match="not finite"):
        write_checkpoint(tmp_path / "last.pth", model, {}, model.state_dict())
    assert list(tmp_path.iterdir()) == []


@MODELS.register_module(force=True)
class BuildsItsPart(torch.nn.Module):
    """As networks of other projects do."""

    def __init__(self, parts):
        super().__init__()
        self.parts = [MODELS.build(part) for part in parts]


@pytest.mark.parametrize(
    "network",
    [
        {"type": "unwanted.Network"},
        {"type": "BuildsItsPart", "parts": [{"type": "unwanted.Network"}]},
        {"type": "BuildsItsPart", "parts": [{"type": "unwanted"}]},
        {"type": "BuildsItsPart", "parts": [{"type": "Earthformer", "_scope_": "unwanted"}]},
    ],
)
def test_a_stored_config_imports_nothing(trained, tmp_path, monkeypatch, network):
    def plant(checkpoint):
        checkpoint["config"]["custom_imports"] = {"imports": ["unwanted"]}
        checkpoint["config"]["model"]["stage1"]["network"] = network

    (tmp_path / "unwanted.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(InputError, match=r"'unwanted.*', which is not registered"):
        ol.load(changed(trained, tmp_path, plant))
    assert "unwanted" not in sys.modules


def test_a_failed_write_leaves_the_earlier_checkpoint(trained, tmp_path, monkeypatch):
    def full_disk(_content, file):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    path = Path(shutil.copy(trained / "model.pth", tmp_path))
    model = ol.load(path).method
    monkeypatch.setattr(torch, "save", full_disk)
    with pytest.raises(CheckpointError, match="No space left"):
        write_checkpoint(path, model, {}, model.state_dict())
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == (trained / "model.pth").read_bytes()


def test_load_earthformer_refuses_other_weights(trained):
    with pytest.raises(CheckpointError, match="holds another model"):
        ol.load_earthformer(trained / "stage1.pth")


def test_a_checkpoint_holds_no_path_of_the_training_machine(trained, tmp_path_factory):
    for name in "model.pth", "stage1.pth", "last.pth":
        assert str(tmp_path_factory.getbasetemp()).encode() not in (trained / name).read_bytes()


def test_paths_are_cut_to_their_names_and_other_text_is_kept():
    config = {
        "work_dir": "runs/mine",
        "load_from": "runs/first/model.pth",
        "HOME": "/home/someone/radar",
        "train_dataloader": {"dataset": {"root": "data/sevir/", "files": ["a/1.nc", r"C:\radar\2.nc"]}},
        "custom_hooks": [{"checkpoint": "../stage1.pth"}, {"score": "forecast/mse", "log": "~/log.txt"}],
        "stage1": {"load_from": None},
        "model": {
            "network": {"llama": {"source": "/models/llama"}},
            "denoiser": {"llama": {"source": "a/b"}},
        },
    }
    assert without_paths(config) == {
        "load_from": "model.pth",
        "HOME": "radar",
        "train_dataloader": {"dataset": {"root": "sevir", "files": ["1.nc", "2.nc"]}},
        "custom_hooks": [{"checkpoint": "stage1.pth"}, {"score": "forecast/mse", "log": "log.txt"}],
        "stage1": {"load_from": None},
        "model": {"network": {"llama": {"source": "llama"}}, "denoiser": {"llama": {"source": "a/b"}}},
    }


def test_another_machine_is_told_which_llama_folder_to_give(trained, tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setenv("LLMDIFF_CACHE", str(tmp_path))
    with pytest.raises(CheckpointError, match=f"layer 1 of the LLaMA folder '{tiny_llama.name}'.* --llama"):
        ol.load(trained / "model.pth")


def test_a_shipped_model_is_loaded_by_name(trained, tmp_path, monkeypatch):
    shipped = tmp_path / "weights"
    shipped.mkdir()
    shutil.copy(trained / "stage1.pth", shipped / "tiny.pth")
    monkeypatch.setattr("openstl_llmdiff.checkpoints.loading.SHIPPED_WEIGHTS", shipped)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tiny").mkdir()  # a folder of radar files must not hide it
    _, file = load_method("tiny")
    assert (file.name, file.version) == ("tiny", ol.__version__)
    assert file.sha256 == hashlib.sha256((trained / "stage1.pth").read_bytes()).hexdigest()
    with pytest.raises(CheckpointError, match=r"'tinny' does not exist: .* shipped model \(tiny\)"):
        load_method("tinny")


def test_the_fast_recipe_loads_and_forecasts_without_the_training_stack():
    program = (
        "import sys, numpy, openstl_llmdiff as ol\n"
        "ol.load(sys.argv[1]).forecast(numpy.full((4, 24, 24), 80))\n"
        "print(*sys.modules)"
    )
    path = Path(__file__).parent / "format_1" / "fast.pth"
    loaded = subprocess.run([sys.executable, "-c", program, path], capture_output=True, text=True, check=True)
    heavy = {"cv2", "diffusers", "mmengine.runner", "tensorboard", "torch._dynamo", "transformers"}
    assert heavy & set(loaded.stdout.split()) == set()
