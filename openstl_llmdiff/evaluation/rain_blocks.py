"""A whole composite of rain rates, cut into strips and down to the pixels that are wet in some field.

The other pixels, usually most, add to no error.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from einops import rearrange

TILE_KM = 16
"""The side of the tiles that pooled scores take, and of the FSS's window."""
ROUGHNESS_KM = (2, 16)
"""The distances over which the fields' variability is measured."""

# A tile with less coverage is left out. In the others, a missing pixel is dry in forecast and truth.
_LEAST_TILE_COVERAGE = 0.9
# Pixels of one member in a strip: enough to hide the cost of a call, and few enough to stay in the cache.
_STRIP_PIXELS = 2**16


@dataclass(frozen=True)
class Strip:
    """Some rows of a composite. No tile lies in two strips.

    Attributes:
        rows: Which they are.
        pixels: The flat indices within the strip of the pixels that count, one tile after another.
        tile_starts: Where each tile begins in `pixels`, and after those, its length.
        is_scored_tile: For each tile, whether it is whole and has the coverage to count.
    """

    rows: slice
    pixels: np.ndarray
    tile_starts: np.ndarray
    is_scored_tile: np.ndarray

    @classmethod
    def of(cls, valid: np.ndarray, rows: slice, tile_side: int) -> Self:
        """Index the `rows` of (H, W) `valid`."""
        height, width = valid[rows].shape
        # -1 marks the pixels that do not count, and pads the tiles at the edges.
        indices = np.where(valid[rows], np.arange(height * width).reshape(height, width), -1)
        indices = np.pad(indices, [(0, -height % tile_side), (0, -width % tile_side)], constant_values=-1)
        tiles = rearrange(indices, "(down y) (across x) -> down across (y x)", y=tile_side, x=tile_side)
        counts = np.count_nonzero(tiles >= 0, axis=-1)
        is_scored = counts / tile_side**2 > _LEAST_TILE_COVERAGE
        is_scored[height // tile_side :] = False
        is_scored[:, width // tile_side :] = False
        return cls(rows, tiles[tiles >= 0], np.append(0, counts.cumsum()), is_scored.ravel())


class ScoredArea:
    """The pixels that count in one case, with the counts that turn sums over them into means.

    Args:
        valid: (H, W) bool.
        pixel_km: The side of a pixel.

    Attributes:
        valid: As given.
        tile_side: `TILE_KM` in pixels.
        strips: Those that have a valid pixel.
        pixel_count: How many pixels count.
        tile_count: How many tiles count.
        lags: For each of `ROUGHNESS_KM`, that distance in pixels.
        valid_pairs: For each of those, (H, W - lag) bool: where a pixel and the one that far east are valid.
        pair_counts: For each of those, how many such pairs there are.
    """

    def __init__(self, valid: np.ndarray, pixel_km: float) -> None:
        self.valid = valid
        self.tile_side = side = max(1, round(TILE_KM / pixel_km))
        height, width = valid.shape
        row_count = side * max(1, round(_STRIP_PIXELS / (width * side)))
        row_ranges = [slice(start, start + row_count) for start in range(0, height, row_count)]
        self.strips = [Strip.of(valid, rows, side) for rows in row_ranges if valid[rows].any()]
        self.pixel_count = sum(len(strip.pixels) for strip in self.strips)
        self.tile_count = sum(int(strip.is_scored_tile.sum()) for strip in self.strips)
        self.lags = {km: max(1, round(km / pixel_km)) for km in ROUGHNESS_KM}
        self.valid_pairs = {km: valid[:, lag:] & valid[:, :-lag] for km, lag in self.lags.items()}
        self.pair_counts = {km: int(pairs.sum()) for km, pairs in self.valid_pairs.items()}


class RainBlock:
    """One strip of one lead time, in mm/h or mm.

    Args:
        members: (M, rows, W) float32. NaN counts as dry.
        truth: (rows, W) float32.
        area: What counts in the whole composite.
        strip: Where the block lies in it.

    Attributes:
        members: As given, but without NaN at the pixels that count.
        wet_indices: The flat indices of the n pixels that count and have rain in some field.
        wet: (1 + M, n): the truth and then the members at those pixels.
    """

    def __init__(self, members: np.ndarray, truth: np.ndarray, area: ScoredArea, strip: Strip) -> None:
        self.area, self.strip, self.truth = area, strip, truth
        peaks = np.maximum(members.max(0), truth).take(strip.pixels)
        if np.isnan(peaks).any():
            members = np.nan_to_num(members)
            peaks = np.maximum(members.max(0), truth).take(strip.pixels)
        self.members = members
        self._wet_positions = np.flatnonzero(peaks > 0)
        self.wet_indices = strip.pixels.take(self._wet_positions)
        self.wet = np.empty((1 + len(members), len(self.wet_indices)), np.float32)
        truth.take(self.wet_indices, out=self.wet[0])
        # Twice as fast as NumPy's take.
        flat_members, indices = torch.from_numpy(members).flatten(1), torch.from_numpy(self.wet_indices)
        torch.index_select(flat_members, 1, indices, out=torch.from_numpy(self.wet[1:]))

    @cached_property
    def wet_logs(self) -> np.ndarray:
        """(1 + M, n): log(1 + R) at the wet pixels."""
        # Twice as fast as log1p, and the rounding of 1 + R is far below any radar's step.
        return torch.from_numpy(self.wet + 1).log_().numpy()

    def wet_tiles(self, join: np.ufunc) -> np.ndarray:
        """Return (1 + M, tiles): the sums (`np.add`) or maxima (`np.maximum`) of the wet tiles that count."""
        starts = np.searchsorted(self._wet_positions, self.strip.tile_starts)
        is_wet = np.diff(starts) > 0
        joined = join.reduceat(self.wet, starts[:-1][is_wet], axis=1)
        return joined[:, self.strip.is_scored_tile[is_wet]]

    def on_grid(self, values: np.ndarray) -> np.ndarray:
        """Put (F, n) values of the wet pixels back in their places, among zeros: (F, rows, W)."""
        fields = np.zeros((len(values), self.truth.size), np.float32)
        for field, wet_values in zip(fields, values, strict=True):
            field[self.wet_indices] = wet_values
        return fields.reshape(-1, *self.truth.shape)


@dataclass(frozen=True)
class MeanFrame:
    """One whole lead time: `fields` (2, H, W) are the truth and the ensemble mean, 0 outside the `area`."""

    fields: np.ndarray
    area: ScoredArea
