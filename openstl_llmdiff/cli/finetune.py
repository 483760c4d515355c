"""Train a model gently on your radar archive, and keep the result only if it forecasts better."""

import argparse
from dataclasses import asdict
from pathlib import Path

from openstl_llmdiff.cli.reading import add_reading_arguments, reading_from


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("model", metavar="MODEL", help="rain, or a checkpoint")
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="radar files, folders or patterns")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.pth", help="the better weights")
    parser.add_argument(
        "--time-limit", type=float, default=10, metavar="MINUTES", help="for all of the work (%(default)s)"
    )
    add_reading_arguments(parser)


def run(args: argparse.Namespace) -> None:
    """Carry out the command."""
    from openstl_llmdiff.engine.finetuning import finetune

    outcome = finetune(args.model, args.inputs, args.out, args.time_limit, **asdict(reading_from(args)))
    print(f"{outcome} The model is in {args.out}.")
