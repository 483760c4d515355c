"""What a hindcast shows: a sentence with a paired interval over days, and a table."""

from collections.abc import Mapping, Sequence
from typing import Any

from openstl_llmdiff.core.text import counted
from openstl_llmdiff.reporting.formats import Cell, Table, labels, score_cell
from openstl_llmdiff.reporting.hindcasts import DECIDING_SCORE, deciding_scores
from openstl_llmdiff.reporting.intervals import LEAST_DAYS, ratio_over_days

TITLES = {"persistence": "persistence", "steps": "STEPS", "linda": "LINDA"}


def compare(cases: Sequence[Mapping[str, Any]], rival: str) -> dict[str, Any]:
    """The forecast's deciding score over the `rival`'s on the same cases.

    Args:
        cases: Each with its `time`, and the scores of "forecast" and of the rival.
        rival: "persistence", "steps" or "linda".

    Returns:
        The `score`, the `rival`, the number of `days`, the `ratio` of the two means, and its 95% `interval`.
        The interval is None for too few days, and the ratio for a rival without error.
    """
    comparison = ratio_over_days((case["time"], *deciding_scores(case, rival)) for case in cases)
    return {"score": DECIDING_SCORE, "rival": rival, **comparison._asdict()}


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
