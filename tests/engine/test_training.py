"""Whole runs: what they leave, and that a broken one ends as an unbroken one."""

import io
import math
import re
import shutil
import subprocess
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import openstl_llmdiff as ol
from openstl_llmdiff.core.errors import InputError
from openstl_llmdiff.data import Scale, SEVIRDataset
from openstl_llmdiff.engine import Test as Scoring
from openstl_llmdiff.engine import read_config, train, work_dir
from openstl_llmdiff.engine.stage_runner import StageRunner

pytestmark = pytest.mark.usefixtures("on_cpu")

RELEASED = Path(__file__).parent / "released"


class Killed(Exception):
    pass


def test_a_run_resumed_in_each_stage_ends_as_an_unbroken_one_with_its_frozen_parts_untouched(
    run, watch, trained, tiny_llama, tmp_path, weights, assert_same_weights
):
    seen, models = [], []

    def kill(runner):
        seen.append((runner.label, runner.iter))
        models.append(runner.method)
        if seen[-1] in [("Stage 1", 4), ("Stage 2", 5)]:
            runner.save_progress(tmp_path / "last.pth")
            raise Killed

    watch(kill)
    for _life in range(2):
        with pytest.raises(Killed):
            run(resume=True)
    assert_same_weights(run(resume=True), trained / "model.pth")
    assert seen == [(f"Stage {number}", done) for number in (1, 2) for done in range(1, 7)]
    stage1 = weights(tmp_path / "stage1.pth")
    torch.testing.assert_close(models[-1].stage1.state_dict(), stage1, rtol=0, atol=0)
    saved = load_file(tiny_llama / "model.safetensors")
    for name, weight in models[-1].denoiser.encoder.llama.frozen.layer.named_parameters():
        assert torch.equal(weight, saved[f"model.layers.1.{name}"].bfloat16())


def test_a_run_that_0_2_0_left_unfinished_ends_as_it_would_have_there(storms, tmp_path, weights):
    """Never regenerate these files: they stand for the runs that users have."""
    shutil.copy(RELEASED / "last.pth", tmp_path)
    config = read_config(RELEASED / "config.py", {"work_dir": str(tmp_path)}, root=str(storms))
    torch.testing.assert_close(weights(train(config, resume=True)), weights(RELEASED / "unbroken.pth"))


def test_moved_data_are_resumed_on_and_changed_data_are_not(run_small, storms, tmp_path):
    run_small({"train_cfg.max_iters": 1})
    moved = shutil.copytree(storms, tmp_path / "moved")
    options = {f"{split}_dataloader.dataset.root": str(moved) for split in ("train", "val")}
    run_small({**options, "train_cfg.max_iters": 2}, resume=True)
    assert torch.load(tmp_path / "last.pth")["training"]["iter"] == 2
    other = shutil.copytree(storms, tmp_path / "other")
    with h5py.File(next(other.rglob("*TRAIN.h5")), "r+") as file:
        file["vil"][:] = file["vil"][:][..., ::-1]
    options = dict.fromkeys(options, str(other))
    with pytest.raises(InputError, match="from a run on other data: the train split of other"):
        run_small({**options, "train_cfg.max_iters": 3}, resume=True)


def test_a_finished_run_is_left_alone_unless_it_is_made_longer(
    run, watch, trained, tmp_path, assert_same_weights
):
    shutil.copytree(trained, tmp_path, dirs_exist_ok=True)
    seen = []
    watch(lambda runner: seen.append((runner.label, runner.iter)))
    run()
    assert seen == []
    assert_same_weights(tmp_path / "model.pth", trained / "model.pth")
    run({"train_cfg.max_epochs": 3, "stage1.train_cfg.max_epochs": 2}, resume=True)
    assert seen == [("Stage 2", 7), ("Stage 2", 8), ("Stage 2", 9)]


def test_a_run_that_stopped_early_goes_on_with_more_patience_or_says_why_not(
    run_small, watch, tmp_path, capsys
):
    seen = []
    watch(lambda runner: seen.append(runner.iter))

    def resume(patience, epochs=6, score="forecast/mse"):
        """The epochs that are trained, of one update each."""
        hooks = [{"type": "BestWeightsHook", "score": score, "patience": patience}]
        hooks.append({"type": "ScriptedScores", "scores": list(range(9))})
        seen.clear()
        run_small({"custom_hooks": hooks, "train_cfg.max_epochs": epochs, "train_cfg.total_batch": 11}, True)
        return seen

    assert resume(patience=1) == [1, 2]
    assert resume(patience=3) == [3, 4]  # counted from the best epoch, the first
    capsys.readouterr()
    best = torch.load(tmp_path / "model.pth")["state_dict"]
    assert resume(patience=3) == []
    torch.testing.assert_close(torch.load(tmp_path / "model.pth")["state_dict"], best, rtol=0, atol=0)
    assert "stopped early after epoch 4, so no update is left" in capsys.readouterr().out
    assert resume(patience=3, epochs=5, score="forecast/mae") == [5]


def test_a_stage_that_a_resume_ends_by_shortening_it_is_saved_as_ended(run_small, watch):
    def kill(runner):
        if runner.iter == 3:
            raise Killed

    watch(kill)
    with pytest.raises(Killed):
        run_small()
    assert run_small({"train_cfg.max_iters": 2}, resume=True).exists()
    with pytest.raises(InputError, match="with 3 updates, so the change would train nothing"):
        run_small({"train_cfg.max_iters": 3}, resume=True)


def test_a_second_job_is_kept_out_until_the_first_has_ended(run_small, watch, monkeypatch):
    def start_another(runner):
        with pytest.raises(InputError, match="Another job is training in"):
            run_small(resume=True)
        raise Killed

    monkeypatch.setattr(work_dir, "_LOCK_SECONDS", 0)
    watch(start_another)
    for workers in 1, 0:  # a forked worker must neither free the lock nor keep it
        with pytest.raises(Killed):
            run_small({"train_dataloader.num_workers": workers})


def test_a_folder_that_cannot_be_locked_is_still_used(run, trained, tmp_path, monkeypatch):
    logged = []
    monkeypatch.setattr(work_dir, "print_log", lambda message, *_: logged.append(message))
    shutil.copy(trained / "model.pth", tmp_path)
    (tmp_path / "train.lock").mkdir()
    assert run() == tmp_path / "model.pth"
    assert "nothing keeps a second job out" in logged[0]


@pytest.mark.parametrize("split", ["train", "val", "test"])
def test_a_dataset_of_another_scale_is_refused(run_small, small_config, tmp_path, monkeypatch, split):
    start = SEVIRDataset.__init__

    def start_with_scale(dataset, **options):
        start(dataset, **options)
        dataset.scale = Scale("vil", minutes=5 if options["split"] == split else 10, pixel_km=2)

    monkeypatch.setattr(SEVIRDataset, "__init__", start_with_scale)
    with pytest.raises(InputError, match=r"The dataset has .*minutes=5\.0.* the model .*minutes=10\.0"):
        if split == "test":
            Scoring(read_config(small_config), run_small(folder=tmp_path / "trained"), members=1)
        else:
            run_small()
    assert list(tmp_path.glob("*.pth")) == []


def test_compiled_and_eager_runs_share_checkpoints(
    run_small, watch, tmp_path, monkeypatch, assert_same_weights
):
    unbroken = run_small(folder=tmp_path / "unbroken")
    start = StageRunner.__init__

    def start_compiled(runner, method, *arguments):
        method.network = torch.compile(method.network, backend="eager")
        start(runner, method, *arguments)

    def kill(runner):
        if runner.iter in (2, 4):
            runner.save_progress(tmp_path / "last.pth")
            raise Killed

    watch(kill)
    with pytest.raises(Killed):
        run_small()
    # The wrappers rename the weights, which is what matters here. Tracing would take a minute.
    with monkeypatch.context() as patch, torch.compiler.set_stance("force_eager"), pytest.raises(Killed):
        patch.setattr(StageRunner, "__init__", start_compiled)
        run_small(resume=True)
    assert_same_weights(run_small(resume=True), unbroken)


def test_a_diverged_run_stops_before_it_saves(run_small, tmp_path):
    with pytest.raises(InputError, match=r"not finite at update \d"):
        run_small({"optim_wrapper.optimizer.lr": 1e30})
    assert list(tmp_path.glob("*.pth")) == []


def test_a_run_that_diverged_resumes_with_a_lower_rate(run_small, watch, weights):
    def diverge(runner):
        if runner.iter == 3 and runner.param_schedulers[0].base_values[0] == 0.01:
            runner.method.network.out.bias.data.fill_(math.inf)

    watch(diverge)
    with pytest.raises(InputError, match="not finite at update 4"):
        run_small({"optim_wrapper.optimizer.lr": 0.01})
    result = run_small({"optim_wrapper.optimizer.lr": 0.001}, resume=True)
    assert all(weight.isfinite().all() for weight in weights(result).values())


def test_progress_is_a_model_that_forecasts(trained, assert_same_weights):
    assert_same_weights(trained / "last.pth", trained / "model.pth")
    assert ol.load(trained / "last.pth").forecast(torch.zeros(3, 16, 16)).shape == (3, 2, 16, 16)


def test_the_log_has_the_backend_and_the_time_left(trained):
    log = "".join(path.read_text() for path in trained.glob("*/*.log"))
    assert "cuboid attention: torch" in log
    assert "Stage 2: epoch 2/2, update 6/6" in log
    assert "0:00:00 left" in log
    speed, memory = re.search(r"([\d.e+]+) samples/s, .* peak memory ([\d.]+) GiB", log).groups()
    assert float(speed) > 0
    assert 0.1 < float(memory) < 100  # PyTorch alone takes more than the first


def test_tensorboard_has_each_stages_losses_scores_and_pictures(trained, storms):
    from matplotlib.image import imread
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    first, second = (EventAccumulator(str(trained / "tensorboard" / f"stage{n}")).Reload() for n in (1, 2))
    for events in first, second:
        assert (events.Scalars("loss")[-1].step, events.Scalars("lr")[0].step) == (6, 1)
        assert [score.step for score in events.Scalars("forecast/mse")] == [3, 6]
    best = torch.load(trained / "last.pth")["training"]["best"]["score"]
    assert min(score.value for score in second.Scalars("forecast/crps")) == pytest.approx(best)
    assert set(second.Tags()["images"]) == {"observed", "truth", "stage1", "forecast"}
    picture = imread(io.BytesIO(first.Images("truth")[0].encoded_image_string)) * 255
    truth = SEVIRDataset(storms, "val", observed=3, predicted=2)[0]["target"][1, 0].numpy()
    assert np.array_equal((picture[:, 17:33].round() == (77, 77, 77)).all(-1), truth < 16)


@pytest.mark.parametrize(
    ("cuda", "remedy"), [("13.0", "needs a driver for CUDA 13.0"), (None, "without CUDA")]
)
def test_a_gpu_that_torch_cannot_use_keeps_training_from_starting_on_the_cpu(
    run_small, small_config, monkeypatch, tmp_path, capsys, cuda, remedy
):
    answer = subprocess.CompletedProcess([], 0, "NVIDIA A100-SXM4-40GB, 535.104.05\n", "")
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: answer)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    with pytest.raises(InputError, match=rf"A100-SXM4-40GB, driver 535.*{remedy}.*CUDA_VISIBLE_DEVICES=-1"):
        run_small()
    assert list(tmp_path.glob("*.pth")) == []
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    path = run_small({"train_cfg.max_iters": 1})
    assert remedy not in capsys.readouterr().out
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    Scoring(read_config(small_config, {"work_dir": str(tmp_path)}), path, members=1)
    assert remedy in capsys.readouterr().out
