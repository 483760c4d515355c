"""Families of scores that share one pass over the data."""

from collections.abc import Sequence
from typing import Any, Self

from torch import Tensor

from openstl_llmdiff.core.errors import ConfigError, DataError
from openstl_llmdiff.evaluation.blocks import Block
from openstl_llmdiff.evaluation.calibration import Brier, Ranks
from openstl_llmdiff.evaluation.crps import CRPS
from openstl_llmdiff.evaluation.csi import CSI, Detection
from openstl_llmdiff.evaluation.events import EventTotals
from openstl_llmdiff.evaluation.fss import FSS
from openstl_llmdiff.evaluation.mean_error import MeanError
from openstl_llmdiff.evaluation.pooled import PooledCRPS, PooledCSI
from openstl_llmdiff.evaluation.product_scores import ProductScores
from openstl_llmdiff.evaluation.protocols import PROTOCOLS, Protocol
from openstl_llmdiff.evaluation.spectrum import Spectrum
from openstl_llmdiff.evaluation.totals import Arrays, LeadAccumulator, prefixed, under

FAMILIES: dict[str, type[LeadAccumulator]] = {
    "csi": CSI,
    "error": MeanError,
    "crps": CRPS,
    "detection": Detection,
    "pooled_crps": PooledCRPS,
    "pooled_csi": PooledCSI,
    "fss": FSS,
    "brier": Brier,
    "products": ProductScores,
    "ranks": Ranks,
    "spectrum": Spectrum,
}


class Verification(LeadAccumulator):
    """The totals of several families, named `<family>.<total>`."""

    def __init__(
        self, protocol: Protocol = PROTOCOLS["llmdiff"], families: Sequence[str] = tuple(FAMILIES)
    ) -> None:
        super().__init__(protocol)
        if not families or any(name not in FAMILIES for name in families):
            raise ConfigError(f"The families are {families!r}; give a list of some of {', '.join(FAMILIES)}.")
        self.families = tuple(families)
        self.whole_frames = any(FAMILIES[name].whole_frames for name in families)
        self.events = EventTotals()
        self.form: tuple[int, int] | None = None
        """The number of members and the grid's longer side, on which the shapes of some totals depend."""

    def measure(self, block: Block) -> dict[str, Tensor]:
        self.form = len(block.members), max(block.valid.shape[-2:]) if self.whole_frames else 0
        totals: dict[str, Tensor] = {}
        for prefix, family in self._parts().items():
            totals |= prefixed(prefix, family.measure(block))
        return totals

    def merge(self, other: Self) -> None:
        if (self.protocol, self.families) != (other.protocol, other.families):
            raise ConfigError("These totals have different protocols or families; verify all parts alike.")
        if self.form and other.form and self.form != other.form:
            raise DataError("The samples differ in their number of members or their grid; score them apart.")
        self.form = self.form or other.form
        super().merge(other)
        self.events.merge(other.events)

    def scores(self, totals: Arrays) -> Arrays:
        scores: Arrays = {}
        for prefix, family in self._parts().items():
            if own := under(prefix, totals):
                scores |= family.scores(own)
        return scores

    def diagrams(self, totals: Arrays) -> dict[str, Any]:
        diagrams: dict[str, Any] = {}
        for prefix, family in self._parts().items():
            diagrams |= family.diagrams(under(prefix, totals))
        return diagrams

    def event_totals(self) -> Arrays:
        """What is kept for each event, with the lead times summed if the protocol allows."""
        kept = tuple(prefix for prefix, family in self._parts().items() if family.by_event)
        totals = {name: total for name, total in self.arrays().items() if name.startswith(kept)}
        if self.protocol.averages_leads:
            return totals
        return {name: total.sum(0, keepdims=True) for name, total in totals.items()}

    def _parts(self) -> dict[str, LeadAccumulator]:
        return {f"{name}.": FAMILIES[name](self.protocol) for name in self.families}
