"""The last half hour of a composite on cells of a fixed size, and what a network sees of it at a lead time.

Training and forecasting share this code. Points are (N, 2, h, w): x and then y, in cells.
"""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from openstl_llmdiff.core.encoding import LogRainEncoding
from openstl_llmdiff.core.settings import Settings, first_difference
from openstl_llmdiff.motion.advection import pixel_coordinates, sample_at
from openstl_llmdiff.motion.composite_flow import CompositeFlow
from openstl_llmdiff.motion.smoothing import shrink, smooth

COVERAGE, ROOT, RATE, WET = range(4)
"""The channels of cells: their means of being covered, of the rate's square root, the rate, and being wet.

None is a logarithm, so training can scale the rain of cells that it has cached.
"""

INPUTS = 32
"""The channels of `Scene.inputs`, in this order:

- 0 to 7, upwind by the local flow: rain, coverage, patchiness, wet share, the trends' coverage, 3 trends.
- 8 to 16, the means there: near rain and trend; middle coverage, rain, trend, 2 changes; wide rain, trend.
- 17 and 18, upwind by the broad flow: rain and coverage.
- 19 to 25, on the spot: rain, coverage, least rain, change, trend, and the near rain and trend.
- 26 and 27, halfway upwind: the near rain and trend.
- 28 to 31: the displacement, and the difference between the two flows'.
"""
ADVECTED_RAIN, ADVECTED_SEEN, SEEN_HERE = 0, 1, 20
VECTORS = slice(28, 32)
"""Two of the inputs are the tanh of vectors (x, y), which turn with the grid."""

TIMINGS = 6
"""The length of `SceneSettings.timing`."""
UNCERTAINTY = 1
"""The timing that grows from 0 to 1 as forecast errors do."""

# Under this coverage a cell's mean would be mostly rounding error.
_LEAST_COVERAGE = 0.01


@dataclass(frozen=True)
class InputScales:
    """The factor on each input that is named here, which brings all inputs to a similar size."""

    patchiness: float = 8.0
    wet_share: float = 0.5
    changes: float = 2.0
    near_trend: float = 3.0
    middle_rain: float = 2.0
    middle_changes: float = 5.0
    wide_rain: float = 3.0
    wide_trend: float = 10.0


@dataclass(frozen=True)
class SceneSettings:
    """The numbers that shape the network's inputs. Lengths are in cells.

    Attributes:
        cell_km: The side of a cell, whatever the radar's pixel is.
        ages: The frames nearest to these three ages in minutes are used, beside the newest.
        least_rate: Rates under this are dry, in mm/h.
        encoding: How rain is shown to the network.
        flow: How motion is estimated.
        scales: The size of each input.
        step_minutes: The longest step along a trajectory.
        sigmas: The standard deviations of the near, middle and wide means.
        fallbacks: The coverage at which each of those means is half replaced by the next wider one.
        fading: How far beyond the grid's edge the means lose their detail.
        near_fading_power: The near means lose theirs so many times as fast.
        displacements: The typical lengths of the displacement, and of its difference between the two flows.
        lead_scales: In minutes: a typical lead time, and how fast large and small features lose their skill.
    """

    cell_km: float = 4.0
    ages: Sequence[float] = (30, 20, 10)
    least_rate: float = 0.09
    encoding: LogRainEncoding = field(default_factory=LogRainEncoding)
    flow: CompositeFlow = field(default_factory=CompositeFlow)
    scales: InputScales = field(default_factory=InputScales)
    step_minutes: float = 15.0
    sigmas: Sequence[float] = (3, 10, 32)
    fallbacks: Sequence[float] = (0.05, 0.03, 0.01)
    fading: float = 10.0
    near_fading_power: int = 3
    displacements: Sequence[float] = (30, 8)
    lead_scales: Sequence[float] = (120, 30, 15)

    @classmethod
    def from_config(cls, settings: Settings | None) -> Self:
        """The settings of a config's `scene` section, in which every key is optional."""
        options = dict(settings or {})
        encoding = LogRainEncoding(**options.pop("encoding", {}))
        flow = CompositeFlow(**options.pop("flow", {}))
        scales = InputScales(**options.pop("scales", {}))
        return cls(encoding=encoding, flow=flow, scales=scales, **options)

    def matches(self, other: Self) -> bool:
        """Whether the settings are equal, where a config's lists are as good as tuples."""
        return first_difference(asdict(self), asdict(other), ignored=()) is None

    def choose_frames(self, ages: Sequence[float]) -> list[int]:
        """The indices of the four frames to use, of two or more. One frame may stand for several."""
        older = range(len(ages) - 1)
        nearest = [min((abs(ages[index] - wanted), index) for index in older)[1] for wanted in self.ages]
        return [*nearest, len(ages) - 1]

    def without_drizzle(self, frame: Tensor) -> Tensor:
        """A frame in mm/h with 0 for rates under `least_rate`, where services differ most. NaN stays."""
        return frame.masked_fill(frame < self.least_rate, 0)

    def to_cells(self, frame: Tensor, pixel_km: Sequence[float]) -> Tensor:
        """A frame (H, W) in mm/h with NaN for missing -> its cells (4, h, w), which span the same area."""
        sides = zip(frame.shape, pixel_km, strict=True)
        size = [max(1, round(pixels * km / self.cell_km)) for pixels, km in sides]
        rate = frame.nan_to_num()
        channels = torch.stack([frame.isfinite().to(rate), rate.sqrt(), rate, rate.sign()])
        return F.interpolate(channels[None], size, mode="bilinear", antialias=True)[0]

    def rain_and_seen(self, cells: Tensor) -> tuple[Tensor, Tensor]:
        """Cells (T, 4, h, w) -> the encoded rain of their covered part, and 1 where that is half or more."""
        coverage = cells[:, COVERAGE]
        typical_rate = (cells[:, ROOT] / coverage.clamp(min=_LEAST_COVERAGE)).square()
        return self.encoding.encode(typical_rate), (2 * coverage).clamp(max=1)

    def estimate_flows(self, cells: Tensor, ages: Sequence[float]) -> Tensor:
        """The local and the broad flow (2, 2, h, w) of the chosen frames' cells, in cells a minute."""
        distinct = list(dict.fromkeys(ages))
        frames = torch.stack([cells[ages.index(age)] for age in distinct])
        return self.flow.estimate(*self.rain_and_seen(frames), distinct)

    def with_gaps_filled(self, cells: Tensor, ages: Sequence[float], flow: Tensor) -> Tensor:
        """The chosen frames' cells, where ground that the newest has lost shows what the others saw.

        Args:
            cells: (4, 4, h, w).
            ages: The frames' ages in minutes.
            flow: (1, 2, h, w), in cells a minute.
        """
        newest = cells[-1]
        for older, age in reversed(list(zip(cells[:-1], ages[:-1], strict=True))):
            lost = (older[COVERAGE] - newest[COVERAGE]).clamp(min=0)
            origins = self.trace_back(flow, pixel_coordinates(flow)[None], age)
            newest = newest + lost * sample_at(older[None], origins)[0]
        return torch.cat([cells[:-1], newest[None]])

    def trace_back(self, flows: Tensor, points: Tensor, minutes: float) -> Tensor:
        """Where the air at `points` was `minutes` earlier, in each of `flows` (N, 2, H, W)."""
        steps = math.ceil(minutes / self.step_minutes)
        for _ in range(steps):
            points = points.sub(sample_at(flows, points), alpha=minutes / steps)
        return points

    def timing(self, lead: float, ages: Sequence[float]) -> Tensor:
        """The lead time and the chosen frames' ages, in minutes, as the network's `TIMINGS` scalar inputs."""
        typical, large, small = self.lead_scales
        of_lead = [lead / typical, math.sqrt(lead / (lead + large)), math.exp(-lead / small)]
        of_ages = [age / self.ages[1] - 1 for age in ages[:-1]]
        return torch.tensor(of_lead + of_ages)


class Scene:
    """The fields of one issue time, ready to be read along any trajectory.

    Args:
        settings: The model's.
        cells: (4, 4, h, w), of the frames that `settings.choose_frames` names.
        ages: Their ages in minutes.
        flows: (2, 2, h, w), from `settings.estimate_flows`.

    Attributes:
        rain: The newest frame's encoded rain, (1, 1, h, w).
    """

    def __init__(self, settings: SceneSettings, cells: Tensor, ages: Sequence[float], flows: Tensor) -> None:
        self.settings = settings
        self.size = cells.shape[-2:]
        all_rain, all_seen = settings.rain_and_seen(cells)
        rain, seen = all_rain[-1], all_seen[-1]
        self.rain = rain[None, None]

        # The change along the flow is growth and decay.
        centres = pixel_coordinates(rain)
        origins = torch.stack([centres - flows[0] * age for age in ages[:-1]])
        older = torch.stack([all_rain[:-1] * all_seen[:-1], all_seen[:-1]], dim=1)
        older_rain, older_seen = sample_at(older, origins).unbind(1)
        comparable = self._inside(origins)[:, 0] * seen
        trends = (rain * older_seen - older_rain) * comparable
        trend = trends.mean(0)
        trend_seen = (older_seen * comparable).mean(0)

        # The change at a fixed place reveals orographic rain and clutter.
        changes = (rain - all_rain[:-1]) * all_seen[:-1] * seen
        least_rain = (rain - changes.amax(0).clamp(min=0)) * seen

        coverage = cells[-1, COVERAGE].clamp(min=_LEAST_COVERAGE)
        patchiness = (settings.encoding.encode(cells[-1, RATE] / coverage) - rain) * seen
        wet_share = cells[-1, WET] / coverage * seen
        seen_rain = rain * seen
        scales = settings.scales
        texture = scales.patchiness * patchiness, scales.wet_share * wet_share
        self._moving = torch.stack([seen_rain, seen, *texture, trend_seen, *scales.changes * trends])
        mean_changes = scales.changes * changes.mean(0), scales.changes * trend
        self._fixed = torch.stack([seen_rain, seen, least_rain, *mean_changes])
        self._means = self._smoothed(
            torch.stack([seen, seen_rain, trend, trends.abs().mean(0), changes.abs().mean(0)])
        )

    def inputs(self, points: Tensor, departures: Tensor) -> Tensor:
        """What the network sees of one lead time.

        Args:
            points: Where to forecast, (1, 2, h, w).
            departures: Where the air there was at the issue time, by each flow, (2, 2, h, w).

        Returns:
            (`INPUTS`, h, w).
        """
        local, broad = departures.split(1)
        upstream = self._read_means(self._means, local)
        # Beyond the edge the means repeat their last value, which would draw streaks.
        fade = (-self._beyond(local) / self.settings.fading).exp()
        upstream[:, :2] *= fade**self.settings.near_fading_power
        upstream[:, 2:3] *= fade

        by_local = self.read(self._moving[None], local)
        by_broad = self.read(self._moving[None, :2], broad)
        middle_scale = self.settings.scales.middle_rain
        middle_rain = upstream[:, 3] / middle_scale
        for advected in by_local, by_broad:
            # Missing is not dry: unseen air starts from the rain around it.
            advected[:, ADVECTED_RAIN] += (1 - advected[:, ADVECTED_SEEN]) * middle_rain

        here = self.read(self._fixed[None], points)
        around = self._read_means(self._means[:, :4], points)
        near_rain = around[:, :1] + around[:, 3:] / middle_scale
        halfway = self._read_means(self._means[:, :2], (points + local) / 2)

        typical_displacement, typical_difference = self.settings.displacements
        displacement = torch.tanh((points - local) / typical_displacement)
        difference = torch.tanh((broad - local) / typical_difference)
        fields = [by_local, upstream, by_broad, here, near_rain, around[:, 1:2], halfway]
        return torch.cat([*fields, displacement, difference], dim=1)[0]

    def read(self, fields: Tensor, points: Tensor) -> Tensor:
        """Fields (N, C, h, w) on the cells at `points`, and 0 beyond the grid."""
        return sample_at(fields, points) * self._inside(points)

    def _smoothed(self, fields: Tensor) -> Tensor:
        """Coverage, rain, trend and two mean changes -> 9 means of them, on cells twice as large."""
        fields = shrink(fields[None], 2)
        near_sigma, middle_sigma, wide_sigma = (sigma / 2 for sigma in self.settings.sigmas)
        near = smooth(fields[:, :3], near_sigma)
        middle = smooth(fields, middle_sigma)
        wide = smooth(fields[:, :3], wide_sigma)

        near_fallback, middle_fallback, wide_fallback = self.settings.fallbacks
        overall = fields[:, 1:3].mean((2, 3), keepdim=True)
        wide_rain, wide_trend = _covered_mean(wide, overall, wide_fallback).split(1, dim=1)
        middle_rain = _covered_mean(middle[:, :2], wide_rain, middle_fallback)
        near_rain = _covered_mean(near[:, :2], middle_rain, near_fallback)
        scales = self.settings.scales
        of_near = [near_rain - middle_rain, scales.near_trend * near[:, 2:]]
        of_middle = [middle[:, :1], scales.middle_rain * middle_rain, scales.middle_changes * middle[:, 2:]]
        of_wide = [scales.wide_rain * wide_rain, scales.wide_trend * wide_trend]
        return torch.cat([*of_near, *of_middle, *of_wide], dim=1)

    def _read_means(self, means: Tensor, points: Tensor) -> Tensor:
        return sample_at(means, rescale_points(points, self.size, means.shape[-2:]))

    def _beyond(self, points: Tensor) -> Tensor:
        """How many cells each point lies outside the grid, along x and y together, (N, 1, h, w)."""
        height, width = self.size
        x, y = points.split(1, dim=1)
        return (x - x.clamp(0, width - 1)).abs() + (y - y.clamp(0, height - 1)).abs()

    def _inside(self, points: Tensor) -> Tensor:
        return (1 - self._beyond(points)).clamp(min=0)


def _covered_mean(smoothed: Tensor, wider: Tensor, fallback: float) -> Tensor:
    """Divide smoothed fields by their first channel, the coverage. Where that is low, tend to `wider`."""
    return (smoothed[:, 1:] + fallback * wider) / (smoothed[:, :1] + fallback)


def rescale_points(points: Tensor, size: Sequence[int], new_size: Sequence[int]) -> Tensor:
    """Points (..., 2, h, w) on a grid of `size` -> the same places on a grid of `new_size` over that area."""
    x, y = (points + 0.5).unbind(-3)
    return torch.stack([x * (new_size[1] / size[1]), y * (new_size[0] / size[0])], dim=-3) - 0.5
