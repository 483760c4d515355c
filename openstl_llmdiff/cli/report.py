"""Compare test results: tables, figures and paired intervals on one Markdown page."""

import argparse
from pathlib import Path

from openstl_llmdiff.reporting import Run, read_run, write_report
from openstl_llmdiff.reporting.page import PRODUCT_CHOICES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs", nargs="+", metavar="[NAME=]RUN", help="a file from `test --out`, or a folder with scores.json"
    )
    parser.add_argument("--out", type=Path, default="work_dirs/report", metavar="DIR", help="(%(default)s)")
    parser.add_argument(
        "--baseline", metavar="NAME", help="the row that others are compared with (the first run)"
    )
    parser.add_argument(
        "--product",
        choices=PRODUCT_CHOICES,
        default="mean",
        help="what an ensemble's CSI and MSE are of (mean)",
    )


def run(args: argparse.Namespace) -> None:
    page = write_report(args.out.expanduser(), list(map(_read, args.runs)), args.baseline, args.product)
    print(f"The report is {page}.")


def _read(argument: str) -> Run:
    # A folder may be called lr=0.1, so the name ends at the first "=" that an existing path follows.
    cuts = [place for place, letter in enumerate(argument) if letter == "="]
    for cut in -1, *cuts:
        path = Path(argument[cut + 1 :]).expanduser()
        if path.exists():
            break
    return read_run(path, argument[: max(cut, 0)].strip() or None)
