"""The training loss of the fast recipe: the fair CRPS at several scales, with more weight on heavy rain."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from openstl_llmdiff.core.checks import require_count, require_share
from openstl_llmdiff.core.errors import ConfigError

_MEAN_POOLED, _MAX_POOLED = 0.3, 0.7  # The weights of each pooled CRPS, against that of single pixels.
_FALSE_ALARM = 0.25  # Its cost against a hit's gain. CSI is highest when this equals the CSI.
_SOFTNESS = 5 / 255


@dataclass(frozen=True)
class Objective:
    """`heavy` and `misses` are lists of (code, weight).

    Above each code of `heavy`, differences count `weight` times more, and the CRPS stays proper. It is
    also taken of the mean and the maximum over squares of each side in `pools`. `misses` rewards the
    members' mean for reaching a code where the truth does. That term is not proper: it narrows the spread.
    Each training sample's codes are stretched by up to the share `intensity`, as heavy rain is rare.
    """

    heavy: Sequence[Sequence[float]] = ()
    pools: Sequence[int] = ()
    misses: Sequence[Sequence[float]] = ()
    intensity: float = 0.0

    def __post_init__(self) -> None:
        require_share("objective.intensity", self.intensity)
        for side in self.pools:
            require_count("Each of objective.pools", side)
        for pair in (*self.heavy, *self.misses):
            if len(pair) != 2 or not (0 < pair[0] < 255 and pair[1] >= 0):
                raise ConfigError(
                    f"objective.heavy and objective.misses list pairs of a code and a weight, not {pair!r}."
                )

    def vary(self, observed: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        factors = observed.new_empty(len(observed), 1, 1, 1, 1).uniform_(-1, 1) * self.intensity + 1
        return (observed * factors).clamp(max=1), (target * factors).clamp(max=1)

    def __call__(self, members: Tensor, truth: Tensor, valid: Tensor) -> Tensor:
        """Members (M, B, T, C, H, W), not yet clipped, and the truth on 0..1 -> the mean over samples."""
        # Clipped, a model that went dry everywhere would get no gradient and never come back.
        below = members.clamp(max=0) * (0.02 * (truth > 0))
        members = (members.clamp(min=0) + (below - below.detach())) * valid
        fields = torch.cat([(truth * valid)[None], members])
        stretched = fields
        for code, weight in self.heavy:
            stretched = stretched + weight * (fields - code / 255).relu()

        loss = _fair_crps(stretched) / _share(valid)
        for side in self.pools:
            for pool, weight in (F.avg_pool2d, _MEAN_POOLED), (F.max_pool2d, _MAX_POOLED):
                pooled = pool(stretched.flatten(0, 2), side, ceil_mode=True)
                seen = pool(valid.flatten(1, 2).float(), side, ceil_mode=True)
                loss = loss + weight * _fair_crps(pooled.unflatten(0, stretched.shape[:3])) / _share(seen)
        mean = members.mean(0)
        for code, weight in self.misses:
            event = fields[0] >= code / 255
            forecast = torch.sigmoid((mean - code / 255) / _SOFTNESS)
            costs = torch.where(event, 1 - forecast, _FALSE_ALARM * forecast) * valid
            loss = loss + weight * costs.flatten(1).mean(1) / _share(valid)
        return loss.mean()


def _share(valid: Tensor) -> Tensor:
    return valid.flatten(1).float().mean(1).clamp(min=1e-9)


def _fair_crps(fields: Tensor) -> Tensor:
    """The truth and the members (1 + M, B, ...) -> each sample's mean (B,). One member gives its MAE."""
    truth, members = fields[0].flatten(1), fields[1:].flatten(2)
    count = len(members)
    crps = (members - truth).abs().mean((0, 2))
    for apart in range(1, count):
        crps = crps - (members[apart:] - members[:-apart]).abs().mean(2).sum(0) / (count * (count - 1))
    return crps
