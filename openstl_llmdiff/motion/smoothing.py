"""Gaussian smoothing and resizing of images (N, C, H, W)."""

import math
from collections.abc import Sequence
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor


def smooth(images: Tensor, sigma: float, cells_per_sigma: float = 2.5) -> Tensor:
    """Take a Gaussian mean around each pixel, over the pixels that lie inside the image.

    Args:
        images: (N, C, H, W).
        sigma: The Gaussian's standard deviation, in pixels.
        cells_per_sigma: A wide Gaussian is applied on a coarser grid, with at least this many cells in one
            standard deviation.

    Returns:
        The smoothed images, (N, C, H, W).
    """
    height, width = images.shape[-2:]
    factor = int(sigma / cells_per_sigma)
    coarse = shrink(images, factor) if factor > 1 else images
    rows, columns = coarse.shape[-2:]
    along_y = _gaussian_matrix(rows, sigma * rows / height, images.device)
    along_x = _gaussian_matrix(columns, sigma * columns / width, images.device)
    return enlarge(along_y @ coarse @ along_x.T, (height, width))


@lru_cache(maxsize=64)
def _gaussian_matrix(size: int, sigma: float, device: torch.device) -> Tensor:
    """(size, size): row i holds the weights of the mean around pixel i, which sum to 1."""
    with torch.inference_mode(False):  # the cached result must also serve training
        positions = torch.arange(size, device=device) / sigma
        log_weights = -0.5 * (positions[:, None] - positions).square()
        # Tails that change no result would give subnormal numbers, which a CPU multiplies very slowly.
        negligible = log_weights < -12
        return log_weights.masked_fill(negligible, -math.inf).softmax(dim=1)


def shrink(images: Tensor, factor: int) -> Tensor:
    """Average images (N, C, H, W) over cells about `factor` pixels a side, which cover the same area."""
    height, width = images.shape[-2:]
    return F.adaptive_avg_pool2d(images, (math.ceil(height / factor), math.ceil(width / factor)))


def enlarge(images: Tensor, size: Sequence[int]) -> Tensor:
    """Interpolate images (N, C, h, w) bilinearly to `size`, a height and a width over the same area."""
    if images.shape[-2:] == tuple(size):
        return images
    return F.interpolate(images, tuple(size), mode="bilinear")
