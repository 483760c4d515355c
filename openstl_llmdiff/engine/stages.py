"""The config of each stage, and whether a config describes the run that a checkpoint is from."""

from pathlib import Path
from typing import Any

from openstl_llmdiff.core.errors import CheckpointError
from openstl_llmdiff.core.settings import Difference, Settings, first_difference
from openstl_llmdiff.engine.config import TRAINING_KEYS, merged
from openstl_llmdiff.methods.llmdiff.method import stage1_settings

# These never make another run.
_MACHINE = ("attention", "sampling", "batch_size", "num_workers", "persistent_workers", "pin_memory")
# With --resume, the data and the LLaMA layer may have moved to another machine...
_MOVED = (*_MACHINE, "root", "source", "precision")
# ...and the stage in progress may go on under these changes.
_ADJUSTED = (*_MOVED, "max_epochs", "max_iters", "val_interval", "lr", "score", "patience")


def supplied_stage1(config: Settings) -> str | None:
    return (config.get("stage1") or {}).get("load_from")


def stage1_config(config: Settings) -> dict[str, Any]:
    """The config of stage 1 as a run of its own."""
    changes = {key: value for key, value in (config.get("stage1") or {}).items() if key != "load_from"}
    shared = {key: value for key, value in config.items() if key != "stage1"}
    return {**merged(shared, changes), "model": stage1_settings(config["model"])}


def _difference(config: Settings, stored: Settings, free: tuple[str, ...]) -> Difference | None:
    ours, theirs = (
        {key: run.get(key) for key in ("model", *TRAINING_KEYS)} | {"stage1.load_from": supplied_stage1(run)}
        for run in (config, stored)
    )
    return first_difference(ours, theirs, free)


def adjustment(config: Settings, stored: Settings) -> Difference | None:
    """The first change with which a run is resumed, apart from where and on what it runs."""
    return _difference(config, stored, _MOVED)


def require_same_run(config: Settings, stored: Settings, path: Path, resumed: bool, resumable: bool) -> None:
    """Refuse `path`, whose config is `stored`, unless it is of this run or this run is `resumed` from it."""
    if difference := _difference(config, stored, _ADJUSTED):
        raise CheckpointError(f"{path} is from another run: {difference}; give another --work-dir.")
    if "stage1" in config["model"] and not supplied_stage1(config):
        require_same_stage1(config, stage1_config(stored), path, resumed=True)
    if not resumed and (difference := _difference(config, stored, _MACHINE)):
        advice = "continue it with --resume, or " * resumable
        raise CheckpointError(f"{path} is from another run: {difference}; {advice}give another --work-dir.")


def require_same_stage1(config: Settings, stored: Settings, path: Path, resumed: bool) -> None:
    """A finished stage 1 is not trained again, so the config must ask for the one that is there."""
    if difference := _difference(stage1_config(config), stored, _MOVED if resumed else _MACHINE):
        keep = f"keep it with --cfg-options stage1.{difference.key}={difference.theirs}, or "
        advice = "" if difference.key.startswith("model") else keep
        raise CheckpointError(
            f"{path} has another finished stage 1: {difference}; {advice}give another --work-dir."
        )
