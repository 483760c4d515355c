"""The `rain` method: its loss on crops, and the way from whole frames to members."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from openstl_llmdiff.core.errors import ConfigError
from openstl_llmdiff.core.needs import InputNeeds
from openstl_llmdiff.core.settings import Settings, section
from openstl_llmdiff.methods.base import BaseMethod, Lead
from openstl_llmdiff.methods.rain.distribution import Pinball, QuantileMap
from openstl_llmdiff.methods.rain.members import MemberSampler
from openstl_llmdiff.methods.rain.network import NetworkSettings
from openstl_llmdiff.methods.rain.noise import NoiseSettings
from openstl_llmdiff.motion.advection import pixel_coordinates, sample_at
from openstl_llmdiff.motion.scene import ADVECTED_RAIN, UNCERTAINTY, WET, Scene, SceneSettings
from openstl_llmdiff.motion.smoothing import smooth

NEEDS = {
    "quantity": "rain_rate",
    "min_frames": 2,
    "history": 30,
    "minutes": (2, 15),
    "pixel_km": (0.25, 4),
    "horizon": 120,
    "max_horizon": 180,
}
"""The defaults of the config's `needs`: what the shipped recipe trains for."""

# The network takes a larger grid in bands of about this many cells, which need under 1 GB each.
BAND_CELLS = 500_000
# On a small grid it takes several lead times at once, up to this many cells, which is a quarter faster.
BATCH_CELLS = 20_000
# Echoes are clutter, or a lone small shower, unless they fill this share of some square of so many cells.
SHOWER_SHARE, SHOWER_CELLS = 0.25, 3
# Then rain is forecast only about this many cells around them.
ECHO_REACH = 3


class RainNowcast(BaseMethod):
    """Forecasts rain on any grid and time step, by one pass of a small network for each lead time.

    The network works on cells of a fixed size, and gives the distribution of the radar's pixels in each.
    All members share that pass, and nothing is fed back, so no forecast can run away.

    Args:
        network: The fields of `NetworkSettings`.
        scene: The fields of `SceneSettings`. The datasets need the same.
        distribution: The fields of a `QuantileMap`.
        noise: The fields of `NoiseSettings`. Training does not use them.
        objective: The fields of a `Pinball`.
        needs: The fields of `InputNeeds`.
        attention: The backend of cuboid attention.
        precision: Of the network: "bf16", "fp32", or "auto", which is fp32 as it is so small.
    """

    stochastic = True
    fields = ()

    def __init__(
        self,
        network: Settings | None = None,
        scene: Settings | None = None,
        distribution: Settings | None = None,
        noise: Settings | None = None,
        objective: Settings | None = None,
        needs: Settings | None = None,
        attention: str = "auto",
        precision: str = "auto",
    ) -> None:
        super().__init__(attention, precision)
        with section("model.scene"):
            self.scene = SceneSettings.from_config(scene)
        with section("model.distribution"):
            self.distribution = QuantileMap(**distribution or {})
        with section("model.noise"):
            self.noise = NoiseSettings(**noise or {})
        with section("model.objective"):
            self.objective = Pinball(**objective or {})
        with section("model.needs"):
            self._needs = InputNeeds(**{**NEEDS, **(needs or {})})
        with section("model.network"):
            self.layout = NetworkSettings(**network or {})
            self.network = self._adopt(self.layout.build(self.distribution.channels))

    @property
    def needs(self) -> InputNeeds:
        """Which radar the method takes, and how far it forecasts."""
        return self._needs

    @property
    def in_bf16(self) -> bool:
        """Whether the network runs in bf16."""
        return self.precision == "bf16"

    def constants(self) -> dict[str, Any]:
        """The constructor's arguments that shape a forecast, with all defaults written out."""
        return {
            "network": asdict(self.layout),
            "scene": asdict(self.scene),
            "distribution": asdict(self.distribution),
            "noise": asdict(self.noise),
            "needs": asdict(self.needs),
        }

    def check_dataset(self, dataset: object) -> None:
        """Raise `ConfigError` unless the dataset prepares the network's inputs as a forecast does."""
        scene = getattr(dataset, "scene", None)
        if not isinstance(scene, SceneSettings):
            raise ConfigError(f"RainNowcast trains on a CompositeDataset, not on a {type(dataset).__name__}.")
        if not scene.matches(self.scene):
            raise ConfigError("The dataset's scene differs from model.scene: give both the same settings.")

    def forward(
        self,
        observed: Tensor,
        timing: Tensor,
        target: Tensor,
        target_points: Tensor,
        detail: Tensor,
        mode: str = "predict",
    ) -> dict[str, Tensor] | list[dict[str, Tensor]]:
        """Score a batch of a `CompositeDataset`, whose tensors begin with the axes (samples, crops).

        Returns:
            For the mode "loss", the training loss. Otherwise each sample's `loss`: the CRPS of log(1 + R).
        """
        maps = self.maps(observed.flatten(0, 1), timing.flatten(0, 1))
        maps = sample_at(maps, target_points.flatten(0, 1)).flatten(2)
        target = target.flatten(2).flatten(0, 1)
        detail = detail.flatten(2).flatten(0, 1)[:, None]
        objective = self.objective
        if mode == "loss":
            z, weights = objective.draw(torch.rand(len(maps), 1, device=maps.device), objective.levels)
            quantiles = self.distribution.quantiles(maps, z, detail)
            return {"loss": objective.loss(quantiles, target, z, weights).mean()}
        z, weights = objective.draw(maps.new_full((len(maps), 1), 0.5), objective.validation_levels)
        quantiles = self.distribution.quantiles(maps, z, detail)
        scores = objective.score(quantiles, target, z, weights, self.scene.encoding)
        return [{"loss": score} for score in scores.view(len(observed), -1).mean(1)]

    def maps(self, inputs: Tensor, timing: Tensor) -> Tensor:
        """The network's inputs (N, C, h, w) and timings (N, T) -> each cell's `QuantileMap`."""
        with self.autocast():
            outputs = self.network(inputs, timing)
        advected = inputs[:, ADVECTED_RAIN, None]
        uncertainty = timing[:, UNCERTAINTY, None, None, None]
        return self.distribution.from_outputs(outputs.float().contiguous(), advected, uncertainty)

    def stream(
        self,
        frames: Tensor,
        ages: Sequence[float],
        pixel_km: tuple[float, float],
        lead_minutes: Sequence[float],
        members: int,
        seed: int,
    ) -> Iterator[Lead]:
        """Forecast one lead time after another; see `BaseMethod.stream`."""
        settings = self.scene
        chosen = settings.choose_frames(ages)
        ages = [ages[index] for index in chosen]
        cells = torch.stack(
            [settings.to_cells(settings.without_drizzle(frames[index]), pixel_km) for index in chosen]
        )
        may_rain = _where_it_may_rain(cells[:, WET])
        seen = settings.rain_and_seen(cells[-1:])[1][None]
        flows = settings.estimate_flows(cells, ages)
        scene = Scene(settings, settings.with_gaps_filled(cells, ages, flows[:1]), ages, flows)
        del cells
        newest = settings.without_drizzle(frames[-1])
        side_km = math.sqrt(pixel_km[0] * pixel_km[1])
        sampler = MemberSampler(scene, newest, side_km, self.distribution, self.noise, members, seed)

        height, width = scene.size
        east = flows[0, 0] * (pixel_km[1] * newest.shape[1] / width)
        south = flows[0, 1] * (pixel_km[0] * newest.shape[0] / height)
        motion = torch.stack([east, south])

        # The third flow carries the noise.
        flows = torch.cat([flows, smooth(flows[1:], self.noise.steering_sigma)])
        for lead, maps, departures in self._lead_maps(scene, flows, ages, lead_minutes):
            maps *= sample_at(may_rain, departures[:1])[0]
            seen_upwind = scene.read(seen, departures[:1])[0]
            yield Lead(*sampler.draw(lead, maps, seen_upwind, departures[::2]), motion)

    def _lead_maps(
        self, scene: Scene, flows: Tensor, ages: Sequence[float], lead_minutes: Sequence[float]
    ) -> Iterator[tuple[float, Tensor, Tensor]]:
        """Each lead time with its maps (C, h, w), and with its departure points (N, 2, h, w) in `flows`."""
        height, width = scene.size
        stride = self.network.stride
        points = pixel_coordinates(flows.new_empty(height + -height % stride, width + -width % stride))[None]
        departures = points.expand(len(flows), -1, -1, -1)
        batch_size = max(BATCH_CELLS // (height * width), 1)
        previous = 0.0
        for first in range(0, len(lead_minutes), batch_size):
            leads = lead_minutes[first : first + batch_size]
            trajectory = []
            for lead in leads:
                departures = self.scene.trace_back(flows, departures, lead - previous)
                trajectory.append(departures)
                previous = lead
            timings = torch.stack([self.scene.timing(lead, ages) for lead in leads])
            batch = self._whole_maps(scene, points, trajectory, timings.to(self.device, non_blocking=True))
            for lead, maps, origins in zip(leads, batch, trajectory, strict=True):
                yield lead, maps, origins[..., :height, :width]

    def _whole_maps(
        self, scene: Scene, points: Tensor, trajectory: Sequence[Tensor], timings: Tensor
    ) -> Tensor:
        """The maps (N, C, h, w) of the scene's cells, for the departure points of N lead times."""
        height, width = scene.size
        reach = self.network.reach
        band = max(BAND_CELLS // (width * reach), 1) * reach
        parts = []
        for top in range(0, height, band):
            rows = slice(max(top - reach, 0), top + band + reach)
            inputs = [scene.inputs(points[:, :, rows], departures[:2, :, rows]) for departures in trajectory]
            maps = self.maps(torch.stack(inputs), timings)
            parts.append(maps[:, :, top - rows.start :][:, :, :band])
        return torch.cat(parts, dim=2)[:, :, :height, :width]


def _where_it_may_rain(wet: Tensor) -> Tensor:
    """The frames' wet shares (T, h, w) -> (1, 1, h, w): 1 everywhere, or on a dry day only around echoes.

    The network learnt from rainy days, on which rain may always form or flow in.
    """
    wet = wet[:, None]
    fullest_square = F.avg_pool2d(wet, SHOWER_CELLS, stride=1, padding=SHOWER_CELLS // 2).amax()
    near_echoes = F.max_pool2d(wet[-1:].sign(), 2 * ECHO_REACH - 1, stride=1, padding=ECHO_REACH - 1)
    return torch.maximum(smooth(near_echoes, 1).mul_(2).clamp_(max=1), fullest_square >= SHOWER_SHARE)
