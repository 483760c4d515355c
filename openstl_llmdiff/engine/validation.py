"""Scoring validation batches outside mmengine's loop, and the metric for methods that score themselves."""

from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

from mmengine.evaluator import BaseMetric, Evaluator

from openstl_llmdiff.core.errors import ConfigError
from openstl_llmdiff.methods.base import BaseMethod


class LossMetric(BaseMetric):
    """`forecast/loss`: the mean of the scalar `loss` that a method's `val_step` gives for each sample."""

    default_prefix = "forecast"

    def process(self, data_batch: Any, data_samples: Sequence[dict[str, Any]]) -> None:
        """Keep each sample's loss."""
        if "loss" not in data_samples[0]:
            raise ConfigError("LossMetric needs a method that gives a loss for each sample: use MSEMetric.")
        self.results += [float(sample["loss"]) for sample in data_samples]

    def compute_metrics(self, results: list[float]) -> dict[str, float]:
        """The mean over the samples of all ranks."""
        return {"loss": fmean(results)}


def score_batches(
    method: BaseMethod, evaluator: Evaluator, batches: Iterable[Any], samples: int
) -> dict[str, float]:
    """Validate without calling any hook. Every rank must take part.

    Args:
        method: What is scored.
        evaluator: Its metrics are left empty for the next validation.
        batches: This rank's batches.
        samples: The number of samples in the batches of all ranks.

    Returns:
        The scores, by names such as "forecast/mse".

    Raises:
        ConfigError: Two metrics give a score of the same name.
    """
    with method.evaluating():
        for batch in batches:
            evaluator.process(data_samples=method.val_step(batch), data_batch=batch)
    scores: dict[str, float] = {}
    givers: dict[str, str] = {}
    for metric in evaluator.metrics:
        for name, value in metric.evaluate(samples).items():
            if name in scores:
                raise ConfigError(
                    f"{givers[name]} and {type(metric).__name__} both give the score {name}: "
                    "leave one out of the config's evaluator, or give it another field."
                )
            scores[name], givers[name] = value, type(metric).__name__
    return scores
