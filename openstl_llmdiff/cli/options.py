"""Options that several commands share."""

import argparse
from pathlib import Path
from typing import Any

from mmengine.config import DictAction

from openstl_llmdiff.core.errors import ConfigError


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the config and the options that change it."""
    parser.add_argument("config", type=Path, help="a config file, or a shipped one such as sevir/llmdiff.py")
    parser.add_argument("--data-root", metavar="DIR", help="the data, in place of the config's")
    parser.add_argument("--work-dir", metavar="DIR", help="checkpoints and logs (work_dirs/FOLDER_CONFIG)")
    parser.add_argument("--allow-partial", action="store_true", help="go on although data files are absent")
    parser.add_argument(
        "--cfg-options",
        nargs="+",
        action="extend",
        default=[],
        metavar="K=V",
        help="config values to override, such as train_cfg.max_epochs=5",
    )


def config_from(args: argparse.Namespace) -> dict[str, Any]:
    """The config that the options of `add_config_arguments` describe."""
    from openstl_llmdiff.engine import read_config

    overrides = dict(map(parse_override, args.cfg_options))
    if args.work_dir is not None:
        overrides["work_dir"] = args.work_dir
    dataset_options: dict[str, Any] = {"allow_partial": True} if args.allow_partial else {}
    if args.data_root is not None:
        dataset_options["root"] = args.data_root
    return read_config(args.config, overrides, **dataset_options)


def parse_override(text: str) -> tuple[str, Any]:
    """A `KEY=VALUE` argument as its key and value, which is read as mmengine's tools read it."""
    key, equals, value = text.partition("=")
    if not equals or any(value.count(a) != value.count(b) for a, b in ("()", "[]")):
        raise ConfigError(f"--cfg-options takes KEY=VALUE, with lists as KEY=[1,2], not {text!r}.")
    # mmengine's parser drops spaces, which only a list can spare: a folder's name may have them.
    is_text = " " in value and not value.startswith(("[", "("))
    if is_text:
        return key, value
    parsed = argparse.Namespace()
    DictAction(["--cfg-options"], dest="options")(argparse.ArgumentParser(), parsed, [text])
    return key, parsed.options[key]
