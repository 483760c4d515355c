"""The figures of a report. A run has the same colour in all of them."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from openstl_llmdiff.core.text import one_line
from openstl_llmdiff.evaluation.figure import draw_forecast, save_figure
from openstl_llmdiff.evaluation.specs import display_spec
from openstl_llmdiff.evaluation.totals import under
from openstl_llmdiff.products.colours import RAIN_COLOURS, RAIN_LEVELS
from openstl_llmdiff.reporting.formats import labels
from openstl_llmdiff.reporting.runs import Run

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Okabe and Ito's colours, which colour-blind readers can tell apart, and two more.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a3d9a", "#8c564b")
_PERSISTENCE_COLOUR = "#777777"
_NO_COVERAGE_COLOUR = "#bbbbbb"
_MARKERS = "osD^v"
_IDEAL: dict[str, Any] = {"color": "black", "linestyle": ":", "linewidth": 1}
_COLUMNS = 3
_MOST_TICKS = 6
_LEGEND_LETTERS = 26
# In inches.
_WIDTH, _ROW_HEIGHT, _LEGEND_HEIGHT, _LEGEND_HEIGHT_PER_RUN = 11, 3.2, 0.3, 0.1
_RAIN_FRAME, _RAIN_MARGIN = 2.6, 1.0  # a frame's width, and the room for titles and key
# The observed frequency of a rarer probability is noise.
_LEAST_PIXELS = 20

RELIABILITY_CAPTION = (
    "On the diagonal, an event happens as often as the members say. "
    f"Probabilities forecast at fewer than {_LEAST_PIXELS} pixels are left out."
)


class _Sheet:
    """Panels in rows of three, above one legend."""

    def __init__(self, runs: Sequence[Run], titles: Sequence[str], xlabel: str, ylabel: str = "") -> None:
        from matplotlib.figure import Figure

        rows = math.ceil(len(titles) / _COLUMNS)
        columns = min(_COLUMNS, len(titles))
        height = rows * _ROW_HEIGHT + _LEGEND_HEIGHT + len(runs) * _LEGEND_HEIGHT_PER_RUN
        self.figure = Figure(figsize=(_WIDTH, height), dpi=110, layout="constrained")
        self.panels = [self.figure.add_subplot(rows, columns, index + 1) for index in range(len(titles))]
        for axes, title in zip(self.panels, titles, strict=True):
            axes.set(title=title, xlabel=xlabel, ylabel=ylabel)
            axes.grid(alpha=0.25)
        self.names = [run.name for run in runs]
        self.legend: dict[str, Any] = {}

    def plot(self, axes: Axes, run: Run, x: ArrayLike, y: ArrayLike, markers: bool = True) -> None:
        index = self.names.index(run.name)
        round_of_colours, colour_index = divmod(index, len(_COLOURS))
        (self.legend[run.name],) = axes.plot(
            x,
            np.array(y, float),
            color=_PERSISTENCE_COLOUR if run.field == "persistence" else _COLOURS[colour_index],
            linestyle="--" if round_of_colours % 2 else "-",
            marker=_MARKERS[index % len(_MARKERS)] if markers else None,
            markersize=4,
        )

    def save(self, path: Path) -> None:
        # The names go in afterwards: a legend drops those that start with "_", and reads "$" as maths.
        legend = self.figure.legend(
            self.legend.values(), ["-"] * len(self.legend), loc="outside lower center", ncols=4, frameon=False
        )
        for text, name in zip(legend.get_texts(), self.legend, strict=True):
            text.set(text=textwrap.fill(one_line(name), _LEGEND_LETTERS), parse_math=False, usetex=False)
        save_figure(self.figure, path)


def draw_frames(path: Path, runs: Sequence[Run]) -> None:
    """Draw the example that all `runs` kept: its truth, and each run's first member and mean."""
    example = under("example/", runs[0].result.details)
    rows = {"Truth": example["truth"]}
    for run in runs:
        products = {"member": "member 1", "mean": "mean"} if run.members > 1 else {"member": "forecast"}
        for key, product in products.items():
            rows[f"{run.name}\n({product})"] = run.result.details[f"example/{key}"]
    draw_forecast(path, example["observed"], rows, runs[0].scale, one_line(runs[0].summary["example"]))


def draw_rain_frames(path: Path, rows: Mapping[str, Mapping[str, np.ndarray]]) -> None:
    """Draw labelled rows of titled frames, which are in mm/h with NaN for missing and all of one grid."""
    from matplotlib.colors import from_levels_and_colors
    from matplotlib.figure import Figure

    colours, classes = from_levels_and_colors(RAIN_LEVELS, ["white", *RAIN_COLOURS], extend="both")
    palette = colours.with_extremes(bad=_NO_COVERAGE_COLOUR)
    first_row = next(iter(rows.values()))
    height, width = next(iter(first_row.values())).shape
    frame_height = _RAIN_FRAME * np.clip(height / width, 0.7, 1.5)
    size = len(first_row) * _RAIN_FRAME + _RAIN_MARGIN, len(rows) * frame_height + _RAIN_MARGIN
    figure = Figure(figsize=size, dpi=110, layout="constrained")
    panels = figure.subplots(
        len(rows), len(first_row), squeeze=False, subplot_kw={"xticks": [], "yticks": []}
    )
    for axes, title in zip(panels[0], first_row, strict=True):
        axes.set_title(textwrap.fill(one_line(title), _LEGEND_LETTERS), fontsize=10, parse_math=False)
    for row_panels, (label, frames) in zip(panels, rows.items(), strict=True):
        row_panels[0].set_ylabel(label, fontsize=9)
        for axes, frame in zip(row_panels, frames.values(), strict=True):
            image = axes.imshow(frame, cmap=palette, norm=classes, interpolation="nearest")
    figure.colorbar(image, ax=panels, location="bottom", shrink=0.5, aspect=40, format="{x:g}", label="mm/h")
    save_figure(figure, path)


def draw_by_lead(path: Path, runs: Sequence[Run], keys: Sequence[str]) -> None:
    """Draw a panel for each of the scores `keys` that any run has, against the lead time."""
    keys = [key for key in keys if any(key in run.scores for run in runs)]
    sheet = _Sheet(runs, labels(keys), "Lead time (min)")
    for axes, key in zip(sheet.panels, keys, strict=True):
        spec = display_spec(key)
        for run in runs:
            if key not in run.scores:
                continue
            values = spec.factor * np.array(run.curves["by_lead"][key], float)
            minutes = run.summary["minutes"] * np.arange(1, len(values) + 1)
            sheet.plot(axes, run, minutes, values)
            tick_step = math.ceil(len(minutes) / _MOST_TICKS)
            axes.set_xticks(minutes[tick_step - 1 :: tick_step])
        if spec.ideal is not None:
            axes.axhline(spec.ideal, **_IDEAL)
    sheet.save(path)


def draw_reliability(path: Path, runs: Sequence[Run], titles: Mapping[str, str]) -> None:
    """Draw the ensembles' reliability, with a panel for each threshold in `titles`."""
    sheet = _Sheet(runs, list(titles.values()), "Forecast probability", "Observed frequency")
    for axes, threshold in zip(sheet.panels, titles, strict=True):
        axes.plot([0, 1], [0, 1], **_IDEAL)
        for run in runs:
            if run.members == 1 or threshold not in run.curves["reliability"]:
                continue
            diagram = {key: np.array(values) for key, values in run.curves["reliability"][threshold].items()}
            is_frequent = diagram["pixels"] >= _LEAST_PIXELS
            sheet.plot(axes, run, diagram["probability"][is_frequent], diagram["frequency"][is_frequent])
    sheet.save(path)


def draw_ranks(path: Path, runs: Sequence[Run]) -> None:
    """Draw the ensembles' rank histograms, scaled so that any sizes can be compared."""
    sheet = _Sheet(runs, ["Rank histogram"], "Share of members below the truth", "Frequency (flat = 1)")
    (axes,) = sheet.panels
    axes.axhline(1, **_IDEAL)
    for run in runs:
        if run.members > 1:
            shares = np.array(run.curves["rank_histogram"], float)
            sheet.plot(axes, run, np.linspace(0, 1, len(shares)), shares * len(shares))
    axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
    sheet.save(path)


def draw_spectra(path: Path, runs: Sequence[Run]) -> None:
    """Draw the power spectra of one member and of the mean beside the truth's, without wavenumber 0."""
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
