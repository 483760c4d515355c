"""The motion prior: the observed frames carried along with the flow, and the parts a network corrects."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import torch
from torch import Tensor, nn

from openstl_llmdiff.motion.advection import departure_points, distance_outside, sample_at
from openstl_llmdiff.motion.flow import optical_flow
from openstl_llmdiff.motion.smoothing import smooth

HISTORY = 4  # The latest frames, which give the motion and the trend.
BANDS = (1, 2, 4, 8, 20)  # Deviations in pixels that part the advected frame into scales.
TRENDS = (2, 6)
PARTS = len(BANDS) + len(TRENDS) + 4
"""How many fields `split_parts` makes of each channel."""


@dataclass(frozen=True)
class Prior:
    """What steady motion alone predicts. Each field is (B, T', C, H, W) on the grid of the forecast."""

    advected: Tensor
    """The latest frame. What flows in is taken from the nearest pixel."""
    trend: Tensor
    """How much the latest frame exceeds the mean of the earlier ones, in the same air."""
    origins: Tensor
    """Where the air is in the latest frame, with x and y for channels."""
    cues: Tensor
    """How far outside the grid that is, and the speed, both on a scale near 1."""

    @classmethod
    def of(cls, observed: Tensor, leads: int) -> Self:
        """From float32 frames (B, T, C, H, W) on 0..1, of any size."""
        frames = observed[:, -HISTORY:].flip(1).unbind(1)
        flow = optical_flow(observed[:, -HISTORY:].mean(2))
        places = departure_points(flow, leads + len(frames) - 1)
        outside = [distance_outside(place) for place in places]
        advected, trends = [], []
        for lead in range(leads):
            aligned = [sample_at(frames[0], places[lead])]
            for age in range(1, len(frames)):
                # Air that was not on the grid yet shows no trend.
                earlier, unseen = sample_at(frames[age], places[lead + age]), outside[lead + age].clamp(max=1)
                aligned.append(earlier.lerp_(aligned[-1], unseen))
            advected.append(aligned[0])
            trends.append(aligned[0] - torch.stack(aligned[1:] or aligned).mean(0))
        speed = torch.hypot(*flow.split(1, dim=1)).div(8).tanh()
        cues = [torch.cat([distance.div(8).tanh(), speed], dim=1) * 2 for distance in outside[:leads]]
        return cls(*(torch.stack(field, dim=1) for field in (advected, trends, places[:leads], cues)))


def split_parts(advected: Tensor, trend: Tensor, cues: Tensor) -> Tensor:
    """A prior's fields -> (B, T', PARTS C, H, W), of sizes near 1: its scales, as in STEPS, and cues."""
    images, trend = advected.flatten(0, 1), trend.flatten(0, 1)
    levels = [images, *(smooth(images, deviation) for deviation in BANDS)]
    trends = [smooth(trend, deviation) for deviation in TRENDS]
    bands = [
        20 * (fine - coarse)
        for fine, coarse in (*pairwise(levels), *pairwise([*trends, trend.new_zeros(())]))
    ]
    others = [cue.expand_as(images) for cue in cues.flatten(0, 1).split(1, dim=1)]
    return torch.cat([4 * images, *bands, *others, torch.ones_like(images)], dim=1).unflatten(
        0, cues.shape[:2]
    )


def weigh_parts(parts: Tensor, gains: Tensor, channels: int) -> Tensor:
    """Parts and a gain for each, both (B, T', K C, H, W) -> a change of the frames (B, T', C, H, W)."""
    return 0.05 * (parts * gains).unflatten(2, (-1, channels)).sum(2)


class LeadGains(nn.Module):
    """The share of the gains that depends on lead time alone, which a network would be slow to learn."""

    def __init__(self, *size: int) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.zeros(*size, 1, 1))

    def forward(self) -> Tensor:
        # Adam moves a weight by about its rate each update, and these have to travel about a unit.
        return 20 * self.table
