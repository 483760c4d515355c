"""Semi-Lagrangian advection: where the air comes from, and what an image holds there.

Flows and points are (N, 2, H, W): x (along a row) and then y (down a column), in pixels.
"""

from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor


def pixel_coordinates(like: Tensor) -> Tensor:
    """The x and y of each pixel, (2, H, W), on the grid, device and dtype of `like` (..., H, W)."""
    height, width = like.shape[-2:]
    x = torch.arange(width, device=like.device, dtype=like.dtype)
    y = torch.arange(height, device=like.device, dtype=like.dtype)
    return torch.stack(torch.meshgrid(x, y, indexing="xy"))


def departure_points(flow: Tensor, steps: int) -> list[Tensor]:
    """Follow the air over each pixel backwards in a steady flow.

    Args:
        flow: (N, 2, H, W), in pixels a step.
        steps: How far back to go.

    Returns:
        Where the air was 1, 2 ... `steps` steps earlier, each (N, 2, H, W).
    """
    points = [pixel_coordinates(flow) - flow]
    while len(points) < steps:
        points.append(points[-1] - sample_at(flow, points[-1]))
    return points


def sample_at(images: Tensor, points: Tensor) -> Tensor:
    """Interpolate images bilinearly. Outside the grid, the nearest pixel holds.

    Args:
        images: (N, C, H, W).
        points: (N, 2, h, w), in pixels of `images`.

    Returns:
        The values at the points, (N, C, h, w).
    """
    height, width = images.shape[-2:]
    scale, offset = _to_grid_units(height, width, images.device)
    grid = (points * scale).add_(offset).movedim(1, -1)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


@lru_cache(maxsize=64)
def _to_grid_units(height: int, width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The scale and the offset, each (2, 1, 1), from pixels to `grid_sample`'s -1..1."""
    with torch.inference_mode(False):  # the cached result must also serve training
        sides = torch.tensor([width, height]).view(2, 1, 1).to(device, non_blocking=True)
        return 2 / sides, 1 / sides - 1


def distance_outside(points: Tensor) -> Tensor:
    """How many pixels each point (N, 2, H, W) lies beyond the edge of an H x W grid, (N, 1, H, W)."""
    height, width = points.shape[-2:]
    x, y = points.split(1, dim=1)
    beyond_x = x - x.clamp(0, width - 1)
    beyond_y = y - y.clamp(0, height - 1)
    return torch.hypot(beyond_x, beyond_y)
