"""Time parts of the package against their peers, after checking that their results agree."""

import argparse
from pathlib import Path

from openstl_llmdiff.benchmarks import BENCHMARKS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(BENCHMARKS)} (all)")
    parser.add_argument("--out", type=Path, metavar="FILE.json", help="write results here, and a plot beside")
    parser.add_argument("--device", choices=("cpu", "cuda"), help="where to run (the GPU if there is one)")
    parser.add_argument(
        "--batch", type=int, nargs="+", metavar="N", help="batch sizes (GPU: 16 and 1; CPU: 1)"
    )
    parser.add_argument("--peers", nargs="+", metavar="PEER", help="what to compare with (all that suit)")
    parser.add_argument("--only", nargs="+", metavar="CASE", help="only these cases, which may be patterns")
    parser.add_argument("--repeats", type=int, metavar="N", help="timed calls (GPU: 20; CPU: 2)")


def run(args: argparse.Namespace) -> None:
    """Carry out the command."""
    from openstl_llmdiff.benchmarks.report import Options, find_device
    from openstl_llmdiff.benchmarks.suite import run_benchmarks

    options = Options(find_device(args.device), args.batch, args.peers, args.only, args.repeats)
    run_benchmarks(args.names or BENCHMARKS, options, args.out)
