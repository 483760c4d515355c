"""Build the radar-mini benchmark from a copy of pySTEPS/pysteps-data."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("source", type=Path, help="the folder with mrms/ and radar/")
    parser.add_argument("--out", type=Path, default="data/radar-mini", metavar="DIR", help="(%(default)s)")


def run(args: argparse.Namespace) -> None:
    """Carry out the command."""
    from openstl_llmdiff.data.radar_mini import build_radar_mini

    counts = build_radar_mini(args.source.expanduser(), args.out.expanduser())
    print(f"{args.out} holds {', '.join(f'{count} {split}' for split, count in counts.items())} events.")
