"""Giving a stage the weights that it starts from, and the learning rate that suits them."""

from pathlib import Path

from openstl_llmdiff.checkpoints.loading import load_stage1
from openstl_llmdiff.checkpoints.model_settings import require_same_model
from openstl_llmdiff.checkpoints.state import load_weights
from openstl_llmdiff.core.settings import Settings
from openstl_llmdiff.engine.config import Stage, source_of, stages_of
from openstl_llmdiff.engine.stage_runner import StageRunner

FINE_TUNING_SHARE = 0.1
"""Of the rate that weights were trained at, which would undo the end of their schedule in a few updates."""


def is_fine_tuning(config: Settings) -> bool:
    """Whether a run starts from `load_from`, and must not end worse than that."""
    return bool(source_of(config, "load_from") and config.get("fine_tune", True))


def trained_rate(stage: Stage, source: Settings) -> float | None:
    """The learning rate that the config `source` gives to `stage`, or else the stage's own."""
    same_stage = [theirs.config for theirs in stages_of(source) if theirs.label == stage.label]
    for config in *same_stage, stage.config:
        rate = (config.get("optim_wrapper") or {}).get("optimizer", {}).get("lr")
        if isinstance(rate, int | float):
            return rate
    return None


def fine_tuning_rate(stage: Stage, source: Settings) -> float | None:
    """The highest learning rate for `stage`, if it starts from a checkpoint whose config is `source`."""
    rate = trained_rate(stage, source)
    return None if rate is None else FINE_TUNING_SHARE * rate


def load_whole_model(runner: StageRunner, checkpoint: Settings, path: Path) -> None:
    """Start from a checkpoint of the runner's model, which may have been trained at another scale."""
    require_same_model(runner.config["model"], checkpoint, path, any_scale=True)
    load_weights(runner.method, checkpoint, path)
    runner.history.inherit(checkpoint)
    runner.logger.info(f"{runner.label}: starting from {path}, with a fresh optimiser.")


def load_first_stage(runner: StageRunner, path: Path) -> None:
    """Give the runner of either stage the first stage in a checkpoint, or in a reference state dict."""
    settings = stages_of(runner.config)[0].config["model"]
    first_stage = getattr(runner.method, "stage1", runner.method)
    any_scale = bool(source_of(runner.config, "load_from"))
    if checkpoint := load_stage1(first_stage, path, settings, any_scale):
        runner.history.inherit(checkpoint)
    runner.logger.info(f"{runner.label}: stage 1 is taken from {path}.")
