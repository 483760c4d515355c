"""The tables of a test report, by the stem of their files."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from openstl_llmdiff.evaluation.protocols import THRESHOLDS
from openstl_llmdiff.evaluation.scores.pooled import POOLINGS
from openstl_llmdiff.evaluation.scores.products import PRODUCTS
from openstl_llmdiff.evaluation.scores.thresholds import ThresholdScores, key_at, spell
from openstl_llmdiff.evaluation.specs import display_spec
from openstl_llmdiff.reporting.formats import Cell, Number, Table, labels, ranked_cells, score_cell
from openstl_llmdiff.reporting.intervals import RESAMPLES, interval, resample
from openstl_llmdiff.reporting.printed import summary_keys
from openstl_llmdiff.reporting.runs import Run, all_thresholds, with_dependence_note

# The columns of each table.
_CSI = ("csi_m", *(f"csi_{code}" for code in reversed(THRESHOLDS)))
_COMPARISON = (*_CSI, "mse", "crps")
_DIFFERENCES = ("crps", "crps_fair", "mse", "csi_m", "member_max16_csi_m")
_ENSEMBLE = ("crps", "crps_fair", *(f"{prefix}crps" for prefix in POOLINGS), "brier_m", "spread_skill")
_DETECTION = (
    "pod_m",
    "sr_m",
    "bias_m",
    "hss_m",
    "fss4_m",
    "fss16_m",
    *(f"{prefix}csi_m" for prefix in POOLINGS),
)

# A run with any other part, such as a motion prior, differs in more than the ablation's two columns say.
_ABLATED_PARTS = {
    "DeterministicNowcast",
    "Earthformer",
    "LLMDiff",
    "CuboidDenoiser",
    "LLaMA",
    "shuffled LLaMA",
}
_MEAN = ""  # its prefix in PRODUCTS
_BOLD = "The best of a column is bold."

Row = list[Cell]
Groups = Mapping[str, np.ndarray]
"""For each group's name, which events are in it."""


def make_tables(runs: Sequence[Run], baseline: Run, product: str) -> dict[str, Table]:
    """Make every table that has rows.

    Args:
        runs: The rows, persistence included.
        baseline: The one among them that differences are from.
        product: The prefix in `PRODUCTS` of what CSI and MSE score, in tables with one row for a run.
    """
    all_events = {"all": np.ones(len(baseline.events), bool)}
    by_source = _by_source(baseline.events)
    tables = {
        "table2": _comparison(runs, product),
        "table3": _ablation(runs, product),
        "thresholds": _thresholds(runs),
        "differences": _differences("Differences", runs, baseline, product, all_events),
        "products": _products(runs),
        "ensembles": _ensembles(runs),
        "detection": _detection(runs),
        "other_scores": _other_scores(runs),
        "sources": _sources(runs, product, by_source),
        "source_differences": _differences("Differences by source", runs, baseline, product, by_source),
        "runs": _records(runs),
    }
    return {stem: table for stem, table in tables.items() if table.rows}


def _by_source(events: Sequence[str]) -> Groups:
    """`mrms-0042` is from `mrms`. Empty unless there are several sources, as for SEVIR's ids."""
    sources = []
    for event in events:
        source, hyphen, _ = event.partition("-")
        sources.append(source if source and hyphen else "other")
    groups = {source: np.array(sources) == source for source in sorted(set(sources))}
    return groups if len(groups) > 1 else {}


def _cells(run: Run, keys: Sequence[str], product: str = _MEAN) -> list[Number]:
    scores = run.scores
    return [score_cell(scores, run.key(key, product)) for key in keys]


def _ranked_rows(runs: Sequence[Run], keys: Sequence[str], product: str) -> list[tuple[Number, ...]]:
    """A row of cells for each run, with the best of each column bold."""
    columns = [ranked_cells(key, [run.scores[run.key(key, product)] for run in runs]) for key in keys]
    return list(zip(*columns, strict=True))


def _comparison(runs: Sequence[Run], product: str) -> Table:
    rows: list[Row] = [
        [run.name, Number(str(run.members)), run.product_name(product), *cells]
        for run, cells in zip(runs, _ranked_rows(runs, _COMPARISON, product), strict=True)
    ]
    caption = f"CSI and MSE are of the product that each row names, CRPS of the members. {_BOLD}"
    return Table("Table 2: comparison", caption, ["Model", "Members", "Product", *labels(_COMPARISON)], rows)


def _ablation(runs: Sequence[Run], product: str) -> Table:
    keys = (*_CSI, "mse")
    runs = [run for run in runs if _is_ablation(run)]
    rows: list[Row] = []
    for run, cells in zip(runs, _ranked_rows(runs, keys, product), strict=True):
        parts = run.summary["parts"]
        diffusion = "yes" if "LLMDiff" in parts else "no"
        block = "yes" if "LLaMA" in parts else "no"
        if "shuffled LLaMA" in parts:
            block = "shuffled"
        rows.append([run.name, diffusion, block, run.product_name(product), *cells])
    header = ["Model", "Diffusion", "LLaMA block", "Product", *labels(keys)]
    caption = f"Earthformer, with or without LLMDiff's diffusion and the frozen block. {_BOLD}"
    return Table("Table 3: ablation", caption, header, rows)


def _is_ablation(run: Run) -> bool:
    parts = set(run.summary["parts"])
    return run.field == "forecast" and "Earthformer" in parts and parts <= _ABLATED_PARTS


def _thresholds(runs: Sequence[Run]) -> Table:
    thresholds = all_thresholds(runs)
    rows: list[Row] = []
    for threshold in thresholds:
        keys = [key_at(spec, threshold) for spec in ThresholdScores.specs]
        for run in runs:
            rows.append([Number(spell(threshold)), run.name, run.product_name(_MEAN), *_cells(run, keys)])
    caption = "Brier is of the members, the other scores of the product that each row names."
    if any(len(run.thresholds) < len(thresholds) for run in runs):
        caption += " A row is empty where the run's test did not have that value in --thresholds."
    score_names = [spec.label.removesuffix(" at *") for spec in ThresholdScores.specs]
    header = [f"Threshold ({runs[0].scale.units})", "Model", "Product", *score_names]
    return Table("Scores at your thresholds", caption, header, rows)


def _ensembles(runs: Sequence[Run]) -> Table:
    rows: list[Row] = [[run.name, Number(str(run.members)), *_cells(run, _ENSEMBLE)] for run in runs]
    caption = "Of the members; a single forecast's CRPS is its MAE. A calibrated spread/skill is 1."
    header = ["Model", "Members", *labels(_ENSEMBLE)]
    return Table("Probabilistic scores", with_dependence_note(caption, runs), header, rows)


def _detection(runs: Sequence[Run]) -> Table:
    rows: list[Row] = [[run.name, run.product_name(_MEAN), *_cells(run, _DETECTION)] for run in runs]
    caption = (
        "Means over the thresholds that the truth reaches, of the product that each row names. "
        "FSS4 has windows of 4 pixels."
    )
    header = ["Model", "Product", *labels(_DETECTION)]
    return Table("Detection and neighbourhood scores", caption, header, rows)


def _other_scores(runs: Sequence[Run]) -> Table:
    """Whatever no other table has a column for, so that a new score shows without a change here."""
    all_keys = dict.fromkeys(key for run in runs for key in run.scores)
    keys = [key for key in summary_keys(all_keys) if key not in (*_COMPARISON, *_ENSEMBLE, *_DETECTION)]
    rows: list[Row] = [[run.name, *_cells(run, keys)] for run in runs]
    return Table(
        "Other scores", "A cell is empty where a run has no such score.", ["Model", *labels(keys)], rows
    )


def _products(runs: Sequence[Run]) -> Table:
    keys = (*_CSI, "mse", "mae")
    rows: list[Row] = [
        [run.name, name, *_cells(run, keys, product)]
        for run in runs
        if run.members > 1
        for product, name in PRODUCTS.items()
    ]
    caption = "Single forecasts made from each ensemble. One member's scores are taken over all members."
    return Table("Products", caption, ["Model", "Product", *labels(keys)], rows)


def _sources(runs: Sequence[Run], product: str, groups: Groups) -> Table:
    keys = (*_DIFFERENCES, "spread_skill")
    rows: list[Row] = []
    for source, chosen in groups.items():
        event_count = Number(str(chosen.sum()))
        for run in runs:
            scores = {key: values.item() for key, values in run.rescore(chosen[:, None]).items()}
            cells = [score_cell(scores, run.key(key, product)) for key in keys]
            rows.append([source, event_count, run.name, run.product_name(product), *cells])
    caption = "An event's source is its id up to the first hyphen. CSI-M and MSE are of the named product."
    header = ["Source", "Events", "Model", "Product", *labels(keys)]
    return Table("Scores by source", with_dependence_note(caption, runs), header, rows)


def _differences(title: str, runs: Sequence[Run], baseline: Run, product: str, groups: Groups) -> Table:
    others = [run for run in runs if run is not baseline]
    rows: list[Row] = []
    for source, chosen in groups.items():
        counts = resample(chosen)
        baseline_scores = baseline.rescore(counts)
        for run in others:
            scores = run.rescore(counts)
            for key in _DIFFERENCES:
                differences = scores[run.key(key, product)] - baseline_scores[baseline.key(key, product)]
                cells = _difference_cells(key, differences, has_interval=chosen.sum() > 1)
                rows.append([source, run.name, display_spec(key).label, *cells])
    caption = (
        f"Each model minus the baseline ({baseline.name}), with a paired 95% interval from {RESAMPLES} "
        "resamples of the events; bold where it excludes 0. It does not cover the training seed. "
        f"The product of an ensemble that CSI-M and MSE score: {PRODUCTS[product].lower()}."
    )
    header = ["Source", "Model", "Score", "Difference", "Low", "High"]
    return Table(title, with_dependence_note(caption, runs), header, rows)


def _difference_cells(key: str, differences: np.ndarray, has_interval: bool) -> list[Number]:
    """The difference on all events, which comes first, and the ends of its interval over the resamples."""
    spec = display_spec(key)
    low, high = interval(differences[1:]) if has_interval else (math.nan, math.nan)
    return [
        Number(spec.format(differences[0], difference=True), bold=low > 0 or high < 0),
        Number(spec.format(low, difference=True)),
        Number(spec.format(high, difference=True)),
    ]


def _records(runs: Sequence[Run]) -> Table:
    headings = {
        "members": "Members",
        "sampler": "Sampler",
        "steps": "Steps",
        "seed": "Sampling seed",
        "training_seed": "Training seed",
        "checkpoint": "Weights",
    }
    rows: list[Row] = []
    for run in runs:
        if run.field == "forecast":
            texts = ["" if value is None else str(value) for value in map(run.summary.get, headings)]
            short_hash = (run.summary["checkpoint_sha256"] or "")[:12]
            rows.append([run.name, *texts, short_hash])
    return Table("Runs", "How each forecast was made.", ["Model", *headings.values(), "SHA-256"], rows)
