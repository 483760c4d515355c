"""What every score is computed from: sums over pixels, which add across blocks, samples and processes."""

import math
from abc import ABC, abstractmethod
from typing import Self

from torch import Tensor

from openstl_llmdiff.evaluation.blocks import Block


class Accumulator(ABC):
    """A family of scores. Its state is a few int64 counts and float64 sums on the data's device."""

    def __init__(self) -> None:
        self.totals: dict[str, Tensor] = {}

    @abstractmethod
    def measure(self, block: Block) -> dict[str, Tensor]:
        """The block's share of each total."""

    @abstractmethod
    def compute(self) -> dict[str, float]:
        """The scores of all that was added; nan where one is undefined."""

    def update(self, block: Block) -> None:
        self._add(self.measure(block))

    def merge(self, other: Self) -> None:
        self._add(other.totals)

    def cpu(self) -> Self:
        self.totals = {name: total.cpu() for name, total in self.totals.items()}
        return self

    def _add(self, totals: dict[str, Tensor]) -> None:
        for name, value in totals.items():
            self.totals[name] = self.totals[name] + value if name in self.totals else value


def ratio(numerator: Tensor | float, denominator: Tensor | float) -> float:
    """nan, for undefined, where the denominator is 0."""
    return float(numerator) / float(denominator) if denominator else math.nan
