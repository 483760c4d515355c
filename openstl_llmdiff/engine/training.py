"""Trains a config's stages in turn, in one work directory.

The directory holds `last.pth` (the progress of the latest stage), `stage1.pth` once the first of two stages
is finished, and `model.pth` once the last is.
"""

from pathlib import Path

import torch
from mmengine.dist import barrier
from mmengine.logging import print_log
from mmengine.registry import DATASETS

from openstl_llmdiff.checks import require_count
from openstl_llmdiff.engine.checkpoint import read_checkpoint
from openstl_llmdiff.engine.config import TRAINING_KEYS
from openstl_llmdiff.engine.loading import build_method, load_stage1
from openstl_llmdiff.engine.runner import NowcastRunner, ProgressCheckpointHook
from openstl_llmdiff.engine.stages import (
    require_same_run,
    require_same_stage1,
    stage1_config,
    supplied_stage1,
)
from openstl_llmdiff.errors import CheckpointError, ConfigError
from openstl_llmdiff.seeds import derive_seed
from openstl_llmdiff.settings import Settings, build, section


def train(config: Settings, resume: bool = False) -> Path:
    """Train every stage that is not finished or supplied, and return the path of the trained model."""
    folder = Path(config["work_dir"])
    result, first_result, progress_file = folder / "model.pth", folder / "stage1.pth", folder / "last.pth"
    progress = read_checkpoint(progress_file) if progress_file.exists() else None
    if result.exists() and not (resume and progress):
        require_same_run(
            config, read_checkpoint(result)["config"], result, resumed=False, resumable=bool(progress)
        )
        print_log(f"{result} is finished, so there is nothing to train.", "current")
        return result

    first = stage1_config(config) if "stage1" in config["model"] else None
    supplied = supplied_stage1(config)
    if supplied and not first:
        raise ConfigError("stage1.load_from is set, but the model has only one stage.")
    current = first if first and progress and "stage1" not in progress["config"]["model"] else config
    if current is first and first_result.exists():
        progress = None
    if progress and not resume:
        raise CheckpointError(
            f"{folder} holds an unfinished run: continue it with --resume, or give another --work-dir."
        )
    if progress:
        require_same_run(current, progress["config"], progress_file, resumed=True, resumable=True)

    with section("train_dataloader"):  # absent data is named before gigabytes of LLaMA are downloaded
        build(DATASETS, config["train_dataloader"]["dataset"], "train_dataloader.dataset")
    # Built first, so that a fault in stage 2 or in its LLaMA source shows before stage 1 has run for days.
    final = _runner(config, "Stage 2" if first else "Training", progress_file)
    if first and (current is first or not progress):
        source = Path(str(supplied)).expanduser() if supplied else first_result
        if not supplied and source.exists():
            require_same_stage1(config, read_checkpoint(source)["config"], source, resume)
        elif not supplied:
            _run(_runner(first, "Stage 1", progress_file), progress, progress_file, source)
        load_stage1(final.method.stage1, source, first["model"])
        final.logger.info(f"Stage 2: stage 1 is taken from {source}.")
        progress = None
    _run(final, progress, progress_file, result)
    return result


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
