"""Pack a config's radar archive into one file at the model's scale, which trains faster."""

import argparse
from pathlib import Path

from openstl_llmdiff.cli.options import add_config_arguments, config_from


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    add_config_arguments(parser)
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.nc", help="write all splits here")


def run(args: argparse.Namespace) -> None:
    """Carry out the command."""
    from openstl_llmdiff.data.pack import pack_archive

    frames = pack_archive(config_from(args), args.out)
    print(f"{args.out} holds {frames} frames; train on it with --data-root {args.out}")
