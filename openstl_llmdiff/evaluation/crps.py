"""The continuous ranked probability score of the members."""

import math

import torch
from torch import Tensor

from openstl_llmdiff.evaluation.blocks import Block
from openstl_llmdiff.evaluation.totals import Arrays, LeadAccumulator, ratios
from openstl_llmdiff.products.ensemble import member_mean


class CRPS(LeadAccumulator):
    """`crps` (empirical, or Gaussian by protocol) and `crps_fair`, on 0..1. For one member, its MAE."""

    def measure(self, block: Block) -> dict[str, Tensor]:
        m = len(block.members)
        # Both terms are sums of L1 distances between whole fields: first from the truth to each member,
        # then between members. Up to some hundred members this is quicker than sorting at every pixel.
        distances = torch.stack([torch.pdist(frame, p=1) for frame in block.codes.flatten(2).unbind(1)], 1)
        error, spread = member_mean(distances[:m]), distances[m:].sum(0)
        return {
            "pixels": block.pixels,
            "crps": _gaussian(block) if self.protocol.gaussian and m > 1 else error - spread / m**2,
            "crps_fair": error - spread / max(1, m * (m - 1)),
        }

    def scores(self, totals: Arrays) -> Arrays:
        pixels = totals["pixels"].sum(0)
        return {name: ratios(totals[name].sum(0) / 255, pixels) for name in ("crps", "crps_fair")}


def _gaussian(block: Block) -> Tensor:
    """Each frame's sum of the CRPS of a Gaussian with the members' mean and unbiased deviation."""
    error = (block.mean - block.truth).abs()
    deviation = ((block.members - block.mean).square().sum(0) / (len(block.members) - 1)).sqrt()
    z = torch.where(deviation > 0, error / (deviation * math.sqrt(2)), math.inf)
    crps = error * z.erf() + deviation * (math.sqrt(2) * (-z.square()).exp() - 1) / math.sqrt(math.pi)
    return crps.sum((-2, -1))
