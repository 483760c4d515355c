"""Test results as the rows of a report, and when they can be compared."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from openstl_llmdiff.core.errors import ConfigError, DataError
from openstl_llmdiff.core.files import file_hash
from openstl_llmdiff.core.scale import Scale
from openstl_llmdiff.evaluation.labels import pairing_note
from openstl_llmdiff.evaluation.product_scores import PRODUCTS
from openstl_llmdiff.evaluation.protocols import find_protocol
from openstl_llmdiff.evaluation.results import Result, details_path
from openstl_llmdiff.evaluation.totals import Arrays, under
from openstl_llmdiff.evaluation.verification import Verification

_RECORD = (
    *("samples", "members", "protocol", "split", "partial", "samples_sha256", "checkpoint_sha256", "parts"),
    *("quantity", "minutes", "pixel_km", "example", "seed", "details_sha256"),
)


@dataclass(frozen=True)
class Run:
    """One field of a result, under the name that tables give it."""

    name: str
    result: Result
    field: str = "forecast"

    @property
    def summary(self) -> dict[str, Any]:
        return self.result.summary

    @property
    def members(self) -> int:
        return self.summary["members"] if self.field == "forecast" else 1

    @property
    def scale(self) -> Scale:
        return Scale(*(self.summary[key] for key in ("quantity", "minutes", "pixel_km")))

    @property
    def scores(self) -> dict[str, float]:
        return {key: math.nan if value is None else value for key, value in self.summary[self.field].items()}

    @property
    def thresholds(self) -> list[float]:
        """Those of `test --thresholds`, in the scale's units."""
        return self.summary.get("thresholds", [])

    @property
    def curves(self) -> dict[str, Any]:
        return self.summary["curves"][self.field]

    @property
    def events(self) -> list[str]:
        return self.result.details["events"].tolist()

    def rescore(self, counts: np.ndarray) -> Arrays:
        """The scores of the sets that hold each event `counts` (events, sets) times."""
        totals = under(f"totals/{self.field}/", self.result.details)
        rules = Verification(find_protocol(self.summary["protocol"]))
        return rules.scores({name: total @ counts for name, total in totals.items()})

    def key(self, score: str, product: str) -> str:
        """Where `score` of a product of `PRODUCTS` is found. A lone member is all its products."""
        return product + score if self.members > 1 and score.startswith(("csi_", "mse", "mae")) else score

    def product_name(self, product: str) -> str:
        return PRODUCTS[product] if self.members > 1 else "Single forecast"

    def persistence(self) -> "Run":
        return replace(self, name="Persistence", field="persistence")


def read_run(path: Path, name: str | None = None) -> Run:
    """A file written by `llmdiff test --out`, or a folder with such a scores.json."""
    path = path / "scores.json" if path.is_dir() else path
    advice = "write it with `llmdiff test --out FILE.json`"
    if path.suffix.lower() != ".json" or not path.is_file():
        raise DataError(f"{path} is not an existing .json file; {advice}.")
    try:
        summary = json.loads(path.read_bytes())
        complete = all(key in summary for key in _RECORD) and all(
            summary[field] and summary["curves"][field] for field in ("forecast", "persistence")
        )
    except (KeyError, TypeError, ValueError):
        complete = False
    if not complete:
        raise DataError(
            f"{path} is not a full test result; {advice} and VerificationMetric as test_evaluator."
        )
    details = details_path(path)
    if not details.is_file() or file_hash(details) != summary["details_sha256"]:
        raise DataError(f"{details} is absent or from another test; keep it with {path.name}, or test again.")
    with np.load(details, allow_pickle=False) as arrays:
        result = Result(summary, dict(arrays))
    return Run(name or (path.absolute().parent.name if path.stem == "scores" else path.stem), result)


def all_thresholds(runs: Sequence[Run]) -> list[float]:
    return sorted({value for run in runs for value in run.thresholds})


def with_pairing_note(caption: str, runs: Sequence[Run]) -> str:
    """For a table or figure that shows the fair CRPS or the spread/skill of `runs`."""
    note = pairing_note({run.name: run.summary for run in runs if run.field == "forecast"})
    return f"{caption} {note}".rstrip()


def require_comparable(runs: Sequence[Run]) -> None:
    names = [run.name for run in runs]
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise ConfigError(f"Two rows would be called {repeated!r}; name the runs as NAME=FILE.json.")
    first = runs[0]
    for run in runs[1:]:
        ours, theirs, both = first.summary, run.summary, f"{first.name!r} and {run.name!r}"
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
