"""A result on disk: FILE.json for people and scripts, and FILE.details.npz for reports."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from openstl_llmdiff.core.errors import DataError
from openstl_llmdiff.core.files import file_hash, refuse_foreign, replacing
from openstl_llmdiff.evaluation.totals import Arrays

HINDCAST = "hindcast"
"""The `kind` of a hindcast's summary. A test's has none."""

# What a test's summary has in every release.
_SUMMARY_KEYS = {"members", "forecast", "persistence"}


@dataclass
class Result:
    """The outcome of a test or a hindcast.

    The summary of a test has these keys:

    - `forecast`, `stage1` and `persistence`: A flat dict of scores each. Null is undefined.
    - `curves`: For each of those, `by_lead`, `reliability`, `rank_histogram` and `spectrum`.
    - `samples`, `split` and `samples_sha256`: The hash is of the sorted sample ids, joined by newlines.
    - `partial` and `partial_training`: Whether the split was incomplete or a subset, and whether the weights
      were trained on a partial download.
    - `checkpoint`, `checkpoint_sha256`, `training_seed` and `parts`: The weights, and the types in the
      model's config.
    - `members`, `seed`, `sampler`, `steps` and `protocol`: How it sampled and scored.
    - `quantity`, `minutes`, `pixel_km`, `thresholds` and `threshold_units`: The data's scale, and any
      thresholds that were asked for.
    - `example` and `details_sha256`: The id of the sample to draw, and the hash of the details file.

    Attributes:
        summary: What was scored, a flat dict of scores for each field, and `curves`.
        details: The `events`, their totals as `totals/<field>/<total>`, and frames to draw.
    """

    summary: dict[str, Any]
    details: Arrays

    def write(self, path: Path) -> None:
        """Write the summary to `path`, with null for an undefined score, and any details beside it.

        Raises:
            ConfigError: Either file exists and is no earlier result.
        """
        check_result_path(path)
        summary = self.summary
        # The details go first and the summary names their hash, so a reader notices a pair that is no pair.
        with replacing(path) as summary_draft:
            if self.details:
                with replacing(details_path(path)) as draft, draft.open("wb") as file:
                    np.savez_compressed(file, **self.details)  # type: ignore[arg-type]
                summary = {**summary, "details_sha256": file_hash(details_path(path))}
            summary_draft.write_text(json.dumps(without_nan(summary), indent=2) + "\n")

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read both files of a test's result, or the one of a hindcast's.

        Raises:
            DataError: `path` is no result with details, or these are absent or another result's.
        """
        advice = "write it with `llmdiff test --out FILE.json`"
        if path.suffix.lower() != ".json" or not path.is_file():
            raise DataError(f"{path} is not an existing .json file; {advice}.")
        summary = _read_summary(path)
        if summary.get("kind") == HINDCAST:
            return cls(summary, {})
        if not summary.keys() >= {*_SUMMARY_KEYS, "curves", "details_sha256"}:
            raise DataError(
                f"{path} is not a full test result; {advice} and VerificationMetric as test_evaluator."
            )
        details = details_path(path)
        if not details.is_file() or file_hash(details) != summary["details_sha256"]:
            raise DataError(
                f"{details} is absent or from another test; keep it with {path.name}, or test again."
            )
        with np.load(details, allow_pickle=False) as arrays:
            return cls(summary, dict(arrays))


def details_path(path: Path) -> Path:
    """Return the details file that goes with the summary at `path`."""
    return path.with_suffix(".details.npz")


def check_result_path(path: Path | None) -> None:
    """Raise a ConfigError if writing a result to `path` would replace a file that is no earlier result."""
    if path is not None:
        refuse_foreign(path, lambda file: _read_summary(file).keys() >= _SUMMARY_KEYS)
        refuse_foreign(details_path(path), _is_details)


def _read_summary(path: Path) -> dict[str, Any]:
    """Empty if the file is no JSON object."""
    try:
        summary = json.loads(path.read_bytes())
    except ValueError:
        return {}
    return summary if isinstance(summary, dict) else {}


def _is_details(path: Path) -> bool:
    with np.load(path, allow_pickle=False) as arrays:
        return any(name.startswith("totals/forecast/") for name in arrays)


def without_nan(value: Any) -> Any:
    """Replace NaN, which JSON lacks, by None throughout plain data."""
    if isinstance(value, dict):
        return {key: without_nan(item) for key, item in value.items()}
    if isinstance(value, list):
        return [without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
