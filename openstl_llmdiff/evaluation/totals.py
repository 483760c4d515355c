"""What every score is computed from: sums over pixels, which add across blocks, samples and processes."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from openstl_llmdiff.evaluation.protocols import PROTOCOLS, Protocol
from openstl_llmdiff.evaluation.specs import ScoreSpec, register_score

Arrays = dict[str, np.ndarray]
Value = TypeVar("Value")


class LeadAccumulator(ABC):
    """A family of scores. Its state is a few counts and sums for each lead time, on the data's device.

    A subclass states its scores in `specs`, and defines `measure` and `scores`.

    Attributes:
        specs: The scores that it computes.
        whole_frames: Whether a block must not be cut between rows.
        by_event: Whether a test keeps these totals for each event, so that a report can resample them.
        protocol: The rules to score by.
        totals: The sums so far, each with the lead times on axis 0.
    """

    specs: ClassVar[Sequence[ScoreSpec]] = ()
    whole_frames = False
    by_event = True

    def __init_subclass__(cls) -> None:
        for spec in vars(cls).get("specs", ()):
            register_score(replace(spec, accumulator=cls))

    def __init__(self, protocol: Protocol = PROTOCOLS["llmdiff"]) -> None:
        self.protocol = protocol
        self.totals: dict[str, Tensor] = {}

    @abstractmethod
    def measure(self, block: Any) -> dict[str, Tensor]:
        """Return the block's share of each total, with the block's frames on axis 0."""

    @abstractmethod
    def scores(self, totals: Arrays) -> Arrays:
        """Turn totals into scores over axis 0, with NaN where one is undefined.

        Axes that are appended to every total stay, so that one call scores many resamples or lead times.
        """

    def diagrams(self, totals: Arrays) -> dict[str, Any]:
        """Return the results that are more than one number, as plain lists."""
        return {}

    def update(self, block: Any) -> None:
        """Add a block's share to the totals of its lead times."""
        self.add(self.measure(block), block.lead)

    def merge(self, other: Self) -> None:
        """Add the totals of other samples."""
        self.add(other.totals)

    def compute(self) -> dict[str, float]:
        """Return the scores of all that was added, with NaN where one is undefined."""
        return {name: float(value) for name, value in self.scores(self.arrays()).items()}

    def curves(self) -> dict[str, Any]:
        """Return each score at each lead time under `by_lead`, and the diagrams."""
        totals = self.arrays()
        leads_last = {name: np.moveaxis(total, 0, -1)[None] for name, total in totals.items()}
        by_lead = {name: values.tolist() for name, values in self.scores(leads_last).items()}
        return {"by_lead": by_lead, **self.diagrams(totals)}

    def arrays(self) -> Arrays:
        """Return the totals as float64 arrays, since products of a whole test set's counts overflow int64."""
        return {name: total.cpu().double().numpy() for name, total in self.totals.items()}

    def cpu(self) -> Self:
        """Move the totals to the CPU, and return this accumulator."""
        self.totals = {name: total.cpu() for name, total in self.totals.items()}
        return self

    def add(self, shares: Mapping[str, Tensor], first_lead: int = 0) -> None:
        """Add to each named total, from the lead time of index `first_lead` on."""
        for name, share in shares.items():
            total = self.totals[name] if name in self.totals else share[:0]
            end = first_lead + share.shape[0]
            if total.shape[0] < end:
                new_leads = share.new_zeros(end - total.shape[0], *share.shape[1:])
                total = self.totals[name] = torch.cat([total, new_leads])
            total[first_lead:end].add_(share)


class FamilyGroup(LeadAccumulator):
    """Several families that share one pass over the data. Its totals are named `<family>.<total>`."""

    def __init__(self, protocol: Protocol, families: Mapping[str, LeadAccumulator]) -> None:
        super().__init__(protocol)
        self.families = dict(families)

    def measure(self, block: Any) -> dict[str, Tensor]:
        """Return every family's share of its totals."""
        totals: dict[str, Tensor] = {}
        for name, family in self.families.items():
            totals |= prefixed(f"{name}.", family.measure(block))
        return totals

    def scores(self, totals: Arrays) -> Arrays:
        """Return the scores of each family that has totals."""
        scores: Arrays = {}
        for name, family in self.families.items():
            if family_totals := under(f"{name}.", totals):
                scores |= family.scores(family_totals)
        return scores

    def diagrams(self, totals: Arrays) -> dict[str, Any]:
        """Return the diagrams of each family that has totals."""
        diagrams: dict[str, Any] = {}
        for name, family in self.families.items():
            if family_totals := under(f"{name}.", totals):
                diagrams |= family.diagrams(family_totals)
        return diagrams


@dataclass
class EventTotals:
    """Totals kept apart for each event, from which any selection of events can be scored.

    An event has one flat row, since an array for every total would take more memory than its numbers.
    """

    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    rows: Arrays = field(default_factory=dict)

    def add(self, event: str, totals: Arrays) -> None:
        """Add the totals of one sample of `event`."""
        self.shapes = {name: total.shape for name, total in totals.items()}
        row = np.concatenate([total.ravel() for total in totals.values()])
        self.rows[event] = self.rows.get(event, 0) + row

    def merge(self, other: Self) -> None:
        """Add the totals of other samples."""
        self.shapes = self.shapes or other.shapes
        for event, row in other.rows.items():
            self.rows[event] = self.rows.get(event, 0) + row

    @property
    def names(self) -> list[str]:
        """The events, sorted."""
        return sorted(self.rows)

    def stacked(self) -> Arrays:
        """Return each total with a last axis of the events, in the order of `names`."""
        table = np.stack([self.rows[event] for event in self.names], -1)
        totals, start = {}, 0
        for name, shape in self.shapes.items():
            end = start + math.prod(shape)
            totals[name] = table[start:end].reshape(*shape, -1)
            start = end
        return totals


def ratios(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Divide element by element, with NaN, for undefined, where the denominator is 0."""
    return numerator / np.where(denominator == 0, np.nan, denominator)


def prefixed(prefix: str, values: Mapping[str, Value]) -> dict[str, Value]:
    """Put `prefix` before every key."""
    return {prefix + name: value for name, value in values.items()}


def under(prefix: str, values: Mapping[str, Value]) -> dict[str, Value]:
    """Undo `prefixed`, and leave out the other entries."""
    return {name.removeprefix(prefix): value for name, value in values.items() if name.startswith(prefix)}
