"""Scores at thresholds in the units of a model's quantity, such as 10 mm/h."""

from collections.abc import Sequence
from numbers import Real

import numpy as np
import torch
from torch import Tensor

from openstl_llmdiff.core.errors import ConfigError
from openstl_llmdiff.core.scale import Scale
from openstl_llmdiff.evaluation.blocks import Block
from openstl_llmdiff.evaluation.protocols import Protocol
from openstl_llmdiff.evaluation.totals import Arrays, LeadAccumulator, defined_mean, ratios

SCORES = {"csi": "CSI", "pod": "POD", "sr": "Success ratio", "bias": "Frequency bias", "brier": "Brier"}


def spell(threshold: float) -> str:
    """The shortest text that gives the value back: 10, 0.5."""
    return np.format_float_positional(threshold, trim="-")


def key_at(score: str, threshold: float) -> str:
    return f"{score}_at_{spell(threshold)}"


def threshold_codes(thresholds: Sequence[float], scale: Scale) -> dict[float, float]:
    """Each threshold, in rising order, with its code, which is not rounded."""
    if not isinstance(thresholds, list | tuple) or not thresholds:
        raise ConfigError(f"The thresholds are {thresholds!r}; give a list of numbers in {scale.units}.")
    # Beyond these, an observation is stored as dry or as the top of the scale.
    low, high = scale.to_physical([5.5, 254.5])
    for value in thresholds:
        if isinstance(value, bool) or not isinstance(value, Real) or not low < value < high:
            least, most = scale.to_physical([6, 254])
            raise ConfigError(
                f"The threshold {value!r} is not on the model's scale; "
                f"give a number from {least:.3g} to {most:.3g} {scale.units}."
            )
    return {value: float(scale.from_physical(value)) for value in sorted(map(float, thresholds))}


class ThresholdScores(LeadAccumulator):
    """The Brier score of the members and the other `SCORES` of their mean, at each of `threshold_codes`."""

    def __init__(self, protocol: Protocol, codes: dict[float, float]) -> None:
        super().__init__(protocol)
        self.codes = codes

    def measure(self, block: Block) -> dict[str, Tensor]:
        each = [self._measure_at(block, code) for code in self.codes.values()]
        totals = {name: torch.stack([sums[name] for sums in each], 1) for name in each[0]}
        return {"pixels": block.pixels[:, None], **totals}

    def scores(self, totals: Arrays) -> Arrays:
        summed = {name: total.sum(0, keepdims=True) for name, total in totals.items()}
        counts = totals if self.protocol.averages_leads else summed
        hits, forecast, observed = counts["hits"], counts["forecast"], counts["observed"]
        scores = {
            "csi": ratios(hits, forecast + observed - hits),
            "pod": ratios(hits, observed),
            "sr": ratios(hits, forecast),
            "bias": ratios(forecast, observed),
            "brier": ratios(summed["squares"], summed["pixels"]),
        }
        return {
            key_at(name, threshold): value
            for name, by_lead in scores.items()
            for threshold, value in zip(self.codes, defined_mean(by_lead), strict=True)
        }

    def _measure_at(self, block: Block, code: float) -> dict[str, Tensor]:
        events, forecast = self._is_event(block.codes, code), self._is_event(block.mean, code)
        observed, probability = events[0], events[1:].sum(0).double() / len(block.members)
        fields = {
            "hits": forecast & observed,
            "forecast": forecast,
            "observed": observed,
            "squares": (probability - observed.double()).square(),
        }
        return {name: field.sum((-2, -1)) for name, field in fields.items()}

    def _is_event(self, values: Tensor, code: float) -> Tensor:
        # 10 mm/h is code 173.47, and is stored as 173: both must count as equal to the threshold.
        equal = code, round(code)
        return values > max(equal) if self.protocol.strict else values >= min(equal)
