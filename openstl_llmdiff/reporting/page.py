"""The page that gathers a report."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from openstl_llmdiff.core.checks import require_choice
from openstl_llmdiff.core.errors import ConfigError
from openstl_llmdiff.core.files import replacing
from openstl_llmdiff.evaluation.pooled import POOLINGS
from openstl_llmdiff.evaluation.product_scores import PRODUCTS
from openstl_llmdiff.reporting import plots
from openstl_llmdiff.reporting.formats import markdown_text
from openstl_llmdiff.reporting.runs import Run, all_thresholds, require_comparable, with_pairing_note
from openstl_llmdiff.reporting.tables import make_tables

PRODUCT_CHOICES = {prefix.rstrip("_") or "mean": prefix for prefix in PRODUCTS}
_HEADING = "# Test report"
_OWN_LINK = re.compile(
    r"\]\(((?:table[23]|(?:source_)?differences|products|ensembles|detection|thresholds|sources|runs)"
    r"\.(?:csv|tex)"
    r"|(?:figure[67]|leads|reliability|ranks|spectrum)\.png)\)"
)
"""By name, since a user may have added links to other files."""


def write_report(
    folder: Path, runs: Sequence[Run], baseline: str | None = None, product: str = "mean"
) -> Path:
    """Write report.md with its tables and figures. Differences are from `baseline`, or the first run."""
    require_choice("The product", product, PRODUCT_CHOICES)
    rows = [_persistence(runs), *runs]
    require_comparable([*runs, rows[0]])
    named = {run.name: run for run in rows}
    if baseline is not None and baseline not in named:
        raise ConfigError(f"The baseline {baseline!r} is no row; choose from {', '.join(map(repr, named))}.")
    if folder.exists() and not folder.is_dir():
        raise ConfigError(f"{folder} is a file; name a folder for the report.")

    scope = _scope(runs)
    earlier = _own_files(folder)
    page = [_HEADING, markdown_text(scope)]
    for stem, table in make_tables(rows, named[baseline or runs[0].name], PRODUCT_CHOICES[product]).items():
        _write(folder / f"{stem}.md", table.markdown())
        _write(folder / f"{stem}.csv", table.csv())
        _write(folder / f"{stem}.tex", replace(table, caption=f"{table.caption} {scope}").latex())
        links = f"([CSV]({stem}.csv), [LaTeX]({stem}.tex))"
        page += [f"## {table.title}", f"{markdown_text(table.caption)} {links}", table.markdown().rstrip()]
    for path, title, caption in _figures(folder, rows):
        page += [f"## {title}", markdown_text(caption), f"![{title}]({path.name})"]
    _write(folder / "report.md", "\n\n".join(page) + "\n")
    for stale in earlier - _own_files(folder):
        stale.unlink(missing_ok=True)
    return folder / "report.md"


def _persistence(runs: Sequence[Run]) -> Run:
    """The same forecast in all runs, each of which may have scored it at other thresholds."""
    summary = runs[0].summary | {
        "thresholds": all_thresholds(runs),
        "persistence": {key: x for run in runs[::-1] for key, x in run.summary["persistence"].items()},
    }
    return replace(runs[0], result=replace(runs[0].result, summary=summary)).persistence()


def _own_files(folder: Path) -> set[Path]:
    """The tables and figures of the report that is in `folder`, if there is one."""
    page = folder / "report.md"
    text = page.read_text(encoding="utf-8", errors="replace") if page.is_file() else ""
    linked = {folder / name for name in _OWN_LINK.findall(text)} if text.startswith(_HEADING) else set()
    return linked | {path.with_suffix(".md") for path in linked if path.suffix == ".csv"}


def _scope(runs: Sequence[Run]) -> str:
    summary = runs[0].summary
    part = "only part of " * any(run.summary["partial"] for run in runs)
    names = ", ".join(run.name for run in runs if run.summary.get("partial_training"))
    return (
        f"Scored on {summary['samples']} samples of {len(runs[0].events)} events, "
        f"{part}the {summary['split']} split (sample ids {summary['samples_sha256'][:12]}), "
        f"by the {summary['protocol']} protocol."
    ) + f" Trained on a partial download: {names}." * bool(names)


def _figures(folder: Path, rows: Sequence[Run]) -> Iterator[tuple[Path, str, str]]:
    """Draw each figure that the runs have data for, and give its file, title and caption."""
    runs = [run for run in rows if run.field == "forecast"]
    shown = [run for run in runs if run.summary["example"] == runs[0].summary["example"]]
    plots.draw_frames(path := folder / "figure6.png", shown)
    left_out = " Runs that were tested with another --sample are left out." * (len(shown) < len(runs))
    yield path, "Figure 6: one forecast", f"The sample is {runs[0].summary['example']}.{left_out}"

    plots.draw_by_lead(path := folder / "figure7.png", rows, [f"{name}crps" for name in ("", *POOLINGS)])
    yield path, "Figure 7: CRPS by lead time and pooling", "Members are pooled first. Lower is better."

    plots.draw_by_lead(path := folder / "leads.png", rows, ["csi_m", "mse", "spread_skill"])
    caption = with_pairing_note("An ensemble's CSI-M and MSE are of its mean.", runs)
    yield path, "Other scores by lead time", caption

    if any(run.members > 1 for run in runs):
        plots.draw_reliability(path := folder / "reliability.png", rows)
        rare = f"Probabilities forecast at fewer than {plots.LEAST_PIXELS} pixels are left out."
        yield path, "Reliability", f"On the diagonal, an event happens as often as the members say. {rare}"
        plots.draw_ranks(path := folder / "ranks.png", rows)
        yield path, "Ranks", "Flat is calibrated, and a U is too little spread. Ties are shared out."

    if any(rows[0].curves["spectrum"]["truth"][1:]):  # a dry set has nothing to draw on a log scale
        plots.draw_spectra(path := folder / "spectrum.png", rows)
        yield path, "Power spectrum", "A curve below the truth's is too smooth at that wavelength."


def _write(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")
