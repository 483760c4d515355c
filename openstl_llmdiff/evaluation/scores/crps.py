"""The continuous ranked probability score of the members."""

import math
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from openstl_llmdiff.core.encoding import TOP_CODE
from openstl_llmdiff.evaluation.blocks import Block
from openstl_llmdiff.evaluation.specs import ScoreSpec
from openstl_llmdiff.evaluation.totals import Arrays, LeadAccumulator, ratios
from openstl_llmdiff.products.ensemble import member_mean


def _crps_sums(fields: Tensor) -> tuple[Tensor, Tensor]:
    """Sum the empirical and the fair CRPS over each frame's pixels.

    Args:
        fields: (1 + M, T, pixels): the truth, then the members.

    Returns:
        Two sums of shape (T,). For one member, both are its absolute error.
    """
    m = len(fields) - 1
    # Both terms are sums of L1 distances between whole fields: first from the truth to each member,
    # then between members. Up to some hundred members this is quicker than sorting at every pixel.
    distances = torch.stack([torch.pdist(frame, p=1) for frame in fields.unbind(1)], 1)
    error = member_mean(distances[:m])
    spread = distances[m:].sum(0)
    return error - spread / m**2, error - spread / max(1, m * (m - 1))


class CRPS(LeadAccumulator):
    """The CRPS, empirical or Gaussian by protocol, and its fair form."""

    specs: ClassVar[Sequence[ScoreSpec]] = (
        ScoreSpec(
            "crps",
            "CRPS",
            lower_is_better=True,
            unit="0..1",
            definition="The members' mean absolute error, minus half the mean absolute difference over all "
            "M² pairs of members. For one member, its MAE.",
        ),
        ScoreSpec(
            "crps_fair",
            "Fair CRPS",
            lower_is_better=True,
            unit="0..1",
            definition="The same over the M(M - 1) pairs of different members, which does not penalise a "
            "small ensemble",
        ),
    )

    def measure(self, block: Block) -> dict[str, Tensor]:
        """Sum both forms over each frame."""
        crps, fair = _crps_sums(block.codes.flatten(2))
        if self.protocol.gaussian and len(block.members) > 1:
            crps = _gaussian_crps(block).sum((-2, -1))
        return {"pixels": block.pixels, "crps": crps, "crps_fair": fair}

    def scores(self, totals: Arrays) -> Arrays:
        """Return the means over pixels, on 0..1."""
        pixels = totals["pixels"].sum(0)
        return {name: ratios(totals[name].sum(0) / TOP_CODE, pixels) for name in ("crps", "crps_fair")}


def _gaussian_crps(block: Block) -> Tensor:
    """Each pixel's CRPS of a Gaussian with the members' mean and unbiased standard deviation."""
    error = (block.mean - block.truth).abs()
    variance = (block.members - block.mean).square().sum(0) / (len(block.members) - 1)
    std = variance.sqrt()
    z = torch.where(std > 0, error / (std * math.sqrt(2)), math.inf)
    bell = (-z.square()).exp()
    return error * z.erf() + std * (math.sqrt(2) * bell - 1) / math.sqrt(math.pi)
