"""The report of one hindcast, or of several models' hindcasts of the same cases."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from openstl_llmdiff.core.errors import ConfigError, DataError
from openstl_llmdiff.core.text import counted
from openstl_llmdiff.evaluation.composite import decode_picture
from openstl_llmdiff.evaluation.results import Result
from openstl_llmdiff.evaluation.scores.thresholds import spell
from openstl_llmdiff.evaluation.specs import display_spec
from openstl_llmdiff.reporting import plots
from openstl_llmdiff.reporting.formats import Cell, Number, Table, ranked_cells
from openstl_llmdiff.reporting.intervals import LEAST_DAYS, ratio_over_days
from openstl_llmdiff.reporting.page import Page
from openstl_llmdiff.reporting.runs import Run, find_row, require_distinct_names

DECIDING_SCORE = "crps_log"
"""What the verdict and the ranking of cases go by."""

LOSSES = ("crps_log", "crps_mm", "brier_1", "crps_hourly", "crps_mean16", "crps_max16")
AMOUNTS = ("volume", "wet", "rough_2", "rough_16")
_BASELINES = {"persistence": "Persistence", "linda": "LINDA", "steps": "STEPS"}
_SHOWN_CASES = 3  # of the best, and of the worst

Case = Mapping[str, Any]
"""Its `time`, and each forecaster's `CaseScorer.result`."""


def deciding_scores(case: Case, rival: str) -> tuple[float, float]:
    """Return the forecast's `DECIDING_SCORE` in one case, and that of the forecaster `rival`."""
    return case["forecast"]["scores"][DECIDING_SCORE], case[rival]["scores"][DECIDING_SCORE]


def for_result_file(cases: Sequence[Case], forecasters: Sequence[str], rival: str) -> list[Case]:
    """Cut each case down to what a report needs: its scores, and the pictures of the best and worst."""
    best, worst = best_and_worst(cases, rival)
    shown_times = {case["time"] for case in best + worst}
    kept_cases: list[Case] = []
    for case in cases:
        keys = ("scores", "picture") if case["time"] in shown_times else ("scores",)
        results = {name: {key: case[name][key] for key in keys} for name in forecasters}
        kept_cases.append({"time": case["time"], **results})
    return kept_cases


def hindcast_scope(runs: Sequence[Run]) -> str:
    """Say what the hindcasts scored.

    Raises:
        DataError: They did not score the same cases, or one is a test's result.
    """
    first = runs[0]
    for run in runs[1:]:
        if not (first.is_hindcast and run.is_hindcast and _same_cases(first.summary, run.summary)):
            raise DataError(
                f"{first.name!r} and {run.name!r} are not hindcasts of the same cases, pixels and lead "
                "times; report them apart."
            )
    settings, cases = first.summary["settings"], first.summary["by_case"]
    return (
        f"Scored on {counted(len(cases), 'case')} issued from {_issued(cases[0])} to {_issued(cases[-1])}, "
        f"for {settings['horizon']:g} minutes on pixels of {settings['pixel_km']:.3g} km."
    )


def add_hindcasts(page: Page, runs: Sequence[Run], baseline: str | None, product: str) -> None:
    """Fill a page with the verdicts, tables and figures. The arguments are those of `write_report`."""
    if product != "mean":
        raise ConfigError("A hindcast scores no other product than the mean; leave out --product.")
    baselines = []
    for field, name in _BASELINES.items():
        if having_it := [run for run in runs if field in run.summary]:
            baselines.append(_row(having_it[0], field, name))
    rows = [*baselines, *(_row(run, "forecast", run.name) for run in runs)]
    require_distinct_names(rows)

    for run in runs:
        text = " ".join([run.summary["verdict"], *run.summary["warnings"]])
        page.add_text(text if len(runs) == 1 else f"Verdict on {run.name}: {text}")
    page.add_table("scores", _score_table(rows))
    page.add_table("differences", _difference_table(rows, find_row(rows, baseline or baselines[-1].name)))
    _add_curves(page, rows)
    _add_cases(page, runs[0])


def _same_cases(*summaries: Mapping[str, Any]) -> bool:
    """Persistence's errors depend on the data alone, so they tell apart two radars' cases of one time."""
    first_times, second_times = ([case["time"] for case in summary["by_case"]] for summary in summaries)
    first, second = (summary["details"]["persistence"]["by_lead"][DECIDING_SCORE] for summary in summaries)
    if first_times != second_times or len(first) != len(second):
        return False
    # The errors are float32 sums, whose rounding differs between machines.
    return np.allclose(first, second, rtol=1e-4, atol=0)


def _row(run: Run, forecaster: str, name: str) -> Run:
    """One forecaster of a hindcast, in the form of a test's run, which the plots take."""
    summary = run.summary
    field = "persistence" if forecaster == "persistence" else "forecast"
    own = {
        **summary["settings"],
        field: summary[forecaster],
        "curves": {field: summary["details"][forecaster]},
        "by_case": [{"time": case["time"], **case[forecaster]["scores"]} for case in summary["by_case"]],
    }
    return Run(name, Result(own, {}), field)


def _score_table(rows: Sequence[Run]) -> Table:
    scores = [row.scores for row in rows]
    keys = dict.fromkeys(key for row_scores in scores for key in row_scores)
    lines: list[list[Cell]] = [
        [display_spec(key).label, *ranked_cells(key, [row_scores.get(key) for row_scores in scores])]
        for key in keys
    ]
    caption = "Thresholds are in mm/h. CSI and FSS are of the ensemble mean. The best of a row is bold."
    return Table("Scores", caption, ["Score", *(row.name for row in rows)], lines)


def _difference_table(rows: Sequence[Run], baseline: Run) -> Table:
    lines: list[list[Cell]] = []
    for row in rows:
        if row is not baseline:
            for key in LOSSES:
                lines += _difference_lines(row, baseline, key)
    caption = (
        f"How far each loss lies above or below that of {baseline.name}, with a paired 95% interval over "
        f"days; bold where it excludes 0. An interval takes {LEAST_DAYS} days."
    )
    return Table("Differences", caption, ["Model", "Score", "Change (%)", "Low", "High"], lines)


def _difference_lines(row: Run, baseline: Run, key: str) -> list[list[Cell]]:
    """One line, or none if the score is undefined."""
    pairs = zip(row.summary["by_case"], baseline.summary["by_case"], strict=True)
    losses = [(ours["time"], ours[key], theirs[key]) for ours, theirs in pairs if ours.get(key) is not None]
    comparison = ratio_over_days(losses)
    if comparison.ratio is None:
        return []
    low, high = comparison.interval or (math.nan, math.nan)
    change = Number(_percent(comparison.ratio), bold=low > 1 or high < 1)
    return [[row.name, display_spec(key).label, change, Number(_percent(low)), Number(_percent(high))]]


def _percent(ratio: float) -> str:
    return "" if math.isnan(ratio) else f"{100 * (ratio - 1):+.1f}"


def _add_curves(page: Page, rows: Sequence[Run]) -> None:
    plots.draw_by_lead(page.add_figure("leads", "Losses by lead time", "Lower is better."), rows, LOSSES)

    thresholds = [spell(value) for value in rows[-1].thresholds]
    keys = [f"{score}_at_{threshold}" for score in ("csi", "fss") for threshold in thresholds]
    caption = "Of the ensemble mean, at thresholds in mm/h. Higher is better."
    plots.draw_by_lead(page.add_figure("events", "CSI and FSS by lead time", caption), rows, keys)

    caption = "At 1, members have as much rain as was observed, and are as rough."
    plots.draw_by_lead(page.add_figure("amounts", "Amounts by lead time", caption), rows, AMOUNTS)

    if any(row.members > 1 for row in rows):
        titles = {threshold: f"At least {threshold} mm/h" for threshold in thresholds}
        path = page.add_figure("reliability", "Reliability", plots.RELIABILITY_CAPTION)
        plots.draw_reliability(path, rows, titles)


def best_and_worst(cases: Sequence[Case], rival: str) -> tuple[list[Case], list[Case]]:
    """The few cases in which the forecast gains most on `rival`, and those in which it loses most."""

    def ratio(case: Case) -> float:
        ours, theirs = deciding_scores(case, rival)
        return ours / theirs if theirs else math.inf

    ranked = sorted(cases, key=ratio)
    best_count = min(_SHOWN_CASES, math.ceil(len(ranked) / 2))
    worst_first = ranked[best_count:][::-1]
    return ranked[:best_count], worst_first[:_SHOWN_CASES]


def _add_cases(page: Page, run: Run) -> None:
    rival = run.summary["comparison"]["rival"]
    best, worst = best_and_worst(run.summary["by_case"], rival)
    for stem, cases in {"best": best, "worst": worst}.items():
        if not cases:
            continue
        minutes = cases[0]["forecast"]["picture"]["minutes"]
        caption = (
            f"The {stem} cases of {run.name} by its {display_spec(DECIDING_SCORE).label} over that of "
            f"{_BASELINES[rival]}, {minutes:g} minutes after the issue time."
        )
        rows = {_case_label(case, rival): _case_frames(case, run, rival) for case in cases}
        plots.draw_rain_frames(page.add_figure(stem, f"The {stem} cases", caption), rows)


def _case_label(case: Case, rival: str) -> str:
    ours, theirs = deciding_scores(case, rival)
    return f"{_issued(case)}\n{ours:.4f} against {theirs:.4f}"


def _case_frames(case: Case, run: Run, rival: str) -> dict[str, np.ndarray]:
    """The frames in mm/h, by their titles."""
    pictures = {"Observed": case["forecast"]["picture"]["truth"]}
    for forecaster, name in ("forecast", run.name), (rival, _BASELINES[rival]):
        picture = case[forecaster]["picture"]
        if forecaster == "persistence":
            pictures[name] = picture["member"]
        else:
            pictures |= {f"{name}, member 1": picture["member"], f"{name}, mean": picture["mean"]}
    return {title: decode_picture(picture) for title, picture in pictures.items()}


def _issued(case: Case) -> str:
    return f"{np.datetime64(case['time'], 's').item():%Y-%m-%d %H:%M} UTC"
