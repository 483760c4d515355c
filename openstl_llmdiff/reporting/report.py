"""The report that compares test results."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from openstl_llmdiff.core.errors import ConfigError
from openstl_llmdiff.evaluation.scores.pooled import POOLINGS
from openstl_llmdiff.evaluation.scores.products import PRODUCTS
from openstl_llmdiff.reporting import plots
from openstl_llmdiff.reporting.hindcasts import add_hindcasts, hindcast_scope
from openstl_llmdiff.reporting.older_results import with_common_thresholds
from openstl_llmdiff.reporting.page import PAGE_NAME, Page, writing_page
from openstl_llmdiff.reporting.runs import (
    Run,
    all_thresholds,
    find_row,
    require_comparable,
    with_dependence_note,
)
from openstl_llmdiff.reporting.tables import make_tables

_PRODUCT_PREFIXES = {prefix.rstrip("_") or "mean": prefix for prefix in PRODUCTS}


def write_report(
    folder: Path, runs: Sequence[Run], baseline: str | None = None, product: str = "mean"
) -> Path:
    """Write a page that compares the runs and persistence, with its tables and figures.

    Args:
        folder: Where it goes. It replaces an earlier report there, and no other file.
        runs: From `read_run`: all of tests, or all of hindcasts.
        baseline: The name of the row that differences are from. The default is the first run, or for
            hindcasts STEPS if it was scored, and otherwise persistence.
        product: What an ensemble's CSI and MSE are of: "mean", "pmm", "member", or "q50" ... "q90".

    Returns:
        The page's path.

    Raises:
        InputError: The runs cannot be compared, a name is unknown, or somebody else's file is in the way.
    """
    if any(run.is_hindcast for run in runs):
        with writing_page(folder, "Hindcast report", hindcast_scope(runs)) as page:
            add_hindcasts(page, runs, baseline, product)
        return folder / PAGE_NAME

    if product not in _PRODUCT_PREFIXES:
        raise ConfigError(f"The product is {product!r}: choose from {', '.join(_PRODUCT_PREFIXES)}.")
    require_comparable([*runs, runs[0].persistence()])
    runs = with_common_thresholds(runs)
    rows = [_persistence(runs), *runs]
    tables = make_tables(rows, find_row(rows, baseline or runs[0].name), _PRODUCT_PREFIXES[product])
    with writing_page(folder, "Test report", _scope(runs)) as page:
        for stem, table in tables.items():
            page.add_table(stem, table)
        _add_figures(page, rows)
    return folder / PAGE_NAME


def _persistence(runs: Sequence[Run]) -> Run:
    """The same forecast in all runs, each of which may have scored it at other thresholds."""
    scores = {}
    for run in reversed(runs):
        scores.update(run.summary["persistence"])
    first = runs[0]
    summary = first.summary | {"thresholds": all_thresholds(runs), "persistence": scores}
    return replace(first, result=replace(first.result, summary=summary)).persistence()


def _scope(runs: Sequence[Run]) -> str:
    summary = runs[0].summary
    split = f"the {summary['split']} split"
    if any(run.summary["partial"] for run in runs):
        split = f"only part of {split}"
    scope = (
        f"Scored on {summary['samples']} samples of {len(runs[0].events)} events, {split} "
        f"(sample ids {summary['samples_sha256'][:12]}), by the {summary['protocol']} protocol."
    )
    if names := [run.name for run in runs if run.summary.get("partial_training")]:
        scope += f" Trained on a partial download: {', '.join(names)}."
    return scope


def _add_figures(page: Page, rows: Sequence[Run]) -> None:
    """Draw each figure that the runs have data for."""
    runs = [run for run in rows if run.field == "forecast"]
    example = runs[0].summary["example"]
    with_example = [run for run in runs if run.summary["example"] == example]
    caption = f"The sample is {example}."
    if len(with_example) < len(runs):
        caption += " Runs that were tested with another --sample are left out."
    plots.draw_frames(page.add_figure("figure6", "Figure 6: one forecast", caption), with_example)

    title = "Figure 7: CRPS by lead time and pooling"
    path = page.add_figure("figure7", title, "Members are pooled first. Lower is better.")
    plots.draw_by_lead(path, rows, ["crps", *(f"{prefix}crps" for prefix in POOLINGS)])

    caption = with_dependence_note("An ensemble's CSI-M and MSE are of its mean.", runs)
    path = page.add_figure("leads", "Other scores by lead time", caption)
    plots.draw_by_lead(path, rows, ["csi_m", "mse", "spread_skill"])

    if any(run.members > 1 for run in runs):
        scale = runs[0].scale
        codes = runs[0].curves["reliability"]
        titles = {code: f"Code {code} ({scale.to_physical(int(code)):.2g} {scale.units})" for code in codes}
        path = page.add_figure("reliability", "Reliability", plots.RELIABILITY_CAPTION)
        plots.draw_reliability(path, rows, titles)

        caption = "Flat is calibrated, and a U is too little spread. Ties are shared out."
        plots.draw_ranks(page.add_figure("ranks", "Ranks", caption), rows)

    # A dry set has nothing to draw on a log scale.
    if any(rows[0].curves["spectrum"]["truth"][1:]):
        caption = "A curve below the truth's is too smooth at that wavelength."
        plots.draw_spectra(page.add_figure("spectrum", "Power spectrum", caption), rows)
