"""Runs that do not start from random weights: `load_from`, and methods with nothing to train."""

import shutil

import numpy as np
import pytest
import torch
from mmengine.registry import MODELS

import openstl_llmdiff as ol
from openstl_llmdiff.core.errors import InputError
from openstl_llmdiff.engine import read_config, train

pytestmark = pytest.mark.usefixtures("on_cpu")

SHORT = {"train_cfg.max_iters": 1, **dict.fromkeys(["val_dataloader", "val_cfg", "val_evaluator"])}
OTHER_DATA = {"model.scale": {"quantity": "rain_rate", "minutes": 5, "pixel_km": 1}}
RATE = 1e-4
ONE_STEP = {**SHORT, **OTHER_DATA, "optim_wrapper.optimizer.lr": RATE}
ONE_STEP["optim_wrapper.paramwise_cfg.position_lr_mult"] = 1


def assert_one_fresh_step(before, after, prefix=""):
    """Adam's first step moves a weight by its rate, whatever the gradient."""
    moves = [(after[name] - before[name]).abs().max() for name in before if name.startswith(prefix)]
    assert max(moves) == pytest.approx(RATE, rel=0.05)


def test_both_stages_start_from_the_source_on_data_of_another_scale(run, trained, weights):
    source = trained / "model.pth"
    content = source.read_bytes()
    result = run({**ONE_STEP, "load_from": str(source)})
    for stage in "stage1.", "denoiser.":
        assert_one_fresh_step(weights(source), weights(result), stage)
    assert vars(ol.load(result).scale) == OTHER_DATA["model.scale"]
    assert source.read_bytes() == content


def test_a_supplied_stage_1_stays_as_it_is_while_stage_2_is_fine_tuned(run, trained, weights):
    source = trained / "model.pth"
    tuned = weights(run({**ONE_STEP, "load_from": str(source), "stage1.load_from": str(source)}))
    assert_one_fresh_step(weights(source), tuned, "denoiser.")
    assert all(torch.equal(tuned[f"stage1.{name}"], w) for name, w in weights(trained / "stage1.pth").items())


def test_a_one_stage_model_is_fine_tuned(tiny_config, trained, tmp_path, weights):
    source = trained / "stage1.pth"
    config = read_config(tiny_config, {**ONE_STEP, "work_dir": str(tmp_path), "load_from": str(source)})
    model = torch.load(source)["config"]["model"] | {"scale": OTHER_DATA["model.scale"]}
    assert_one_fresh_step(weights(source), weights(train({**config, "model": model})))


def test_a_resumed_run_needs_its_source_only_until_stage_2_has_saved(
    run, watch, trained, tmp_path, assert_same_weights
):
    source = tmp_path / "source.pth"
    shutil.copy(trained / "model.pth", source)
    options = {**SHORT, "train_cfg.max_iters": 2, "load_from": str(source)}
    unbroken = run(options, folder=tmp_path / "unbroken")

    def stop(runner):
        if runner.iter == 1:
            runner.save_progress(tmp_path / "last.pth")
            raise InterruptedError(runner.label)

    watch(stop)
    with pytest.raises(InterruptedError, match="Stage 1"):
        run(options)
    moved = source.rename(tmp_path / "moved.pth")
    with pytest.raises(InputError, match=r"source\.pth, which is not a file"):
        run(options, resume=True)
    for other, message in (str(unbroken), "another file"), (None, "not set"):
        with pytest.raises(InputError, match=rf"started from .*source\.pth .* load_from is {message}"):
            run({**options, "load_from": other}, resume=True)
    options["load_from"] = str(moved)
    with pytest.raises(InterruptedError, match="Stage 2"):
        run(options, resume=True)
    moved.unlink()
    assert_same_weights(run(options, resume=True), unbroken)
    assert_same_weights(run(options), unbroken)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("stage1.pth", {}, "its model.type is 'DeterministicNowcast'"),
        ("model.pth", {"model.denoiser.levels.heads": 4}, "its model.denoiser.levels.heads is 2"),
    ],
)
def test_another_architecture_is_refused_before_any_training(run, trained, tmp_path, name, change, message):
    with pytest.raises(InputError, match=message):
        run({"load_from": str(trained / name), **change})
    assert list(tmp_path.glob("*.pth")) == []


def test_the_source_and_its_run_are_never_overwritten(run, trained, tmp_path):
    shutil.copytree(trained, tmp_path, dirs_exist_ok=True)
    with pytest.raises(InputError, match="this run would overwrite"):
        run({"load_from": str(tmp_path / "model.pth")}, resume=True)
    with pytest.raises(InputError, match="started from random weights"):
        run({"load_from": str(trained / "model.pth")}, resume=True)


@MODELS.register_module(force=True)
class RepeatsLastFrame(torch.nn.Module):
    def forward(self, observed):
        return observed[:, [-1, -1]]


WEIGHTLESS = {"type": "DeterministicNowcast", "network": {"type": "RepeatsLastFrame"}}


@pytest.mark.parametrize("inherits_recipe", [False, True])
def test_a_method_without_weights_is_saved_without_data(tiny_config, tmp_path, inherits_recipe):
    config = read_config(tiny_config, root="nowhere")
    model = WEIGHTLESS | {key: config["model"][key] for key in ("shape", "scale")}
    config = {**(config if inherits_recipe else {}), "model": model, "work_dir": str(tmp_path / "run")}
    assert train(config) == train(config) == train(config, resume=True) == tmp_path / "run" / "model.pth"
    frames = np.random.default_rng(0).integers(0, 255, (3, 16, 16))
    np.testing.assert_allclose(ol.load(train(config)).forecast(frames)[0], frames[[2, 2]], atol=1e-4)
    with pytest.raises(InputError, match="no weights to fine-tune"):
        train({**config, "load_from": str(train(config)), "work_dir": str(tmp_path / "other")})


def test_stage_2_trains_on_a_stage_1_without_weights(run, watch):
    stages = set()
    watch(lambda runner: stages.add(runner.label))
    model = ol.load(run({**SHORT, "model.stage1": {"_delete_": True, **WEIGHTLESS}}))
    assert (stages, type(model.method.stage1.network)) == ({"Stage 2"}, RepeatsLastFrame)
