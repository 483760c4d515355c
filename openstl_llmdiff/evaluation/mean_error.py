"""Errors of the ensemble mean, and the members' spread around it."""

import math

import torch
from torch import Tensor

from openstl_llmdiff.evaluation.blocks import Block
from openstl_llmdiff.evaluation.totals import Accumulator, ratio


class MeanError(Accumulator):
    """`mse` and `mae` on 0..1; for more than one member also `spread_skill` and `spread_correlation`."""

    def measure(self, block: Block) -> dict[str, Tensor]:
        error = block.mean - block.truth
        totals = {"pixels": block.valid.sum(), "squared": _dot(error, error), "absolute": error.abs().sum()}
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


def _spread(block: Block) -> dict[str, Tensor]:
    m = len(block.members)
    departures = block.members - block.mean
    squares = _member_dot(departures, departures)
    valid = block.valid.to(squares)
    pixels = departures, squares, valid
    neighbours = _pair_sums([x[..., :-1] for x in pixels], [x[..., 1:] for x in pixels])
    neighbours += _pair_sums([x[..., :-1, :] for x in pixels], [x[..., 1:, :] for x in pixels])
    if block.above is not None:
        above = block.above.members - block.above.mean
        row = [above, _member_dot(above, above), block.above.valid.to(squares)]
        neighbours += _pair_sums(row, [x[..., :1, :] for x in pixels])
    return {"variance": squares.sum() * ((m + 1) / m / (m - 1)), "neighbours": neighbours}


def _pair_sums(a: list[Tensor], b: list[Tensor]) -> Tensor:
    return torch.stack([_dot(a[0], b[0]), _dot(a[1], b[2]), _dot(b[1], a[2])])


def _member_dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(0)


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum()
