"""Reading a config file with a command's overrides, and comparing configs."""

import difflib
import json
import os
from collections.abc import Collection
from importlib.resources import files
from pathlib import Path
from typing import Any

from mmengine.config import Config

from openstl_llmdiff.core.errors import ConfigError
from openstl_llmdiff.core.settings import Settings, llama_sections

LOADERS = ("train_dataloader", "val_dataloader", "test_dataloader")
TRAINING_KEYS = (
    "train_dataloader",
    "train_cfg",
    "optim_wrapper",
    "param_scheduler",
    "val_dataloader",
    "val_cfg",
    "val_evaluator",
    "custom_hooks",
    "randomness",
)
"""The sections that say how a stage is trained. The `stage1` section can override each."""

_OTHER_KEYS = (
    *("model", "stage1", "load_from", "test_dataloader", "test_cfg", "test_evaluator"),
    *("checkpoint_minutes", "compile", "visualizer", "work_dir"),
)
_KEYS = (*TRAINING_KEYS, *_OTHER_KEYS)
_NOT_READ = (
    *("activation_checkpointing", "auto_scale_lr", "default_hooks", "env_cfg"),
    *("log_processor", "model_wrapper_cfg", "resume", "stage2"),
)


def shipped_configs() -> Path:
    return Path(str(files("openstl_llmdiff.configs")))


def _find(path: Path) -> Path:
    """The file, or else the shipped config that it names as `sevir/llmdiff.py`, with or without configs/."""
    if path.is_file():
        return path
    shipped = {file.parts[-2:]: file for file in sorted(shipped_configs().glob("[a-z]*/*.py"))}
    if found := shipped.get(path.parts[1:] if path.parts[:1] == ("configs",) else path.parts):
        return found
    (close,) = difflib.get_close_matches(path.as_posix(), ["/".join(x) for x in shipped], n=1, cutoff=0)
    raise ConfigError(f"The config {path} does not exist: name a file, or a shipped config such as {close}.")


def read_config(path: Path, overrides: Settings | None = None, **dataset_options: Any) -> dict[str, Any]:
    """The config as plain data, with dotted `overrides` merged in and `dataset_options` in every dataset."""
    path = _find(path)
    # For `_base_ = "{{$LLMDIFF_CONFIGS:}}/sevir/llmdiff.py"`. mmengine's `package::` needs pkg_resources.
    os.environ["LLMDIFF_CONFIGS"] = shipped_configs().as_posix()
    try:
        parsed = Config.fromfile(path)
    except Exception as error:  # a config is a program, and can fail in any way
        cause = str(error).partition("\n")[0]
        raise ConfigError(f"The config {path} cannot be read ({type(error).__name__}: {cause}).") from error
    for key, value in _for_both_stages(overrides or {}, parsed.get("stage1") or {}).items():
        _refuse_unknown(key.partition(".")[0], _KEYS)
        try:
            parsed.merge_from_dict({key: value})
        except (AttributeError, KeyError, TypeError) as error:
            raise ConfigError(f"The config has no place for {key}={value!r}.") from error
    try:
        config = json.loads(json.dumps(parsed.to_dict()))
    except TypeError as error:
        raise ConfigError(
            f"The config {path} must hold plain data, as checkpoints store it ({error})."
        ) from error

    _check_keys(config)
    for stage in config, config.get("stage1") or {}:
        for name in LOADERS:
            if isinstance(dataset := (stage.get(name) or {}).get("dataset"), dict):
                dataset.update(dataset_options)
                _make_absolute(dataset, "root")
    for llama in llama_sections(config["model"]):
        _make_absolute(llama, "source")
    folder = config.get("work_dir") or f"work_dirs/{path.resolve().parent.name}_{path.stem}"
    config["work_dir"] = str(Path(str(folder)).expanduser())
    return config


def _make_absolute(settings: dict[str, Any], key: str) -> None:
    """If the value is a folder, name it so that a checkpoint means the same one from any directory."""
    if isinstance(value := settings.get(key), str | Path) and (folder := Path(value).expanduser()).is_dir():
        settings[key] = str(folder.resolve())


def _for_both_stages(overrides: Settings, stage1: Settings) -> dict[str, Any]:
    """An override holds for stage 1 too, even if the config has a value for it, unless it is given one."""
    sections = stage1.keys() & TRAINING_KEYS
    copies = {f"stage1.{key}": value for key, value in overrides.items() if key.partition(".")[0] in sections}
    return {**copies, **overrides}


def _check_keys(config: dict[str, Any]) -> None:
    if not isinstance(config.get("model"), dict):
        raise ConfigError("The config has no model section.")
    for key, value in config.items():
        # A config may define variables for its own use, but not a section that would be ignored.
        misspelt = difflib.get_close_matches(key, _KEYS, cutoff=0.85)
        if misspelt or key in _NOT_READ:
            _refuse_unknown(key, _KEYS)
        if key in (*LOADERS, "optim_wrapper", "randomness", "stage1", "train_cfg") and not isinstance(
            value, dict | None
        ):
            raise ConfigError(f"The config's {key} must be a dict, not {value!r}.")
    for key in config.get("stage1") or {}:
        _refuse_unknown(key, (*TRAINING_KEYS, "load_from"), prefix="stage1.")


def _refuse_unknown(key: str, known: Collection[str], prefix: str = "") -> None:
    if key not in known:
        close = difflib.get_close_matches(key, known, n=1, cutoff=0.85)
        advice = f"did you mean {prefix}{close[0]}?" if close else f"the keys are {', '.join(known)}."
        raise ConfigError(f"{prefix}{key} is not a config key: {advice}")


def merged(base: Settings, changes: Settings) -> dict[str, Any]:
    """`base` with `changes` merged in at every depth, as one config inherits from another."""
    config = Config(dict(base))
    config.merge_from_dict(dict(changes))
    return config.to_dict()
