"""The forecast at the user's places, as a table with a row for each place, quantity and valid time."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd

from openstl_llmdiff.core.files import claim_output
from openstl_llmdiff.core.text import csv_text
from openstl_llmdiff.core.units import QUANTITIES
from openstl_llmdiff.products.drafts import Drafts
from openstl_llmdiff.products.ensemble import ensemble_mean, ensemble_quantile, exceedance_probability
from openstl_llmdiff.products.footprints import Footprints
from openstl_llmdiff.products.forecast import Forecast
from openstl_llmdiff.products.places import Places
from openstl_llmdiff.products.stream import Receiver, Snapshot
from openstl_llmdiff.products.times import valid_time

QUANTILES = (0.1, 0.5, 0.9)
"""Every series has these, beside those that are asked for."""

_HEADER_START = b"name,variable,time,lead_minutes,units,mean,"


class Series:
    """Gathers the places' rows from each snapshot.

    Args:
        forecast: It is not read here.
        places: In longitude and latitude.

    Raises:
        DataError: The forecast's grid has no projection.
    """

    def __init__(self, forecast: Forecast, places: Places) -> None:
        self.footprints = Footprints(places, forecast.grid)
        self._forecast = forecast
        self._rows: list[pd.DataFrame] = []

    def add(self, snapshot: Snapshot) -> None:
        """Add a row for each place. An area is averaged in each member, and summarised afterwards."""
        quantity, issue_time = snapshot.quantity, self._forecast.issue_time
        values = self.footprints.read(snapshot.linear, snapshot.unseen)
        linear = values.members[:, None]  # a grid of one row
        members = quantity.from_linear(linear)
        levels = sorted({*QUANTILES, *quantity.quantiles})
        quantiles = ensemble_quantile(members, levels)[:, 0]
        probabilities = exceedance_probability(members, quantity.thresholds)[:, 0]
        columns = {
            "name": self.footprints.names,
            "variable": quantity.name,
            "time": pd.NaT if issue_time is None else valid_time(issue_time, snapshot.lead_minutes)[()],
            "lead_minutes": snapshot.lead_minutes,
            "units": QUANTITIES[quantity.units.quantity].units,
            "mean": quantity.from_linear(ensemble_mean(linear))[0],
            **{f"q{level * 100:g}": row for level, row in zip(levels, quantiles, strict=True)},
            "covered": values.covered,
            "unseen": values.unseen if self._forecast.flags_unseen else np.nan,
            **{f"probability_{t:g}": row for t, row in zip(quantity.thresholds, probabilities, strict=True)},
        }
        self._rows.append(pd.DataFrame(columns))

    def table(self) -> pd.DataFrame:
        """The rows so far: place by place in the order given, then quantity by quantity, then by time."""
        rows = pd.concat(self._rows)
        order = np.lexsort([pd.factorize(rows["variable"])[0], rows.index])
        probabilities = sorted(rows.filter(like="probability_"), key=lambda name: float(name.split("_")[1]))
        columns = [*rows.columns.drop(probabilities), *probabilities]
        return rows.iloc[order][columns].reset_index(drop=True)

    def uncovered(self) -> list[str]:
        """The names of the places that have no forecast at any time."""
        covered = np.max([rows["covered"] for rows in self._rows], axis=0)
        return [name for name, share in zip(self.footprints.names, covered, strict=True) if share == 0]

    @contextmanager
    def writer(self, path: Path, drafts: Drafts) -> Iterator[Receiver]:
        """Yield `add`, and write the table as CSV at the end."""
        claim_output(path, ".csv", _is_series)
        yield self.add
        table = self.table()
        table["name"] = table["name"].map(csv_text)
        # CSV has no comments, so what made the forecast stands in further columns.
        made_by = {key: csv_text(text) for key, text in self._forecast.provenance.attributes().items()}
        with drafts.writing(path) as draft:
            table.assign(**made_by).to_csv(
                draft, index=False, float_format="%.6g", date_format="%Y-%m-%dT%H:%M:%SZ"
            )


def _is_series(path: Path) -> bool:
    with path.open("rb") as file:
        header = file.readline(4096)
    return header.startswith(_HEADER_START) and b",model_sha256," in header
