"""Scores at thresholds in the units of a model's quantity, such as 10 mm/h."""

from collections.abc import Mapping, Sequence
from numbers import Real

import numpy as np
import torch
from torch import Tensor

from openstl_llmdiff.core.encoding import LAST_DRY_CODE, MISSING
from openstl_llmdiff.core.errors import ConfigError
from openstl_llmdiff.core.scale import Scale
from openstl_llmdiff.evaluation.blocks import Block
from openstl_llmdiff.evaluation.protocols import Protocol
from openstl_llmdiff.evaluation.scores.contingency import contingency_scores
from openstl_llmdiff.evaluation.specs import ScoreSpec
from openstl_llmdiff.evaluation.totals import Arrays, LeadAccumulator, ratios

# Observations below the first code are stored as dry, and none is stored above the second.
_LEAST_WET_CODE, _GREATEST_CODE = LAST_DRY_CODE + 1, MISSING - 1


def spell(threshold: float) -> str:
    """Return the shortest text that gives the value back: 10, 0.5."""
    return np.format_float_positional(threshold, trim="-")


def key_at(spec: ScoreSpec, threshold: float) -> str:
    """Return the key of a score such as `csi_at_*` at one threshold: `csi_at_10`."""
    return spec.name.replace("*", spell(threshold))


def at_thresholds(scores: Arrays, thresholds: Sequence[float]) -> Arrays:
    """Give each row of (thresholds, ...) scores a key of its own: `csi` -> `csi_at_1`, `csi_at_10`."""
    return {
        f"{name}_at_{spell(threshold)}": value
        for name, values in scores.items()
        for threshold, value in zip(thresholds, values, strict=True)
    }


def threshold_codes(thresholds: Sequence[float], scale: Scale) -> dict[float, float]:
    """Return each threshold, in rising order, with its code, which is not rounded.

    Raises:
        ConfigError: A threshold is no number, or one that codes cannot show.
    """
    if not isinstance(thresholds, list | tuple) or not thresholds:
        raise ConfigError(f"The thresholds are {thresholds!r}; give a list of numbers in {scale.units}.")
    low, high = scale.to_physical([_LEAST_WET_CODE - 0.5, _GREATEST_CODE + 0.5])
    for value in thresholds:
        if isinstance(value, bool) or not isinstance(value, Real) or not low < value < high:
            least, most = scale.to_physical([_LEAST_WET_CODE, _GREATEST_CODE])
            raise ConfigError(
                f"The threshold {value!r} is not on the model's scale; "
                f"give a number from {least:.3g} to {most:.3g} {scale.units}."
            )
    return {value: float(scale.from_physical(value)) for value in sorted(map(float, thresholds))}


class ThresholdScores(LeadAccumulator):
    """The Brier score of the members and the contingency scores of their mean.

    Args:
        protocol: The rules to score by.
        codes: From `threshold_codes`.
    """

    specs = (
        ScoreSpec("csi_at_*", "CSI at *", lower_is_better=False),
        ScoreSpec("pod_at_*", "POD at *", lower_is_better=False),
        ScoreSpec("sr_at_*", "Success ratio at *", lower_is_better=False),
        ScoreSpec("bias_at_*", "Frequency bias at *", lower_is_better=None, ideal=1),
        ScoreSpec("brier_at_*", "Brier at *", lower_is_better=True),
    )

    def __init__(self, protocol: Protocol, codes: Mapping[float, float]) -> None:
        super().__init__(protocol)
        self.codes = codes

    def measure(self, block: Block) -> dict[str, Tensor]:
        """Count the events and sum the probabilities' squared errors, as (T, thresholds)."""
        by_threshold = [self._measure_at(block, code) for code in self.codes.values()]
        totals = {name: torch.stack([sums[name] for sums in by_threshold], 1) for name in by_threshold[0]}
        return {"pixels": block.pixels[:, None], **totals}

    def scores(self, totals: Arrays) -> Arrays:
        """Return each score at each threshold."""
        scores = contingency_scores(self.protocol, totals)
        scores["brier"] = ratios(totals["squared_error"].sum(0), totals["pixels"].sum(0))
        return at_thresholds(scores, list(self.codes))

    def _measure_at(self, block: Block, code: float) -> dict[str, Tensor]:
        observed = self._is_event(block.truth, code)
        forecast = self._is_event(block.mean, code)
        probability = self._is_event(block.members, code).sum(0).double() / len(block.members)
        fields = {
            "hits": forecast & observed,
            "forecast": forecast,
            "observed": observed,
            "squared_error": (probability - observed.double()).square(),
        }
        return {name: field.sum((-2, -1)) for name, field in fields.items()}

    def _is_event(self, values: Tensor, code: float) -> Tensor:
        # 10 mm/h is code 173.47, and is stored as 173: both must count as equal to the threshold.
        equal_codes = code, round(code)
        return values > max(equal_codes) if self.protocol.strict else values >= min(equal_codes)
