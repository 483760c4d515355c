"""Train a config's stages in turn, and leave WORK_DIR/model.pth."""

import argparse

from openstl_llmdiff.cli.options import add_config_arguments, config_from


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    add_config_arguments(parser)
    parser.add_argument("--resume", action="store_true", help="continue from WORK_DIR/last.pth, if it exists")


def run(args: argparse.Namespace) -> None:
    """Carry out the command."""
    from openstl_llmdiff.core.distributed import process_group
    from openstl_llmdiff.engine import train

    config = config_from(args)
    with process_group():
        train(config, args.resume)
