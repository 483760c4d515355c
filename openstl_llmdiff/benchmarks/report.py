"""What any benchmark measures, and the table, summary and plot made from it."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from openstl_llmdiff.core.errors import ConfigError

OURS, REFERENCE = "ours", "reference"
Row = dict[str, Any]


@dataclass(frozen=True)
class Options:
    """What a user can choose. Where a field is None, the benchmark picks what suits the device."""

    device: torch.device
    batches: Sequence[int] | None = None
    peers: Sequence[str] | None = None
    only: Sequence[str] | None = None  # a case runs if its name matches one of these shell patterns
    repeats: int | None = None

    def __post_init__(self) -> None:
        if min(self.batches or [1]) < 1 or (self.repeats is not None and self.repeats < 1):
            raise ConfigError("--batch and --repeats must be at least 1.")


def find_device(name: str | None) -> torch.device:
    """The device of that name, or else a GPU if there is one."""
    has_gpu = torch.cuda.is_available()
    if name == "cuda" and not has_gpu:
        raise ConfigError("PyTorch sees no CUDA device. Use --device cpu.")
    return torch.device(name or ("cuda" if has_gpu else "cpu"))


@dataclass(frozen=True)
class Result:
    """One implementation on one case. Results of one `task` and `case` compete with each other."""

    task: str  # such as "layer, forward, batch 1"
    case: str
    implementation: str
    figures: dict[str, float] = field(default_factory=dict)  # such as "ms"; none after a failure
    groups: Sequence[str] = ()  # the sets of cases over which this one is averaged
    failure: str | None = None
    floor: bool = False  # a part of the work that no implementation can avoid, and so not a rival


def speedups(results: Iterable[Result]) -> dict[tuple[str, str], float]:
    """For each task and case, the time of the fastest rival over ours."""
    ours: dict[tuple[str, str], float] = {}
    rivals: dict[tuple[str, str], float] = {}
    for result in results:
        if "ms" in result.figures and not result.floor:
            times = ours if result.implementation == OURS else rivals
            key = result.task, result.case
            times[key] = min(result.figures["ms"], times.get(key, result.figures["ms"]))
    return {key: rivals[key] / ms for key, ms in ours.items() if key in rivals}


def summary(results: Sequence[Result]) -> list[Row]:
    """For each task and group of cases: our speed-up and its worst value, and our other shares."""
    ratios = speedups(results)
    figures = {(r.task, r.case, r.implementation): r.figures for r in results}
    groups: dict[tuple[str, str], set[str]] = {}
    for result in results:
        for group in result.groups if (result.task, result.case) in ratios else ():
            groups.setdefault((result.task, group), set()).add(result.case)

    rows = []
    for (task, group), cases in sorted(groups.items()):
        ours = [figures.get((task, case, OURS), {}) for case in cases]
        reference = [figures.get((task, case, REFERENCE), {}) for case in cases]
        values = {
            "speed-up": [ratios[task, case] for case in cases],
            "copy_share": [found["copy_share"] for found in ours if "copy_share" in found],
            "peak_mb / reference": _shares("peak_mb", ours, reference),
            "saved_mb / reference": _shares("saved_mb", ours, reference),
        }
        means = {name: statistics.geometric_mean(found) for name, found in values.items() if found}
        row = {"task": task, "group": group, "cases": len(cases), "worst": min(values["speed-up"]), **means}
        # A peer that failed might have been the fastest, so the speed-up must not stand without this.
        failures = sum(bool(r.failure) for r in results if r.task == task and r.case in cases)
        rows.append(row | {"failed peers": failures} if failures else row)
    return rows


def _shares(name: str, ours: Sequence[Row], reference: Sequence[Row]) -> list[float]:
    """Our figure `name` over the reference's, on each case where both have it."""
    pairs = zip(ours, reference, strict=True)
    return [mine[name] / theirs[name] for mine, theirs in pairs if mine.get(name) and theirs.get(name)]


def describe(results: Sequence[Result]) -> str:
    """A Markdown table for each task, then the summary and any failures."""
    ratios = speedups(results)
    sections = []
    for task in dict.fromkeys(result.task for result in results):
        rows = _rows_by_case(result for result in results if result.task == task)
        for case, row in rows.items():
            if (task, case) in ratios:
                row["speed-up"] = ratios[task, case]
        sections.append(f"{task}\n\n{_table(list(rows.values()))}")
    if means := summary(results):
        sections.append(f"Against the fastest peer on each case, as geometric means\n\n{_table(means)}")
    failures = [
        f"{r.implementation} failed on {r.case} ({r.task}): {r.failure}" for r in results if r.failure
    ]
    return "\n\n".join([*sections, *failures])


def _rows_by_case(results: Iterable[Result]) -> dict[str, Row]:
    """Every implementation's time, and the other figures of ours and of the reference."""
    rows: dict[str, Row] = {}
    for result in results:
        row = rows.setdefault(result.case, {"case": result.case})
        if "ms" in result.figures or result.failure:
            row[f"{result.implementation} ms"] = result.figures.get("ms", "failed")
        if result.implementation in (OURS, REFERENCE):
            others = {name: value for name, value in result.figures.items() if not name.endswith("ms")}
            row |= {f"{result.implementation} {name}": value for name, value in others.items()}
    return rows


def _table(rows: Sequence[Row]) -> str:
    names = list(dict.fromkeys(name for row in rows for name in row))
    cells = [names, *([_cell(row.get(name, "")) for name in names] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)


def _cell(value: str | float) -> str:
    if not isinstance(value, float):
        return str(value)
    if value >= 100:
        return f"{value:.0f}"
    return f"{value:.2f}" if value >= 1 else f"{value:.3f}"


def plot(results: Sequence[Result], title: str, path: Path) -> None:
    """One panel for each task, with each implementation's time on each case."""
    from matplotlib.figure import Figure  # slow to import
    from matplotlib.ticker import LogLocator

    timed = [result for result in results if "ms" in result.figures]
    tasks, cases, names = (
        list(dict.fromkeys(getattr(result, key) for result in timed))
        for key in ("task", "case", "implementation")
    )
    figure = Figure(figsize=(3 + 3.2 * len(tasks), 2 + 0.22 * len(cases)), layout="constrained")
    panels = figure.subplots(1, len(tasks), sharey=True, squeeze=False)[0]
    handles = {}
    for panel, task in zip(panels, tasks, strict=True):
        for index, name in enumerate(names):
            own = [result for result in timed if (result.task, result.implementation) == (task, name)]
            times, rows = [result.figures["ms"] for result in own], [cases.index(r.case) for r in own]
            (handles[name],) = panel.plot(times, rows, "osD^vP*X"[index % 8], color=f"C{index}", markersize=5)
        panel.set(xscale="log", xlabel="milliseconds")
        panel.set_title(task, fontsize=9)
        panel.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        panel.xaxis.set_major_formatter("{x:g}")
        panel.tick_params(axis="x", which="minor", labelbottom=False)
        panel.grid(alpha=0.3, which="both")
    panels[0].set_yticks(range(len(cases)), cases, fontsize=8)
    panels[0].invert_yaxis()
    figure.suptitle(title)
    figure.legend(list(handles.values()), list(handles), loc="outside lower center", ncols=len(handles))
    figure.savefig(path, dpi=110)
