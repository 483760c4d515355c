"""The tables of a report, by the stem of their files."""

import math
from collections.abc import Sequence

import numpy as np

from openstl_llmdiff.evaluation.labels import label, number
from openstl_llmdiff.evaluation.pooled import POOLINGS
from openstl_llmdiff.evaluation.product_scores import PRODUCTS
from openstl_llmdiff.evaluation.protocols import THRESHOLDS
from openstl_llmdiff.evaluation.thresholds import SCORES, key_at, spell
from openstl_llmdiff.reporting.formats import Cell, Number, Table
from openstl_llmdiff.reporting.intervals import RESAMPLES, interval, resample, sources
from openstl_llmdiff.reporting.runs import Run, all_thresholds, with_pairing_note

_CSI = ("csi_m", *(f"csi_{code}" for code in reversed(THRESHOLDS)))
_COMPARED = ("crps", "crps_fair", "mse", "csi_m", "member_max16_csi_m")
_ENSEMBLE = ("crps", "crps_fair", *(f"{name}crps" for name in POOLINGS), "brier_m", "spread_skill")
_DETECTION = ("pod_m", "sr_m", "bias_m", "hss_m", "fss4_m", "fss16_m", *(f"{name}csi_m" for name in POOLINGS))
_ABLATED = {"DeterministicNowcast", "Earthformer", "LLMDiff", "CuboidDenoiser", "LLaMA", "shuffled LLaMA"}
_BOLD = "The best of a column is bold."


def make_tables(runs: Sequence[Run], baseline: Run, product: str) -> dict[str, Table]:
    """`product` is what CSI and MSE are of, in the tables that have one row for a run."""
    everything = {"all": np.ones(len(baseline.events), bool)}
    by_source = sources(baseline.events)
    tables = {
        "table2": _comparison(runs, product),
        "table3": _ablation(runs, product),
        "thresholds": _thresholds(runs),
        "differences": _differences("Differences", runs, baseline, product, everything),
        "products": _products(runs),
        "ensembles": _ensembles(runs),
        "detection": Table(
            "Detection and neighbourhood scores",
            "Means over the thresholds, of the product that each row names. FSS4 has windows of 4 pixels.",
            ["Model", "Product", *map(label, _DETECTION)],
            [[run.name, run.product_name(""), *_cells(run, _DETECTION)] for run in runs],
        ),
        "sources": _sources(runs, product, by_source),
        "source_differences": _differences("Differences by source", runs, baseline, product, by_source),
        "runs": _records(runs),
    }
    return {stem: table for stem, table in tables.items() if table.rows}


def _cells(run: Run, keys: Sequence[str], product: str = "") -> list[Number]:
    scores = run.scores
    return [Number(number(key, scores.get(run.key(key, product)))) for key in keys]


def _ranked(runs: Sequence[Run], keys: Sequence[str], product: str) -> list[tuple[Number, ...]]:
    """A row of cells for each run, with the best of each column bold."""
    columns = []
    for key in keys:
        values = [run.scores[run.key(key, product)] for run in runs]
        defined = [value for value in values if not math.isnan(value)]
        best = number(key, (max if key.startswith("csi") else min)(defined, default=None))
        columns.append([Number(number(key, value), number(key, value) == best) for value in values])
    return list(zip(*columns, strict=True))


def _comparison(runs: Sequence[Run], product: str) -> Table:
    keys = (*_CSI, "mse", "crps")
    rows: list[list[Cell]] = [
        [run.name, Number(str(run.members)), run.product_name(product), *cells]
        for run, cells in zip(runs, _ranked(runs, keys, product), strict=True)
    ]
    caption = f"CSI and MSE are of the product that each row names, CRPS of the members. {_BOLD}"
    return Table("Table 2: comparison", caption, ["Model", "Members", "Product", *map(label, keys)], rows)


def _ablation(runs: Sequence[Run], product: str) -> Table:
    keys = (*_CSI, "mse")
    # A run with any other part, such as a motion prior, differs in more than the two columns say.
    runs = [x for x in runs if x.field == "forecast" and {"Earthformer"} <= {*x.summary["parts"]} <= _ABLATED]
    rows: list[list[Cell]] = []
    for run, cells in zip(runs, _ranked(runs, keys, product), strict=True):
        parts = run.summary["parts"]
        block = "shuffled" if "shuffled LLaMA" in parts else "yes" if "LLaMA" in parts else "no"
        rows.append(
            [run.name, "yes" if "LLMDiff" in parts else "no", block, run.product_name(product), *cells]
        )
    header = ["Model", "Diffusion", "LLaMA block", "Product", *map(label, keys)]
    caption = f"Earthformer, with or without LLMDiff's diffusion and the frozen block. {_BOLD}"
    return Table("Table 3: ablation", caption, header, rows)


def _thresholds(runs: Sequence[Run]) -> Table:
    values = all_thresholds(runs)
    rows: list[list[Cell]] = []
    for value in values:
        keys = [key_at(score, value) for score in SCORES]
        rows += [[Number(spell(value)), run.name, run.product_name(""), *_cells(run, keys)] for run in runs]
    caption = "Brier is of the members, the other scores of the product that each row names."
    if any(len(run.thresholds) < len(values) for run in runs):
        caption += " A row is empty where the run's test did not have that value in --thresholds."
    header = [f"Threshold ({runs[0].scale.units})", "Model", "Product", *SCORES.values()]
    return Table("Scores at your thresholds", caption, header, rows)


def _ensembles(runs: Sequence[Run]) -> Table:
    rows: list[list[Cell]] = [[run.name, Number(str(run.members)), *_cells(run, _ENSEMBLE)] for run in runs]
    caption = "Of the members; a single forecast's CRPS is its MAE. A calibrated spread/skill is 1."
    header = ["Model", "Members", *map(label, _ENSEMBLE)]
    return Table("Probabilistic scores", with_pairing_note(caption, runs), header, rows)


def _products(runs: Sequence[Run]) -> Table:
    keys = (*_CSI, "mse", "mae")
    rows: list[list[Cell]] = [
        [run.name, name, *_cells(run, keys, product)]
        for run in runs
        for product, name in PRODUCTS.items()
        if run.members > 1
    ]
    caption = "Single forecasts made from each ensemble. One member's scores are taken over all members."
    return Table("Products", caption, ["Model", "Product", *map(label, keys)], rows)


def _sources(runs: Sequence[Run], product: str, groups: dict[str, np.ndarray]) -> Table:
    keys = (*_COMPARED, "spread_skill")
    rows: list[list[Cell]] = []
    for source, chosen in groups.items():
        for run in runs:
            scores = {key: float(values[0]) for key, values in run.rescore(chosen[:, None]).items()}
            cells = [Number(number(key, scores.get(run.key(key, product)))) for key in keys]
            rows.append([source, Number(str(chosen.sum())), run.name, run.product_name(product), *cells])
    caption = "An event's source is its id up to the first hyphen. CSI-M and MSE are of the named product."
    header = ["Source", "Events", "Model", "Product", *map(label, keys)]
    return Table("Scores by source", with_pairing_note(caption, runs), header, rows)


def _differences(
    title: str, runs: Sequence[Run], baseline: Run, product: str, groups: dict[str, np.ndarray]
) -> Table:
    rows: list[list[Cell]] = []
    for source, chosen in groups.items():
        counts = resample(chosen)
        theirs = baseline.rescore(counts)
        for run in (run for run in runs if run is not baseline):
            ours = run.rescore(counts)
            for key in _COMPARED:
                differences = ours[run.key(key, product)] - theirs[baseline.key(key, product)]
                low, high = interval(differences[1:]) if chosen.sum() > 1 else (math.nan, math.nan)
                cells = [
                    Number(number(key, differences[0], difference=True), bold=low > 0 or high < 0),
                    *(Number(number(key, end, difference=True)) for end in (low, high)),
                ]
                rows.append([source, run.name, label(key), *cells])
    caption = (
        f"Each model minus the baseline ({baseline.name}), with a paired 95% interval from {RESAMPLES} "
        "resamples of the events; bold where it excludes 0. It does not cover the training seed. "
        f"The product of an ensemble that CSI-M and MSE score: {PRODUCTS[product].lower()}."
    )
    header = ["Source", "Model", "Score", "Difference", "Low", "High"]
    return Table(title, with_pairing_note(caption, runs), header, rows)


def _records(runs: Sequence[Run]) -> Table:
    rows: list[list[Cell]] = []
    for run in (run for run in runs if run.field == "forecast"):
        values = map(run.summary.get, ("members", "sampler", "steps", "seed", "training_seed", "checkpoint"))
        texts = ["" if value is None else str(value) for value in values]
        rows.append([run.name, *texts, (run.summary["checkpoint_sha256"] or "")[:12]])
    header = ["Model", "Members", "Sampler", "Steps", "Sampling seed", "Training seed", "Weights", "SHA-256"]
    return Table("Runs", "How each forecast was made.", header, rows)
