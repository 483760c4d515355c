"""Hindcast a rain model on radar-days, file by file, for the table and the figure of docs/rain.md."""

import argparse
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import openstl_llmdiff as ol
from openstl_llmdiff.hindcast import hindcast
from openstl_llmdiff.radar.reading import Reading
from openstl_llmdiff.reporting.hindcasts import AMOUNTS, LOSSES

EVERY_MINUTES = 120
LAST_ISSUE = np.timedelta64(270, "m")  # after a file's first frame, so that no long file outweighs the others
THRESHOLDS = (1, 10)
LINDA_SOURCE = "usa"  # LINDA is made for convective storms, and is slow.
COLOURS = {"rain": "#0072b2", "STEPS": "#d55e00", "LINDA": "#009e73"}
LEAST_PIXELS = 1000  # of a point in a reliability diagram

Scored = dict[str, Any]
"""One forecaster on one file: its number of `cases`, its `scores`, and the `details` of its hindcast."""
Results = dict[str, dict[str, list[Scored]]]
"""By forecaster, and then by source."""


def score_files(model: str, root: Path, split: str) -> Results:
    """Hindcast each file of a split with the model, with its members independent, and with the baselines."""
    stratified, independent = ol.load(model), ol.load(model)
    independent.method.noise = replace(independent.method.noise, stratified=False)
    results: Results = defaultdict(lambda: defaultdict(list))
    index = pd.read_csv(root / "index.csv")
    for file in index[index.file.str.startswith(split)].itertuples():
        until = ol.open_radar(root / file.file).time.values[0].astype("datetime64[s]") + LAST_ISSUE
        options = {"every": EVERY_MINUTES, "until": str(until), "thresholds": THRESHOLDS}
        options["reading"] = Reading(pixel_km=file.km)
        runs = [
            (stratified, "steps", {"rain": "forecast", "STEPS": "steps"}),
            (independent, None, {"independent": "forecast"}),
        ]
        if file.source == LINDA_SOURCE:
            runs.append((stratified, "linda", {"LINDA": "linda"}))
        for nowcaster, baseline, keys in runs:
            result = hindcast(nowcaster, root / file.file, baseline=baseline, **options)
            for name, key in keys.items():
                scored = {"cases": result["cases"], "scores": result[key], **result["details"][key]}
                results[name][file.source].append(scored)
    return results


def mean_over_cases(files: list[Scored], section: str, score: str) -> np.ndarray:
    """The mean of a score of the files' "scores" or "by_lead"."""
    values = [file[section][score] for file in files]
    return np.average(values, axis=0, weights=[file["cases"] for file in files])


def ratios(results: Results, forecaster: str) -> pd.DataFrame:
    """Losses over STEPS's and amounts over the truth's, by source and as the sources' geometric mean."""
    table = pd.DataFrame(index=[*LOSSES, *AMOUNTS])
    for source, files in results[forecaster].items():
        ours, steps = (
            [mean_over_cases(scored, "scores", loss) for loss in LOSSES]
            for scored in (files, results["STEPS"][source])
        )
        amounts = [mean_over_cases(files, "scores", amount) for amount in AMOUNTS]
        table[source] = [*np.divide(ours, steps), *amounts]
    return table.assign(all=np.exp(np.log(table).mean(axis=1)))


def draw(results: Results, path: Path) -> None:
    """Draw each source's CRPS by lead time, over the reliability on all sources and on LINDA's."""
    sources = list(results["rain"])
    figure = Figure(figsize=(11, 5.8), dpi=100, layout="constrained")
    upper, lower = figure.subfigures(2)
    for axes, source in zip(upper.subplots(1, len(sources)), sources, strict=True):
        for name, colour in COLOURS.items():
            if source in results[name]:
                crps = mean_over_cases(results[name][source], "by_lead", "crps_log")
                axes.plot(np.linspace(0, 120, len(crps) + 1)[1:], crps, color=colour, label=name)
        axes.set(title=source, xlabel="Lead time (min)", ylabel="CRPS of log(1 + R)", ylim=0)
        axes.legend(frameon=False)
    groups = {"All sources": sources, LINDA_SOURCE: [LINDA_SOURCE]}
    panels = lower.subplots(1, len(groups) * len(THRESHOLDS)).reshape(len(groups), -1)
    for row, (title, group) in zip(panels, groups.items(), strict=True):
        for axes, threshold in zip(row, THRESHOLDS, strict=True):
            _draw_reliability(axes, results, group, str(threshold))
            axes.set_title(f"{title}, {threshold} mm/h")
    figure.savefig(path)


def _draw_reliability(axes: Axes, results: Results, sources: list[str], threshold: str) -> None:
    axes.plot([0, 1], [0, 1], "k:")
    for name, colour in COLOURS.items():
        if not set(sources) <= set(results[name]):
            continue
        files = [file for source in sources for file in results[name][source]]
        diagrams = pd.concat(pd.DataFrame(file["reliability"][threshold], dtype=float) for file in files)
        totals = diagrams.assign(events=diagrams.frequency * diagrams.pixels).groupby("probability").sum()
        totals = totals[totals.pixels >= LEAST_PIXELS]
        axes.plot(totals.events / totals.pixels, ".-", color=colour)
    axes.set(xlabel="Forecast probability", ylabel="Observed frequency")


def main() -> None:
    """Print a table for each forecaster, and draw the figure."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="the radar-days folder")
    parser.add_argument("--model", default="rain", help="rain, or a checkpoint")
    parser.add_argument("--split", choices=["val", "test"], default="test")
    parser.add_argument("--figure", type=Path, default="rain_scores.png")
    args = parser.parse_args()
    results = score_files(args.model, args.root, args.split)
    for forecaster in results:
        print(forecaster, ratios(results, forecaster).round(3).to_string(), "", sep="\n")
    draw(results, args.figure)


if __name__ == "__main__":
    main()
