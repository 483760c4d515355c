"""Optical flow and advection of images (N, C, H, W). Motion and places are (N, 2, H, W): x, y in pixels."""

import math
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

LEVELS = (
    8,
    4,
    2,
)  # Pixels a side in a cell of each level. Single pixels match no better, at 3 times the cost.
WINDOWS = ((10, 1.0), (40, 0.1), (160, 0.01))  # Deviation in pixels, and weight. Wide ones fill in dry areas.
FADING = 0.7  # The weight of a pair of frames, against that of the next pair.


def smooth(images: Tensor, deviation: float) -> Tensor:
    """A Gaussian mean over the pixels of the image. Wide ones are taken on a coarser grid."""
    size = images.shape[-2:]
    coarse = images if deviation < 5 else _shrink(images, int(deviation / 2.5))
    rows, columns = (
        _gaussian(cells, deviation * cells / pixels, images.device)
        for cells, pixels in zip(coarse.shape[-2:], size, strict=True)
    )
    return _enlarge(rows @ coarse @ columns.T, size)


@lru_cache(maxsize=64)
def _gaussian(size: int, deviation: float, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # the cached result must also serve training
        places = torch.arange(size, device=device) / deviation
        logits = -0.5 * (places[:, None] - places).square()
        # The tails would be subnormal numbers, which a CPU multiplies very slowly.
        return logits.masked_fill(logits < -12, -math.inf).softmax(dim=1)


def _shrink(images: Tensor, factor: int) -> Tensor:
    return F.adaptive_avg_pool2d(images, (-(-images.shape[-2] // factor), -(-images.shape[-1] // factor)))


def _enlarge(images: Tensor, size: torch.Size) -> Tensor:
    return images if images.shape[-2:] == size else F.interpolate(images, size, mode="bilinear")


def pixel_places(like: Tensor) -> Tensor:
    """Each pixel's own place, (2, H, W)."""
    y, x = (torch.arange(n, device=like.device, dtype=like.dtype) for n in like.shape[-2:])
    return torch.stack(torch.meshgrid(x, y, indexing="xy"))


def read_at(images: Tensor, places: Tensor) -> Tensor:
    """The images at `places`, linear between pixels. Outside, the nearest pixel holds."""
    scale, offset = _to_grid_units(*images.shape[-2:], images.device)
    grid = (places * scale).add_(offset).movedim(1, -1)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


@lru_cache(maxsize=64)
def _to_grid_units(height: int, width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """From pixels to `grid_sample`'s -1..1."""
    with torch.inference_mode(False):
        sides = torch.tensor([width, height], device=device).view(2, 1, 1)
        return 2 / sides, 1 / sides - 1


def distance_outside(places: Tensor) -> Tensor:
    """How many pixels each place lies beyond the edge of its own grid, (N, 1, H, W)."""
    height, width = places.shape[-2:]
    x, y = places.split(1, dim=1)
    return torch.hypot(x - x.clamp(0, width - 1), y - y.clamp(0, height - 1))


def optical_flow(frames: Tensor) -> Tensor:
    """Frames (N, T, H, W) on 0..1 -> their steady motion in pixels a frame, by pyramidal Lucas-Kanade.

    All pairs of frames share one least-squares fit. Frames without structure, or a single one, do not move.
    """
    flow = frames.new_zeros(len(frames), 2, 1, 1)
    if frames.shape[1] > 1:
        for cell in LEVELS:
            level = _shrink(frames, cell)
            flow = _resize_flow(flow, level.shape[-2:])
            padded = F.pad(level, (1, 1, 1, 1), mode="replicate")
            across = (padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2]) / 2
            down = (padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1]) / 2
            level = torch.stack([level, across, down], dim=2)
            for _ in range(2):
                flow = _refit(level, flow, cell)
    return _resize_flow(flow, frames.shape[-2:])


def _resize_flow(flow: Tensor, size: torch.Size) -> Tensor:
    x, y = _enlarge(flow, size).unbind(1)
    return torch.stack([x * (size[1] / flow.shape[-1]), y * (size[0] / flow.shape[-2])], dim=1)


def _refit(level: Tensor, flow: Tensor, cell: int) -> Tensor:
    """One Gauss-Newton step. `level` is (N, T, 3, h, w): each frame with its two slopes."""
    places = pixel_places(flow) - flow
    moved, later = read_at(level[:, :-1].flatten(1, 2), places).unflatten(1, (-1, 3)), level[:, 1:]
    slope_x, slope_y = ((moved[:, :, 1:] + later[:, :, 1:]) / 2).unbind(2)
    # Solving for the whole motion, not for its change, keeps the result as smooth as the windows.
    change = moved[:, :, 0] - later[:, :, 0] + slope_x * flow[:, :1] + slope_y * flow[:, 1:]
    ages = torch.arange(later.shape[1] - 1, -1, -1, device=flow.device).view(-1, 1, 1)
    weights = FADING**ages * (1 - distance_outside(places)).clamp(min=0)
    pairs = (slope_x, slope_x), (slope_x, slope_y), (slope_y, slope_y), (slope_x, change), (slope_y, change)
    products = torch.stack([(weights * a * b).sum(1) for a, b in pairs], dim=1)
    sums = torch.zeros_like(products)
    for deviation, weight in WINDOWS:
        sums.add_(smooth(products, deviation / cell), alpha=weight)
    xx, xy, yy, x, y = sums.unbind(1)
    # Along a straight edge, and where nothing is seen, the damping keeps the motion as it was.
    damping = 1e-3 * (xx + yy) + 1e-9
    xx, yy, x, y = xx + damping, yy + damping, x + damping * flow[:, 0], y + damping * flow[:, 1]
    fitted = torch.stack([yy * x - xy * y, xx * y - xy * x], dim=1) / (xx * yy - xy * xy)[:, None]
    # The slopes say nothing about places more than a cell or two away.
    return flow + (fitted - flow).clamp(-2, 2)


def trace_back(flow: Tensor, steps: int) -> list[Tensor]:
    """Where the air over each pixel was 1, 2 ... `steps` frames earlier."""
    places = [pixel_places(flow) - flow]
    while len(places) < steps:
        places.append(places[-1] - read_at(flow, places[-1]))
    return places
