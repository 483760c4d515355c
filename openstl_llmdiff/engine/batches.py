"""Which samples each optimiser update trains on. The order depends on the seed and the update alone."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset

from openstl_llmdiff.core.checks import require_count
from openstl_llmdiff.core.seeds import derive_seed

_NUMPY_SEEDS = 2**32


@dataclass(frozen=True)
class Length:
    """How long a stage trains.

    Attributes:
        samples: The size of the training set.
        total_batch: The samples in one update, over all processes.
        max_epochs: The length in epochs.
        max_iters: A limit in updates, or None.
    """

    samples: int
    total_batch: int
    max_epochs: int
    max_iters: int | None = None

    def __post_init__(self) -> None:
        require_count("train_cfg.total_batch", self.total_batch)
        require_count("train_cfg.max_epochs", self.max_epochs)
        if self.max_iters is not None:
            require_count("train_cfg.max_iters", self.max_iters)

    @property
    def updates_per_epoch(self) -> int:
        """The updates that it takes to visit every sample."""
        return math.ceil(self.samples / self.total_batch)

    @property
    def updates(self) -> int:
        """The updates of the whole stage."""
        in_all_epochs = self.max_epochs * self.updates_per_epoch
        return min(in_all_epochs, self.max_iters or in_all_epochs)


class Draw(NamedTuple):
    """A sample's index, and the seed of its augmentation."""

    sample: int
    seed: int


@dataclass(frozen=True)
class BatchOrder:
    """Deals each update's samples to `ranks` processes, which take theirs `batch_size` at a time."""

    length: Length
    batch_size: int
    seed: int
    rank: int = 0
    ranks: int = 1

    def __post_init__(self) -> None:
        require_count("train_dataloader.batch_size", self.batch_size)
        require_count("train_cfg.total_batch", self.length.total_batch, least=self.ranks)

    @property
    def slots(self) -> list[range]:
        """For each of this rank's batches in an update, its positions among the update's samples."""
        ours = range(self.rank, self.length.total_batch, self.ranks)
        return [ours[first : first + self.batch_size] for first in range(0, len(ours), self.batch_size)]

    def batches(self, first_update: int) -> Iterator[list[Draw]]:
        """This rank's batches from `first_update`, counted from 0, to the end of the stage."""
        for update in range(first_update, self.length.updates):
            epoch, position = divmod(update, self.length.updates_per_epoch)
            if position == 0 or update == first_update:
                order = self._shuffled(epoch)
            samples = order[position].tolist()
            for slots in self.slots:
                yield [Draw(samples[slot], derive_seed(self.seed, update, slot)) for slot in slots]

    def _shuffled(self, epoch: int) -> NDArray[np.integer]:
        """An epoch's samples, (updates, total batch). Its last update is filled up from its first."""
        generator = np.random.RandomState(derive_seed(self.seed, epoch) % _NUMPY_SEEDS)
        shuffled = generator.permutation(self.length.samples)
        return np.resize(shuffled, (self.length.updates_per_epoch, self.length.total_batch))


class SeededDataset(Dataset):
    """Indexed by `Draw`, so that a sample is augmented alike in any worker and after a resume."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, draw: Draw) -> Any:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(draw.seed)
            return self.dataset[draw.sample]
