"""The continuous ranked probability score of the members."""

import torch
from torch import Tensor

from openstl_llmdiff.evaluation.blocks import Block, member_mean
from openstl_llmdiff.evaluation.totals import Accumulator, ratio


class CRPS(Accumulator):
    """`crps` (empirical) and `crps_fair`, on 0..1. For one member both are its mean absolute error."""

    def measure(self, block: Block) -> dict[str, Tensor]:
        m = len(block.members)
        # Both terms are sums of L1 distances between whole fields: first from the truth to each member,
        # then between members. Up to some hundred members this is quicker than sorting at every pixel.
        distances = torch.pdist(block.codes.flatten(1), p=1)
        error, spread = member_mean(distances[:m]), distances[m:].sum()
        return {
            "pixels": block.valid.sum(),
            "crps": error - spread / m**2,
            "crps_fair": error - spread / max(1, m * (m - 1)),
        }

    def compute(self) -> dict[str, float]:
        return {name: ratio(self.totals[name] / 255, self.totals["pixels"]) for name in ("crps", "crps_fair")}
