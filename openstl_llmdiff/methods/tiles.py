"""Running a network of a fixed size over a larger grid."""

import math
from collections.abc import Callable, Iterator
from itertools import product

import torch
from torch import Tensor

from openstl_llmdiff.core.shape import Shape

OVERLAP = 0.25  # The least share of a tile that its neighbour also covers.
CPU_PIXELS = 2**16  # Pixels a frame that go through a network at once: more would leave the cache.
GPU_PIXELS = 2**21
MOST_TILES = 128


class Tiles:
    """Overlapping tiles of the model's size that cover a grid at least as large, in batches."""

    def __init__(self, shape: Shape, like: Tensor) -> None:
        self.size = shape.height, shape.width
        self.grid = like.shape[-2:]
        starts = [_starts(pixels, side) for pixels, side in zip(self.grid, self.size, strict=True)]
        self.places = [
            (..., slice(top, top + shape.height), slice(left, left + shape.width))
            for top, left in product(*starts)
        ]
        self.batch = min(
            max(1, (CPU_PIXELS if like.is_cpu else GPU_PIXELS) // math.prod(self.size)), MOST_TILES
        )

    def __len__(self) -> int:
        return len(self.places)

    def cut(self, *fields: Tensor) -> Iterator[list[Tensor]]:
        """Fields (N, ..., H, W) -> batches (tiles N, ..., h, w) of each, tile after tile."""
        if len(self) == 1:
            yield list(fields)
            return
        for first in range(0, len(self), self.batch):
            yield [torch.cat([x[place] for place in self.places[first : first + self.batch]]) for x in fields]

    def join(self, batches: Iterator[Tensor], rows: int) -> Tensor:
        """Results in the order of `cut` -> (`rows`, ..., H, W), in which each tile fades out to its edges."""
        if len(self) == 1:
            return next(batches)
        tiles = (tile for batch in batches for tile in batch.split(rows))
        for number, (place, tile) in enumerate(zip(self.places, tiles, strict=True)):
            if number == 0:
                total, weights = tile.new_zeros(*tile.shape[:-2], *self.grid), tile.new_zeros(self.grid)
                down, across = (torch.arange(0.5, n).mul(math.pi / n).sin().square() for n in self.size)
                weight = (down[:, None] * across).to(tile)
            total[place].addcmul_(tile, weight)
            weights[place] += weight
        return total.div_(weights)

    def apply(self, network: Callable[..., Tensor], *fields: Tensor) -> Tensor:
        return self.join((network(*batch) for batch in self.cut(*fields)), len(fields[0]))


def _starts(pixels: int, side: int) -> list[int]:
    gaps = math.ceil((pixels - side) / max(1, side * (1 - OVERLAP)))
    return [round(gap * (pixels - side) / max(1, gaps)) for gap in range(gaps + 1)]
