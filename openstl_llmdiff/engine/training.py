"""Trains a config's stages in turn, in one work directory."""

from contextlib import closing
from pathlib import Path

import torch
from mmengine.dist import barrier, is_main_process
from mmengine.logging import print_log

from openstl_llmdiff.checkpoints.format import read_checkpoint, write_checkpoint
from openstl_llmdiff.checkpoints.loading import build_method, load_stage1, weightless_method
from openstl_llmdiff.checkpoints.state import weights_of
from openstl_llmdiff.core.checks import require_count
from openstl_llmdiff.core.errors import CheckpointError, ConfigError
from openstl_llmdiff.core.seeds import derive_seed
from openstl_llmdiff.core.settings import Settings, build, section
from openstl_llmdiff.engine.config import TRAINING_KEYS
from openstl_llmdiff.engine.fine_tuning import load_source, source_of, with_source_hash
from openstl_llmdiff.engine.pictures import PictureHook
from openstl_llmdiff.engine.runner import NowcastRunner
from openstl_llmdiff.engine.saving import ProgressCheckpointHook
from openstl_llmdiff.engine.signals import StopRequest
from openstl_llmdiff.engine.stages import (
    require_same_run,
    require_same_stage1,
    stage1_config,
    supplied_stage1,
)
from openstl_llmdiff.engine.work_dir import WorkDir
from openstl_llmdiff.registry import DATASETS


def train(config: Settings, resume: bool = False) -> Path:
    """Train every stage that is not finished or supplied, and return the path of the trained model."""
    run = WorkDir(Path(config["work_dir"]))
    run.protect(source_of(config))
    with run.locked():
        _train_stages(config, run, resume)
    return run.model


def _train_stages(config: Settings, run: WorkDir, resume: bool) -> None:
    two_stages = "stage1" in config["model"]
    progress = run.read_progress()
    in_stage1 = bool(two_stages and progress and "stage1" not in progress["config"]["model"])
    stored = progress["config"] if progress else run.finished_config()
    begun = run.model.exists() or bool(progress and not in_stage1)
    config = with_source_hash(config, stored, needed=not begun)

    if run.model.exists():
        # Checked even when resuming: a one-stage run's last.pth passes for a two-stage run's first stage.
        finished, goes_on = read_checkpoint(run.model)["config"], resume and bool(progress)
        require_same_run(config, finished, run.model, resumed=goes_on, resumable=bool(progress))
        if not goes_on:
            print_log(f"{run.model} is finished, so there is nothing to train.", "current")
            return
    if supplied_stage1(config) and not two_stages:
        raise ConfigError("stage1.load_from is set, but the model has only one stage.")
    if in_stage1 and run.stage1.exists():
        progress = None
    if progress and in_stage1 and supplied_stage1(config):
        raise CheckpointError(
            f"{run.progress} is an unfinished stage 1, which stage 2 would overwrite: "
            "leave out stage1.load_from to continue it, or give another --work-dir."
        )
    if progress and not resume:
        raise CheckpointError(
            f"{run.path} holds an unfinished run: continue it with --resume, or give another --work-dir."
        )
    if progress:
        current = stage1_config(config) if in_stage1 else config
        require_same_run(current, progress["config"], run.progress, resumed=True, resumable=True)
    if source_of(config) and weightless_method(config["model"]) is not None:
        raise ConfigError("load_from is set, but the method has no weights to fine-tune: leave it out.")
    if _saved_untrained(config, run.model):
        return

    with section("train_dataloader"):  # absent data is named before gigabytes of LLaMA are downloaded
        build(DATASETS, config["train_dataloader"]["dataset"], "train_dataloader.dataset")
    # Built first, so that a fault in stage 2 or in its LLaMA source shows before stage 1 has run for days.
    final = _runner(config, "Stage 2" if two_stages else "Training")
    if progress and not in_stage1:
        final.restore_progress(progress, run.progress)
    else:
        if source := source_of(config):
            final.partial_training |= load_source(final.method, config["model"], source)
            final.logger.info(f"Fine-tuning {source}, with a fresh optimiser.")
        if two_stages:
            first = _finished_stage1(config, run, progress, resume)
            final.partial_training |= load_stage1(
                final.method.stage1, first, stage1_config(config)["model"], any_scale=bool(source)
            )
            final.logger.info(f"Stage 2: stage 1 is taken from {first}.")
    _finish(final, run, run.model)


def _finished_stage1(config: Settings, run: WorkDir, progress: Settings | None, resume: bool) -> Path:
    """The file with stage 1, which is trained now unless it is supplied or finished."""
    first = stage1_config(config)
    if supplied := supplied_stage1(config):
        return Path(str(supplied)).expanduser()
    if run.stage1.exists():
        require_same_stage1(config, read_checkpoint(run.stage1)["config"], run.stage1, resume)
    elif not _saved_untrained(first, run.stage1):
        runner = _runner(first, "Stage 1")
        if progress:
            runner.restore_progress(progress, run.progress)
        elif source := source_of(config):
            runner.partial_training |= load_stage1(runner.method, source, first["model"], any_scale=True)
        _finish(runner, run, run.stage1)
    return run.stage1


def _saved_untrained(config: Settings, result: Path) -> bool:
    """Save the config's method as it is, if it has nothing to learn."""
    model = weightless_method(config["model"])
    if model is None:
        return False
    barrier()  # every rank has seen that the file is not there
    if is_main_process():
        write_checkpoint(result, model, config, weights_of(model))
    barrier()
    print_log(f"{config['model']['type']} has no weights to train, and is saved as {result}.", "current")
    return True


def _runner(config: Settings, label: str) -> NowcastRunner:
    sections = {key: config[key] for key in TRAINING_KEYS if config.get(key) is not None}
    seed = sections.setdefault("randomness", {"seed": 0}).get("seed")
    require_count("randomness.seed", seed, least=0)
    torch.manual_seed(derive_seed(seed, "weights"))
    runner = NowcastRunner(build_method(config["model"]), config, sections, label)
    runner.register_hook(PictureHook())
    runner.prepare_training()
    return runner


def _finish(runner: NowcastRunner, run: WorkDir, result: Path) -> None:
    with StopRequest() as stop, closing(runner.visualizer):
        minutes = runner.config.get("checkpoint_minutes", 15)
        runner.register_hook(ProgressCheckpointHook(run.progress, stop, minutes))
        runner.train()
        runner.save_model(result)
        runner.logger.info(f"{runner.label}: finished, and saved as {result}.")
        barrier()
