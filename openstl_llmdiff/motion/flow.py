"""Optical flow by pyramidal Lucas-Kanade. A flow is (N, 2, H, W): x and then y, in pixels a frame."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from openstl_llmdiff.motion.advection import distance_outside, pixel_coordinates, sample_at
from openstl_llmdiff.motion.smoothing import enlarge, shrink, smooth


@dataclass(frozen=True)
class FlowSettings:
    """The numbers that shape `optical_flow`.

    Attributes:
        levels: Pixels a side in a cell of each level of the pyramid, coarsest first. Single pixels match no
            better than the default's last level, at three times the cost.
        windows: The Gaussian windows of the fit, each a standard deviation in pixels and a weight. The wide
            ones fill in dry areas.
        cells_per_sigma: How finely the windows are resolved; see `smooth`.
        fading: The weight of a pair of frames, against that of the next pair.
        iterations: Gauss-Newton steps on each level.
        damping: The pull towards the previous estimate, as a share of the window's squared gradients. It
            keeps the motion along a straight edge as it was.
        least_damping: That pull where there is no gradient at all.
        largest_update: The most cells by which one step changes the flow, as gradients say nothing about
            pixels further away.
    """

    levels: Sequence[int] = (8, 4, 2)
    windows: Sequence[Sequence[float]] = ((10, 1.0), (40, 0.1), (160, 0.01))
    cells_per_sigma: float = 2.5
    fading: float = 0.7
    iterations: int = 2
    damping: float = 1e-3
    least_damping: float = 1e-9
    largest_update: float = 2.0


def optical_flow(frames: Tensor, settings: FlowSettings | None = None) -> Tensor:
    """Estimate one steady motion from all pairs of frames, in one least-squares fit.

    Args:
        frames: (N, T, H, W), oldest first, evenly spaced in time, with values of about 0..1.
        settings: The fit's numbers. A trained method passes those that its checkpoint holds.

    Returns:
        The flow (N, 2, H, W), in pixels a frame. Frames without structure, or a single one, do not move.
    """
    settings = settings or FlowSettings()
    flow = frames.new_zeros(len(frames), 2, 1, 1)
    if frames.shape[1] > 1:
        for cell in settings.levels:
            level = with_gradients(shrink(frames, cell))
            flow = resize_flow(flow, level.shape[-2:])
            for _ in range(settings.iterations):
                flow = gauss_newton_step(_normal_equations(level, flow, cell, settings), flow, settings)
    return resize_flow(flow, frames.shape[-2:])


def resize_flow(flow: Tensor, size: Sequence[int]) -> Tensor:
    """A flow (N, 2, h, w) on a grid of `size` over the same area, in the pixels of that grid."""
    height, width = size
    x, y = enlarge(flow, size).unbind(1)
    return torch.stack([x * (width / flow.shape[-1]), y * (height / flow.shape[-2])], dim=1)


def with_gradients(frames: Tensor) -> Tensor:
    """(N, T, h, w) -> (N, T, 3, h, w): each frame, and its central differences along x and y."""
    padded = F.pad(frames, (1, 1, 1, 1), mode="replicate")
    along_x = (padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2]) / 2
    along_y = (padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1]) / 2
    return torch.stack([frames, along_x, along_y], dim=2)


def _normal_equations(level: Tensor, flow: Tensor, cell: int, settings: FlowSettings) -> Tensor:
    """Each cell's 2 x 2 system around `flow`, (N, 5, h, w): the matrix's xx, xy, yy, and the right side."""
    points = pixel_coordinates(flow) - flow
    earlier, later = level[:, :-1], level[:, 1:]
    advected = sample_at(earlier.flatten(1, 2), points).view_as(earlier)
    gradients = (advected[:, :, 1:] + later[:, :, 1:]) / 2
    along_x, along_y = gradients.unbind(2)
    mismatch = advected[:, :, 0] - later[:, :, 0]
    # Solving for the whole motion, not for its change, keeps the result as smooth as the windows.
    change = mismatch + along_x * flow[:, :1] + along_y * flow[:, 1:]

    pairs = later.shape[1]
    ages = torch.arange(pairs - 1, -1, -1, device=flow.device).view(-1, 1, 1)
    inside = (1 - distance_outside(points)).clamp(min=0)
    weights = settings.fading**ages * inside
    weighted_x = weights * along_x
    weighted_y = weights * along_y
    terms = [
        (weighted_x * along_x).sum(1),
        (weighted_x * along_y).sum(1),
        (weighted_y * along_y).sum(1),
        (weighted_x * change).sum(1),
        (weighted_y * change).sum(1),
    ]
    products = torch.stack(terms, dim=1)

    sums = torch.zeros_like(products)
    for sigma, weight in settings.windows:
        sums.add_(smooth(products, sigma / cell, settings.cells_per_sigma), alpha=weight)
    return sums


def gauss_newton_step(equations: Tensor, flow: Tensor, settings: FlowSettings) -> Tensor:
    """One damped Gauss-Newton step from `flow`, by Cramer's rule."""
    xx, xy, yy, right_x, right_y = equations.unbind(1)
    damping = settings.damping * (xx + yy) + settings.least_damping
    xx = xx + damping
    yy = yy + damping
    right_x = right_x + damping * flow[:, 0]
    right_y = right_y + damping * flow[:, 1]

    determinant = xx * yy - xy * xy
    numerators = torch.stack([yy * right_x - xy * right_y, xx * right_y - xy * right_x], dim=1)
    update = numerators / determinant[:, None] - flow
    return flow + update.clamp(-settings.largest_update, settings.largest_update)
