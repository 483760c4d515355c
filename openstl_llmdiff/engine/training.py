"""Trains a config's stages in turn, in one work directory.

The directory holds `last.pth` (the progress of the latest stage), `stage1.pth` once the first of two stages
is finished, and `model.pth` once the last is.
"""

from pathlib import Path
from typing import Any

import torch
from mmengine.dist import barrier
from mmengine.logging import print_log

from openstl_llmdiff.engine.checkpoint import read_checkpoint
from openstl_llmdiff.engine.config import TRAINING_KEYS, first_difference, merged
from openstl_llmdiff.engine.loading import build_method, load_stage1, stage1_settings
from openstl_llmdiff.engine.runner import NowcastRunner, ProgressCheckpointHook
from openstl_llmdiff.errors import CheckpointError, ConfigError
from openstl_llmdiff.seeds import derive_seed
from openstl_llmdiff.settings import Settings, require_count

# Settings in which a config may differ from the run that a folder holds.
_MACHINE_KEYS = ("attention", "sampling", "batch_size", "num_workers", "persistent_workers", "pin_memory")
# Only --resume says that data and weights at other paths, and another length, still make the same run.
_RESUME_KEYS = ("root", "source", "load_from", "precision", "max_epochs", "max_iters")


def train(config: Settings, resume: bool = False) -> Path:
    """Train every stage that is not finished or supplied, and return the path of the trained model."""
    folder = Path(config["work_dir"])
    result, first_result, progress_file = folder / "model.pth", folder / "stage1.pth", folder / "last.pth"
    two_stages = "stage1" in config["model"]
    progress = read_checkpoint(progress_file) if progress_file.exists() else None
    if result.exists() and not resume:
        _require_same_run(config, read_checkpoint(result), result, resume)
        print_log(f"{result} is finished, so there is nothing to train.", "current")
        return result
    if result.exists() and progress is None:
        raise CheckpointError(f"{result} is finished, and cannot be trained further without {progress_file}.")

    first_config = _first_stage(config) if two_stages else None
    in_first = two_stages and progress is not None and "stage1" not in progress["config"]["model"]
    supplied = (config.get("stage1") or {}).get("load_from")
    if supplied and not two_stages:
        raise ConfigError("stage1.load_from is set, but the model has only one stage.")
    if in_first and first_result.exists():
        progress, in_first = None, False
    if progress is not None:
        if not resume:
            raise CheckpointError(
                f"{folder} holds an unfinished run: continue it with --resume, or give another --work-dir."
            )
        ours = first_config if first_config and in_first else config
        _require_same_run(ours, progress, progress_file, resume)

    # Built first, so that a fault in stage 2 or in its LLaMA source shows before stage 1 has run for days.
    final = _runner(config, "Stage 2" if two_stages else "Training", progress_file)
    if first_config and (progress is None or in_first):
        source = Path(supplied).expanduser() if supplied else first_result
        if not supplied and source.exists():
            _require_same_run(first_config, read_checkpoint(source), source, resume)
        if supplied or source.exists():
            final.logger.info(f"Stage 1: taken from {source}.")
        else:
            _run(_runner(first_config, "Stage 1", progress_file), progress, progress_file, source)
        load_stage1(final.method.stage1, source, first_config["model"])
        progress = None
    _run(final, progress, progress_file, result)
    return result


def _first_stage(config: Settings) -> dict[str, Any]:
    """The config of stage 1 as a run of its own."""
    changes = {key: value for key, value in (config.get("stage1") or {}).items() if key != "load_from"}
    shared = {key: value for key, value in config.items() if key != "stage1"}
    return {**merged(shared, changes), "model": stage1_settings(config["model"])}


def _require_same_run(config: Settings, checkpoint: Settings, path: Path, resume: bool) -> None:
    ours, theirs = (
        {key: settings.get(key) for key in ("model", "stage1", *TRAINING_KEYS)}
        for settings in (config, checkpoint["config"])
    )
    if difference := first_difference(ours, theirs, _MACHINE_KEYS + _RESUME_KEYS * resume):
        resumable = not resume and not first_difference(ours, theirs, _MACHINE_KEYS + _RESUME_KEYS)
        advice = "continue it with --resume, or " * resumable
        raise CheckpointError(f"{path} is from another run: {difference}; {advice}give another --work-dir.")


def _runner(config: Settings, label: str, progress_file: Path) -> NowcastRunner:
    sections = {key: config[key] for key in TRAINING_KEYS if config.get(key) is not None}
    seed = sections.setdefault("randomness", {"seed": 0}).get("seed")
    require_count("randomness.seed", seed, least=0)
    torch.manual_seed(derive_seed(seed, "weights"))
    runner = NowcastRunner(build_method(config["model"]), config, sections, label)
    runner.register_hook(ProgressCheckpointHook(progress_file))
    runner.prepare_training()
    return runner


def _run(runner: NowcastRunner, progress: Settings | None, progress_file: Path, result: Path) -> None:
    if progress is not None:
        runner.restore_progress(progress, progress_file)
    runner.train()
    runner.save_model(result)
    runner.logger.info(f"{runner.label}: finished, and saved as {result}.")
    barrier()
