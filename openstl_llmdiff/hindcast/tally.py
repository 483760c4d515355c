"""What a hindcast keeps of its cases. Each adds only its scores, so that years of them fit in memory."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from openstl_llmdiff.hindcast.replay import Case
from openstl_llmdiff.reporting.hindcasts import best_and_worst


class Tally:
    """The cases so far, of one process or of all.

    Attributes:
        cases: In order of time. Only those that may turn out the best or worst still have their pictures.
        totals: For each forecaster, the sums of its cases' totals.
    """

    def __init__(self, forecasters: Sequence[str]) -> None:
        self.cases: list[Case] = []
        self.totals: dict[str, dict[str, np.ndarray]] = {name: {} for name in forecasters}
        self._rival = forecasters[-1]
        self._pictured: list[Case] = []

    def add(self, case: Case) -> None:
        """Take over a case that is later than all so far."""
        self.cases.append(case)
        if case["outcome"] != "scored":
            return
        for name in self.totals:
            self._add_totals(name, case[name].pop("totals"))
        self._pictured.append(case)
        best, worst = best_and_worst(self._pictured, self._rival)
        for outdone in [other for other in self._pictured if other not in best + worst]:
            self._pictured.remove(outdone)
            for name in self.totals:
                del outdone[name]["picture"]

    @classmethod
    def merged(cls, tallies: Sequence[Self]) -> Self:
        """One tally of the cases of several."""
        whole = cls(list(tallies[0].totals))
        for tally in tallies:
            whole.cases += tally.cases
            for name, totals in tally.totals.items():
                whole._add_totals(name, totals)
        whole.cases.sort(key=lambda case: case["time"])
        return whole

    def _add_totals(self, forecaster: str, totals: Mapping[str, Any]) -> None:
        sums = self.totals[forecaster]
        for name, total in totals.items():
            sums[name] = sums.get(name, 0) + np.asarray(total, dtype=np.float64)
