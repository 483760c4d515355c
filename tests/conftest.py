import os
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
import xarray as xr
from mmengine.registry import MODELS

from openstl_llmdiff.checkpoints.format import write_checkpoint
from openstl_llmdiff.checkpoints.loading import build_method
from openstl_llmdiff.cli import main
from openstl_llmdiff.core.needs import InputNeeds
from openstl_llmdiff.data import write_storms
from openstl_llmdiff.engine import read_config, train
from openstl_llmdiff.inference import Nowcaster
from openstl_llmdiff.methods.base import BaseMethod, Lead, Untrained


@pytest.fixture(scope="session")
def test_data():
    """The folder of real radar samples, which is not part of the repository."""
    if "LLMDIFF_TEST_DATA" not in os.environ:
        pytest.skip("LLMDIFF_TEST_DATA does not name a folder of real radar samples")
    return Path(os.environ["LLMDIFF_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def save_llama(tmp_path_factory):
    """Saves a tiny LLaMA with random weights as transformers does, and returns its folder."""

    def save(seed=0, **options):
        from transformers import LlamaConfig, LlamaForCausalLM

        config = LlamaConfig(
            vocab_size=16,
            hidden_size=32,
            intermediate_size=48,
            num_hidden_layers=12,
            num_attention_heads=4,
            num_key_value_heads=2,
            initializer_range=0.2,
        )
        torch.manual_seed(seed)
        folder = tmp_path_factory.mktemp("llama")
        LlamaForCausalLM(config).save_pretrained(folder, **options)
        return folder

    return save


@pytest.fixture(scope="session")
def tiny_llama(save_llama):
    return save_llama()


@pytest.fixture(scope="session")
def storms(tmp_path_factory):
    root = tmp_path_factory.mktemp("storms")
    write_storms(root, {"train": 11, "val": 3, "test": 5}, frames=5, size=16)
    return root


TINY_CONFIG = """
_base_ = {base!r}
small = dict(
    stem=dict(widths=[4, 8], scales=[2, 2]),
    levels=dict(widths=[16, 16], feed_forward=[16, 16], heads=2, dropout=0.1),
)
model = dict(
    shape=dict(observed=3, predicted=2, height=16, width=16),
    stage1=dict(network=dict(small, global_vectors=2)),
    denoiser=dict(small, llama=dict(source={llama!r}, layer=1)),
    sampling=dict(steps=3, members=3),
)
data = dict(root={root!r}, observed=3, predicted=2)
train_dataloader = dict(batch_size=2, dataset=dict(data, augment=True))
val_dataloader = dict(batch_size=2, dataset=data)
test_dataloader = dict(batch_size=2, dataset=data)
train_cfg = dict(total_batch=4, max_epochs=2, val_interval=1)
stage1 = dict(train_cfg=dict(max_epochs=2))
"""


@pytest.fixture(scope="session")
def tiny_config(tmp_path_factory, tiny_llama, storms):
    """A user's config file that shrinks the demo's: 3 updates an epoch, and 2 epochs a stage."""
    path = tmp_path_factory.mktemp("config") / "tiny.py"
    base = Path(__file__).parents[1] / "configs" / "demo" / "llmdiff.py"
    path.write_text(TINY_CONFIG.format(base=str(base), llama=str(tiny_llama), root=str(storms)))
    return path


@pytest.fixture
def make_model(tiny_config):
    """Builds the tiny LLMDiff, untrained, with dotted changes to its settings."""

    def make(**changes):
        overrides = {f"model.{key.replace('__', '.')}": value for key, value in changes.items()}
        torch.manual_seed(0)
        return MODELS.build(read_config(tiny_config, overrides)["model"]).eval()

    return make


@pytest.fixture(scope="session")
def trained(tmp_path_factory, tiny_config):
    """The work directory of a finished run of the tiny config. Tests must not change it."""
    folder = tmp_path_factory.mktemp("trained")
    with pytest.MonkeyPatch.context() as patch:
        hide_gpus(patch)
        train(read_config(tiny_config, {"work_dir": str(folder)}))
    return folder


def hide_gpus(patch):
    patch.setattr(torch.cuda, "is_available", lambda: False)
    patch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture
def on_cpu(monkeypatch):
    """For tests that compare runs bit for bit, which a GPU does not promise."""
    hide_gpus(monkeypatch)


@pytest.fixture
def gpu():
    """A CUDA device. Where there is none, it is the pretended A100, on which every value reads as 1."""
    from openstl_llmdiff.benchmarks.a100 import pretend_a100

    with nullcontext() if torch.cuda.is_available() else pretend_a100():
        yield torch.device("cuda", 0)


FAST = {
    "type": "FastLLMDiff",
    "stage1.type": "CorrectedExtrapolation",
    "stage1.objective": {"heavy": [[120, 2]]},
    "objective": {"pools": [4], "misses": [[74, 0.1]], "intensity": 0.1},
    "diffusion.prediction": "distribution",
    "draws": 2,
    "sampling.sampler": "paired",
    "sampling.steps": 1,
}


@pytest.fixture(scope="session")
def fast_overrides():
    """What turns the tiny config into the fast recipe."""
    return {f"model.{key}": value for key, value in FAST.items()}


@pytest.fixture
def make_fast(make_model):
    """Like `make_model`. No gain is left at zero, where it would hide its input."""

    def make(**changes):
        model = make_model(**FAST, **changes)
        torch.nn.init.normal_(model.denoiser.leave.weight, std=0.01)
        return model

    return make


class TiledDoubling(Untrained):
    """The last frame's rain doubles at every step."""

    def predict(self, observed, ids, sampling):
        growth = 38.9 * np.log(2) / 255 * torch.arange(1, self.shape.predicted + 1).view(-1, 1, 1, 1)
        last = observed[:, -1:]
        return {"forecast": torch.where(last > 0, last + growth, 0)[:, None]}


class GridFreeDoubling(BaseMethod):
    """The last frame's rain doubles every 10 minutes, on any grid. It keeps what it was last given."""

    stochastic = True
    needs = InputNeeds("rain_rate", 2, 30, (2, 15), (0.25, 4), horizon=120, max_horizon=180)

    def forward(self):
        raise NotImplementedError

    def stream(self, frames, ages, pixel_km, lead_minutes, members, seed):
        self.given = {"frames": frames, "ages": ages, "pixel_km": pixel_km, "seed": seed}
        for minutes in lead_minutes:
            rain = frames[-1].nan_to_num() * 2 ** (minutes / 10)
            yield Lead(rain.repeat(members, 1, 1), frames[-1].isnan())


@pytest.fixture
def tiled_doubling():
    """Takes 3 frames of 2 km, 10 minutes apart, and gives 2."""
    shape = {"observed": 3, "predicted": 2, "height": 16, "width": 16}
    return Nowcaster(TiledDoubling(shape, {"quantity": "rain_rate", "minutes": 10, "pixel_km": 2}))


@pytest.fixture
def grid_free_doubling():
    return Nowcaster(GridFreeDoubling())


@pytest.fixture(scope="session")
def drifting_rain():
    """Makes frames (T, H, W) in mm/h at `minutes` of one field of showers, which moves at km a minute."""

    def make(minutes, size=(96, 128), pixel_km=(2, 2), east=0.6, south=-0.3):
        random = np.random.default_rng(0)
        wavenumbers = random.normal(0, 2 * np.pi / 70, (24, 2))
        phases = random.uniform(0, 2 * np.pi, 24)
        y, x = (np.indices(size) + 0.5) * np.reshape(pixel_km, (2, 1, 1))
        frames = []
        for minute in minutes:
            origins = np.stack([x - east * minute, y - south * minute], axis=-1)
            field = np.cos(origins @ wavenumbers.T + phases).sum(-1) / np.sqrt(12)
            frames.append(np.where(field > 0.1, np.expm1(1.2 * field), 0))
        return torch.tensor(np.array(frames), dtype=torch.float32)

    return make


@pytest.fixture
def make_rain():
    """Makes rain rates in steps of 0.01 mm/h, with north up, some dry pixels and an uncovered corner."""

    def make(frames=3, minutes=10, km=2, shape=(16, 16)):
        rates = np.random.default_rng(0).gamma(0.7, 4, (frames, *shape)).round(2).clip(max=60)
        rates[rates < 0.3] = 0
        rates[:, :2, :4] = np.nan
        coords = {
            "time": np.datetime64("2020-07-01T12:00", "ns")
            + np.arange(frames) * np.timedelta64(minutes, "m"),
            "y": ("y", 500.0 - km * (np.arange(shape[0]) + 0.5), {"units": "km"}),
            "x": ("x", km * (np.arange(shape[1]) + 0.5), {"units": "km"}),
        }
        return xr.DataArray(rates, coords, ("time", "y", "x"), name="rain", attrs={"units": "mm/h"})

    return make


@pytest.fixture
def rain(make_rain):
    return make_rain()


@pytest.fixture(scope="session")
def checkpoint(tiny_config, tmp_path_factory):
    """An untrained LLMDiff for rain rate: 3 frames in and 2 out, 10 minutes apart, 16 x 16 pixels of 2 km."""
    scale = {"quantity": "rain_rate", "minutes": 10, "pixel_km": 2}
    config = read_config(tiny_config, {"model.scale": scale, "model.sampling.steps": 2})
    model = build_method(config["model"])
    path = tmp_path_factory.mktemp("checkpoint") / "model.pth"
    write_checkpoint(path, model, config, model.state_dict())
    return path


@pytest.fixture
def llmdiff():
    return lambda *arguments: main([str(argument) for argument in arguments])


@pytest.fixture
def refusal(llmdiff, capsys):
    """Runs a command that must fail with one line, and returns that."""

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            llmdiff(*arguments)
        (line,) = capsys.readouterr().err.splitlines()
        assert stop.value.code == 1
        return line

    return run


@pytest.fixture
def assert_follows_cf():
    """Holds a NetCDF file to IOOS's checker of CF 1.8, at its strict level."""
    from compliance_checker.runner import CheckSuite, ComplianceChecker

    def check(path):
        CheckSuite.load_all_available_checkers()
        report = path.with_suffix(".txt")
        passed, crashed = ComplianceChecker.run_checker(
            str(path), ["cf:1.8"], 0, "strict", output_filename=str(report)
        )
        assert passed and not crashed, report.read_text()

    return check
