"""Errors of the ensemble mean, and the members' spread around it."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from openstl_llmdiff.core.encoding import TOP_CODE
from openstl_llmdiff.evaluation.blocks import Block
from openstl_llmdiff.evaluation.specs import ScoreSpec
from openstl_llmdiff.evaluation.totals import Arrays, LeadAccumulator, ratios

ERROR_SPECS = (
    ScoreSpec(
        "mse",
        "MSE (1e-3)",
        lower_is_better=True,
        unit="0..1",
        factor=1000,
        digits=3,
        definition="Mean squared error of the ensemble mean. Tables print it times 1000.",
    ),
    ScoreSpec("mae", "MAE", lower_is_better=True, unit="0..1", definition="Its mean absolute error"),
)


def error_totals(forecast: Tensor, block: Block) -> dict[str, Tensor]:
    """Sum the errors of (..., T, H, W) codes over each frame. Those of several forecasts are averaged."""
    error = (forecast - block.truth).reshape(-1, *block.truth.shape)
    return {
        "pixels": block.pixels,
        "squared": error.square().sum((-2, -1)).mean(0),
        "absolute": error.abs().sum((-2, -1)).mean(0),
    }


def error_scores(totals: Arrays) -> Arrays:
    """Turn the sums of `error_totals` into `mse` and `mae`, on 0..1."""
    pixels = totals["pixels"].sum(0)
    return {
        "mse": ratios(totals["squared"].sum(0) / TOP_CODE**2, pixels),
        "mae": ratios(totals["absolute"].sum(0) / TOP_CODE, pixels),
    }


class MeanError(LeadAccumulator):
    """The errors of the ensemble mean and, for more than one member, the spread."""

    specs = (
        *ERROR_SPECS,
        ScoreSpec(
            "spread_skill",
            "Spread/skill",
            lower_is_better=None,
            ideal=1,
            definition="`sqrt((M + 1) / M * unbiased variance of the members / mse)`",
        ),
        ScoreSpec(
            "spread_correlation",
            "Spread correlation",
            lower_is_better=None,
            definition="Correlation of the members' anomalies from their mean between neighbouring pixels. "
            "Pixel noise scores 0.",
        ),
    )

    def measure(self, block: Block) -> dict[str, Tensor]:
        """Sum the errors and the spread over each frame."""
        totals = error_totals(block.mean, block)
        if len(block.members) > 1:
            totals |= _spread_totals(block)
        return totals

    def scores(self, totals: Arrays) -> Arrays:
        """Return the errors, and the spread scores if there were several members."""
        scores = error_scores(totals)
        if "variance" in totals:
            scores["spread_skill"] = np.sqrt(ratios(totals["variance"].sum(0), totals["squared"].sum(0)))
            # Anomalies sum to 0 at every pixel, so this is Pearson's correlation.
            products, first_squares, second_squares = totals["neighbours"].sum(0)
            scores["spread_correlation"] = ratios(products, np.sqrt(first_squares * second_squares))
        return scores


@dataclass
class _Anomalies:
    """The members minus their mean, (M, T, H, W), with each pixel's sum of squares and whether it counts."""

    values: Tensor
    squares: Tensor
    valid: Tensor

    @classmethod
    def of(cls, block: Block) -> Self:
        values = block.members - block.mean
        return cls(values, values.square().sum(0), block.valid)

    def __getitem__(self, pixels: tuple[slice, slice]) -> Self:
        return type(self)(self.values[..., *pixels], self.squares[..., *pixels], self.valid[..., *pixels])

    def pair_sums(self, other: Self) -> Tensor:
        """(T, 3): the sums of ab, a² and b² over the pairs in which both pixels count."""
        products = (self.values * other.values).sum((-2, -1)).sum(0)
        own_squares = (self.squares * other.valid).sum((-2, -1))
        other_squares = (other.squares * self.valid).sum((-2, -1))
        return torch.stack([products, own_squares, other_squares], 1)


def _spread_totals(block: Block) -> dict[str, Tensor]:
    anomalies = _Anomalies.of(block)
    along_rows = anomalies[:, :-1].pair_sums(anomalies[:, 1:])
    along_columns = anomalies[:-1, :].pair_sums(anomalies[1:, :])
    neighbours = along_rows + along_columns
    if block.above is not None:
        neighbours += _Anomalies.of(block.above).pair_sums(anomalies[:1, :])
    # The unbiased variance, widened by (M + 1) / M so that a calibrated ensemble of any size scores 1.
    m = len(block.members)
    variance = anomalies.squares.sum((-2, -1)) * ((m + 1) / m / (m - 1))
    return {"variance": variance, "neighbours": neighbours}
