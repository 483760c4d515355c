"""The families of scores that every test computes, and all of them for arrays in one call."""

from collections.abc import Sequence
from pkgutil import resolve_name
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from openstl_llmdiff.core.errors import ConfigError, DataError
from openstl_llmdiff.evaluation.blocks import Block, cut_blocks
from openstl_llmdiff.evaluation.protocols import PROTOCOLS, Protocol, find_protocol
from openstl_llmdiff.evaluation.totals import EventTotals, FamilyGroup, LeadAccumulator


def _accumulator(name: str) -> type[LeadAccumulator]:
    return resolve_name(f"openstl_llmdiff.evaluation.scores.{name}")


FAMILIES: dict[str, type[LeadAccumulator]] = {
    "csi": _accumulator("contingency:CSI"),
    "error": _accumulator("errors:MeanError"),
    "crps": _accumulator("crps:CRPS"),
    "detection": _accumulator("contingency:Detection"),
    "pooled_crps": _accumulator("pooled:PooledCRPS"),
    "pooled_csi": _accumulator("pooled:PooledCSI"),
    "fss": _accumulator("fss:FSS"),
    "brier": _accumulator("calibration:Brier"),
    "products": _accumulator("products:ProductScores"),
    "ranks": _accumulator("calibration:Ranks"),
    "spectrum": _accumulator("spectrum:Spectrum"),
}
"""A new score is a module in `scores/` and a line here. Tests and reports then show it."""


class Verification(FamilyGroup):
    """The totals of some of `FAMILIES`, to `compute()`, `curves()` or `merge`.

    Args:
        protocol: The rules to score by.
        families: Their names. All by default.

    Attributes:
        events: The totals of each event, if `keep_as_event` was called.
    """

    def __init__(
        self, protocol: Protocol = PROTOCOLS["llmdiff"], families: Sequence[str] | None = None
    ) -> None:
        names = list(FAMILIES) if families is None else families
        if not names or any(name not in FAMILIES for name in names):
            raise ConfigError(f"The families are {families!r}; give a list of some of {', '.join(FAMILIES)}.")
        super().__init__(protocol, {name: FAMILIES[name](protocol) for name in names})
        self.whole_frames = any(family.whole_frames for family in self.families.values())
        self.events = EventTotals()
        # The number of members and the grid's longer side, on which the shapes of some totals depend.
        self._sizes: tuple[int, int] | None = None

    def measure(self, block: Block) -> dict[str, Tensor]:
        """Return every family's share of its totals."""
        longer_side = max(block.valid.shape[-2:]) if self.whole_frames else 0
        self._sizes = len(block.members), longer_side
        return super().measure(block)

    def merge(self, other: Self) -> None:
        """Add the totals of other samples.

        Raises:
            ConfigError: They have another protocol or other families.
            DataError: They have another number of members or another grid.
        """
        if self.protocol != other.protocol or list(self.families) != list(other.families):
            raise ConfigError("These totals have different protocols or families; verify all parts alike.")
        if self._sizes and other._sizes and self._sizes != other._sizes:
            raise DataError("The samples differ in their number of members or their grid; score them apart.")
        self._sizes = self._sizes or other._sizes
        super().merge(other)
        self.events.merge(other.events)

    def keep_as_event(self, event: str) -> None:
        """Note the totals so far as those of `event`, with the lead times summed if the protocol allows."""
        prefixes = tuple(f"{name}." for name, family in self.families.items() if family.by_event)
        totals = {name: total for name, total in self.arrays().items() if name.startswith(prefixes)}
        if not self.protocol.averages_leads:
            totals = {name: total.sum(0, keepdims=True) for name, total in totals.items()}
        self.events.add(event, totals)


def score(
    ensemble: Tensor | ArrayLike,
    truth: Tensor | ArrayLike,
    protocol: str = "llmdiff",
    families: Sequence[str] = ("csi", "error", "crps"),
) -> dict[str, float]:
    """Score forecasts against the truth.

    A pooling window that holds a missing pixel counts in no score. In an FSS window and in the spectrum, such
    a pixel is dry. Scoring goes block by block, so a memory-mapped ensemble may be larger than memory.

    Args:
        ensemble: (N, M, T, H, W) codes on 0..255, of any real dtype. They are scored on their device.
        truth: (N, T, H, W) codes. Pixels that are 255 are missing, and count in no score.
        protocol: Whose rules to follow: "llmdiff", "cascast" or "flowcast".
        families: Names from `FAMILIES`.

    Returns:
        By default `csi_m`, `csi_16` ... `csi_219`, `mse` and `mae` of the ensemble mean, `crps`, `crps_fair`,
        and for M > 1 `spread_skill` and `spread_correlation`. Errors are on 0..1. An undefined score is NaN.

    Raises:
        DataError: The shapes do not fit, or a value is no code.
        ConfigError: The protocol or a family is unknown.
    """
    return verify(ensemble, truth, protocol, families).compute()


def verify(
    ensemble: Tensor | ArrayLike,
    truth: Tensor | ArrayLike,
    protocol: str = "llmdiff",
    families: Sequence[str] | None = None,
) -> Verification:
    """Like `score`, but of every family by default, and return the totals behind the scores."""
    totals = Verification(find_protocol(protocol), families)
    forecasts = _real_array("ensemble", ensemble)
    truths = _real_array("truth", truth)
    shape, truth_shape = tuple(forecasts.shape), tuple(truths.shape)
    without_members = shape[:1] + shape[2:]
    if len(shape) != 5 or without_members != truth_shape or 0 in shape:
        raise DataError(
            f"The ensemble has shape {shape} and the truth {truth_shape}; give (samples, members, frames, "
            "height, width) and (samples, frames, height, width), with no axis empty."
        )
    for sample in range(len(truths)):
        for block in cut_blocks(forecasts[sample], truths[sample], whole_frames=totals.whole_frames):
            totals.update(block)
    return totals


def _real_array(name: str, values: Tensor | ArrayLike) -> Tensor | np.ndarray:
    try:
        array = values if isinstance(values, Tensor) else np.asanyarray(values)
    except ValueError as error:
        raise DataError(f"The {name} has parts of different shapes; give one array.") from error
    is_real = not array.is_complex() if isinstance(array, Tensor) else array.dtype.kind in "biuf"
    if not is_real:
        raise DataError(f"The {name} has dtype {array.dtype}; give real numbers, as codes on 0..255.")
    return array
