"""Compare the results of tests or of hindcasts: tables, figures and paired intervals on one Markdown page."""

import argparse
from dataclasses import replace
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    parser.add_argument(
        "runs", nargs="+", metavar="[NAME=]RUN", help="a result's JSON file, or a folder with scores.json"
    )
    parser.add_argument("--out", type=Path, default="work_dirs/report", metavar="DIR", help="(%(default)s)")
    parser.add_argument(
        "--baseline", metavar="NAME", help="the row that others are compared with (the first run)"
    )
    parser.add_argument(
        "--product",
        default="mean",
        help="what an ensemble's CSI and MSE are of: mean (the default), pmm, member, or q50, q60 ... q90",
    )


def run(args: argparse.Namespace) -> None:
    """Write the report."""
    from openstl_llmdiff.reporting import read_run, write_report

    paths_and_names = [_path_and_name(argument) for argument in args.runs]
    runs = [read_run(path, name) for path, name in paths_and_names]
    _, given_name = paths_and_names[0]
    if len(runs) == 1 and runs[0].is_hindcast and given_name is None:
        # Files' names tell several runs apart. Alone, it is the model that stands beside STEPS.
        runs = [replace(runs[0], name=runs[0].summary["model"])]
    page = write_report(args.out.expanduser(), runs, args.baseline, args.product)
    print(f"The report is {page}.")


def _path_and_name(argument: str) -> tuple[Path, str | None]:
    # A folder may be called lr=0.1, so the name ends at the first "=" that an existing path follows.
    name, path = "", Path(argument).expanduser()
    for index, letter in enumerate(argument):
        if letter == "=" and not path.exists():
            name, path = argument[:index], Path(argument[index + 1 :]).expanduser()
    return path, name.strip() or None
