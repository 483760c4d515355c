"""Runs that do not start from random weights: `load_from`, and methods with nothing to train."""

import shutil

import numpy as np
import pytest
import torch
from mmengine.registry import MODELS

import openstl_llmdiff as ol
from openstl_llmdiff.core.errors import InputError
from openstl_llmdiff.engine import read_config, train
from openstl_llmdiff.engine.hooks.weights import BestWeightsHook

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


@pytest.mark.slow
def test_a_supplied_stage_1_is_not_trained(run, watch, trained, assert_same_weights):
    stages = set()
    watch(lambda runner: stages.add(runner.label))
    assert_same_weights(run({"stage1.load_from": str(trained / "stage1.pth")}), trained / "model.pth")
    assert stages == {"Stage 2"}


@pytest.fixture
def source(run_small, tmp_path):
    """Trained at a rate of 0.02."""
    return run_small({"optim_wrapper.optimizer.lr": 0.02}, folder=tmp_path / "source")


@pytest.mark.parametrize(
    ("options", "peak"),
    [({}, 0.002), ({"optim_wrapper.optimizer.lr": 0.0005}, 0.0005), ({"fine_tune": False}, 0.02)],
)
def test_fine_tuning_takes_at_most_a_tenth_of_the_sources_rate(run_small, watch, source, options, peak):
    rates = []
    watch(lambda runner: rates.append(runner.param_schedulers[0].base_values[0]))
    run_small({"optim_wrapper.optimizer.lr": 0.02, "load_from": str(source), **options})
    assert rates == pytest.approx([peak] * 6)


@pytest.mark.parametrize(("scores", "is_kept"), [([9, 8], True), ([9, 0], False)])
def test_the_starting_weights_are_kept_unless_they_are_beaten(run_small, source, weights, scores, is_kept):
    hooks = [
        {"type": "BestWeightsHook", "score": "forecast/mse"},
        {"type": "ScriptedScores", "scores": scores},
    ]
    result = run_small({"load_from": str(source), "custom_hooks": hooks})
    ours, theirs = (weights(path)["network.out.weight"] for path in (result, source))
    assert torch.equal(ours, theirs) is is_kept


def test_a_stage_2_that_does_not_gain_keeps_the_given_stage_1_too(
    run, trained, tmp_path, weights, monkeypatch, assert_same_weights
):
    validate = BestWeightsHook.after_val_epoch

    def only_stage_1_gains(hook, runner, metrics):
        validate(hook, runner, {hook.score: 0 if runner.label == "Stage 1" else 9})

    monkeypatch.setattr(BestWeightsHook, "after_val_epoch", only_stage_1_gains)
    result = run(
        {
            "load_from": str(trained / "model.pth"),
            "train_cfg.max_iters": 1,
            "val_dataloader.dataset.subset": 1,
        }
    )
    assert_same_weights(result, trained / "model.pth")
    tuned, given = (weights(folder / "stage1.pth")["network.out.bias"] for folder in (tmp_path, trained))
    assert not torch.equal(tuned, given)


def test_fine_tuning_resumes_at_its_rate_without_the_source(
    run_small, watch, source, tmp_path, assert_same_weights
):
    options = {"load_from": str(source), "optim_wrapper.optimizer.lr": 0.02}
    unbroken = run_small(options, folder=tmp_path / "unbroken")

    def stop(runner):
        if runner.iter == 3:
            raise InterruptedError

    watch(stop)
    with pytest.raises(InterruptedError):
        run_small(options)
    source.unlink()
    assert_same_weights(run_small(options, resume=True), unbroken)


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


def test_load_from_takes_the_name_of_a_shipped_model(run_small, source, monkeypatch):
    monkeypatch.setattr("openstl_llmdiff.checkpoints.loading.SHIPPED_WEIGHTS", source.parent)
    tuned = run_small({"load_from": source.stem})
    assert torch.load(tuned)["config"]["load_from_sha256"] == ol.load(source).sha256
