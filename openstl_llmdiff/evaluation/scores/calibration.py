"""Whether an ensemble's probabilities can be taken at face value."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from openstl_llmdiff.evaluation.blocks import Block
from openstl_llmdiff.evaluation.counts import by_threshold, histogram
from openstl_llmdiff.evaluation.protocols import THRESHOLDS
from openstl_llmdiff.evaluation.specs import ScoreSpec
from openstl_llmdiff.evaluation.totals import Arrays, LeadAccumulator, ratios


def brier_scores(tables: np.ndarray) -> np.ndarray:
    """Compute the Brier score at each threshold.

    Args:
        tables: (thresholds, M + 1, 2, ...): the pixels at which 0 ... M members had the event, and the truth
            had it not or had it.

    Returns:
        (thresholds, ...).
    """
    squared_errors = (_probabilities(tables.shape[1])[:, None] - [0, 1]) ** 2
    sums = np.einsum("tco...,co->t...", tables, squared_errors)  # threshold, count of members, outcome
    return ratios(sums, tables.sum((1, 2)))


def reliability_diagram(table: np.ndarray) -> dict[str, list[float]]:
    """Give each forecast probability's observed frequency and pixels, from one table of `brier_scores`."""
    pixels = table.sum(1)
    return {
        "probability": _probabilities(len(table)).tolist(),
        "frequency": ratios(table[:, 1], pixels).tolist(),
        "pixels": pixels.astype(np.int64).tolist(),
    }


class Brier(LeadAccumulator):
    """The Brier score of the exceedance probabilities, and the `reliability` diagram."""

    specs = (
        ScoreSpec(
            "brier_*",
            "Brier-*",
            lower_is_better=True,
            definition="Mean squared error of the exceedance probability. `brier_m` averages all six "
            "thresholds.",
        ),
    )
    by_event = False

    def measure(self, block: Block) -> dict[str, Tensor]:
        """Count, for each frame, the tables that `brier_scores` takes."""
        codes = self.protocol.whole_codes(block.codes)
        truth, members = codes[0], codes[1:]
        tables = []
        for threshold in THRESHOLDS:
            with_event = _count_members(torch.ge, members, threshold)
            tables.append(_joint_counts(with_event, truth >= threshold, (len(members) + 1, 2), block.valid))
        return {"table": torch.stack(tables, 1)}

    def scores(self, totals: Arrays) -> Arrays:
        """Return the score at each threshold, and their mean."""
        brier = brier_scores(totals["table"].sum(0))
        return by_threshold("brier", brier, brier.mean(0))

    def diagrams(self, totals: Arrays) -> dict[str, Any]:
        """Return the reliability diagram of each threshold."""
        tables = zip(THRESHOLDS, totals["table"].sum(0), strict=True)
        return {"reliability": {str(code): reliability_diagram(table) for code, table in tables}}


class Ranks(LeadAccumulator):
    """The `rank_histogram`: the share of pixels at which the truth has each of the M + 1 ranks.

    Values are rounded to whole codes, as observations are. Tied ranks share their pixel equally.
    """

    by_event = False

    def measure(self, block: Block) -> dict[str, Tensor]:
        """Count the pixels by how many members are below the truth, and how many equal it."""
        codes = block.codes.round().to(torch.uint8)
        truth, members = codes[0], codes[1:]
        below = _count_members(torch.lt, members, truth)
        tied = _count_members(torch.eq, members, truth)
        ranks = len(members) + 1
        return {"table": _joint_counts(below, tied, (ranks, ranks), block.valid)}

    def scores(self, totals: Arrays) -> Arrays:
        """Return nothing: this family is only a diagram."""
        return {}

    def diagrams(self, totals: Arrays) -> dict[str, Any]:
        """Return the histogram."""
        table = totals["table"].sum(0)
        pixels = np.zeros(len(table))
        for below, tied in zip(*table.nonzero(), strict=True):
            pixels[below : below + tied + 1] += table[below, tied] / (tied + 1)
        return {"rank_histogram": ratios(pixels, table.sum()).tolist()}


def _probabilities(count: int) -> np.ndarray:
    """The `count` probabilities that one member fewer can give."""
    return np.arange(count) / (count - 1)


def _joint_counts(first: Tensor, second: Tensor, shape: tuple[int, int], valid: Tensor) -> Tensor:
    """(T, *shape): how often each pair of whole numbers occurs at the valid pixels."""
    bins = shape[0] * shape[1]
    # Missing pixels go to one more bin, which is dropped.
    pairs = torch.where(valid, first * shape[1] + second, bins)
    return histogram(pairs, bins + 1)[:, :bins].unflatten(1, shape)


def _count_members(compare: Callable[..., Tensor], members: Tensor, other: Tensor | int) -> Tensor:
    """How many uint8 members pass `compare` at each pixel."""
    # A CPU compares and adds whole vectors only while the type stays the same.
    passed = compare(members, other, out=torch.empty_like(members))
    fits_a_byte = len(members) <= torch.iinfo(torch.uint8).max
    return passed.sum(0, dtype=torch.uint8 if fits_a_byte else torch.int32).int()
