"""The tables that `llmdiff test` prints."""

from collections.abc import Collection, Mapping
from typing import Any

from openstl_llmdiff.core.text import counted
from openstl_llmdiff.evaluation.protocols import THRESHOLDS
from openstl_llmdiff.evaluation.scores.products import PRODUCTS
from openstl_llmdiff.evaluation.scores.thresholds import ThresholdScores, key_at
from openstl_llmdiff.evaluation.specs import display_spec
from openstl_llmdiff.reporting.formats import Cell, Table, labels, score_cell

_CSI_AT_CODES = [f"csi_{code}" for code in THRESHOLDS]
_FIRST_ROWS = [
    "crps",
    "crps_fair",
    "mse",
    "mae",
    "csi_m",
    "spread_skill",
    "spread_correlation",
    *_CSI_AT_CODES,
]
_PRODUCT_COLUMNS = ["csi_m", *_CSI_AT_CODES, "mse", "mae"]
_DEPENDENT_SAMPLERS = ("matched", "paired")


def format_result(summary: Mapping[str, Any]) -> str:
    """Return the main scores of a test's summary as text: beside the baselines, and for each product."""
    paragraphs = [f"{_heading(summary)}\n{_main_table(summary).text()}"]
    if note := dependence_note({"this forecast": summary}):
        paragraphs.append(note)
    if "pmm_csi_m" in summary["forecast"]:
        paragraphs.append(_product_table(summary["forecast"]).text())
    return "\n" + "\n\n".join(paragraphs)


def summary_keys(keys: Collection[str]) -> list[str]:
    """Choose the scores that get a row of their own: those `in_summary`, and of thresholds only the mean."""
    chosen = []
    for key in keys:
        spec = display_spec(key)
        stem, _, ending = key.rpartition("_")
        is_one_threshold = ending.isdigit() and f"{stem}_m" in keys
        if spec.in_summary and not is_one_threshold and spec.accumulator is not ThresholdScores:
            chosen.append(key)
    return chosen


def dependence_note(summaries: Mapping[str, Mapping[str, Any]]) -> str:
    """Return a caveat on those of the named summaries whose members are not independent, or ""."""
    names = [
        name
        for name, summary in summaries.items()
        if summary.get("sampler") in _DEPENDENT_SAMPLERS and summary["members"] > 1
    ]
    if not names:
        return ""
    return (
        f"The members of {', '.join(names)} depend on each other, but fair CRPS and spread/skill "
        "assume independent members: expect the first too low and the second too high. CRPS needs no such "
        "assumption. For independent members, test with --cfg-options model.sampling.sampler=independent."
    )


def _heading(summary: Mapping[str, Any]) -> str:
    heading = f"{summary['samples']} {summary['split']} samples"
    if summary["partial"]:
        heading += ", only part of the split"
    heading += f"; {summary['protocol']} protocol"
    if summary["partial_training"]:
        heading += "; trained on a partial download"
    if summary["members"] > 1:
        heading += "; CRPS, Brier and spread are of the members, the rest of the ensemble mean unless named"
    return heading


def _main_table(summary: Mapping[str, Any]) -> Table:
    forecast = summary["forecast"]
    titles = {"forecast": f"Forecast ({counted(summary['members'], 'member')})", "stage1": "Stage 1"}
    columns = {
        titles.get(field, field.capitalize()): scores
        for field, scores in summary.items()
        if isinstance(scores, dict) and scores.keys() & forecast.keys()
    }
    keys = [key for key in _FIRST_ROWS if key in forecast] + summary_keys(forecast)
    row_names = dict(zip(keys, labels(keys), strict=True))
    for threshold in summary.get("thresholds", ()):
        for spec in ThresholdScores.specs:
            key = key_at(spec, threshold)
            row_names[key] = f"{display_spec(key).label} {summary['threshold_units']}"
    rows: list[list[Cell]] = [
        [name, *(score_cell(scores, key) for scores in columns.values())] for key, name in row_names.items()
    ]
    return Table("", "", ["", *columns], rows)


def _product_table(scores: Mapping[str, float]) -> Table:
    rows: list[list[Cell]] = [
        [name, *(score_cell(scores, prefix + key) for key in _PRODUCT_COLUMNS)]
        for prefix, name in PRODUCTS.items()
    ]
    return Table("", "", ["Product", *labels(_PRODUCT_COLUMNS)], rows)
