"""The critical success index of the ensemble mean."""

import math

import torch
from torch import Tensor

from openstl_llmdiff.evaluation.blocks import Block
from openstl_llmdiff.evaluation.totals import Accumulator, ratio

THRESHOLDS = (16, 74, 133, 160, 181, 219)


class CSI(Accumulator):
    """hits / (hits + misses + false alarms) at each threshold, and `csi_m`, the mean of the defined ones."""

    def measure(self, block: Block) -> dict[str, Tensor]:
        # The thresholds are whole, so a value reaches one exactly when its whole part does.
        forecast, truth = block.mean.to(torch.uint8), block.truth.to(torch.uint8)
        return {"both": _histogram(forecast.minimum(truth)), "either": _histogram(forecast.maximum(truth))}

    def compute(self) -> dict[str, float]:
        both, either = self.totals["both"], self.totals["either"]
        scores = {f"csi_{code}": ratio(both[code:].sum(), either[code:].sum()) for code in THRESHOLDS}
        defined = [value for value in scores.values() if not math.isnan(value)]
        return {"csi_m": ratio(sum(defined), len(defined)), **scores}


def _histogram(codes: Tensor) -> Tensor:
    return codes.flatten().bincount(minlength=256)
