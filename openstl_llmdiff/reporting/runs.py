"""Results as the rows of a report, and the checks that they can be compared."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from openstl_llmdiff.core.errors import ConfigError, DataError
from openstl_llmdiff.core.scale import Scale
from openstl_llmdiff.evaluation.protocols import find_protocol
from openstl_llmdiff.evaluation.results import HINDCAST, Result
from openstl_llmdiff.evaluation.scores.products import PRODUCTS
from openstl_llmdiff.evaluation.totals import Arrays, under
from openstl_llmdiff.evaluation.verification import Verification
from openstl_llmdiff.reporting.printed import dependence_note

# What a report reads from a test's summary, besides the scores.
_RECORD = {
    *("samples", "members", "protocol", "split", "partial", "samples_sha256", "checkpoint_sha256", "parts"),
    *("quantity", "minutes", "pixel_km", "example", "seed"),
}
_HINDCAST_RECORD = {
    "settings",
    "forecast",
    "persistence",
    "verdict",
    "comparison",
    "warnings",
    "details",
    "by_case",
}


@dataclass(frozen=True)
class Run:
    """One field of a result, under the name that tables give it."""

    name: str
    result: Result
    field: str = "forecast"

    @property
    def summary(self) -> dict[str, Any]:
        """The result's JSON."""
        return self.result.summary

    @property
    def is_hindcast(self) -> bool:
        """Whether the result is a hindcast's, for which only `summary` holds."""
        return self.summary.get("kind") == HINDCAST

    @property
    def members(self) -> int:
        """The size of this field's ensemble."""
        return self.summary["members"] if self.field == "forecast" else 1

    @property
    def scale(self) -> Scale:
        """What the scored codes stand for."""
        return Scale(self.summary["quantity"], self.summary["minutes"], self.summary["pixel_km"])

    @property
    def scores(self) -> dict[str, float]:
        """This field's scores, with NaN where one is undefined."""
        return {key: math.nan if value is None else value for key, value in self.summary[self.field].items()}

    @property
    def thresholds(self) -> list[float]:
        """Those of `--thresholds`, in the scale's units."""
        return self.summary.get("thresholds", [])

    @property
    def curves(self) -> dict[str, Any]:
        """This field's scores by lead time, and its diagrams."""
        return self.summary["curves"][self.field]

    @property
    def events(self) -> list[str]:
        """The events' ids, in the order of the last axis of the totals."""
        return self.result.details["events"].tolist()

    def rescore(self, counts: np.ndarray) -> Arrays:
        """Score each of the sets that hold the events `counts` (events, sets) times."""
        totals = under(f"totals/{self.field}/", self.result.details)
        families = Verification(find_protocol(self.summary["protocol"]))
        return families.scores({name: total @ counts for name, total in totals.items()})

    def key(self, score: str, product: str) -> str:
        """Return the key of `score` for a product of `PRODUCTS`. A lone member is all its products."""
        is_of_a_product = score.startswith(("csi_", "mse", "mae"))
        return product + score if self.members > 1 and is_of_a_product else score

    def product_name(self, product: str) -> str:
        """Return what tables call this run's product of `PRODUCTS`."""
        return PRODUCTS[product] if self.members > 1 else "Single forecast"

    def persistence(self) -> "Run":
        """Return the baseline that was scored beside this run."""
        return replace(self, name="Persistence", field="persistence")


def read_run(path: Path, name: str | None = None) -> Run:
    """Read a result for `write_report`.

    Args:
        path: A file written by `llmdiff test` or `llmdiff hindcast`, or a folder with such a scores.json.
        name: Its name in tables. The default is the file's stem, or the folder's name.

    Raises:
        DataError: The file is no full result, or its details file is absent or another's.
    """
    if path.is_dir():
        path = path / "scores.json"
    default_name = path.absolute().parent.name if path.stem == "scores" else path.stem
    run = Run(name or default_name, Result.read(path))
    if missing := (_HINDCAST_RECORD if run.is_hindcast else _RECORD) - run.summary.keys():
        raise DataError(f"{path} is not a full result, as it lacks {min(missing)!r}; write it again.")
    return run


def find_row(rows: Sequence[Run], baseline: str) -> Run:
    """Return the row called `baseline`, or raise a ConfigError that lists the names."""
    named = {row.name: row for row in rows}
    if baseline not in named:
        raise ConfigError(f"The baseline {baseline!r} is no row; choose from {', '.join(map(repr, named))}.")
    return named[baseline]


def require_distinct_names(rows: Sequence[Run]) -> None:
    """Raise a ConfigError if two rows have one name."""
    names = [row.name for row in rows]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ConfigError(f"Two rows would be called {repeated[0]!r}; name the runs as NAME=FILE.json.")


def all_thresholds(runs: Sequence[Run]) -> list[float]:
    """Return every threshold that any run was tested with, sorted."""
    return sorted({value for run in runs for value in run.thresholds})


def with_dependence_note(caption: str, runs: Sequence[Run]) -> str:
    """Add any caveat to the caption of something that shows the fair CRPS or the spread/skill of `runs`."""
    note = dependence_note({run.name: run.summary for run in runs if run.field == "forecast"})
    return f"{caption} {note}".rstrip()


def require_comparable(runs: Sequence[Run]) -> None:
    """Refuse runs that cannot stand in one table.

    Raises:
        ConfigError: Two have one name, or different protocols.
        DataError: Two were scored on different data.
    """
    require_distinct_names(runs)
    first = runs[0]
    for run in runs[1:]:
        ours, theirs = first.summary, run.summary
        both = f"{first.name!r} and {run.name!r}"
        if ours["protocol"] != theirs["protocol"]:
            raise ConfigError(
                f"{both} follow the protocols {ours['protocol']} and {theirs['protocol']}; "
                "test both with the same --protocol."
            )
        if ours["samples_sha256"] != theirs["samples_sha256"]:
            raise DataError(
                f"{both} were scored on different samples ({ours['samples']} of {ours['split']} and "
                f"{theirs['samples']} of {theirs['split']}); test both on the same data and --split."
            )
        if first.scale != run.scale or not _same_frames(first, run):
            raise DataError(
                f"{both} have the same sample ids but other frames or scales; test both with the same "
                "dataset settings."
            )


def _same_frames(*runs: Run) -> bool:
    """Persistence's errors depend on the data alone, so they tell apart sets that share their ids."""
    first, second = (np.array(run.persistence().curves["by_lead"]["mse"], float) for run in runs)
    return first.shape == second.shape and np.allclose(first, second, rtol=1e-6, atol=0, equal_nan=True)
