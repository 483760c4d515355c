"""Which samples each optimiser update trains on. The order is a function of the seed and the update alone."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from openstl_llmdiff.core.seeds import derive_seed

Draw = tuple[int, int]
"""A sample's index, and the seed of its augmentation."""


@dataclass(frozen=True)
class BatchPlan:
    """Deals `total` samples an update to `ranks` processes, which take theirs `batch` at a time."""

    samples: int
    total: int
    batch: int
    seed: int
    rank: int = 0
    ranks: int = 1

    @property
    def updates_per_epoch(self) -> int:
        return math.ceil(self.samples / self.total)

    @property
    def batches_per_update(self) -> int:
        return math.ceil(len(range(self.rank, self.total, self.ranks)) / self.batch)

    def batches(self, start: int, stop: int) -> Iterator[list[Draw]]:
        """This rank's batches for the updates from `start` up to `stop`."""
        for update in range(start, stop):
            epoch, position = divmod(update, self.updates_per_epoch)
            if position == 0 or update == start:
                shuffled = np.random.RandomState(derive_seed(self.seed, epoch) % 2**32).permutation(
                    self.samples
                )
                # An epoch's last update is filled up from its first samples.
                order = np.resize(shuffled, (self.updates_per_epoch, self.total))
            draws = [(int(i), derive_seed(self.seed, update, slot)) for slot, i in enumerate(order[position])]
            ours = draws[self.rank :: self.ranks]
            yield from (ours[first : first + self.batch] for first in range(0, len(ours), self.batch))


class SeededDataset(Dataset):
    """Indexed by `Draw`, so that a sample is augmented alike in any worker and after a resume."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, draw: Draw) -> Any:
        index, seed = draw
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return self.dataset[index]
