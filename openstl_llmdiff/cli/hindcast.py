"""Replay a radar archive through a model, and score it beside persistence and pysteps STEPS."""

import argparse
from pathlib import Path

from openstl_llmdiff.cli.reading import add_reading_arguments, reading_from


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    add = parser.add_argument
    add("model", metavar="MODEL", help="rain, or a checkpoint")
    add("inputs", nargs="+", metavar="INPUT", help="radar files, Zarr stores or folders")
    add("--out", type=Path, required=True, metavar="FILE.json", help="write the scores here")
    add(
        "--baseline",
        choices=["steps", "linda"],
        help="score this of pysteps too, which takes most of the time",
    )
    add("--every", type=float, default=60, metavar="MINUTES", help="between issue times (60)")
    add("--from", dest="first", metavar="TIME", help="the earliest issue time, such as 2024-06-01T12:00")
    add("--until", metavar="TIME", help="the latest issue time")
    add("--ensemble", type=int, metavar="N", help="members (the model's own number)")
    add("--horizon", type=float, metavar="MINUTES", help="how far to forecast (the model's own length)")
    add("--seed", type=int, default=0, metavar="N", help="of the members' noise (0)")
    add("--thresholds", nargs="+", type=float, metavar="X", help="of CSI and FSS, in mm/h (0.5 1 5)")
    add_reading_arguments(parser)


def run(args: argparse.Namespace) -> None:
    """Carry out the command."""
    from openstl_llmdiff.evaluation.composite import DEFAULT_THRESHOLDS
    from openstl_llmdiff.hindcast.run import hindcast, is_first_rank
    from openstl_llmdiff.hindcast.verdict import format_hindcast

    result = hindcast(
        args.model,
        args.inputs,
        args.out,
        baseline=args.baseline,
        every=args.every,
        start=args.first,
        until=args.until,
        members=args.ensemble,
        horizon=args.horizon,
        seed=args.seed,
        thresholds=args.thresholds or DEFAULT_THRESHOLDS,
        reading=reading_from(args),
    )
    if is_first_rank():
        print(format_hindcast(result))
