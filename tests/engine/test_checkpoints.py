import shutil
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine.registry import MODELS

import openstl_llmdiff as ol
from openstl_llmdiff.checkpoints.format import write_checkpoint
from openstl_llmdiff.core.errors import CheckpointError, InputError

FRAMES = np.random.default_rng(0).integers(0, 255, (3, 16, 16))


def changed(trained, tmp_path, change):
    checkpoint = torch.load(trained / "model.pth", weights_only=True)
    change(checkpoint)
    torch.save(checkpoint, tmp_path / "changed.pth")
    return tmp_path / "changed.pth"


def test_a_checkpoint_records_its_format_scale_and_block_but_not_the_blocks_weights(trained, tiny_llama):
    checkpoint = torch.load(trained / "model.pth", weights_only=True)
    assert checkpoint["format_version"] == 1
    assert checkpoint["scale"] == {"quantity": "vil", "minutes": 10, "pixel_km": 2}
    (record,) = checkpoint["llama"].values()
    assert (record["source"], record["layer"], len(record["sha256"])) == (str(tiny_llama), 1, 64)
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
        (lambda c: c.update(format_version=2), "has format 2"),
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


def test_damaged_progress_stops_a_resume_and_spoils_nothing(run, trained, tmp_path):
    shutil.copy(trained / "stage1.pth", tmp_path)
    (tmp_path / "last.pth").write_bytes((trained / "last.pth").read_bytes()[:-100])
    with pytest.raises(CheckpointError, match=r"last\.pth is damaged.* an unfinished stage starts again"):
        run(resume=True)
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


def test_a_stored_checkpoint_of_format_1_still_gives_its_forecast():
    """Never regenerate these files: they stand for the checkpoints that users have."""
    folder = Path(__file__).parent / "format_1"
    stored = np.load(folder / "forecast.npz")
    forecast = ol.load(folder / "model.pth", device="cpu").forecast(stored["frames"])
    np.testing.assert_allclose(forecast, stored["forecast"], atol=0.01)
