"""Makes the means over thresholds in results of 0.2.0 comparable.

That release averaged the thresholds at which each forecast's own score was defined, and did not store
which of them the truth reaches. The runs of a report share their truth, so together they nearly always tell.
"""

import re
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np

from openstl_llmdiff.evaluation.counts import mean_where_observed
from openstl_llmdiff.evaluation.protocols import THRESHOLDS
from openstl_llmdiff.evaluation.results import Result
from openstl_llmdiff.evaluation.totals import Arrays
from openstl_llmdiff.reporting.runs import Run

_SKILL_MEAN = re.compile(r"(?P<score>.*csi|pod|sr|bias|hss|fss\d+)_m")
_POOLING = re.compile(r"(avg|max)\d+_")


def with_common_thresholds(runs: Sequence[Run]) -> list[Run]:
    """Return comparable runs, of which those of 0.2.0 now average the same thresholds as all others."""
    reached = _thresholds_reached(runs)
    return [
        run if "totals/forecast/csi.reached" in run.result.details else _averaged_again(run, reached)
        for run in runs
    ]


def _thresholds_reached(runs: Sequence[Run]) -> Arrays:
    """For each pooling, (T, thresholds, events): above 0 where the truth has an event.

    Without a newer run, a pooled threshold at which every forecast has a false alarm passes for reached.
    All score 0 there, which changes no ranking.
    """
    reached: Arrays = {}
    # The probability of detection is defined just where the truth has an event.
    anywhere = np.isfinite(_at_codes(runs[0].summary["forecast"], "pod"))[:, None]
    for run in runs:
        for name, total in run.result.details.items():
            # The truth has no event where neither it nor some forecast has one.
            if name.endswith(("either", "reached")):
                pooling = _pooling(name)
                reached[pooling] = reached.get(pooling, anywhere) & (total > 0)
    return reached


def _averaged_again(run: Run, reached: Arrays) -> Run:
    details = dict(run.result.details)
    for name in run.result.details:
        if name.endswith("either"):
            details[name.removesuffix("either") + "reached"] = reached[_pooling(name)].astype(float)
    summary = deepcopy(run.summary)
    for field, curves in summary["curves"].items():
        scores, by_lead = summary[field], curves["by_lead"]
        for key in scores:
            if match := _SKILL_MEAN.fullmatch(key):
                observed = reached[_pooling(key)].sum((0, 2))
                scores[key] = float(mean_where_observed(_at_codes(scores, match["score"]), observed))
        observed_by_lead = np.isfinite(_at_codes(by_lead, "pod"))
        by_lead["csi_m"] = mean_where_observed(_at_codes(by_lead, "csi"), observed_by_lead).tolist()
    return replace(run, result=Result(summary, details))


def _at_codes(scores: dict[str, Any], name: str) -> np.ndarray:
    """(thresholds, ...), with NaN for null."""
    return np.array([scores[f"{name}_{code}"] for code in THRESHOLDS], float)


def _pooling(name: str) -> str:
    match = _POOLING.search(name)
    return match[0] if match else ""
