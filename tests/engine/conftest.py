import json
import multiprocessing
import runpy
from pathlib import Path

import pytest
import torch
from mmengine.hooks import Hook
from mmengine.registry import HOOKS, MODELS

from openstl_llmdiff.engine import read_config, train
from openstl_llmdiff.engine.hooks.saving import ProgressCheckpointHook


@pytest.fixture
def run(tiny_config, tmp_path):
    def run(options=None, resume=False, folder=tmp_path):
        return train(read_config(tiny_config, {"work_dir": str(folder), **(options or {})}), resume)

    return run


@MODELS.register_module(force=True)
class Blend(torch.nn.Module):
    """A weighted sum of three frames for each of two lead times, with dropout."""

    def __init__(self, dropout=0.1):
        super().__init__()
        self.dropout = torch.nn.Dropout(dropout)
        self.out = torch.nn.Conv3d(3, 2, 1)

    def forward(self, observed):
        return self.out(self.dropout(observed))


@HOOKS.register_module(force=True)
class ScriptedScores(Hook):
    """Gives each epoch its `score`, and notes the weights that earned each and those after each update."""

    priority = "ABOVE_NORMAL"

    def __init__(self, scores, score="forecast/mse"):
        self.scores, self.score, self.validated, self.updated = scores, score, [], []

    def after_train_iter(self, runner, **_):
        self.updated.append(runner.model.network.out.weight.detach().clone())

    def after_val_epoch(self, runner, metrics):
        metrics[self.score] = self.scores[runner.epoch - 1]
        self.validated.append(runner.model.network.out.weight.detach().clone())


SMALL_CONFIG = """
_base_ = "{{{{$LLMDIFF_CONFIGS:}}}}/_base_/radar_mini.py"
model = dict(
    type="DeterministicNowcast",
    network=dict(type="Blend"),
    shape=dict(observed=3, predicted=2, height=16, width=16),
    scale=dict(quantity="vil"),
)
data = dict(root={root!r}, split_by="date", observed=3, predicted=2)
train_dataloader = dict(dataset=data)
val_dataloader = dict(dataset=data)
test_dataloader = dict(dataset=data)
train_cfg = dict(max_epochs=2)
val_evaluator = test_evaluator = [dict(type="MSEMetric")]
visualizer = dict(type="Visualizer", vis_backends=[])
"""


@pytest.fixture(scope="session")
def small_config(tmp_path_factory, storms):
    """One stage of 8 weights, for tests of the engine alone: 3 updates an epoch, and 2 epochs."""
    path = tmp_path_factory.mktemp("config") / "small.py"
    path.write_text(SMALL_CONFIG.format(root=str(storms)))
    return path


@pytest.fixture
def run_small(small_config, tmp_path):
    def run(options=None, resume=False, folder=tmp_path):
        return train(read_config(small_config, {"work_dir": str(folder), **(options or {})}), resume)

    return run


@pytest.fixture
def watch(monkeypatch):
    """Calls a function with the runner after each update and its checkpoint."""

    def watch(function):
        after_update = ProgressCheckpointHook.after_update
        monkeypatch.setattr(
            ProgressCheckpointHook,
            "after_update",
            lambda hook, runner: (after_update(hook, runner), function(runner)),
        )

    return watch


@pytest.fixture
def weights():
    return lambda path: torch.load(path, weights_only=True)["state_dict"]


@pytest.fixture
def assert_same_weights(weights):
    return lambda ours, theirs: torch.testing.assert_close(weights(ours), weights(theirs), rtol=0, atol=0)


# Imported once, by the server that each process of `launch` is forked from.
PRELOADED = [
    "openstl_llmdiff.cli",
    "openstl_llmdiff.engine",
    "diffusers.schedulers.scheduling_ddpm",
    "diffusers.schedulers.scheduling_dpmsolver_multistep",
    "matplotlib.figure",
    "pandas",
    "pytest",
    "torch.utils.tensorboard",
    "torch._dynamo",
    "transformers.models.llama.modeling_llama",
]


class Child:
    """A real process that runs child.py."""

    def __init__(self, stem, **job):
        self._output, self._notes = stem.with_suffix(".txt"), stem.with_suffix(".jsonl")
        self._notes.touch()
        job |= {"output": self._output, "notes": self._notes, "threads": torch.get_num_threads()}
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOADED)
        script = str(Path(__file__).with_name("child.py"))
        self.process = context.Process(target=runpy.run_path, args=(script, {"JOB": job}))
        self.process.start()

    def expect(self, code):
        self.process.join(timeout=180)
        assert self.process.exitcode == code, self.output
        return self

    @property
    def output(self):
        return self._output.read_text()

    def noted(self, kind):
        notes = map(json.loads, self._notes.read_text().splitlines())
        return [tuple(values) for name, *values in notes if name == kind]


@pytest.fixture
def unet_config(small_config):
    """The small config with a network that a process of its own knows too. It has BatchNorm."""
    path = small_config.with_name("unet.py")
    path.write_text('_base_ = "small.py"\nmodel = dict(network=dict(type="NowcastUNet", widths=[2, 4]))')
    return path


@pytest.fixture
def launch(unet_config, tmp_path, tmp_path_factory, on_cpu):
    """Starts `llmdiff COMMAND` in a process of its own."""
    children = []

    def launch(command, *options, config=unet_config, folder=tmp_path, **job):
        arguments = list(map(str, [command, config, *options, "--work-dir", folder]))
        children.append(Child(tmp_path_factory.mktemp("child") / "log", arguments=arguments, **job))
        return children[-1]

    yield launch
    for child in children:
        child.process.kill()
