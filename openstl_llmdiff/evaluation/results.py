"""A test's result on disk: FILE.json for people and scripts, and FILE.details.npz for reports."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from openstl_llmdiff.core.files import file_hash, replacing
from openstl_llmdiff.evaluation.totals import Arrays


@dataclass
class Result:
    summary: dict[str, Any]
    """What was tested, a flat dict of scores for each field, and `curves`."""
    details: Arrays
    """`events`, their totals as `totals/<field>/<total>`, and one sample's frames as `example/<row>`."""

    def write(self, path: Path) -> None:
        summary = self.summary
        # The details go first and the summary names their hash, so a reader notices a pair that is no pair.
        with replacing(path) as summary_draft:
            if self.details:
                with replacing(details_path(path)) as draft, draft.open("wb") as file:
                    np.savez_compressed(file, **self.details)  # type: ignore[arg-type]
                summary = {**summary, "details_sha256": file_hash(details_path(path))}
            summary_draft.write_text(json.dumps(_without_nan(summary), indent=2) + "\n")


def details_path(path: Path) -> Path:
    return path.with_suffix(".details.npz")


def _without_nan(value: Any) -> Any:
    """JSON has no NaN, so an undefined score is null."""
    if isinstance(value, dict):
        return {key: _without_nan(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
