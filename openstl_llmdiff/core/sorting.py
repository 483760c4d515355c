"""Sorting a tensor when only its values are needed."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

MOST_NETWORK_ROWS, FEWEST_NETWORK_COLUMNS = 32, 8192
"""For so few members of so many pixels, comparing whole rows is twice as fast as sorting each pixel."""


def in_order(values: Tensor, axis: int) -> Tensor:
    """A copy of `values` that ascends along `axis`. Where there is a NaN, the order means nothing."""
    if not values.is_cpu:
        return values.sort(axis).values
    array = values.numpy()
    if axis != 0 or len(array) > MOST_NETWORK_ROWS or array[0].size < FEWEST_NETWORK_COLUMNS:
        # NumPy's sort is vectorised and makes no indices.
        return torch.from_numpy(np.sort(array, axis))
    rows = list(array)
    for low, high in _sorting_network(len(rows)):
        rows[low], rows[high] = np.minimum(rows[low], rows[high]), np.maximum(rows[low], rows[high])
    return torch.from_numpy(np.stack(rows))


@cache
def _sorting_network(count: int) -> list[tuple[int, int]]:
    """The pairs that sort `count` values if each is put in order in turn: Batcher's odd-even merge sort."""
    pairs = []
    for level in range((count - 1).bit_length()):
        run = 2**level  # Sorted runs of this length are merged in twos.
        for distance in (run >> halvings for halvings in range(level + 1)):
            for start in range(distance % run, count - distance, 2 * distance):
                for low in range(start, min(start + distance, count - distance)):
                    if low // (2 * run) == (low + distance) // (2 * run):
                        pairs.append((low, low + distance))
    return pairs
