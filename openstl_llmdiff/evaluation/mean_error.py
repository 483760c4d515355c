"""Errors of the ensemble mean, and the members' spread around it."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from openstl_llmdiff.evaluation.blocks import Block
from openstl_llmdiff.evaluation.totals import Accumulator, ratio


class MeanError(Accumulator):
    """`mse` and `mae` on 0..1; for more than one member also `spread_skill` and `spread_correlation`."""

    def measure(self, block: Block) -> dict[str, Tensor]:
        error = block.mean - block.truth
        totals = {"pixels": block.valid.sum(), "squared": error.square().sum(), "absolute": error.abs().sum()}
        return totals | _spread(block) if len(block.members) > 1 else totals

    def compute(self) -> dict[str, float]:
        totals = self.totals
        scores = {
            "mse": ratio(totals["squared"] / 255**2, totals["pixels"]),
            "mae": ratio(totals["absolute"] / 255, totals["pixels"]),
        }
        if "variance" in totals:
            product, first, second = totals["neighbours"]
            scores["spread_skill"] = math.sqrt(ratio(totals["variance"], totals["squared"]))
            # Departures sum to 0 at every pixel, so this is Pearson's correlation.
            scores["spread_correlation"] = ratio(product, (first * second).sqrt())
        return scores


@dataclass
class _Departures:
    """The members minus their mean, (M, T, H, W), with each pixel's sum of squares and whether it counts."""

    values: Tensor
    squares: Tensor
    valid: Tensor

    @classmethod
    def of(cls, block: Block) -> Self:
        values = block.members - block.mean
        return cls(values, values.square().sum(0), block.valid)

    def __getitem__(self, pixels: tuple[slice, slice]) -> Self:
        return type(self)(*(x[..., *pixels] for x in (self.values, self.squares, self.valid)))

    def pair_sums(self, other: Self) -> Tensor:
        """The sums of ab, a² and b² over the pairs in which both pixels count."""
        factors = (self.values, other.values), (self.squares, other.valid), (other.squares, self.valid)
        return torch.stack([(a * b).sum() for a, b in factors])


def _spread(block: Block) -> dict[str, Tensor]:
    m = len(block.members)
    here = _Departures.of(block)
    neighbours = here[:, :-1].pair_sums(here[:, 1:]) + here[:-1, :].pair_sums(here[1:, :])
    if block.above is not None:
        neighbours += _Departures.of(block.above).pair_sums(here[:1, :])
    # The unbiased variance, widened by (M + 1) / M so that a calibrated ensemble of any size scores 1.
    return {"variance": here.squares.sum() * ((m + 1) / m / (m - 1)), "neighbours": neighbours}
