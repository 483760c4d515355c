"""Time parts of the package against their peers, after checking that their results agree."""

import argparse
import importlib
import json
import sys
from dataclasses import asdict
from pathlib import Path

import torch

from openstl_llmdiff.benchmarks.report import OURS, Options, Result, describe, plot, summary
from openstl_llmdiff.benchmarks.timing import describe_machine
from openstl_llmdiff.core.errors import ConfigError
from openstl_llmdiff.core.files import prepare_output, replacing

# Each is a module of openstl_llmdiff.benchmarks whose `run(options)` yields lists of results.
BENCHMARKS = ("attention", "model", "forecast", "data", "scores", "memory", "startup")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(BENCHMARKS)} (all)")
    parser.add_argument("--out", type=Path, metavar="FILE.json", help="write results here, and a plot beside")
    parser.add_argument("--device", choices=("cpu", "cuda"), help="where to run (the GPU if there is one)")
    parser.add_argument(
        "--batch", type=int, nargs="+", metavar="N", help="batch sizes (GPU: 16 and 1; CPU: 1)"
    )
    parser.add_argument("--peers", nargs="+", metavar="PEER", help="what to compare with (all that suit)")
    parser.add_argument("--only", nargs="+", metavar="CASE", help="only these cases, such as '*cross'")
    parser.add_argument("--repeats", type=int, metavar="N", help="timed calls (GPU: 20; CPU: 2)")


def run(args: argparse.Namespace) -> None:
    options = _options(args)
    machine = describe_machine(options.device)
    results: list[Result] = []
    for name in args.names or BENCHMARKS:
        for found in importlib.import_module(f"openstl_llmdiff.benchmarks.{name}").run(options):
            results += found
            print(f"{name}: measured {found[0].case}", file=sys.stderr, flush=True)
            if args.out is not None:  # as it goes, so that an interrupted run keeps what it has
                record = {**machine, "summary": summary(results), "results": list(map(asdict, results))}
                with replacing(args.out) as draft:
                    draft.write_text(json.dumps(record, indent=2) + "\n")

    if not results:
        raise ConfigError(f"No case matches --only {' '.join(args.only)}; docs/performance.md names them.")
    title = f"{machine['device']}, torch {torch.__version__}"
    if options.device.type == "cpu":
        title += f", threads: {machine['threads']}"
    print(f"{title}\n\n{describe(results)}")
    if args.out is not None and any("ms" in result.figures for result in results):
        plot(results, title, args.out.with_suffix(".png"))
    if any(result.failure and result.implementation == OURS for result in results):
        sys.exit("error: our implementation failed on the cases listed above.")
    if untimed := {r.implementation for r in results} - {r.implementation for r in results if r.figures}:
        sys.exit(f"error: {min(untimed)} failed on every case, so nothing was compared with it.")


def _options(args: argparse.Namespace) -> Options:
    if unknown := set(args.names) - set(BENCHMARKS):
        raise ConfigError(f"There is no benchmark named {min(unknown)}: use {', '.join(BENCHMARKS)}.")
    if min(args.batch or [1]) < 1 or (args.repeats is not None and args.repeats < 1):
        raise ConfigError("--batch and --repeats must be at least 1.")
    if args.device == "cuda" and not torch.cuda.is_available():
        raise ConfigError("PyTorch sees no CUDA device. Use --device cpu.")
    prepare_output(args.out, ".json")
    device = torch.device(args.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    return Options(device, args.batch, args.peers, args.only, args.repeats)
