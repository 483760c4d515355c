"""Running benchmarks by name, and recording their results."""

import json
import sys
from collections.abc import Sequence
from dataclasses import asdict
from importlib import import_module
from pathlib import Path

import torch

from openstl_llmdiff.benchmarks import BENCHMARKS
from openstl_llmdiff.benchmarks.report import OURS, Options, Result, describe, plot, summary
from openstl_llmdiff.benchmarks.timing import describe_machine
from openstl_llmdiff.core.errors import ConfigError
from openstl_llmdiff.core.files import claim_output, refuse_foreign, replacing


def run_benchmarks(names: Sequence[str], options: Options, out: Path | None = None) -> None:
    """Run benchmarks and print their tables. A comparison that failed ends the program with an error.

    Args:
        names: Any of `BENCHMARKS`.
        options: The device, and the cases and peers to time.
        out: A JSON file for the results. A plot of them is saved beside it.

    Raises:
        ConfigError: A name or an option matches nothing.
    """
    if unknown := set(names) - set(BENCHMARKS):
        raise ConfigError(f"There is no benchmark named {min(unknown)}: use {', '.join(BENCHMARKS)}.")
    claim_output(out, ".json", _is_benchmark_record)
    if out is not None and not out.exists():
        refuse_foreign(out.with_suffix(".png"), lambda _plot: False)
    machine = describe_machine(options.device)
    results: list[Result] = []
    for name in names:
        for case_results in import_module(f"openstl_llmdiff.benchmarks.{name}").run(options):
            results += case_results
            print(f"{name}: measured {case_results[0].case}", file=sys.stderr, flush=True)
            if out is not None:  # as it goes, so that an interrupted run keeps what it has
                _write(out, machine, results)
    if not results:
        patterns = " ".join(options.only or ())
        raise ConfigError(f"No case matches --only {patterns}; docs/performance.md names them.")

    title = f"{machine['device']}, torch {torch.__version__}"
    if options.device.type == "cpu":
        title += f", threads: {machine['threads']}"
    print(f"{title}\n\n{describe(results)}")
    if out is not None and any("ms" in result.figures for result in results):
        plot(results, title, out.with_suffix(".png"))
    _exit_if_failed(results)


def _is_benchmark_record(path: Path) -> bool:
    return {"versions", "results"} <= json.loads(path.read_bytes()).keys()


def _write(path: Path, machine: dict[str, object], results: Sequence[Result]) -> None:
    record = {**machine, "summary": summary(results), "results": [asdict(result) for result in results]}
    with replacing(path) as draft:
        draft.write_text(json.dumps(record, indent=2) + "\n")


def _exit_if_failed(results: Sequence[Result]) -> None:
    if any(result.failure and result.implementation == OURS for result in results):
        sys.exit("error: our implementation failed on the cases listed above.")
    tried = {result.implementation for result in results}
    measured = {result.implementation for result in results if result.figures}
    if unmeasured := tried - measured:
        sys.exit(f"error: {min(unmeasured)} failed on every case, so nothing was compared with it.")
