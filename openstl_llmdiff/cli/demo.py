"""Train both stages on synthetic storms, score an ensemble and draw a forecast."""

import argparse
from pathlib import Path

from openstl_llmdiff.data import write_storms
from openstl_llmdiff.engine import Test, read_config, train
from openstl_llmdiff.engine.config import shipped_configs
from openstl_llmdiff.reporting import format_result

_EVENTS = {"train": 2048, "val": 16, "test": 32}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument(
        "--work-dir", type=Path, default="work_dirs/demo", metavar="DIR", help="(%(default)s)"
    )


def run(args: argparse.Namespace) -> None:
    """Carry out the command."""
    folder = args.work_dir.expanduser()
    config_file = shipped_configs() / "demo" / "llmdiff.py"
    config = read_config(config_file, {"work_dir": str(folder)}, root=str(folder.resolve() / "data"))
    shape = config["model"]["shape"]
    print(f"Generating {sum(_EVENTS.values())} synthetic storms in {folder / 'data'}.", flush=True)
    write_storms(
        folder / "data",
        _EVENTS,
        frames=shape["observed"] + shape["predicted"],
        size=(shape["height"], shape["width"]),
        minutes=config["model"]["scale"]["minutes"],
    )
    test = Test(config, train(config, resume=True, allow_cpu=True), members=None)
    result = test.score()
    print(format_result(result.summary))
    result.write(folder / "scores.json")
    test.draw(folder / "forecast.png", index=0, note="Synthetic storm, not real radar: ")
    print("\nThe storms are synthetic, so these scores say nothing about real radar.")
    print(f"The forecast is drawn in {folder / 'forecast.png'}.")
