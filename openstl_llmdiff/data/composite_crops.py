"""Cuts training crops from one issue time of a composite, with the faults and variety of other radars."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from openstl_llmdiff.data.composite_source import CompositeSource, Neighbours
from openstl_llmdiff.motion.advection import pixel_coordinates, sample_at
from openstl_llmdiff.motion.scene import (
    ADVECTED_SEEN,
    COVERAGE,
    RATE,
    ROOT,
    SEEN_HERE,
    VECTORS,
    WET,
    Scene,
    rescale_points,
)

# A region's side in crops. It leaves room upwind for the rain that flows in.
REGION_CROPS = 2.25
# The chance of a dry cell to be a crop's centre, against a wet one's.
DRY_CHANCE = 0.04
# Lead times past this many minutes are drawn less often, as few users ask for them.
USUAL_HORIZON, LONG_LEAD_CHANCE = 120, 0.3
# The reach of a lost radar, in cells: from one mountain's shadow to a radar's whole range.
LOST_RADIUS = (8, 40)
# This share of crops keeps its true cells, or speed. A forecast reads cells without interpolating them.
UNSCALED = 0.2
# The inverse of tanh is infinite at 1.
SATURATED = 0.9999


@dataclass(frozen=True)
class Augmentation:
    """How far samples stray from the archive. The defaults change nothing.

    Attributes:
        turn: Mirror at random, and turn by any angle.
        intensity: The standard deviation of the logarithm of a factor on the rain. It also moves the rate
            at which a service cuts rain off.
        zoom: The largest logarithm of a factor on all lengths.
        stretch: The same for a factor on one axis and a divisor on the other.
        tempo: The largest logarithm of a factor on all times.
        lost_radar: The chance that a disc is missing from some or all frames.
        lost_frames: The chance that some of the older frames are missing.
    """

    turn: bool = False
    intensity: float = 0.0
    zoom: float = 0.0
    stretch: float = 0.0
    tempo: float = 0.0
    lost_radar: float = 0.0
    lost_frames: float = 0.0


class Region:
    """A rainy part of one issue time, which several crops share.

    Where it lies, and where its crops do, follows from the observed frames alone. Choosing by the rain that
    came later would teach the model to expect too much.

    Args:
        source: The archive.
        issue: The index of the newest observed frame.
        side: The side of a crop, in cells.
        augmentation: What to change.
        random: Decides everything.
    """

    def __init__(
        self,
        source: CompositeSource,
        issue: int,
        side: int,
        augmentation: Augmentation,
        random: np.random.Generator,
    ) -> None:
        self.source = source
        self.issue = issue
        self.side = side
        self.augmentation = augmentation
        self.random = random

        rows, columns = self._choose_area()
        self.corner = torch.tensor([columns.start, rows.start]).view(2, 1, 1)
        loses_frames = random.random() < augmentation.lost_frames
        past = source.past(issue)
        indices, self.ages = source.chosen(self._some_of(past) if loses_frames else past)
        self.cells = torch.stack([source.cells(index)[:, rows, columns] for index in indices]).float()

        self.intensity = math.exp(random.normal() * augmentation.intensity)
        self.cells[:, ROOT] *= math.sqrt(self.intensity)
        self.cells[:, RATE] *= self.intensity
        if random.random() < augmentation.lost_radar:
            self._lose_radar()

        if loses_frames:
            self.flows = source.settings.estimate_flows(self.cells, self.ages)
        else:
            self.flows = source.flows(issue)[..., rows, columns].float()
        self.scene = Scene(source.settings, self.cells, self.ages, self.flows)

    def crop(self) -> dict[str, Tensor]:
        """One crop at a random lead time. Its target is one random pixel of the radar in each cell.

        Returns:
            `observed`, the network's inputs (C, h, w), and `timing`, its scalar inputs. `target` (h, w), the
            encoded rain or NaN; `target_points` (2, h, w), where in the crop its pixels lie; and `detail`
            (h, w), by how much the pixels upwind of them stood out from their cells.
        """
        settings = self.source.settings
        target_index, lead = self._choose_lead()
        tempo = 1.0 if self.random.random() < UNSCALED else self._factor(self.augmentation.tempo)
        to_region = self._choose_axes()
        to_crop = to_region.inverse()

        in_crop = pixel_coordinates(torch.empty(self.side, self.side))
        centre = self._choose_centre(lead, self.side * float(to_region.det().abs().sqrt()))
        points = centre + _mapped(to_region, in_crop - (self.side - 1) / 2)
        departures = settings.trace_back(self.flows, points.expand(2, -1, -1, -1), lead)
        inputs = self.scene.inputs(points[None], departures)
        inputs[VECTORS] = _mapped(to_crop, inputs[VECTORS].clamp(-SATURATED, SATURATED).atanh()).tanh()

        jitter = torch.from_numpy(self.random.random(points.shape, np.float32) - 0.5)
        target, target_points = self._nearest_pixels(target_index, points + _mapped(to_region, jitter))
        offsets = target_points - points
        upwind, upwind_points = self._nearest_pixels(self.issue, departures[0] + offsets)
        detail = upwind - sample_at(self.scene.rain, upwind_points[None])[0, 0]
        return {
            "observed": inputs,
            "timing": settings.timing(lead * tempo, [age * tempo for age in self.ages]),
            # Forecasts are made only where the newest frame has coverage.
            "target": target.masked_fill(inputs[SEEN_HERE] < 0.5, torch.nan),
            "target_points": in_crop + _mapped(to_crop, offsets),
            "detail": detail.nan_to_num() * inputs[ADVECTED_SEEN],
        }

    def _choose_area(self) -> tuple[slice, slice]:
        cells = self.source.cells(self.issue)
        side = round(REGION_CROPS * self.side)
        stride = 4  # a rough place will do
        centre = stride * self._rainy_cell(cells[:, ::stride, ::stride].float())
        centre = centre + self.random.integers(-side // 6, side // 6, 2)
        last_corner = np.maximum(np.flip(cells.shape[1:]) - side, 0)
        left, top = np.clip(centre - side // 2, 0, last_corner).tolist()
        return slice(top, top + side), slice(left, left + side)

    def _rainy_cell(self, cells: Tensor) -> NDArray[np.intp]:
        """The x and y of a random covered cell, most often a wet one."""
        chances = cells[WET] + DRY_CHANCE * cells[COVERAGE]
        totals = chances.numpy().cumsum(dtype=np.float64)
        index = np.searchsorted(totals, totals[-1] * self.random.random())
        return np.flip(np.unravel_index(index, chances.shape))

    def _some_of(self, past: Neighbours) -> Neighbours:
        """The frames of a feed that has just started, or that has gaps."""
        older = len(past.indices) - 1
        count = self.random.integers(1, max(older, 2))
        has_just_started = self.random.random() < 0.5
        kept = range(older - count, older) if has_just_started else self.random.permutation(older)[:count]
        picks = [*sorted(kept), older]
        return Neighbours([past.indices[pick] for pick in picks], [past.minutes[pick] for pick in picks])

    def _lose_radar(self) -> None:
        height, width = self.cells.shape[-2:]
        x, y = pixel_coordinates(self.cells)
        distance = torch.hypot(x - self.random.uniform(0, width), y - self.random.uniform(0, height))
        covered = (distance - self.random.uniform(*LOST_RADIUS)).clamp(0, 1)
        is_always_lost = self.random.random() < 0.5
        lost_ages = {age for age in self.ages if is_always_lost or self.random.random() < 0.5}
        for frame, age in zip(self.cells, self.ages, strict=True):
            if age in lost_ages:
                frame *= covered

    def _choose_lead(self) -> tuple[int, float]:
        future = self.source.future(self.issue)
        chances = np.where(np.array(future.minutes) <= USUAL_HORIZON, 1, LONG_LEAD_CHANCE)
        pick = self.random.choice(len(chances), p=chances / chances.sum())
        return future.indices[pick], future.minutes[pick]

    def _factor(self, largest_logarithm: float) -> float:
        return math.exp(self.random.uniform(-largest_logarithm, largest_logarithm))

    def _choose_axes(self) -> Tensor:
        """The matrix from a crop's cells to the region's.

        With the eight symmetries of a square alone, the network learns the few heavy storms by heart.
        """
        changes = self.augmentation
        axes = np.eye(2)
        if changes.turn:
            axes = self.random.permutation(np.diag(self.random.choice([-1, 1], 2)))
        if self.random.random() >= UNSCALED:
            angle = self.random.uniform(0, 2 * math.pi) if changes.turn else 0.0
            rotation = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
            stretch = self._factor(changes.stretch)
            axes = self._factor(changes.zoom) * rotation @ np.diag([stretch, 1 / stretch]) @ axes
        return torch.from_numpy(axes).float()

    def _choose_centre(self, lead: float, extent: float) -> Tensor:
        """Somewhere on the way of the rain, so that a crop of this `extent` in cells fits the region."""
        x, y = self._rainy_cell(self.cells[-1])
        drift = self.flows[1, :, y, x].numpy() * lead * self.random.random()
        centre = np.array([x, y]) + drift + self.random.uniform(-1, 1, 2) * self.side / 3
        least = extent / 2 - 1
        most = np.maximum(np.flip(self.cells.shape[-2:]) - extent / 2 - 1, least)
        between_cells = np.floor(np.clip(centre, least, most)) + 0.5
        return torch.from_numpy(between_cells).float().view(2, 1, 1)

    def _nearest_pixels(self, index: int, points: Tensor) -> tuple[Tensor, Tensor]:
        """The encoded rain of a frame's pixels nearest to `points` (2, h, w), and those pixels' centres."""
        cell_grid = self.source.cells(index).shape[1:]
        pixel_grid = self.source.codes(index).shape
        pixels = rescale_points(points + self.corner, cell_grid, pixel_grid).round()
        rain = self.source.settings.encoding.encode(self.source.rates_at(index, pixels) * self.intensity)
        return rain, rescale_points(pixels, pixel_grid, cell_grid) - self.corner


def _mapped(matrix: Tensor, vectors: Tensor) -> Tensor:
    """Apply a 2 x 2 matrix to each pair of channels (x, y) of `vectors` (2 N, h, w)."""
    return (matrix @ vectors.reshape(-1, 2, vectors[0].numel())).view_as(vectors)
