"""Say what a config's data hold, the samples of each split, and what is dropped and why."""

import argparse

from openstl_llmdiff.cli.options import add_config_arguments, config_from


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    add_config_arguments(parser)


def run(args: argparse.Namespace) -> None:
    """Carry out the command."""
    from openstl_llmdiff.data.survey import survey_data

    for line in survey_data(config_from(args)):
        print(line, flush=True)
