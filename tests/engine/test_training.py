import io
import math
import re
import shutil
import sys

import numpy as np
import pytest
import torch
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from safetensors.torch import load_file

import openstl_llmdiff as ol
from openstl_llmdiff.core.errors import InputError
from openstl_llmdiff.data import Scale, SEVIRDataset
from openstl_llmdiff.engine import Test as Scoring
from openstl_llmdiff.engine import read_config, train, work_dir
from openstl_llmdiff.engine.batches import BatchPlan
from openstl_llmdiff.engine.runner import NowcastRunner
from openstl_llmdiff.engine.stages import stage1_config

pytestmark = pytest.mark.usefixtures("on_cpu")


class Killed(Exception):
    pass


def test_stage_1_and_the_block_are_bit_for_bit_what_was_loaded(run, watch, tiny_llama, tmp_path, weights):
    models = []
    watch(lambda runner: models.append(runner.method))
    run()
    torch.testing.assert_close(
        models[-1].stage1.state_dict(), weights(tmp_path / "stage1.pth"), rtol=0, atol=0
    )
    saved = load_file(tiny_llama / "model.safetensors")
    for name, weight in models[-1].denoiser.encoder.llama.frozen.layer.named_parameters():
        assert torch.equal(weight, saved[f"model.layers.1.{name}"].bfloat16())


@pytest.mark.parametrize(("stage", "update"), [("Stage 1", 4), ("Stage 2", 5)])
def test_a_resumed_run_ends_with_the_weights_of_an_unbroken_one(
    run, watch, trained, tmp_path, stage, update, assert_same_weights
):
    seen = []

    def kill_once(runner):
        seen.append((runner.label, runner.iter))
        if seen.count((stage, update)) == 1 and seen[-1] == (stage, update):
            runner.save_progress(tmp_path / "last.pth")
            raise Killed

    watch(kill_once)
    with pytest.raises(Killed):
        run()
    with pytest.raises(InputError, match="unfinished run: continue it with --resume"):
        run()
    assert_same_weights(run(resume=True), trained / "model.pth")
    assert seen == [(f"Stage {number}", done) for number in (1, 2) for done in range(1, 7)]


def test_loader_workers_do_not_change_the_weights(run, trained, assert_same_weights):
    assert_same_weights(run({"train_dataloader.num_workers": 2}), trained / "model.pth")


def test_a_finished_run_is_left_alone_unless_it_is_made_longer(
    run, watch, trained, tmp_path, assert_same_weights
):
    shutil.copytree(trained, tmp_path, dirs_exist_ok=True)
    seen = []
    watch(lambda runner: seen.append((runner.label, runner.iter)))
    run()
    run(resume=True)
    longer = {"train_cfg.max_epochs": 3, "stage1.train_cfg.max_epochs": 2}
    for change in {"randomness.seed": 1}, {"stage1.load_from": "better.pth"}:
        with pytest.raises(InputError, match=r"another run: its .*; give another --work-dir"):
            run(change, resume=True)
    with pytest.raises(InputError, match=r"finished stage 1: .* stage1\.train_cfg\.max_epochs=2, or"):
        run({"train_cfg.max_epochs": 3}, resume=True)
    for change in longer, {"train_dataloader.dataset.root": "other"}:
        with pytest.raises(InputError, match=r"another run: .* continue it with --resume, or"):
            run(change)
    assert seen == []
    assert_same_weights(tmp_path / "model.pth", trained / "model.pth")
    run(longer, resume=True)
    assert seen == [("Stage 2", 7), ("Stage 2", 8), ("Stage 2", 9)]


def test_a_second_job_is_kept_out_until_the_first_has_ended(run, watch, monkeypatch):
    def start_another(runner):
        with pytest.raises(InputError, match="Another job is training in"):
            run(resume=True)
        raise Killed

    monkeypatch.setattr(work_dir, "_LOCK_SECONDS", 0)
    watch(start_another)
    for workers in 1, 0:  # a forked worker must neither free the lock nor keep it
        with pytest.raises(Killed):
            run({"train_dataloader.num_workers": workers})


def test_a_folder_that_cannot_be_locked_is_still_used(run, trained, tmp_path, monkeypatch):
    logged = []
    monkeypatch.setattr(work_dir, "print_log", lambda message, *_: logged.append(message))
    shutil.copy(trained / "model.pth", tmp_path)
    (tmp_path / "train.lock").mkdir()
    assert run() == tmp_path / "model.pth"
    assert "nothing keeps a second job out" in logged[0]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["last.pth", "model.pth"], r"model\.pth is from another run: its model\.type"),
        (["last.pth"], "unfinished stage 1, which stage 2 would overwrite"),
    ],
)
def test_resuming_with_a_supplied_stage_1_overwrites_no_other(run, trained, tmp_path, names, message):
    for name in names:
        shutil.copy(trained / "stage1.pth", tmp_path / name)
    with pytest.raises(InputError, match=message):
        run({"stage1.load_from": str(trained / "stage1.pth")}, resume=True)
    assert {(tmp_path / name).read_bytes() for name in names} == {(trained / "stage1.pth").read_bytes()}


@pytest.mark.parametrize("split", ["train", "val", "test"])
def test_a_dataset_of_another_scale_is_refused(run, tiny_config, trained, tmp_path, monkeypatch, split):
    start = SEVIRDataset.__init__

    def start_with_scale(dataset, **options):
        start(dataset, **options)
        dataset.scale = Scale("vil", minutes=5 if options["split"] == split else 10, pixel_km=2)

    monkeypatch.setattr(SEVIRDataset, "__init__", start_with_scale)
    with pytest.raises(InputError, match=r"The dataset has .*minutes=5\.0.* the model .*minutes=10\.0"):
        if split == "test":
            Scoring(read_config(tiny_config, {"work_dir": str(tmp_path)}), trained / "model.pth", members=1)
        else:
            run()
    assert list(tmp_path.glob("*.pth")) == []


def test_a_data_root_may_be_a_long_list_of_files(tiny_config):
    files = [f"radar/2010/08/26/frame_{number:04}.h5" for number in range(200)]
    assert read_config(tiny_config, root=files)["train_dataloader"]["dataset"]["root"] == files


@pytest.mark.parametrize("name", ["stage1.pth", "model.pth"])
def test_a_supplied_stage_1_is_not_trained(run, watch, trained, name, assert_same_weights):
    stages = set()
    watch(lambda runner: stages.add(runner.label))
    assert_same_weights(run({"stage1.load_from": str(trained / name)}), trained / "model.pth")
    assert stages == {"Stage 2"}


def test_accumulation_does_not_change_an_update(run, tmp_path, weights):
    exact = {
        "model.stage1.network.levels.dropout": 0.0,
        "optim_wrapper.optimizer": {"_delete_": True, "type": "SGD", "lr": 0.5},
        "train_cfg.max_iters": 2,
    }
    for batch in (4, 3):
        run({**exact, "train_dataloader.batch_size": batch}, folder=tmp_path / str(batch))
    torch.testing.assert_close(weights(tmp_path / "4/stage1.pth"), weights(tmp_path / "3/stage1.pth"))


def test_every_epoch_visits_every_sample_in_a_new_order_on_any_number_of_ranks():
    def update(number, ranks):
        plans = [
            BatchPlan(samples=10, total=4, batch=3, seed=0, rank=rank, ranks=ranks) for rank in range(ranks)
        ]
        return sorted(draw for plan in plans for batch in plan.batches(number, number + 1) for draw in batch)

    updates = [update(number, ranks=1) for number in range(6)]
    assert updates == [update(number, ranks=3) for number in range(6)]
    samples = [[index for index, _seed in draws] for draws in updates]
    assert set().union(*samples[:3]) == set().union(*samples[3:]) == set(range(10))
    assert samples[:3] != samples[3:]


def test_the_learning_rate_warms_up_for_a_fifth_and_then_follows_a_cosine(run, monkeypatch):
    rates = []
    step = torch.optim.AdamW.step
    monkeypatch.setattr(
        torch.optim.AdamW, "step", lambda self: (rates.append(self.param_groups[0]["lr"]), step(self))
    )
    lengths = {"train_cfg.max_epochs": 4, "train_cfg.max_iters": 10, "train_cfg.val_interval": 4}
    run({**lengths, "param_scheduler.warmup": 0.2, "optim_wrapper.optimizer.lr": 0.01})
    cosine = [0.01 * math.cos(math.pi * done / 16) ** 2 for done in range(8)]
    assert rates == pytest.approx([0.005, 0.01, *cosine] * 2)


@HOOKS.register_module(force=True)
class ScriptedScores(Hook):
    """Replaces the validation scores, and notes the weights that earned each and those after each update."""

    priority = "ABOVE_NORMAL"

    def __init__(self, scores):
        self.scores, self.validated, self.updated = scores, [], []

    def after_train_iter(self, runner, **_):
        self.updated.append(runner.model.network.out.weight.detach().clone())

    def after_val_epoch(self, runner, metrics):
        metrics["forecast/mse"] = self.scores[len(self.validated)]
        self.validated.append(runner.model.network.out.weight.detach().clone())


def test_the_best_averaged_weights_are_kept_and_training_stops_early(run, watch, tmp_path, weights):
    hooks = [
        {"type": "WeightAverageHook", "decay": 0.2},
        {"type": "BestWeightsHook", "score": "forecast/mse", "patience": 2},
        {"type": "ScriptedScores", "scores": [3, 1, 2, math.nan, 0]},
    ]
    runners = []
    watch(runners.append)
    run({"stage1.custom_hooks": hooks, "stage1.train_cfg.max_epochs": 5})
    (script,) = (hook for hook in runners[0].hooks if isinstance(hook, ScriptedScores))
    assert len(script.validated) == 4
    assert torch.equal(weights(tmp_path / "stage1.pth")["network.out.weight"], script.validated[1])
    average = 0
    for decay, weight in zip([0, 1 / 11, 2 / 12, 0.2, 0.2, 0.2], script.updated, strict=False):
        average = decay * average + (1 - decay) * weight
    torch.testing.assert_close(script.validated[1], average)


@HOOKS.register_module(force=True)
class WorseEveryEpoch(Hook):
    priority = "ABOVE_NORMAL"

    def after_val_epoch(self, runner, metrics):
        metrics["forecast/mse"] = runner.epoch


def test_the_best_score_and_the_patience_outlast_a_resume(run, watch, tmp_path):
    seen = []

    def kill(runner):
        seen.append((runner.label, runner.iter))
        if runner.label == "Stage 2" or runner.iter in (2, 3):
            raise Killed

    hooks = [{"type": "BestWeightsHook", "score": "forecast/mse", "patience": 2}, {"type": "WorseEveryEpoch"}]
    watch(kill)
    for _life in range(3):
        with pytest.raises(Killed):
            run(
                {
                    "stage1.custom_hooks": hooks,
                    "train_cfg.max_epochs": 9,
                    "train_cfg.total_batch": 11,
                    "train_dataloader.batch_size": 11,
                },
                resume=True,
            )
    assert seen == [("Stage 1", 1), ("Stage 1", 2), ("Stage 1", 3), ("Stage 2", 1)]


def test_a_run_that_stopped_early_goes_on_with_more_patience_or_says_why_not(
    tiny_config, watch, tmp_path, capsys
):
    seen = []
    watch(lambda runner: seen.append(runner.iter))

    def resume(patience, epochs=6, score="forecast/mse"):
        """The epochs that are trained, of one update each."""
        hooks = [{"type": "BestWeightsHook", "score": score, "patience": patience}]
        options = {"train_cfg.max_epochs": epochs, "train_dataloader.dataset.subset": 2}
        config = stage1_config(read_config(tiny_config, {**options, "work_dir": str(tmp_path)}))
        config["model"]["network"] = {"type": "NowcastUNet", "widths": [4, 8]}
        seen.clear()
        train({**config, "custom_hooks": [*hooks, {"type": "WorseEveryEpoch"}]}, resume=True)
        return seen

    assert resume(patience=1) == [1, 2]
    assert resume(patience=3) == [3, 4]  # counted from the best epoch, the first
    best = (tmp_path / "model.pth").read_bytes()
    for change in {"patience": 2}, {"patience": 3, "epochs": 9}:
        with pytest.raises(InputError, match=r"stopped early after epoch 4, .* raise .*patience"):
            resume(**change)
    assert (tmp_path / "model.pth").read_bytes() == best
    capsys.readouterr()
    assert resume(patience=3) == []
    assert "stopped early after epoch 4, so no update is left" in capsys.readouterr().out
    assert resume(patience=3, epochs=5, score="forecast/crps") == [5]
    with pytest.raises(InputError, match=r"reached its length, .* raise train_cfg\.max_epochs"):
        resume(patience=3, epochs=5)

    watch(lambda runner: sys.exit())
    with pytest.raises(SystemExit):
        resume(patience=None, epochs=9)
    assert seen == [6]
    assert resume(patience=None, epochs=5) == []  # ended by making it shorter
    with pytest.raises(InputError, match="with 6 updates, so the change would train nothing"):
        resume(patience=None, epochs=6)


def test_compiled_and_eager_runs_share_checkpoints(run, watch, trained, monkeypatch, assert_same_weights):
    prepare = NowcastRunner.prepare_training

    def prepare_compiled(runner):
        for name in {"network", "denoiser"} & dict(runner.method.named_children()).keys():
            setattr(runner.method, name, torch.compile(getattr(runner.method, name), backend="eager"))
        prepare(runner)

    def kill(runner):
        if runner.iter == 3:
            raise Killed

    watch(kill)
    with pytest.raises(Killed):
        run()
    # The wrappers rename the weights, which is what matters here. Tracing would take a minute.
    with monkeypatch.context() as patch, torch.compiler.set_stance("force_eager"), pytest.raises(Killed):
        patch.setattr(NowcastRunner, "prepare_training", prepare_compiled)
        run(resume=True)
    assert_same_weights(run(resume=True), trained / "model.pth")


def test_a_diverged_run_stops_before_it_saves(run, tmp_path):
    with pytest.raises(InputError, match=r"not finite at update \d"):
        run({"optim_wrapper.optimizer.lr": 1e20})
    assert list(tmp_path.glob("*.pth")) == []


def test_a_run_that_diverged_resumes_with_a_lower_rate(run, watch, weights):
    def diverge(runner):
        if runner.iter == 3 and runner.param_schedulers[0].base_values[0] == 0.01:
            runner.method.network.out.bias.data.fill_(math.inf)

    watch(diverge)
    with pytest.raises(InputError, match="not finite at update 4"):
        run({"optim_wrapper.optimizer.lr": 0.01})
    result = run({"optim_wrapper.optimizer.lr": 0.001}, resume=True)
    assert all(weight.isfinite().all() for weight in weights(result).values())


def test_without_validation_the_average_is_kept(run, watch, tmp_path, weights):
    averages = []
    watch(
        lambda runner: averages.extend(hook.average[-1] for hook in runner.hooks if hasattr(hook, "average"))
    )
    kept = weights(run(dict.fromkeys(["val_dataloader", "val_cfg", "val_evaluator"])))[
        "denoiser.from_tokens.bias"
    ]
    last = torch.load(tmp_path / "last.pth")["training"]["weights"]["denoiser.from_tokens.bias"]
    assert torch.equal(kept, averages[-1])
    assert not torch.equal(kept, last)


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
