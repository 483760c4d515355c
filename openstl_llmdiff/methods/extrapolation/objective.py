"""The training loss of the fast recipe: the fair CRPS at several scales, with more weight on heavy rain."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from openstl_llmdiff.core.checks import require_count, require_share
from openstl_llmdiff.core.encoding import TOP_CODE
from openstl_llmdiff.core.errors import ConfigError

# The weights of each pooled CRPS, against that of single pixels.
MEAN_POOLED_WEIGHT = 0.3
MAX_POOLED_WEIGHT = 0.7
FALSE_ALARM_COST = 0.25  # Against a hit's gain. The CSI is highest when this equals the CSI.
THRESHOLD_SOFTNESS = 5 / TOP_CODE  # The width of the sigmoid that gives a threshold a gradient.
DRY_LEAK = 0.02  # The gradient's share that passes the clipping at 0, where the truth is wet.


@dataclass(frozen=True)
class Objective:
    """The loss of an ensemble, or of one forecast, whose CRPS is its mean absolute error.

    Attributes:
        heavy: Pairs of a code and a weight. Above the code, differences count so many times more. The CRPS
            stays proper.
        pools: The sides of squares, in pixels, over whose means and maxima the CRPS is also taken.
        misses: Pairs of a code and a weight, which reward the members' mean for reaching the code where the
            truth does. This term is not proper: it narrows the spread.
        intensity: A training sample's codes are stretched or shrunk by up to this share, as heavy rain is
            rare.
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
            if len(pair) != 2 or not (0 < pair[0] < TOP_CODE and pair[1] >= 0):
                raise ConfigError(
                    f"objective.heavy and objective.misses list pairs of a code and a weight, not {pair!r}."
                )

    def vary_intensity(self, observed: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """Multiply all frames (B, T, C, H, W) of each training sample by one random factor."""
        uniform = observed.new_empty(len(observed), 1, 1, 1, 1).uniform_(-1, 1)
        factors = 1 + self.intensity * uniform
        return (observed * factors).clamp(max=1), (target * factors).clamp(max=1)

    def __call__(self, members: Tensor, truth: Tensor, valid: Tensor) -> Tensor:
        """Score members against the truth.

        Args:
            members: (M, B, T, C, H, W) on the 0..1 scale, not yet clipped.
            truth: (B, T, C, H, W) on 0..1.
            valid: Which pixels of the truth were observed.

        Returns:
            The mean over samples of each one's loss on its valid pixels.
        """
        members = _clip_at_dry(members, truth) * valid
        truth = truth * valid
        valid_share = _valid_share(valid)
        stretched = self._stretch(torch.cat([truth[None], members]))

        loss = _fair_crps(stretched) / valid_share
        for side in self.pools:
            loss = loss + MEAN_POOLED_WEIGHT * _pooled_crps(F.avg_pool2d, side, stretched, valid)
            loss = loss + MAX_POOLED_WEIGHT * _pooled_crps(F.max_pool2d, side, stretched, valid)
        ensemble_mean = members.mean(0)
        for code, weight in self.misses:
            costs = _event_costs(ensemble_mean, truth, code / TOP_CODE) * valid
            loss = loss + weight * costs.flatten(1).mean(1) / valid_share
        return loss.mean()

    def _stretch(self, fields: Tensor) -> Tensor:
        """A rising map that is steeper above each code of `heavy`."""
        stretched = fields
        for code, weight in self.heavy:
            excess = (fields - code / TOP_CODE).relu()
            stretched = stretched + weight * excess
        return stretched


def _clip_at_dry(members: Tensor, truth: Tensor) -> Tensor:
    """Clip at 0, but let a little gradient through, or a model that went dry would never come back."""
    leak = members.clamp(max=0) * (DRY_LEAK * (truth > 0))
    gradient_only = leak - leak.detach()
    return members.clamp(min=0) + gradient_only


def _valid_share(valid: Tensor) -> Tensor:
    """Each sample's share (B,) of valid pixels, kept above 0 as a divisor."""
    return valid.flatten(1).float().mean(1).clamp(min=1e-9)


def _event_costs(forecast: Tensor, truth: Tensor, threshold: float) -> Tensor:
    """Each pixel's cost of a miss or of a false alarm."""
    forecast_event = torch.sigmoid((forecast - threshold) / THRESHOLD_SOFTNESS)
    return torch.where(truth >= threshold, 1 - forecast_event, FALSE_ALARM_COST * forecast_event)


def _pooled_crps(pool: Callable[..., Tensor], side: int, fields: Tensor, valid: Tensor) -> Tensor:
    """`_fair_crps` of fields (1 + M, B, T, C, H, W) after pooling over squares."""
    pooled = pool(fields.flatten(0, 2), side, ceil_mode=True).unflatten(0, fields.shape[:3])
    pooled_valid = pool(valid.flatten(1, 2).float(), side, ceil_mode=True)
    return _fair_crps(pooled) / _valid_share(pooled_valid)


def _fair_crps(fields: Tensor) -> Tensor:
    """The truth and the members (1 + M, B, ...) -> each sample's mean (B,). One member gives its MAE."""
    truth = fields[0].flatten(1)
    members = fields[1:].flatten(2)
    count = len(members)
    crps = (members - truth).abs().mean((0, 2))
    for offset in range(1, count):
        distances = (members[offset:] - members[:-offset]).abs().mean(2)
        crps = crps - distances.sum(0) / (count * (count - 1))
    return crps
