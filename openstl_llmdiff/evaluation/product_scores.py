"""CSI, MSE and MAE of each product of an ensemble other than its mean."""

from collections.abc import Iterator

from torch import Tensor

from openstl_llmdiff.core.sorting import in_order
from openstl_llmdiff.evaluation.blocks import Block
from openstl_llmdiff.evaluation.csi import csi_scores, csi_totals
from openstl_llmdiff.evaluation.mean_error import error_scores, error_totals
from openstl_llmdiff.evaluation.totals import Arrays, LeadAccumulator, prefixed, under
from openstl_llmdiff.products.ensemble import interpolate, match_intensities

PERCENTILES = (50, 60, 70, 80, 90)

PRODUCTS = {
    "": "Ensemble mean",
    "pmm_": "Probability-matched mean",
    "member_": "One member",
    **{f"q{percent}_": f"Quantile {percent / 100}" for percent in PERCENTILES},
}
"""What the keys of each product's scores start with, and its name in tables."""


class ProductScores(LeadAccumulator):
    """`pmm_*`, `member_*` and `q50_*` ... `q90_*`. A lone member is all its products, so it has none.

    "One member" sums the counts and averages the errors of all members: the expected score of any one.
    """

    whole_frames = True

    def measure(self, block: Block) -> dict[str, Tensor]:
        totals: dict[str, Tensor] = {}
        if len(block.members) > 1:
            for prefix, product in _products(block):
                parts = csi_totals(self.protocol, product, block.truth) | error_totals(product, block)
                totals |= prefixed(prefix, parts)
        return totals

    def scores(self, totals: Arrays) -> Arrays:
        scores: Arrays = {}
        for prefix in filter(None, PRODUCTS):
            if own := under(prefix, totals):
                scores |= prefixed(prefix, csi_scores(self.protocol, own) | error_scores(own))
        return scores


def _products(block: Block) -> Iterator[tuple[str, Tensor]]:
    # Missing pixels are dry in every member, so they take the lowest ranks and leave the others' alone.
    yield "pmm_", match_intensities(block.mean, block.members)
    yield "member_", block.members
    ordered = in_order(block.members, 0)
    for percent in PERCENTILES:
        yield f"q{percent}_", interpolate(ordered, percent / 100)
