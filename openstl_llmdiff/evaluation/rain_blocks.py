"""A whole composite of rain rates in pieces that are small enough to score at once."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

TILE_KM = 16
"""The side of the tiles that pooled scores take, and of the FSS's window."""
ROUGHNESS_KM = (2, 16)
"""The distances over which the fields' variability is measured."""

# A tile with less coverage is left out. In the others, a missing pixel is dry in forecast and truth.
_LEAST_TILE_COVERAGE = 0.9
# Pixels of one member in a block: enough to hide the cost of a call, and few enough to stay in the cache.
_BLOCK_PIXELS = 2**16


class ScoredArea:
    """The pixels that count in one case, with the counts that turn sums over them into means.

    Args:
        valid: (H, W) bool.
        pixel_km: The side of a pixel.

    Attributes:
        valid: As given.
        pixels: How many are valid.
        tile_side: `TILE_KM` in pixels.
        valid_tiles: (H // tile_side, W // tile_side) bool.
        lags: For each of `ROUGHNESS_KM`, that distance in pixels.
        valid_pairs: For each of those, (H, W - lag) bool: where a pixel and the one that far east are valid.
        pair_counts: For each of those, how many such pairs there are.
    """

    def __init__(self, valid: np.ndarray, pixel_km: float) -> None:
        self.valid = valid
        self.pixels = np.count_nonzero(valid)
        self.tile_side = max(1, round(TILE_KM / pixel_km))
        coverage = pool_tiles(valid.astype(np.float64), self.tile_side, np.add) / self.tile_side**2
        self.valid_tiles = coverage > _LEAST_TILE_COVERAGE
        self.lags = {km: max(1, round(km / pixel_km)) for km in ROUGHNESS_KM}
        self.valid_pairs = {km: valid[:, lag:] & valid[:, :-lag] for km, lag in self.lags.items()}
        self.pair_counts = {km: np.count_nonzero(pairs) for km, pairs in self.valid_pairs.items()}

    def strips(self) -> Iterator[slice]:
        """Yield the rows of each block that has a valid pixel. No block cuts through a tile."""
        height, width = self.valid.shape
        row_count = self.tile_side * max(1, _BLOCK_PIXELS // (width * self.tile_side))
        for start in range(0, height, row_count):
            rows = slice(start, min(start + row_count, height))
            if self.valid[rows].any():
                yield rows


@dataclass
class RainBlock:
    """Some rows of one lead time, in mm/h or mm. Truth and members are 0 at pixels that do not count.

    Attributes:
        fields: (1 + M, rows, W) float32: the truth, then the members.
        area: What counts in the whole composite.
        rows: Where the block lies in it.
        lead: The index of the lead time.
    """

    fields: np.ndarray
    area: ScoredArea
    rows: slice
    lead: int

    @cached_property
    def pixels(self) -> int:
        """How many of the block's pixels count."""
        return np.count_nonzero(self.area.valid[self.rows])

    @cached_property
    def wet_indices(self) -> np.ndarray:
        """The flat indices of the pixels with rain in any field. The others add to no error."""
        return np.flatnonzero(self.fields.max(0) > 0)

    @cached_property
    def wet(self) -> np.ndarray:
        """(1 + M, n): the fields at those pixels."""
        flat = torch.from_numpy(self.fields).flatten(1)
        return flat.index_select(1, torch.from_numpy(self.wet_indices)).numpy()

    @cached_property
    def wet_logs(self) -> np.ndarray:
        """(1 + M, n): log(1 + R) at those pixels."""
        # Twice as fast as log1p, and the rounding of 1 + R is far below any radar's step.
        return torch.from_numpy(self.wet + 1).log_().numpy()

    def tiles(self, join: np.ufunc) -> np.ndarray:
        """Return (1 + M, n): the sums (`np.add`) or maxima (`np.maximum`) over the tiles that count."""
        side = self.area.tile_side
        valid_tiles = self.area.valid_tiles[self.rows.start // side : self.rows.stop // side]
        return pool_tiles(self.fields, side, join)[:, valid_tiles]


def pool_tiles(values: np.ndarray, side: int, join: np.ufunc) -> np.ndarray:
    """Join the values in each whole tile: (..., H, W) -> (..., H // side, W // side)."""
    *leading, height, width = values.shape
    down, across = height // side, width // side
    whole_tiles = values[..., : down * side, : across * side]
    # NumPy is quick at joining whole rows and slow along a short last axis, so the rest is turned first.
    rows = join.reduce(whole_tiles.reshape(*leading, down, side, across * side), axis=-2)
    columns = np.moveaxis(rows.reshape(*leading, down, across, side), -1, 0).copy()
    return join.reduce(columns, axis=0)
