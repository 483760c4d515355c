"""Train and score a small LLMDiff on synthetic storms, and map a forecast of them by the shipped model."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument(
        "--work-dir", type=Path, default="work_dirs/demo", metavar="DIR", help="(%(default)s)"
    )


def run(args: argparse.Namespace) -> None:
    """Carry out the command."""
    from openstl_llmdiff.engine.demo import run_demo

    run_demo(args.work_dir.expanduser())
