"""The figures of a report. A run has the same colour in all of them."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from openstl_llmdiff.evaluation.figure import draw_forecast, save_figure
from openstl_llmdiff.evaluation.labels import label
from openstl_llmdiff.evaluation.protocols import THRESHOLDS
from openstl_llmdiff.evaluation.totals import under
from openstl_llmdiff.reporting.formats import one_line
from openstl_llmdiff.reporting.runs import Run

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a3d9a", "#8c564b")
_MARKERS = "osD^v"
_IDEAL: dict[str, Any] = {"color": "black", "linestyle": ":", "linewidth": 1}
_COLUMNS = 3

LEAST_PIXELS = 20
"""A probability that was forecast less often is left out of the reliability diagram, as noise."""


class _Sheet:
    """Panels in rows of three, above one legend."""

    def __init__(self, runs: Sequence[Run], titles: Sequence[str], xlabel: str, ylabel: str = "") -> None:
        from matplotlib.figure import Figure

        rows = -(-len(titles) // _COLUMNS)
        self.figure = Figure(figsize=(11, 3.2 * rows + 0.3 + 0.1 * len(runs)), dpi=110, layout="constrained")
        columns = min(_COLUMNS, len(titles))
        self.panels = [self.figure.add_subplot(rows, columns, place + 1) for place in range(len(titles))]
        for axes, title in zip(self.panels, titles, strict=True):
            axes.set(title=title, xlabel=xlabel, ylabel=ylabel)
            axes.grid(alpha=0.25)
        self.places = {run.name: place for place, run in enumerate(runs)}
        self.legend: dict[str, Any] = {}

    def plot(self, axes: Axes, run: Run, x: Any, y: Any, markers: bool = True) -> None:
        place = self.places[run.name]
        colour = "#777777" if run.field == "persistence" else _COLOURS[place % len(_COLOURS)]
        marker = _MARKERS[place % len(_MARKERS)] if markers else None
        line = "--" if place // len(_COLOURS) % 2 else "-"
        lines = axes.plot(x, np.array(y, float), color=colour, linestyle=line, marker=marker, markersize=4)
        self.legend[run.name] = lines[0]

    def save(self, path: Path) -> None:
        # The names go in afterwards: a legend drops those that start with "_", and reads "$" as maths.
        legend = self.figure.legend(
            self.legend.values(), ["-"] * len(self.legend), loc="outside lower center", ncols=4, frameon=False
        )
        for text, name in zip(legend.get_texts(), self.legend, strict=True):
            text.set(text=textwrap.fill(one_line(name), 26), parse_math=False, usetex=False)
        save_figure(self.figure, path)


def draw_frames(path: Path, runs: Sequence[Run]) -> None:
    """The runs must have kept the same example."""
    first = under("example/", runs[0].result.details)
    rows = {"Truth": first["truth"]}
    for run in runs:
        products = {"member": "member 1", "mean": "mean"} if run.members > 1 else {"member": "forecast"}
        for key, product in products.items():
            rows[f"{run.name}\n({product})"] = run.result.details[f"example/{key}"]
    draw_forecast(path, first["observed"], rows, runs[0].scale, one_line(runs[0].summary["example"]))


def draw_by_lead(path: Path, runs: Sequence[Run], keys: Sequence[str]) -> None:
    keys = [key for key in keys if any(key in run.scores for run in runs)]
    sheet = _Sheet(runs, [label(key) for key in keys], "Lead time (min)")
    for axes, key in zip(sheet.panels, keys, strict=True):
        for run in (run for run in runs if key in run.scores):
            values = np.array(run.curves["by_lead"][key], float) * (1000 if key == "mse" else 1)
            minutes = run.scale.minutes * np.arange(1, len(values) + 1)
            sheet.plot(axes, run, minutes, values)
            axes.set_xticks(minutes[:: -(-len(minutes) // 6)])
        if key == "spread_skill":
            axes.axhline(1, **_IDEAL)
    sheet.save(path)


def draw_reliability(path: Path, runs: Sequence[Run]) -> None:
    scale = runs[0].scale
    titles = [f"Code {code} ({scale.to_physical(code):.2g} {scale.units})" for code in THRESHOLDS]
    sheet = _Sheet(runs, titles, "Forecast probability", "Observed frequency")
    for axes, code in zip(sheet.panels, THRESHOLDS, strict=True):
        axes.plot([0, 1], [0, 1], **_IDEAL)
        for run in (run for run in runs if run.members > 1):
            diagram = run.curves["reliability"][str(code)]
            kept = np.array(diagram["pixels"]) >= LEAST_PIXELS
            x, y = (np.array(diagram[key])[kept] for key in ("probability", "frequency"))
            sheet.plot(axes, run, x, y)
    sheet.save(path)


def draw_ranks(path: Path, runs: Sequence[Run]) -> None:
    sheet = _Sheet(runs, ["Rank histogram"], "Share of members below the truth", "Frequency (flat = 1)")
    (axes,) = sheet.panels
    axes.axhline(1, **_IDEAL)
    for run in (run for run in runs if run.members > 1):
        shares = np.array(run.curves["rank_histogram"], float)
        sheet.plot(axes, run, np.linspace(0, 1, len(shares)), shares * len(shares))
    axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
    sheet.save(path)


def draw_spectra(path: Path, runs: Sequence[Run]) -> None:
    products = {"member": "One member", "mean": "Ensemble mean"}
    sheet = _Sheet(runs, list(products.values()), "Wavelength (km)", "Power")
    observed = runs[0].curves["spectrum"]
    wavelengths = runs[0].scale.pixel_km / np.array(observed["wavenumber"][1:], float)
    for axes, product in zip(sheet.panels, products, strict=True):
        for run in runs:
            sheet.plot(axes, run, wavelengths, run.curves["spectrum"][product][1:], markers=False)
        (sheet.legend["Truth (observed)"],) = axes.plot(wavelengths, observed["truth"][1:], color="black")
        axes.set_xscale("log", base=2)
        axes.set_yscale("log", nonpositive="mask")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.invert_xaxis()
    sheet.panels[1].sharey(sheet.panels[0])
    sheet.panels[0].autoscale(axis="y")
    sheet.save(path)
