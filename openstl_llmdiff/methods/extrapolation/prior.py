"""The motion prior: the observed frames carried along with the flow, as features that a network corrects."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from openstl_llmdiff.core.checks import require_count
from openstl_llmdiff.core.settings import Settings, section
from openstl_llmdiff.motion.advection import departure_points, distance_outside, sample_at
from openstl_llmdiff.motion.flow import FlowSettings, optical_flow
from openstl_llmdiff.motion.smoothing import smooth


class PriorFields(NamedTuple):
    """What steady motion alone predicts, on the grid of the forecast.

    Attributes:
        advected: The latest frame, (B, T', C, H, W). What flows in is taken from the nearest pixel.
        trend: How much the latest frame exceeds the mean of the earlier ones in the same air, likewise.
        inflow_and_speed: How far outside the grid the air comes from, and how fast, (B, T', 2, H, W).
    """

    advected: Tensor
    trend: Tensor
    inflow_and_speed: Tensor


@dataclass(frozen=True)
class MotionPrior:
    """Advects frames, and splits them into scales as STEPS does.

    Attributes:
        history: How many of the latest frames give the motion and the trend.
        flow: The settings of the optical flow.
        band_sigmas: The standard deviations, in pixels, of the Gaussians that part a frame into bands.
        trend_sigmas: The same for the trend.
        cells_per_sigma: How finely those Gaussians are resolved; see `smooth`.
        saturation_pixels: The inflow distance, and the distance a frame, at which their features level off.
        motion_scale: Brings those two features to sizes near 1.
        frame_scale: Does so for the advected frame.
        band_scale: Does so for the bands.
        correction_unit: How much a feature of 1 with a gain of 1 changes a frame, on the 0..1 scale.
        lead_gain_scale: The factor on the weights of `LeadGains`. Adam moves a weight by about its rate
            in each update, and these gains have to travel about a unit.
    """

    history: int = 4
    flow: FlowSettings = field(default_factory=FlowSettings)
    band_sigmas: Sequence[float] = (1, 2, 4, 8, 20)
    trend_sigmas: Sequence[float] = (2, 6)
    cells_per_sigma: float = 2.5
    saturation_pixels: float = 8
    motion_scale: float = 2
    frame_scale: float = 4
    band_scale: float = 20
    correction_unit: float = 0.05
    lead_gain_scale: float = 20

    def __post_init__(self) -> None:
        require_count("prior.history", self.history)

    @classmethod
    def from_settings(cls, settings: Settings | None) -> Self:
        """Build the prior of a config's `prior` section, in which `flow` is a section too."""
        with section("prior"):
            options = dict(settings or {})
            flow = FlowSettings(**options.pop("flow", {}))
            return cls(flow=flow, **options)

    @property
    def feature_count(self) -> int:
        """How many fields `features` makes of each channel."""
        others = ("advected frame", "inflow", "speed", "constant")
        return len(self.band_sigmas) + len(self.trend_sigmas) + len(others)

    def advect(self, observed: Tensor, leads: int) -> tuple[PriorFields, Tensor]:
        """Carry the latest frames forward with their own motion.

        Args:
            observed: float32 frames (B, T, C, H, W) on 0..1, of any size.
            leads: The number of lead times, T'.

        Returns:
            The fields, and the departure points (B, T', 2, H, W): where the air is in the latest frame.
        """
        recent = observed[:, -self.history :]
        flow = optical_flow(recent.mean(2), self.flow)
        newest_first = recent.flip(1).unbind(1)
        points = departure_points(flow, leads + len(newest_first) - 1)
        distances = [distance_outside(at_step) for at_step in points]
        speed = self._saturate(torch.hypot(flow[:, :1], flow[:, 1:]))

        advected, trends, inflow_and_speed = [], [], []
        for lead in range(leads):
            latest, *earlier = _same_air(newest_first, points[lead:], distances[lead:])
            earlier_mean = torch.stack(earlier).mean(0) if earlier else latest
            inflow = self._saturate(distances[lead])
            advected.append(latest)
            trends.append(latest - earlier_mean)
            inflow_and_speed.append(torch.cat([inflow, speed], dim=1))
        fields = PriorFields(
            advected=torch.stack(advected, dim=1),
            trend=torch.stack(trends, dim=1),
            inflow_and_speed=torch.stack(inflow_and_speed, dim=1),
        )
        return fields, torch.stack(points[:leads], dim=1)

    def _saturate(self, pixels: Tensor) -> Tensor:
        return self.motion_scale * torch.tanh(pixels / self.saturation_pixels)

    def features(self, fields: PriorFields) -> Tensor:
        """What a network sees of the prior: (B, T', `feature_count` x C, H, W), in sizes near 1."""
        advected, trend, inflow_and_speed = (frames.flatten(0, 1) for frames in fields)
        smoothed_frames = [smooth(advected, sigma, self.cells_per_sigma) for sigma in self.band_sigmas]
        smoothed_trends = [smooth(trend, sigma, self.cells_per_sigma) for sigma in self.trend_sigmas]
        frame_bands = [fine - coarse for fine, coarse in pairwise([advected, *smoothed_frames])]
        trend_bands = [fine - coarse for fine, coarse in pairwise(smoothed_trends)]
        bands = [*frame_bands, *trend_bands, *smoothed_trends[-1:]]

        inflow, speed = inflow_and_speed.split(1, dim=1)
        features = [
            self.frame_scale * advected,
            *(band.mul_(self.band_scale) for band in bands),
            inflow.expand_as(advected),
            speed.expand_as(advected),
            torch.ones_like(advected),
        ]
        return torch.cat(features, dim=1).unflatten(0, fields.advected.shape[:2])

    def correction(self, features: Tensor, gains: Tensor, channels: int) -> Tensor:
        """Features and a gain for each, (B, T', K x C, H, W) -> the change of the frames (B, T', C, H, W)."""
        weighted = (features * gains).unflatten(2, (-1, channels))
        return self.correction_unit * weighted.sum(2)


def _same_air(
    frames: Sequence[Tensor], points: Sequence[Tensor], distances: Sequence[Tensor]
) -> list[Tensor]:
    """Each frame, newest first, at its own departure points, which lie `distances` outside the grid."""
    aligned = [sample_at(frames[0], points[0])]
    for age in range(1, len(frames)):
        earlier = sample_at(frames[age], points[age])
        # Air that was not on the grid yet shows no trend.
        outside = distances[age].clamp(max=1)
        aligned.append(earlier.lerp_(aligned[-1], outside))
    return aligned


class LeadGains(nn.Module):
    """The share of the gains that depends on lead time alone, which a network would be slow to learn.

    Args:
        size: The gains' axes before height and width.
        scale: The factor on the weights.
    """

    def __init__(self, size: Sequence[int], scale: float) -> None:
        super().__init__()
        self.scale = scale
        self.table = nn.Parameter(torch.zeros(*size, 1, 1))

    def forward(self) -> Tensor:
        """The gains, (*size, 1, 1)."""
        return self.scale * self.table
