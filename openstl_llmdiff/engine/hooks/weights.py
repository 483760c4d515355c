"""Hooks that decide which weights a run keeps. Those with state put it into checkpoints."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmengine.hooks import Hook
from mmengine.runner import Runner
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

from openstl_llmdiff.checkpoints.loading import load_stage1
from openstl_llmdiff.checkpoints.state import set_weights, weights_of
from openstl_llmdiff.core.checks import require_choice, require_count, require_share
from openstl_llmdiff.core.errors import ConfigError
from openstl_llmdiff.engine.loop import method_of
from openstl_llmdiff.evaluation import find_spec

# Early on, the average spans the last tenth of the updates, so that it serves short runs too.
_AVERAGE_WARMUP = 10


class WeightAverageHook(Hook):
    """An exponential moving average of the trained weights, which is validated and kept in their place.

    Args:
        decay: The share of the average that outlasts an update.
    """

    priority = "HIGH"

    def __init__(self, decay: float = 0.999) -> None:
        require_share("WeightAverageHook's decay", decay)
        self.decay = decay
        self.weights: list[Tensor] = []
        self.average: list[Tensor] = []

    def before_train(self, runner: Runner) -> None:
        """Start from the resumed average, or else from the weights."""
        self.weights = [weight.detach() for weight in runner.model.parameters() if weight.requires_grad]
        start = zip(self.average or self.weights, self.weights, strict=True)
        self.average = [average.to(weight, copy=True) for average, weight in start]

    def after_train_iter(self, runner: Runner, *_: Any, **__: Any) -> None:
        """Move the average towards the weights."""
        decay = min(self.decay, runner.iter / (runner.iter + _AVERAGE_WARMUP))
        update_average = get_ema_multi_avg_fn(decay)
        update_average(self.average, self.weights, runner.iter)

    def before_val(self, runner: Runner) -> None:
        """Put the average into the model."""
        self._swap()

    def after_val(self, runner: Runner) -> None:
        """Put the weights back."""
        self._swap()

    def after_train(self, runner: Runner) -> None:
        """Leave the average in the model."""
        for weight, average in zip(self.weights, self.average, strict=True):
            weight.copy_(average)

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        """Store the average."""
        checkpoint["average"] = self.average

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        """Take up the stored average."""
        self.average = checkpoint.get("average", [])

    def _swap(self) -> None:
        for index, weight in enumerate(self.weights):
            average, self.average[index] = self.average[index], weight.clone()
            weight.copy_(average)


class BestWeightsHook(Hook):
    """Keeps the weights with the best validation score, and ends a stage that no longer improves.

    Args:
        score: A field and a score, such as "forecast/mse".
        patience: The epochs without a gain after which training stops. With None it never does.
        rule: Whether "less" or "greater" is better, for a score without a `ScoreSpec` that says so.

    Attributes:
        best: The score of the kept weights, or None.
        start: The score of the weights that fine-tuning started from, or None.

    Raises:
        ConfigError: It is not known which way the score improves.
    """

    def __init__(self, score: str, patience: int | None = None, rule: str | None = None) -> None:
        if patience is not None:
            require_count("BestWeightsHook's patience", patience)
        self.score = score
        self.patience = patience
        self.lower_is_better = _lower_is_better(score, rule)
        self.best: float | None = None
        self.start: float | None = None
        self.best_epoch = 0
        self.weights: dict[str, Tensor] = {}

    def pick_score(self, scores: Mapping[str, float]) -> float:
        """This hook's score among a validation's. Raises `ConfigError` if it is not there."""
        if self.score not in scores:
            raise ConfigError(f"BestWeightsHook's score is {self.score!r}: choose from {', '.join(scores)}.")
        return float(scores[self.score])

    def keep_start(self, runner: Runner, scores: Mapping[str, float]) -> None:
        """Keep the weights that the model has before training, with these `scores`, until they are beaten."""
        self.start = self.pick_score(scores)
        self._keep_if_best(runner, self.start)
        runner.logger.info(f"The starting weights have {self.score} {self.start:.5f}.")

    def after_val_epoch(self, runner: Runner, metrics: dict[str, float]) -> None:
        """Keep the weights if they are the best so far, or stop training if the patience is used up."""
        if self._keep_if_best(runner, self.pick_score(metrics)):
            return
        if self.patience is not None and runner.epoch - self.best_epoch >= self.patience:
            runner.logger.info(f"Stopping early: {self.score} has not improved for {self.patience} epochs.")
            runner.train_loop.stop_training = True

    def after_train(self, runner: Runner) -> None:
        """Leave the best weights in the model."""
        if self.best is None:
            return
        set_weights(method_of(runner), self.weights)
        if self.best == self.start:
            runner.logger.info(f"Keeping the starting weights, as training did not improve {self.score}.")
        else:
            runner.logger.info(f"Keeping the weights with {self.score} {self.best:.5f}.")

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        """Store the best weights and their score."""
        checkpoint["best"] = {
            "name": self.score,
            "score": self.best,
            "start": self.start,
            "epoch": self.best_epoch,
            "weights": self.weights,
        }

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        """Take up the stored best weights, unless another score chose them."""
        stored = checkpoint.get("best", {})
        if stored.get("name") == self.score and stored["weights"]:
            self.best, self.start = stored["score"], stored.get("start")
            self.best_epoch, self.weights = stored["epoch"], stored["weights"]

    def _keep_if_best(self, runner: Runner, score: float) -> bool:
        if not math.isfinite(score):
            return False
        if self.best is not None and (score >= self.best if self.lower_is_better else score <= self.best):
            return False
        self.best, self.best_epoch = score, runner.epoch
        weights = weights_of(method_of(runner))
        self.weights = {name: weight.to("cpu", copy=True) for name, weight in weights.items()}
        return True


def _lower_is_better(score: str, rule: str | None) -> bool:
    if not isinstance(score, str) or "/" not in score:
        raise ConfigError(
            f"BestWeightsHook needs a field and a score, such as 'forecast/mse', not {score!r}."
        )
    if rule is not None:
        require_choice("BestWeightsHook's rule", rule, ("less", "greater"))
        return rule == "less"
    if score.endswith("/loss"):
        return True
    spec = find_spec(score)
    if spec is None:
        raise ConfigError(
            f"BestWeightsHook does not know which way {score} improves: "
            "check its name, or give the hook rule='less' or rule='greater'."
        )
    if spec.lower_is_better is None:
        raise ConfigError(
            f"Neither a lower nor a higher {score} is better, so BestWeightsHook cannot choose by it: "
            "take another score, such as forecast/crps."
        )
    return spec.lower_is_better


class LoadStage1Hook(Hook):
    """Gives a two-stage model its trained first stage, for runs on mmengine's own Runner.

    Args:
        checkpoint: A `stage1.pth`, a `model.pth`, or a state dict of the reference Earthformer.
    """

    def __init__(self, checkpoint: str) -> None:
        self.checkpoint = Path(checkpoint).expanduser()

    def before_run(self, runner: Runner) -> None:
        """Load the first stage."""
        load_stage1(method_of(runner).stage1, self.checkpoint)
