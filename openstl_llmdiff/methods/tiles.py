"""Running a network of a fixed size over a larger grid."""

import math
from collections.abc import Callable, Iterator
from itertools import product

import torch
from torch import Tensor

from openstl_llmdiff.core.shape import Shape

DEFAULT_OVERLAP = 0.25

# These size the batches, and change no result. On a CPU, more pixels a frame would leave the cache.
CPU_PIXELS = 2**16
GPU_PIXELS = 2**21
MOST_TILES = 128


class Tiles:
    """Overlapping tiles of the model's size that cover a grid at least as large, in batches.

    Args:
        shape: Gives a tile's height and width.
        like: A tensor (..., H, W) on the grid and the device.
        overlap: The least share of a tile that its neighbour also covers.

    Attributes:
        batch_size: How many tiles go through a network at once.
    """

    def __init__(self, shape: Shape, like: Tensor, overlap: float) -> None:
        self.size = shape.height, shape.width
        self.grid = like.shape[-2:]
        tops = _starts(self.grid[0], shape.height, overlap)
        lefts = _starts(self.grid[1], shape.width, overlap)
        self.windows = [
            (..., slice(top, top + shape.height), slice(left, left + shape.width))
            for top, left in product(tops, lefts)
        ]
        pixels_at_once = CPU_PIXELS if like.is_cpu else GPU_PIXELS
        tiles_at_once = pixels_at_once // (shape.height * shape.width)
        self.batch_size = min(max(1, tiles_at_once), MOST_TILES)

    def __len__(self) -> int:
        return len(self.windows)

    def cut(self, *fields: Tensor) -> Iterator[list[Tensor]]:
        """Fields (N, ..., H, W) -> batches (tiles x N, ..., h, w) of each field, tile after tile."""
        if len(self) == 1:
            yield list(fields)
            return
        for first in range(0, len(self), self.batch_size):
            windows = self.windows[first : first + self.batch_size]
            yield [torch.cat([field[window] for window in windows]) for field in fields]

    def join(self, batches: Iterator[Tensor], rows: int) -> Tensor:
        """Results in the order of `cut` -> (`rows`, ..., H, W), in which each tile fades out to its edges."""
        if len(self) == 1:
            return next(batches)
        tiles = (tile for batch in batches for tile in batch.split(rows))
        for number, (window, tile) in enumerate(zip(self.windows, tiles, strict=True)):
            if number == 0:
                weighted_sum = tile.new_zeros(*tile.shape[:-2], *self.grid)
                total_weight = tile.new_zeros(self.grid)
                weight = _fade(self.size[0], tile)[:, None] * _fade(self.size[1], tile)
            weighted_sum[window].addcmul_(tile, weight)
            total_weight[window] += weight
        return weighted_sum.div_(total_weight)

    def apply(self, network: Callable[..., Tensor], *fields: Tensor) -> Tensor:
        """Run `network` on the tiles of fields (N, ..., H, W), and blend its results."""
        results = (network(*batch) for batch in self.cut(*fields))
        return self.join(results, len(fields[0]))


def _starts(pixels: int, side: int, overlap: float) -> list[int]:
    """Where evenly spaced tiles of `side` pixels begin along one axis."""
    last_start = pixels - side
    longest_stride = max(1, side * (1 - overlap))
    strides = math.ceil(last_start / longest_stride)
    return [round(number * last_start / max(1, strides)) for number in range(strides + 1)]


def _fade(pixels: int, like: Tensor) -> Tensor:
    """A Hann window at the pixels' centres, so that no weight is zero."""
    centres = torch.arange(0.5, pixels, device=like.device)
    return torch.sin(centres * (math.pi / pixels)).square().to(like.dtype)
