"""The critical success index of the ensemble mean, and the other scores of its contingency table."""

import numpy as np
from torch import Tensor

from openstl_llmdiff.evaluation.blocks import Block
from openstl_llmdiff.evaluation.counts import count_events, over_leads, skill_by_threshold, thresholds_reached
from openstl_llmdiff.evaluation.protocols import Protocol
from openstl_llmdiff.evaluation.specs import ScoreSpec
from openstl_llmdiff.evaluation.totals import Arrays, LeadAccumulator, ratios

CSI_SPEC = ScoreSpec(
    "csi_*",
    "CSI-*",
    lower_is_better=False,
    definition="Critical success index of the ensemble mean: hits / (hits + misses + false alarms)",
)


def csi_totals(protocol: Protocol, forecast: Tensor, truth: Tensor) -> dict[str, Tensor]:
    """Count the events in both and in either of (..., T, H, W) forecasts and their (T, H, W) truth.

    The counts of several forecasts are summed.
    """
    forecast, truth = protocol.whole_codes(forecast), protocol.whole_codes(truth)
    return {
        "both": count_events(forecast.minimum(truth)),
        "either": count_events(forecast.maximum(truth)),
        "reached": thresholds_reached(truth),
    }


def csi_scores(protocol: Protocol, totals: Arrays) -> Arrays:
    """Turn the sums of `csi_totals` into `csi_m` and `csi_16` ... `csi_219`."""
    csi = over_leads(protocol, ratios, [totals["both"], totals["either"]], totals["reached"])
    return skill_by_threshold("csi", csi, totals["reached"])


def detection_scores(protocol: Protocol, totals: Arrays) -> Arrays:
    """Turn the counts `hits`, `forecast` and `observed` into `pod`, `sr` and `bias` at each threshold."""
    hits, forecast, observed = totals["hits"], totals["forecast"], totals["observed"]
    fractions = {"pod": [hits, observed], "sr": [hits, forecast], "bias": [forecast, observed]}
    return {name: over_leads(protocol, ratios, counts, observed) for name, counts in fractions.items()}


def contingency_scores(protocol: Protocol, totals: Arrays) -> Arrays:
    """Turn the counts `hits`, `forecast` and `observed` into `csi` and the `detection_scores`."""
    hits, observed = totals["hits"], totals["observed"]
    either = totals["forecast"] + observed - hits
    return {
        "csi": over_leads(protocol, ratios, [hits, either], observed),
        **detection_scores(protocol, totals),
    }


class CSI(LeadAccumulator):
    """The critical success index."""

    specs = (CSI_SPEC,)

    def measure(self, block: Block) -> dict[str, Tensor]:
        """Count the events of the ensemble mean and the truth."""
        return csi_totals(self.protocol, block.mean, block.truth)

    def scores(self, totals: Arrays) -> Arrays:
        """Return the CSI at each threshold, and their mean."""
        return csi_scores(self.protocol, totals)


class Detection(LeadAccumulator):
    """The scores that tell misses from false alarms."""

    specs = (
        ScoreSpec(
            "pod_*",
            "POD-*",
            lower_is_better=False,
            definition="Probability of detection: hits / observed events",
        ),
        ScoreSpec(
            "sr_*",
            "Success ratio-*",
            lower_is_better=False,
            definition="Success ratio: hits / forecast events",
        ),
        ScoreSpec(
            "bias_*",
            "Frequency bias-*",
            lower_is_better=None,
            ideal=1,
            definition="Frequency bias: forecast / observed events",
        ),
        ScoreSpec("hss_*", "HSS-*", lower_is_better=False, definition="Heidke skill score"),
    )
    by_event = False

    def measure(self, block: Block) -> dict[str, Tensor]:
        """Count the contingency table of the ensemble mean."""
        forecast = self.protocol.whole_codes(block.mean)
        truth = self.protocol.whole_codes(block.truth)
        return {
            "hits": count_events(forecast.minimum(truth)),
            "forecast": count_events(forecast),
            "observed": count_events(truth),
            "pixels": block.pixels[:, None],
        }

    def scores(self, totals: Arrays) -> Arrays:
        """Return each score at each threshold, and their means."""
        observed = totals["observed"]
        table = [totals["hits"], totals["forecast"], observed, totals["pixels"]]
        by_name = detection_scores(self.protocol, totals)
        by_name["hss"] = over_leads(self.protocol, _heidke, table, observed)
        scores: Arrays = {}
        for name, values in by_name.items():
            scores |= skill_by_threshold(name, values, observed)
        return scores


def _heidke(hits: np.ndarray, forecast: np.ndarray, observed: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    misses = observed - hits
    false_alarms = forecast - hits
    correct_negatives = pixels - forecast - misses
    return ratios(
        2 * (hits * correct_negatives - misses * false_alarms),
        observed * (pixels - forecast) + forecast * (pixels - observed),
    )
