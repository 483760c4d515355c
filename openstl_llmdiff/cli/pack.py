"""Pack a config's radar archive into one file at the model's scale, which trains faster."""

import argparse
from pathlib import Path

from openstl_llmdiff.cli.options import add_config_arguments, config_from
from openstl_llmdiff.core.errors import ConfigError
from openstl_llmdiff.core.files import prepare_output, refuse_inputs
from openstl_llmdiff.data import ArchiveDataset
from openstl_llmdiff.data.building import build_dataset
from openstl_llmdiff.data.pack import write_pack


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    add_config_arguments(parser)
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.nc", help="write all splits here")


def run(args: argparse.Namespace) -> None:
    """Carry out the command."""
    dataset = build_dataset(config_from(args), "train")
    if not isinstance(dataset, ArchiveDataset):
        raise ConfigError(f"{args.config} does not train on an ArchiveDataset, so there is nothing to pack.")
    refuse_inputs([args.out], dataset.files)
    prepare_output(args.out, ".nc")
    write_pack(dataset.radar, dataset.conversion, args.out)
    print(f"{args.out} holds {len(dataset.radar.frames)} frames; train on it with --data-root {args.out}")
