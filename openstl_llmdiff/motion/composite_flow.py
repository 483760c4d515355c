"""The motion of a whole composite, whose frames may have holes and be unevenly spaced in time."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from openstl_llmdiff.motion.advection import pixel_coordinates, sample_at
from openstl_llmdiff.motion.flow import FlowSettings, gauss_newton_step, resize_flow, with_gradients
from openstl_llmdiff.motion.smoothing import shrink, smooth

Windows = Sequence[Sequence[float]]


@dataclass(frozen=True)
class CompositeFlow:
    """Robust pyramidal Lucas-Kanade that gives two steady flows. Lengths are in pixels of the images.

    The local flow follows single showers. The broad one follows whole systems, which is often the better
    guess after an hour.

    Attributes:
        levels: Pixels a side in a cell of each level, coarsest first. The broad flow skips the last.
        local_windows: The Gaussian windows of the fit, each a standard deviation and a weight.
        broad_windows: The same for the broad flow.
        whole_weight: The weight of the whole image as one more window, which moves the air far from rain.
        outlier: The mismatch at which a pixel counts half, so that growth and decay do not pass for motion.
        memory_minutes: The age at which a pair of frames has faded to 1/e of its weight.
        iterations: Gauss-Newton steps on each level.
        damping: The pull towards the previous estimate, as in `FlowSettings`.
        least_damping: That pull where there is no gradient at all.
        largest_shift: The most cells by which one step shifts the closest pair of frames.
    """

    levels: Sequence[int] = (8, 4, 2, 1)
    local_windows: Windows = ((4.5, 1.0), (15, 0.1), (50, 0.01))
    broad_windows: Windows = ((12, 1.0), (40, 0.15))
    whole_weight: float = 1e-3
    outlier: float = 0.055
    memory_minutes: float = 25.0
    iterations: int = 2
    damping: float = 1e-3
    least_damping: float = 1e-8
    largest_shift: float = 1.5

    def estimate(self, images: Tensor, coverage: Tensor, ages: Sequence[float]) -> Tensor:
        """Fit both flows to all pairs of neighbouring frames.

        Args:
            images: (T, H, W), oldest first, with values of about 0..1.
            coverage: (T, H, W), 1 where an image is known and 0 where it is not.
            ages: The minutes from each image to the last.

        Returns:
            The local and the broad flow, (2, 2, H, W): x and then y, in pixels a minute.
        """
        # A wholly dry frame shows no motion. Matched to it, a new shower would seem to have raced in.
        has_rain = (images * coverage).amax((1, 2), keepdim=True) > 0
        coverage = coverage * has_rain
        flow = images.new_zeros(1, 2, 1, 1)
        for cell in self.levels:
            level = _pyramid_level(images, coverage, cell)
            flow = resize_flow(flow, level.shape[-2:])
            for _ in range(self.iterations):
                flow = self._refit(level, ages, flow, self.local_windows, cell)
            if cell == self.levels[-2]:
                broad = self._refit(level, ages, flow, self.broad_windows, cell)
        return torch.cat([resize_flow(each, images.shape[-2:]) for each in (flow, broad)])

    def _refit(
        self, level: Tensor, ages: Sequence[float], flow: Tensor, windows: Windows, cell: int
    ) -> Tensor:
        gaps = [older - newer for older, newer in pairwise(ages)]
        timing = torch.tensor([gaps, list(ages[1:])]).to(flow, non_blocking=True)
        gap, age = timing[..., None, None]

        # Both frames of a pair move half of the way, so that interpolation blurs them alike.
        half_gap = gap[:, None] / 2
        centres = pixel_coordinates(flow)
        earlier = sample_at(level[:-1], centres - flow * half_gap)
        later = sample_at(level[1:], centres + flow * half_gap)
        along_x, along_y = ((earlier[:, 1:3] + later[:, 1:3]) * half_gap).unbind(1)
        mismatch = earlier[:, 0] - later[:, 0]
        change = mismatch + along_x * flow[:, 0] + along_y * flow[:, 1]

        weights = (-age / self.memory_minutes).exp() * earlier[:, 3] * later[:, 3]
        weights /= 1 + (mismatch / self.outlier).square()
        weighted_x = weights * along_x
        weighted_y = weights * along_y
        terms = [weighted_x * along_x, weighted_x * along_y, weighted_y * along_y]
        terms += [weighted_x * change, weighted_y * change]
        products = torch.stack([term.sum(0) for term in terms])[None]

        equations = self.whole_weight * products.mean((2, 3), keepdim=True)
        for sigma, weight in windows:
            equations = equations.add(smooth(products, sigma / cell), alpha=weight)
        largest_update = self.largest_shift / min(gaps)
        limits = FlowSettings(
            damping=self.damping, least_damping=self.least_damping, largest_update=largest_update
        )
        return gauss_newton_step(equations, flow, limits)


def _pyramid_level(images: Tensor, coverage: Tensor, cell: int) -> Tensor:
    """(T, 4, h, w): each image on larger cells, its gradients along x and y, and how far to trust them."""
    total, covered = shrink(torch.stack([images * coverage, coverage]), cell)
    means = total / covered.clamp(min=1e-3)
    # The edge of coverage stands still, so a gradient counts only if all that it spans is mostly covered.
    known = F.pad((2 * covered - 1).clamp(min=0), (1, 1, 1, 1))
    along_x = known[:, 1:-1, 2:] * known[:, 1:-1, :-2]
    along_y = known[:, 2:, 1:-1] * known[:, :-2, 1:-1]
    trust = known[:, 1:-1, 1:-1] * along_x * along_y
    return torch.cat([with_gradients(means[None])[0], trust[:, None]], dim=1)
