"""What training does with each state of a work directory. Nothing here reads a file or builds a model."""

from pathlib import Path

import pytest
from mmengine.config import Config

from openstl_llmdiff.checkpoints.paths import without_paths
from openstl_llmdiff.core.errors import InputError
from openstl_llmdiff.engine.plan import Disk, Progress, Saved, plan

ONE_STAGE = {
    "work_dir": "run",
    "model": {"type": "DeterministicNowcast", "network": {"type": "Net", "source": -1}, "precision": "auto"},
    "train_dataloader": {"batch_size": 2, "dataset": {"type": "Storms", "root": "/data/storms"}},
    "train_cfg": {"total_batch": 4, "max_epochs": 5, "max_iters": None},  # 3 updates an epoch
    "optim_wrapper": {"optimizer": {"lr": 0.01}},
    "custom_hooks": [
        {"type": "MyHook", "patience": 1},
        {"type": "BestWeightsHook", "score": "forecast/mse", "patience": 2},
    ],
}
TWO_STAGES = {
    **ONE_STAGE,
    "model": {
        "type": "LLMDiff",
        "stage1": ONE_STAGE["model"],
        "denoiser": {"type": "CuboidDenoiser", "llama": {"source": "hub/llama"}},
    },
}
MIDWAY = Progress(updates=4, samples=11)
AT_LENGTH = Progress(updates=15, samples=11, ended=True)
STOPPED = Progress(updates=9, samples=11, stopped=True, ended=True, best_epochs={"forecast/mse": 1})
TUNED = {"load_from": "/base/model.pth"}


def changed(config, changes):
    config = Config(config)
    config.merge_from_dict(changes)
    return config.to_dict()


def data(fingerprint="a", samples=11, val="b"):
    train = {"name": "storms", "samples": samples, "fingerprint": fingerprint}
    return {"train": train, "val": {**train, "fingerprint": val}}


def decide(config, files="", change=None, resume=True, progress=MIDWAY, was=None, now=None, hashes=None):
    """The actions for `config` with `change`, in a folder where `config` with `was` has left `files`.

    Among `files`, "last1" is stage 1's progress, and "last" the final stage's.
    """
    everywhere = dict.fromkeys(["Training", "Stage 1", "Stage 2"], data())
    original = {"load_from": "1" * 64, "stage1.load_from": "2" * 64}
    steps = plan(changed(config, was or {}), Disk(everywhere, original), resume=False)
    first, final = (without_paths(step.stage.config) for step in (steps[0], steps[-1]))
    saved = {
        "last1": ("last", Saved(Path("run/last.pth"), first, data(), progress)),
        "last": ("last", Saved(Path("run/last.pth"), final, data(), progress)),
        "stage1": ("stage1", Saved(Path("run/stage1.pth"), first, data())),
        "model": ("model", Saved(Path("run/model.pth"), final, data())),
    }
    records = dict.fromkeys(everywhere, now or data())
    disk = Disk(records, original if hashes is None else hashes, **dict(map(saved.get, files.split())))
    steps = plan(changed(config, {**(was or {}), **(change or {})}), disk, resume)
    return " ".join("END" if step.ending else step.action.name for step in steps)


def case(config, files, expected, **options):
    name = f"{config['model']['type']}-{files or 'empty'}-{options}"
    return pytest.param(config, files, options, expected, id=name[:90])


@pytest.mark.parametrize(
    ("config", "files", "options", "expected"),
    [
        case(ONE_STAGE, "", "START", resume=False),
        case(ONE_STAGE, "", "START"),
        case(ONE_STAGE, "last", "RESUME"),
        case(ONE_STAGE, "last", "END", progress=AT_LENGTH),
        case(ONE_STAGE, "last model", "SKIP", resume=False),
        case(ONE_STAGE, "model", "SKIP"),
        case(TWO_STAGES, "", "START START"),
        case(TWO_STAGES, "last1", "RESUME START"),
        case(TWO_STAGES, "last1 stage1", "SKIP START", resume=False),
        case(TWO_STAGES, "last stage1", "SKIP RESUME"),
        case(TWO_STAGES, "last", "SKIP RESUME"),
        case(TWO_STAGES, "last1 stage1 model", "SKIP SKIP"),
        case(TWO_STAGES, "", "SKIP START", change={"stage1.load_from": "first.pth"}),
        # On another machine
        case(ONE_STAGE, "last", "RESUME", change={"train_dataloader.dataset.root": "/moved"}),
        case(ONE_STAGE, "last", "RESUME", change={"model.precision": "bf16", "model.attention": "torch"}),
        case(ONE_STAGE, "model", "SKIP", change={"train_dataloader.batch_size": 1}, resume=False),
        case(ONE_STAGE, "last", "RESUME", change={"default_hooks.logger.interval": 5}),
        case(TWO_STAGES, "last stage1", "SKIP RESUME", change={"model.denoiser.llama.source": "/llama"}),
        # Adjusted
        case(ONE_STAGE, "last", "RESUME", change={"optim_wrapper.optimizer.lr": 0.001}),
        case(ONE_STAGE, "last", "END", change={"train_cfg.max_epochs": 1}),
        case(ONE_STAGE, "last model", "RESUME", change={"train_cfg.max_epochs": 6}, progress=AT_LENGTH),
        case(ONE_STAGE, "last model", "END", progress=STOPPED),
        case(ONE_STAGE, "last model", "RESUME", change={"custom_hooks.1.patience": 3}, progress=STOPPED),
        case(ONE_STAGE, "last model", "RESUME", change={"custom_hooks.1.patience": None}, progress=STOPPED),
        case(ONE_STAGE, "last", "RESUME", change={"custom_hooks.1.score": "forecast/crps"}, progress=STOPPED),
        case(
            TWO_STAGES,
            "last stage1 model",
            "SKIP RESUME",
            change={"train_cfg.max_epochs": 6, "stage1.train_cfg.max_epochs": 5},
            progress=AT_LENGTH,
        ),
        # The starting weights may move, and once the last stage has saved, go or be replaced.
        case(TWO_STAGES, "last1", "RESUME START", was=TUNED, change={"load_from": "moved.pth"}),
        case(TWO_STAGES, "last stage1", "SKIP RESUME", was=TUNED, hashes={}),
        case(ONE_STAGE, "last", "RESUME", was=TUNED, hashes={"load_from": "3" * 64}),
    ],
)
def test_each_stage_is_started_resumed_or_skipped(config, files, options, expected):
    assert decide(config, files, **options) == expected


@pytest.mark.parametrize(
    ("config", "files", "options", "expected"),
    [
        case(ONE_STAGE, "last", "unfinished run: continue it with --resume", resume=False),
        case(TWO_STAGES, "last1", "unfinished run: continue it with --resume", resume=False),
        case(ONE_STAGE, "last", "holds weights alone", progress=None),
        case(ONE_STAGE, "last", "its randomness is None", change={"randomness.seed": 1}),
        case(ONE_STAGE, "last", "its default_hooks.ema is None", change={"default_hooks.ema.type": "EMA"}),
        case(ONE_STAGE, "model", "is 5, .*; give another", change={"train_cfg.max_epochs": 6}),
        case(ONE_STAGE, "last model", "with --resume, or", change={"train_cfg.max_epochs": 6}, resume=False),
        case(TWO_STAGES, "last", r"stage1\.train_cfg\.max_epochs=5, or", change={"train_cfg.max_epochs": 6}),
        case(TWO_STAGES, "last1 stage1", "another finished stage 1", change={"train_cfg.max_epochs": 6}),
        # A setting is not exempt because an exempt one has the same last name.
        case(ONE_STAGE, "last", r"its model\.network\.source is -1", change={"model.network.source": 0}),
        *(
            case(ONE_STAGE, "last", f"its {key} is", change={key: 7})
            for key in (
                *(f"model.network.{name}" for name in ("root", "sampling", "attention", "precision", "lr")),
                *(f"train_dataloader.dataset.{name}" for name in ("source", "sampling", "batch_size")),
                "custom_hooks.0.patience",
            )
        ),
        # Other data
        case(ONE_STAGE, "last", "other data: the train split", now=data(fingerprint="c")),
        case(ONE_STAGE, "last", "other data: the val split", now=data(val="c")),
        case(ONE_STAGE, "last", "trained on 11 samples, and the data now have 12", now=data(samples=12)),
        case(ONE_STAGE, "model", "other data", now=data(fingerprint="c"), resume=False),
        case(
            TWO_STAGES, "last1 stage1", r"stage1\.pth is from a run on other data", now=data(fingerprint="c")
        ),
        # A change that comes too late
        case(ONE_STAGE, "last", "raise train_cfg", change={"custom_hooks.1.patience": 9}, progress=AT_LENGTH),
        case(ONE_STAGE, "last", "epoch 3, .* patience", change={"train_cfg.max_epochs": 9}, progress=STOPPED),
        case(ONE_STAGE, "last", "train nothing", change={"custom_hooks.1.patience": 1}, progress=STOPPED),
        # Starting weights
        case(ONE_STAGE, "", "does not exist", change=TUNED, hashes={}),
        case(TWO_STAGES, "last1", "does not exist", was=TUNED, hashes={}),
        case(TWO_STAGES, "last1", "load_from is another file", was=TUNED, hashes={"load_from": "3" * 64}),
        case(
            ONE_STAGE, "last", "another file", was=TUNED, change={"load_from": "b"}, hashes={"load_from": "3"}
        ),
        case(
            ONE_STAGE,
            "last",
            r"from model\.pth \(sha256 1+\).* not set",
            was=TUNED,
            change={"load_from": None},
        ),
        case(ONE_STAGE, "model", "started from random weights", change=TUNED),
        case(TWO_STAGES, "last stage1", "stage1.load_from is another", change={"stage1.load_from": "a.pth"}),
        case(TWO_STAGES, "last1", "which stage 2 would overwrite", change={"stage1.load_from": "a.pth"}),
        case(ONE_STAGE, "", "only one stage", change={"stage1.load_from": "a.pth"}),
        case(ONE_STAGE, "last model", r"model\.pth is from another run: its model\.type", change=TWO_STAGES),
    ],
)
def test_what_would_mix_two_runs_is_refused(config, files, options, expected):
    with pytest.raises(InputError, match=expected):
        decide(config, files, **options)


def test_a_stage_without_weights_is_saved_as_it_is():
    steps = plan(TWO_STAGES, Disk({"Stage 2": data()}), resume=False)
    assert [step.action.name for step in steps] == ["SAVE_UNTRAINED", "START"]
    with pytest.raises(InputError, match="no weights to fine-tune"):
        plan({**ONE_STAGE, **TUNED}, Disk({}, {"load_from": "1"}), resume=False)
