"""The forecast distribution of a pixel: a rising, piecewise-linear map from a Gaussian to encoded rain."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from openstl_llmdiff.core.encoding import LogRainEncoding

MEDIAN, SLOPES, DETAIL_GAIN = slice(0, 1), slice(1, -1), slice(-1, None)
"""The channels of a map: its value at z = 0, its slope on each piece, and a gain on advected pixel detail.

Values under 0 are dry, so the map also holds the probability of rain.
"""


@dataclass(frozen=True)
class QuantileMap:
    """How the network's outputs become maps. Outputs of 0 give advected rain with a growing spread.

    Attributes:
        knots: The values of the standard normal z at which the slope changes. 0 is one of them.
        slope_unit: The size of a slope, in encoded rain for each standard deviation.
        decay: By how much the median starts out below the advected rain, at long lead times.
        largest_gain: The largest gain on the detail. It is over 1, as reading between cells blurs them.
        gain_logits: The gain's logit at the issue time and at long lead times, for outputs of 0.
        largest_rate: No member has more, in mm/h.
    """

    knots: Sequence[float] = (-1, 0, 1, 2)
    slope_unit: float = 0.3
    decay: float = 0.1
    largest_gain: float = 1.2
    gain_logits: Sequence[float] = (3, -3)
    largest_rate: float = 600.0

    @property
    def channels(self) -> int:
        """How many outputs a map takes."""
        return len(self.knots) + 3

    @property
    def pieces(self) -> list[tuple[float, float]]:
        """The range of z of each piece."""
        return list(pairwise([-math.inf, *self.knots, math.inf]))

    def from_outputs(self, outputs: Tensor, advected: Tensor, uncertainty: Tensor) -> Tensor:
        """Make maps (N, `channels`, h, w).

        Args:
            outputs: The network's, in that shape.
            advected: The advected encoded rain, (N, 1, h, w).
            uncertainty: (N, 1, 1, 1), from 0 at the issue time towards 1.
        """
        median = advected + uncertainty * (outputs[:, MEDIAN] - self.decay)
        slopes = uncertainty * self.slope_unit * F.softplus(2 * outputs[:, SLOPES])
        first, last = self.gain_logits
        gain = self.largest_gain * torch.sigmoid(
            outputs[:, DETAIL_GAIN] + first + (last - first) * uncertainty
        )
        return torch.cat([median, slopes, gain], dim=1)

    def quantiles(self, maps: Tensor, z: Tensor, detail: Tensor | float = 0.0) -> Tensor:
        """Maps (N, `channels`, P) at z (N, L), with detail (N, 1, P) -> encoded rain (N, L, P)."""
        lengths = [z.clamp(low, high) - min(max(0, low), high) for low, high in self.pieces]
        centre = maps[:, MEDIAN] + maps[:, DETAIL_GAIN] * detail
        return torch.baddbmm(centre, torch.stack(lengths, dim=-1), maps[:, SLOPES])


@dataclass(frozen=True)
class Pinball:
    """The training loss: the CRPS of stretched rain, estimated by the pinball loss at a few random levels.

    Attributes:
        levels: Quantile levels for each crop.
        validation_levels: The same in validation, where they are fixed.
        centre: The mean of the z that they are drawn from. High levels decide on heavy and on unlikely rain.
        spread: Its standard deviation.
        stretch: Encoded rain v is scored as v + stretch v², which lies between its logarithm and mm/h.
        leak: The slope of the loss where a dry quantile meets rain. With none, a dry network stays dry.
    """

    levels: int = 6
    validation_levels: int = 16
    centre: float = 0.4
    spread: float = 1.25
    stretch: float = 1.0
    leak: float = 0.03

    def draw(self, offsets: Tensor, levels: int) -> tuple[Tensor, Tensor]:
        """One z in each of `levels` strata, at `offsets` (N, 1) in 0..1 -> z and their weights, (N, L)."""
        shares = (torch.arange(levels, device=offsets.device) + offsets) / levels
        standard = torch.special.ndtri(shares.clamp(0.003, 0.997))
        z = self.centre + self.spread * standard
        return z, self.spread * torch.exp((standard.square() - z.square()) / 2)

    def loss(self, quantiles: Tensor, target: Tensor, z: Tensor, weights: Tensor) -> Tensor:
        """Quantiles (N, L, P) at `z` against encoded rain (N, P) with NaN for missing -> the loss, (N,)."""
        truth = target.nan_to_num()[:, None]
        wet = quantiles.relu()
        errors = truth * (1 + self.stretch * truth) - wet * (1 + self.stretch * wet)
        errors = errors - (quantiles - wet) * (self.leak * (truth > 0))
        return _crps(errors, target, z, weights)

    def score(
        self, quantiles: Tensor, target: Tensor, z: Tensor, weights: Tensor, encoding: LogRainEncoding
    ) -> Tensor:
        """As `loss`, but the CRPS of log(1 + R), by which weights are chosen."""
        truth = encoding.decode(target.nan_to_num())[:, None]
        return _crps(truth.log1p() - encoding.decode(quantiles).log1p(), target, z, weights)


def _crps(errors: Tensor, target: Tensor, z: Tensor, weights: Tensor) -> Tensor:
    """Twice the pinball loss of truth minus quantiles, over all levels. A missing pixel counts as 0."""
    levels = torch.special.ndtr(z)[..., None]
    slopes = (levels - (errors < 0).float()) * target.isfinite()[:, None]
    return 2 * ((errors * slopes).mean(2) * weights).mean(1)
