"""What a hindcast shows: a sentence with a paired interval over days, and a table."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import NormalDist
from typing import Any

import numpy as np

from openstl_llmdiff.core.text import counted
from openstl_llmdiff.reporting.formats import Cell, Table, labels, score_cell

DECIDING_SCORE = "crps_log"
# The cases of one day share their weather, so a day is the unit that varies independently.
LEAST_DAYS = 5
TITLES = {"persistence": "persistence", "steps": "STEPS"}


def compare(cases: Sequence[Mapping[str, Any]], rival: str) -> dict[str, Any]:
    """The forecast's deciding score over the `rival`'s on the same cases.

    Args:
        cases: Each with its `time`, and the scores of "forecast" and of the rival.
        rival: "persistence" or "steps".

    Returns:
        The `score`, the `rival`, the number of `days`, the `ratio` of the two means, and its 95% `interval`.
        The interval is None for too few days, and the ratio for a rival without error.
    """
    by_day: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
    for case in cases:
        day = case["time"].partition("T")[0]
        by_day[day] += [case[name]["scores"][DECIDING_SCORE] for name in ("forecast", rival)]
    ours, theirs = np.transpose(list(by_day.values()))
    days = len(by_day)
    comparison = {"score": DECIDING_SCORE, "rival": rival, "days": days, "ratio": None, "interval": None}
    if theirs.sum() == 0:
        return comparison
    comparison["ratio"] = ratio = float(ours.sum() / theirs.sum())
    if days >= LEAST_DAYS:
        # The standard error of a ratio of sums, from how far each day departs from that ratio.
        departures = ours - ratio * theirs
        standard_error = departures.std(ddof=1) * math.sqrt(days) / theirs.sum()
        margin = float(_student_quantile(days - 1) * standard_error)
        comparison["interval"] = [max(0.0, ratio - margin), ratio + margin]
    return comparison


def _student_quantile(freedom: int) -> float:
    """The 97.5% point of Student's t by Fisher's series, which is within 0.3% from 4 degrees of freedom."""
    z = NormalDist().inv_cdf(0.975)
    terms = [
        z,
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
    ]
    return sum(term / freedom**power for power, term in enumerate(terms))


def verdict(model: str, comparison: Mapping[str, Any]) -> str:
    """One sentence on what `compare` found."""
    rival, days = TITLES[comparison["rival"]], counted(comparison["days"], "day")
    if comparison["ratio"] is None:
        return f"There is no verdict, as {rival} makes no error on these cases."
    finding = f"CRPS of log rain is {_change(comparison['ratio'])}"
    if comparison["interval"] is None:
        return (
            f"Against {rival}, {model}'s {finding}, but there are too few days for an interval: "
            f"{comparison['days']} of the {LEAST_DAYS} that it takes."
        )
    low, high = comparison["interval"]
    standing = "not clearly better or worse"
    if high < 1:
        standing = "better"
    elif low > 1:
        standing = "worse"
    interval = f"95% interval over {days}: {_change(low)} to {_change(high)}"
    return f"{model} is {standing} than {rival} on this radar: its {finding} ({interval})."


def _change(ratio: float) -> str:
    return f"{abs(ratio - 1):.1%} {'lower' if ratio < 1 else 'higher'}"


def format_hindcast(result: Mapping[str, Any]) -> str:
    """What `hindcast` returned, as text: the cases, a table of the scores, any warnings and the verdict."""
    settings, skipped = result["settings"], result["skipped"]
    heading = (
        f"{counted(result['cases'], 'case')} of {counted(settings['members'], 'member')} and "
        f"{settings['horizon']:g} minutes, on pixels of {settings['pixel_km']:.3g} km. "
        f"Skipped: {skipped['dry']} dry, {skipped['faulty']} with faulty frames, "
        f"and {counted(skipped['gaps'], 'gap')} in the archive."
    )
    titles = {"forecast": result["model"], **TITLES}
    columns = {title: result[name] for name, title in titles.items() if name in result}
    keys = list(result["forecast"])
    rows: list[list[Cell]] = [
        [label, *(score_cell(scores, key) for scores in columns.values())]
        for key, label in zip(keys, labels(keys), strict=True)
    ]
    table = Table("", "", ["", *columns], rows).text()
    return "\n\n".join([heading, table, *result["warnings"], result["verdict"]])
