"""The `llmdiff` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import logging
import re
import sys
from collections.abc import Collection, Sequence
from importlib import import_module

from mmengine.logging import MMLogger

from openstl_llmdiff.core.errors import InputError, is_out_of_memory
from openstl_llmdiff.core.version import __version__

# The summaries stand here so that `llmdiff --help` imports no command.
_COMMANDS = {
    "predict": "forecast from the latest radar frames",
    "hindcast": "score a model on a radar archive, beside persistence and STEPS",
    "finetune": "tune a model to your radar archive",
    "train": "train a config",
    "test": "score a config's model on a split of its data",
    "report": "compare results in tables and figures",
    "check-data": "say what a config's data hold",
    "pack": "pack a radar archive into one file for training",
    "radar-mini": "build the radar-mini benchmark",
    "demo": "train, score and forecast on synthetic storms",
    "benchmark": "time the package against its peers",
}
_TO_SAVE_MEMORY = {
    "train": "lower train_dataloader.batch_size or val_dataloader.batch_size, and go on with --resume",
    "test": "lower test_dataloader.batch_size, model.sampling.chunk or --ensemble",
}


def main(argv: Sequence[str] | None = None) -> None:
    """Run a command. A fault in its input is printed as one sentence, and ends the program with status 1.

    Args:
        argv: The arguments after `llmdiff`. The default is the program's own.
    """
    if argv is None:
        argv = sys.argv[1:]
    args = build_parser(argv[:1]).parse_args(argv)
    _log_to_present_stdout()
    try:
        args.run(args)
    except (InputError, OSError) as error:
        if args.traceback:
            raise
        # From a loader worker, the message comes at the end of that worker's traceback.
        message = str(error).rpartition(f"{type(error).__name__}: ")[2].strip()
        print(f"error: {message}", file=sys.stderr)
        sys.exit(1)
    except (MemoryError, RuntimeError) as error:
        if args.traceback or not is_out_of_memory(error):
            raise
        print(f"error: {_memory_message(error, args.command)}", file=sys.stderr)
        sys.exit(1)
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        sys.exit(130)


def _memory_message(error: Exception, command: str) -> str:
    wanted = re.search(r"allocate ([\d.]+ \w+)", str(error))
    amount = f" for another {wanted[1]}" if wanted else ""
    way_out = _TO_SAVE_MEMORY.get(command, "give it a smaller task")
    return f"{command} has too little memory{amount}; {way_out}."


def _log_to_present_stdout() -> None:
    """The logger outlives a command, and would write on to the stream that an earlier caller has closed."""
    for handler in MMLogger.get_current_instance().handlers:
        if type(handler) is logging.StreamHandler:
            handler.stream = sys.stdout


def build_parser(wanted: Collection[str] = _COMMANDS) -> argparse.ArgumentParser:
    """The parser of `llmdiff`, from which the command reference is also generated.

    Args:
        wanted: The commands whose modules are imported and whose options are added. The default is all.
    """
    parser = argparse.ArgumentParser(prog="llmdiff", description="Radar nowcasting with LLMDiff.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary)
        if name in wanted:
            module = import_module(f"{__name__}.{name.replace('-', '_')}")
            command.description = module.__doc__
            command.set_defaults(run=module.run)
            module.add_arguments(command)
            command.add_argument("--traceback", action="store_true", help="show where an error arose")
    return parser
