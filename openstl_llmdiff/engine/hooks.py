"""Hooks that decide which weights a run keeps. Those with state put it into checkpoints."""

import math
from pathlib import Path
from typing import Any

import torch
from mmengine.hooks import Hook
from mmengine.runner import Runner
from torch import Tensor

from openstl_llmdiff.checkpoints.loading import load_stage1
from openstl_llmdiff.checkpoints.state import set_weights, weights_of
from openstl_llmdiff.core.checks import require_count, require_share
from openstl_llmdiff.core.errors import ConfigError
from openstl_llmdiff.engine.loop import unwrapped


def _trained(runner: Runner) -> list[Tensor]:
    return [weight.detach() for weight in runner.model.parameters() if weight.requires_grad]


class WeightAverageHook(Hook):
    """An exponential moving average of the trained weights, which is validated and kept in their place."""

    priority = "HIGH"

    def __init__(self, decay: float = 0.999) -> None:
        require_share("WeightAverageHook's decay", decay)
        self.decay = decay
        self.weights: list[Tensor] = []
        self.average: list[Tensor] = []

    def before_train(self, runner: Runner) -> None:
        self.weights = _trained(runner)
        start = self.average or self.weights
        self.average = [ours.to(weight, copy=True) for ours, weight in zip(start, self.weights, strict=True)]

    def after_train_iter(self, runner: Runner, *_: Any, **__: Any) -> None:
        # Early on, the average spans the last tenth of the updates, so that it serves short runs too.
        decay = min(self.decay, runner.iter / (runner.iter + 10))
        torch._foreach_lerp_(self.average, self.weights, 1 - decay)

    def before_val(self, runner: Runner) -> None:
        self._swap()

    def after_val(self, runner: Runner) -> None:
        self._swap()

    def after_train(self, runner: Runner) -> None:
        torch._foreach_copy_(self.weights, self.average)

    def _swap(self) -> None:
        for index, weight in enumerate(self.weights):
            average, self.average[index] = self.average[index], weight.clone()
            weight.copy_(average)

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        checkpoint["average"] = self.average

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        self.average = checkpoint.get("average", [])


class BestWeightsHook(Hook):
    """Keeps the weights with the lowest validation `score`, and stops `patience` epochs after them."""

    def __init__(self, score: str, patience: int | None = None) -> None:
        if patience is not None:
            require_count("BestWeightsHook's patience", patience)
        if "csi" in score or "/" not in score:
            raise ConfigError(
                f"BestWeightsHook needs a score to lower, such as 'forecast/mse', not {score!r}."
            )
        self.score = score
        self.patience = patience
        self.best = {"score": math.inf, "epoch": 0}
        self.weights: dict[str, Tensor] = {}

    def after_val_epoch(self, runner: Runner, metrics: dict[str, float]) -> None:
        if self.score not in metrics:
            raise ConfigError(f"BestWeightsHook's score is {self.score!r}: choose from {', '.join(metrics)}.")
        if metrics[self.score] < self.best["score"]:
            self.best = {"score": metrics[self.score], "epoch": runner.epoch}
            self.weights = {name: w.to("cpu", copy=True) for name, w in weights_of(unwrapped(runner)).items()}
        elif self._out_of_patience(runner):
            runner.logger.info(f"Stopping early: {self.score} has not improved for {self.patience} epochs.")
            runner.train_loop.stop_training = True

    def _out_of_patience(self, runner: Runner) -> bool:
        return self.patience is not None and runner.epoch - self.best["epoch"] >= self.patience

    def after_train(self, runner: Runner) -> None:
        if self.weights:
            set_weights(unwrapped(runner), self.weights)
            runner.logger.info(f"Keeping the weights with {self.score} {self.best['score']:.5f}.")

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        checkpoint["best"] = {**self.best, "name": self.score, "weights": self.weights}

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        if (best := checkpoint.get("best", {})).get("name") == self.score:
            self.best, self.weights = {"score": best["score"], "epoch": best["epoch"]}, best["weights"]
            if checkpoint.get("stopped") and self._out_of_patience(runner):
                runner.train_loop.stop_training = True


class LoadStage1Hook(Hook):
    """Gives a two-stage model its trained first stage, for runs on mmengine's own Runner."""

    def __init__(self, checkpoint: str) -> None:
        self.checkpoint = Path(checkpoint).expanduser()

    def before_run(self, runner: Runner) -> None:
        load_stage1(unwrapped(runner).stage1, self.checkpoint)
