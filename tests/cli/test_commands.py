import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import openstl_llmdiff as ol
from openstl_llmdiff.cli import main
from openstl_llmdiff.data import SEVIRDataset, write_storms

pytestmark = pytest.mark.usefixtures("on_cpu")

ROOT = Path(__file__).parents[2]


def llmdiff(*arguments):
    main([str(argument) for argument in arguments])


def tool(name, *arguments, ranks=1):
    launcher = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={ranks}",
    ]
    command = [sys.executable, *launcher * (ranks > 1), ROOT / "tools" / f"{name}.py", *arguments]
    subprocess.run(list(map(str, command)), check=True, timeout=1800)


@pytest.fixture
def scores(tiny_config, trained, tmp_path):
    def scores(*options):
        out = tmp_path / "scores.json"
        llmdiff("test", tiny_config, trained / "model.pth", "--work-dir", tmp_path, "--out", out, *options)
        return json.loads(out.read_text())

    return scores


def test_an_ensemble_is_scored_beside_stage_1_and_persistence(scores, trained, storms, capsys):
    result = scores("--ensemble")
    assert (result["samples"], result["members"], result["protocol"]) == (5, 3, "llmdiff")
    assert result["forecast"]["spread_skill"] > 0
    samples = list(SEVIRDataset(storms, "test", observed=3, predicted=2))
    observed, truth = (np.stack([sample[key][:, 0] for sample in samples]) for key in ("observed", "target"))
    change = (observed[:, -1:] / 255 - truth / 255) ** 2
    assert result["persistence"]["mse"] == pytest.approx(change.mean())
    stage1 = np.stack([ol.load(trained / "stage1.pth").forecast(frames) for frames in observed])
    assert result["stage1"]["crps"] == pytest.approx(np.abs(stage1[:, 0] - truth).mean() / 255, rel=1e-2)
    table = capsys.readouterr().out
    assert "Forecast (3 members) Stage 1 Persistence" in " ".join(table.split())
    assert f"{1000 * change.mean():.3f}" in table


def test_without_the_flag_one_member_is_scored_and_labelled_so(scores, capsys, tmp_path):
    result = scores("--steps", 2, "--figure", tmp_path / "forecast.png")
    assert (result["members"], result["steps"]) == (1, 2)
    assert result["forecast"]["crps"] == pytest.approx(result["forecast"]["mae"])
    assert "Forecast (1 member)" in capsys.readouterr().out
    assert (tmp_path / "forecast.png").read_bytes().startswith(b"\x89PNG")


def test_scores_do_not_depend_on_the_batch(scores):
    other = scores("--ensemble", 2, "--cfg-options", "test_dataloader.batch_size=5", "model.sampling.chunk=3")
    assert other["forecast"]["crps"] == pytest.approx(scores("--ensemble", 2)["forecast"]["crps"], rel=1e-3)


def test_a_one_stage_config_trains_and_tests_on_real_radar(test_data, tmp_path):
    shared = (
        ROOT / "configs/radar_mini/earthformer.py",
        "--data-root",
        test_data / "radar-mini",
        "--work-dir",
        tmp_path,
    )
    llmdiff("train", *shared, "--cfg-options", "train_cfg.max_iters=1", "val_dataloader.dataset.subset=2")
    llmdiff("test", *shared, "--ensemble", "--out", tmp_path / "scores.json")
    result = json.loads((tmp_path / "scores.json").read_text())
    assert (result["samples"], result["members"], "stage1" in result) == (133, 1, False)
    assert result["persistence"]["mse"] == pytest.approx(0.01783874, abs=1e-8)
    assert result["persistence"]["csi_m"] == pytest.approx(0.193983, abs=1e-6)


@pytest.mark.parametrize(
    ("command", "options", "message"),
    [
        (
            "train",
            "--data-root nowhere --cfg-options model.denoiser.llama.source=absent",
            "aws s3 sync --no-sign-request",
        ),
        ("train", "--cfg-options train_cgf.max_epochs=1", "did you mean train_cfg?"),
        ("train", "--cfg-options train_cfg.max_epoch=1", "max_epoch"),
        ("train", "--cfg-options train_cfg.max_epochs=many", "train_cfg.max_epochs must be a whole number"),
        ("train", "--cfg-options train_cfg.max_epochs", "takes KEY=VALUE"),
        ("train", "--cfg-options stage1.model.draws=1", "stage1.model is not a config key"),
        ("train", "--cfg-options train_dataloader.batchsize=1", "batchsize"),
        ("train", "--cfg-options val_dataloader.dataset.strid=1", "strid"),
        ("train", "--cfg-options optim_wrapper.optimizer.rate=1", "rate"),
        ("train", "--cfg-options model.denoiser.levels.head=1", "head"),
        ("train", "--cfg-options model.denoiser.levels.heads=3", "do not divide into 3 heads"),
        ("train", "--cfg-options model.denoiser.llama.layer=99", "has no layer 99"),
        ("train", "--cfg-options model.sampling.sampler=euler", "choose from ddpm, ddim, dpm++"),
        ("train", "--cfg-options model.attention=flash", "choose from auto, triton, torch"),
        ("train", "--cfg-options model.shape.height=32", "takes 3 frames of 32 x 16 pixels, but the data"),
        ("train", "--cfg-options stage1.load_from=absent.pth", "absent.pth does not exist"),
        ("train", "--cfg-options stage2.train_cfg.max_epochs=1", "stage2 is not a config key"),
        ("train", "--cfg-options randomness=42", "must be a dict"),
        ("train", "--cfg-options optim_wrapper.clip_grad.maxnorm=1", "maxnorm"),
        ("train", "--cfg-options optim_wrapper.accumulative_counts=8", "Set train_cfg.total_batch"),
        ("train", "--cfg-options custom_hooks.1.score=mse", "such as 'forecast/mse'"),
        ("train", "--cfg-options model.denoiser.levels.dropout=1", "below 1"),
        ("test", "{trained}", "is a folder"),
        ("test", "", "model.pth does not exist: train first"),
        ("test", "{config}", "is damaged, or is not a PyTorch file"),
        ("test", "{trained}/stage1.pth", "its model.type is 'DeterministicNowcast'"),
        ("test", "{trained}/model.pth --cfg-options model.diffusion.prediction=epsilon", "prediction is 'v'"),
        (
            "test",
            "{trained}/model.pth --cfg-options test_dataloader.dataset.observed=2",
            "the data has 2 frames",
        ),
        ("test", "{trained}/model.pth --ensemble 0", "at least 1"),
        ("test", "{trained}/model.pth --out {trained}/model.pth", "must name a .json file"),
    ],
)
def test_bad_input_gets_one_sentence_and_trains_nothing(
    tiny_config, trained, tmp_path, capsys, command, options, message
):
    options = options.format(config=tiny_config, trained=trained).split()
    with pytest.raises(SystemExit) as stop:
        llmdiff(command, tiny_config, *options, "--work-dir", tmp_path)
    (line,) = capsys.readouterr().err.splitlines()
    assert stop.value.code == 1
    assert line.startswith("error: ")
    assert message in line
    assert list(tmp_path.glob("*.pth")) == []


@pytest.mark.parametrize("command", ["train", "test"])
def test_running_out_of_memory_gets_one_sentence_and_a_bug_its_traceback(
    tiny_config, trained, tmp_path, capsys, monkeypatch, command
):
    weights = [trained / "model.pth"] if command == "test" else []
    arguments = command, tiny_config, *weights, "--work-dir", tmp_path
    monkeypatch.setattr("openstl_llmdiff.methods.Method.forward", lambda *_, **__: torch.empty(2**55))
    with pytest.raises(SystemExit):
        llmdiff(*arguments)
    (line,) = capsys.readouterr().err.splitlines()
    assert f"too little memory for another {4 * 2**55} bytes; lower {command}_dataloader.batch_size" in line
    monkeypatch.setattr("openstl_llmdiff.methods.Method.forward", lambda *_, **__: torch.empty(-1))
    with pytest.raises(RuntimeError, match="negative dimension"):
        llmdiff(*arguments)


@pytest.mark.slow
def test_two_processes_train_and_score_as_one_does(tiny_config, tmp_path):
    options = ["--cfg-options", "model.stage1.network.levels.dropout=0.0", "optim_wrapper.optimizer.eps=0.01"]
    tool("train", tiny_config, "--work-dir", tmp_path / "two", *options, ranks=2)
    llmdiff("train", tiny_config, "--work-dir", tmp_path / "one", *options)
    one, two = (torch.load(tmp_path / name / "stage1.pth")["state_dict"] for name in ("one", "two"))
    torch.testing.assert_close(one, two)

    shared = tiny_config, "--work-dir", tmp_path / "two", "--ensemble", "--out"
    tool("test", *shared, tmp_path / "two.json", ranks=2)
    llmdiff("test", *shared, tmp_path / "one.json")
    one, two = (json.loads((tmp_path / f"{name}.json").read_text()) for name in ("one", "two"))
    assert two["samples"] == 5
    assert two["forecast"]["crps"] == pytest.approx(one["forecast"]["crps"], rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sevir/llmdiff.py", "sevir/llmdiff_fast.py", "sevir_lr/llmdiff_fast.py"])
def test_a_sevir_config_trains_and_tests_at_full_size(name, tmp_path):
    write_storms(tmp_path / "data", {"train": 2, "val": 1, "test": 1}, frames=25, size=384, minutes=5)
    shared = ROOT / "configs" / name, "--data-root", tmp_path / "data", "--work-dir", tmp_path
    source = "model.denoiser.llama.source=HuggingFaceTB/SmolLM2-135M"
    sampling = "model.sampling.steps=2", "model.sampling.members=2"
    lengths = "train_cfg.total_batch=1", "train_cfg.max_iters=2"
    tool("train", *shared, "--cfg-options", source, *sampling, *lengths)
    tool("test", *shared, "--ensemble", "--out", tmp_path / "scores.json", "--cfg-options", source, *sampling)
    result = json.loads((tmp_path / "scores.json").read_text())
    assert (result["samples"], result["members"]) == (1, 2)
    assert 0 < result["forecast"]["crps"] < 1
    assert result["forecast"]["spread_skill"] > 0


@pytest.mark.slow
def test_the_demo_beats_persistence_and_says_that_its_storms_are_synthetic(tmp_path, capsys):
    llmdiff("demo", "--work-dir", tmp_path)
    result = json.loads((tmp_path / "scores.json").read_text())
    for name in ("crps", "mse"):
        assert result["forecast"][name] < result["persistence"][name]
    assert result["forecast"]["csi_m"] > result["persistence"]["csi_m"]
    printed = capsys.readouterr().out
    assert "The storms are synthetic" in printed
    assert printed.endswith(f"{tmp_path / 'map.html'}\n")
    assert (tmp_path / "forecast.png").exists()
    assert (tmp_path / "map.html").exists()
