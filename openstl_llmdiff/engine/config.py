"""Reading a config file with a command's overrides, and splitting a config into its stages."""

import difflib
import json
import os
from collections.abc import Collection
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

from mmengine.config import Config

from openstl_llmdiff.checkpoints.loading import find_checkpoint
from openstl_llmdiff.core.errors import CheckpointError, ConfigError
from openstl_llmdiff.core.settings import Settings, llama_sections
from openstl_llmdiff.methods.llmdiff.method import stage1_settings
from openstl_llmdiff.registry import SCOPE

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

SOURCE_KEYS = ("load_from", "stage1.load_from")
"""The settings that name weights to start from."""

DEFAULT_HOOKS = {
    "runtime_info": "RuntimeInfoHook",
    "timer": "IterTimerHook",
    "sampler_seed": "DistSamplerSeedHook",
    "logger": "LoggerHook",
    "param_scheduler": "ParamSchedulerHook",
    "checkpoint": "CheckpointHook",
}
"""mmengine's default hooks, and their types."""

_KEYS = (
    *TRAINING_KEYS,
    *("model", "stage1", "load_from", "fine_tune", "data_terms", "work_dir", "checkpoint_minutes", "compile"),
    *("test_dataloader", "test_cfg", "test_evaluator", "default_hooks", "default_scope", "visualizer"),
)
_DICT_KEYS = (*LOADERS, "data_terms", "default_hooks", "optim_wrapper", "randomness", "stage1", "train_cfg")
# A user may expect these to work, so they must not pass for variables of the config's own.
_UNSUPPORTED_KEYS = (
    *("activation_checkpointing", "auto_scale_lr", "env_cfg", "log_processor"),
    *("model_wrapper_cfg", "resume", "stage2"),
)
_MISSPELLING_RATIO = 0.85  # difflib's similarity of two keys of about ten letters that differ in one


class Stage(NamedTuple):
    """A stage's name in the log, and its config as a run of its own."""

    label: str
    config: Settings


def shipped_configs() -> Path:
    """The folder of the configs that come with the package."""
    return Path(str(files("openstl_llmdiff.configs")))


def read_config(path: Path, overrides: Settings | None = None, **dataset_options: Any) -> dict[str, Any]:
    """Read a config as plain data.

    Args:
        path: A file or, if there is no such file, a shipped config such as `sevir/llmdiff.py`.
        overrides: Values under dotted keys. They hold for both stages, unless they start with `stage1.`.
        **dataset_options: Settings for every dataset, such as `root`.

    Returns:
        The config, with its `work_dir` filled in.

    Raises:
        ConfigError: The file cannot be read, or it or `overrides` has a key that would be ignored.
    """
    path = _find(path)
    parsed = _parse(path)
    _override(parsed, overrides or {})
    try:
        config = json.loads(json.dumps(parsed.to_dict()), object_hook=_without_our_scope)
    except TypeError as error:
        raise ConfigError(
            f"The config {path} must hold plain data, as checkpoints store it ({error})."
        ) from error
    _check_keys(config)

    for stage in config, config.get("stage1") or {}:
        for name in LOADERS:
            dataset = (stage.get(name) or {}).get("dataset")
            if isinstance(dataset, dict):
                dataset.update(dataset_options)
                _make_absolute(dataset, "root")
    for llama in llama_sections(config["model"]):
        _make_absolute(llama, "source")
    folder = config.get("work_dir") or f"work_dirs/{path.resolve().parent.name}_{path.stem}"
    config["work_dir"] = str(Path(str(folder)).expanduser())
    return config


def has_two_stages(config: Settings) -> bool:
    """Whether the config's model has a first stage that is trained by itself."""
    return "stage1" in config["model"]


def stages_of(config: Settings) -> list[Stage]:
    """A config's one or two stages, in the order of training."""
    if not has_two_stages(config):
        return [Stage("Training", config)]
    first = Config({key: value for key, value in config.items() if key != "stage1"})
    changes = config.get("stage1") or {}
    first.merge_from_dict({key: value for key, value in changes.items() if key != "load_from"})
    first_config = {**first.to_dict(), "model": stage1_settings(config["model"])}
    return [Stage("Stage 1", first_config), Stage("Stage 2", config)]


def source_of(config: Settings, key: str) -> Path | None:
    """The file that one of `SOURCE_KEYS` names, by its path or as a shipped model, if it is set."""
    settings = config if key == "load_from" else config.get("stage1") or {}
    source = settings.get("load_from")
    if not source:
        return None
    try:
        return find_checkpoint(str(source))
    except CheckpointError:  # a resumed run may no longer need it
        return Path(str(source))


def _find(path: Path) -> Path:
    if path.is_file():
        return path
    shipped = {f"{file.parent.name}/{file.name}": file for file in shipped_configs().glob("[a-z]*/*.py")}
    name = path.as_posix().removeprefix("configs/")
    if name in shipped:
        return shipped[name]
    (nearest,) = difflib.get_close_matches(name, sorted(shipped), n=1, cutoff=0)
    raise ConfigError(
        f"The config {path} does not exist: name a file, or a shipped config such as {nearest}."
    )


def _parse(path: Path) -> Config:
    # For `_base_ = "{{$LLMDIFF_CONFIGS:}}/sevir/llmdiff.py"`. mmengine's `package::` needs pkg_resources.
    os.environ["LLMDIFF_CONFIGS"] = shipped_configs().as_posix()
    try:
        return Config.fromfile(path)
    except Exception as error:  # a config is a program, and can fail in any way
        cause = str(error).partition("\n")[0]
        raise ConfigError(f"The config {path} cannot be read ({type(error).__name__}: {cause}).") from error


def _override(parsed: Config, overrides: Settings) -> None:
    # An override holds for stage 1 too, even if the config has a value for it, unless it is given one.
    stage1_sections = (parsed.get("stage1") or {}).keys() & TRAINING_KEYS
    for_stage1 = {
        f"stage1.{key}": value for key, value in overrides.items() if key.partition(".")[0] in stage1_sections
    }
    for key, value in {**for_stage1, **overrides}.items():
        _refuse_unknown(key.partition(".")[0], _KEYS)
        try:
            parsed.merge_from_dict({key: value})
        except (AttributeError, KeyError, TypeError) as error:
            raise ConfigError(f"The config has no place for {key}={value!r}.") from error


def _without_our_scope(section: dict[str, Any]) -> dict[str, Any]:
    """Our own types come first anyway, and one spelling lets configs be compared."""
    for key in "type", "constructor":
        scope, _, name = str(section.get(key)).rpartition(".")
        if scope == SCOPE:
            section[key] = name
    return section


def _make_absolute(settings: dict[str, Any], key: str) -> None:
    """If the value is a folder, name it so that it is the same one from any directory."""
    value = settings.get(key)
    if isinstance(value, str | Path) and (folder := Path(value).expanduser()).is_dir():
        settings[key] = str(folder.resolve())


def _check_keys(config: dict[str, Any]) -> None:
    if not isinstance(config.get("model"), dict):
        raise ConfigError("The config has no model section.")
    for key, value in config.items():
        # A config may define variables for its own use, but not a section that would be ignored.
        if key in _UNSUPPORTED_KEYS or difflib.get_close_matches(key, _KEYS, cutoff=_MISSPELLING_RATIO):
            _refuse_unknown(key, _KEYS)
        if key in _DICT_KEYS and not isinstance(value, dict | None):
            raise ConfigError(f"The config's {key} must be a dict, not {value!r}.")
    for key in config.get("stage1") or {}:
        _refuse_unknown(key, (*TRAINING_KEYS, "load_from"), prefix="stage1.")
    for key in config.get("data_terms") or {}:
        _refuse_unknown(key, ("licence", "credit"), prefix="data_terms.")


def _refuse_unknown(key: str, known: Collection[str], prefix: str = "") -> None:
    if key not in known:
        nearest = difflib.get_close_matches(key, known, n=1, cutoff=_MISSPELLING_RATIO)
        advice = f"did you mean {prefix}{nearest[0]}?" if nearest else f"the keys are {', '.join(known)}."
        raise ConfigError(f"{prefix}{key} is not a config key: {advice}")
