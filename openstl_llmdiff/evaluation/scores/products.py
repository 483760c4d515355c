"""CSI, MSE and MAE of each product of an ensemble other than its mean."""

from collections.abc import Iterator

from torch import Tensor

from openstl_llmdiff.core.sorting import in_order
from openstl_llmdiff.evaluation.blocks import Block
from openstl_llmdiff.evaluation.scores.contingency import CSI_SPEC, csi_scores, csi_totals
from openstl_llmdiff.evaluation.scores.errors import ERROR_SPECS, error_scores, error_totals
from openstl_llmdiff.evaluation.totals import Arrays, LeadAccumulator, prefixed, under
from openstl_llmdiff.products.ensemble import interpolate, match_intensities

PERCENTILES = (50, 60, 70, 80, 90)

_OTHER_PRODUCTS = {
    "pmm_": "Probability-matched mean",
    "member_": "One member",
    **{f"q{percent}_": f"Quantile {percent / 100}" for percent in PERCENTILES},
}
PRODUCTS = {"": "Ensemble mean", **_OTHER_PRODUCTS}
"""What the keys of each product's scores start with, and its name in tables."""


class ProductScores(LeadAccumulator):
    """The scores of the products. A lone member is all its products, so it has none of these.

    "One member" sums the counts and averages the errors of all members: the expected score of any one.
    """

    specs = tuple(
        spec.variant(
            prefix, f"{{}}, {product.lower()}", "The same scores of each other product", in_summary=False
        )
        for prefix, product in _OTHER_PRODUCTS.items()
        for spec in (CSI_SPEC, *ERROR_SPECS)
    )
    whole_frames = True

    def measure(self, block: Block) -> dict[str, Tensor]:
        """Count each product's events, and sum its errors."""
        totals: dict[str, Tensor] = {}
        if len(block.members) > 1:
            for prefix, product in _products(block):
                totals |= prefixed(prefix, csi_totals(self.protocol, product, block.truth))
                totals |= prefixed(prefix, error_totals(product, block))
        return totals

    def scores(self, totals: Arrays) -> Arrays:
        """Return each product's scores."""
        scores: Arrays = {}
        for prefix in _OTHER_PRODUCTS:
            product_totals = under(prefix, totals)
            scores |= prefixed(prefix, csi_scores(self.protocol, product_totals))
            scores |= prefixed(prefix, error_scores(product_totals))
        return scores


def _products(block: Block) -> Iterator[tuple[str, Tensor]]:
    # Missing pixels are dry in every member, so they take the lowest ranks and leave the others' alone.
    yield "pmm_", match_intensities(block.mean, block.members)
    yield "member_", block.members
    ordered = in_order(block.members, 0)
    for percent in PERCENTILES:
        yield f"q{percent}_", interpolate(ordered, percent / 100)
