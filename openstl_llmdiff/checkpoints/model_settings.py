"""The settings that a checkpoint's model is built from, and whether a config describes the same model."""

import inspect
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from openstl_llmdiff.core.errors import CheckpointError
from openstl_llmdiff.core.settings import Settings, first_difference
from openstl_llmdiff.methods.base import BaseMethod
from openstl_llmdiff.methods.llmdiff.method import stage1_settings
from openstl_llmdiff.registry import MODELS, SCOPE

# The settings of a method that do not change what its trained weights mean.
_FREE_SETTINGS = ("attention", "precision", "sampling", "validation", "draws", "objective")
# What further training can teach a model.
_FREE_IN_FINE_TUNING = ("model.scale", "model.diffusion.condition_dropout")


def is_our_type(name: object) -> bool:
    """Whether a config's type is one of this package's, and not one that a user registered."""
    return isinstance(name, str) and name.removeprefix(f"{SCOPE}.") in MODELS.types


def sections(settings: Any, key: str = "model") -> Iterator[tuple[str, Settings]]:
    """Every section of `settings` at any depth, itself included, with its full dotted key."""
    if isinstance(settings, Mapping):
        yield key, settings
        children = settings.items()
    else:
        children = dict(enumerate(settings if isinstance(settings, list | tuple) else ())).items()
    for name, child in children:
        yield from sections(child, f"{key}.{name}")


def llama_source_keys(settings: Settings) -> list[str]:
    """The full keys that say where a model's LLaMA layers are. A layer is compared by its hash."""
    return [f"{key}.source" for key, _ in sections(settings) if key.endswith(".llama")]


def _free_keys(settings: Settings) -> list[str]:
    """The full keys that may differ between a config and the weights that it is used with."""
    of_methods = [f"{method}.{name}" for method in ("model", "model.stage1") for name in _FREE_SETTINGS]
    ours = [key for key, section in sections(settings) if is_our_type(section.get("type"))]
    dropouts = [f"{key}.levels.dropout" for key in ours]
    return [*of_methods, *dropouts, *llama_source_keys(settings)]


def first_stage(checkpoint: Settings) -> dict[str, Any]:
    """A checkpoint of the first stage alone. A one-stage model is its own first stage."""
    model = checkpoint["config"]["model"]
    if "stage1" not in model:
        return dict(checkpoint)

    def of_stage1(by_name: Settings) -> dict[str, Any]:
        names = [name for name in by_name if name.startswith("stage1.")]
        return {name.removeprefix("stage1."): by_name[name] for name in names}

    return {
        **checkpoint,
        "config": {**checkpoint["config"], "model": stage1_settings(model)},
        "constants": stage1_settings({"stage1": {}, **checkpoint["constants"]}),
        "llama": of_stage1(checkpoint["llama"]),
        "state_dict": of_stage1(checkpoint["state_dict"]),
    }


def with_constants(settings: Settings, checkpoint: Settings) -> dict[str, Any]:
    """A config's `model` section, with the checkpoint's values in place of this release's defaults.

    The settings of a first stage take the values of the checkpoint's first stage.
    """
    if "stage1" not in settings:
        checkpoint = first_stage(checkpoint)
    return _completed(settings, checkpoint["config"]["model"], checkpoint["constants"])


def _completed(settings: Settings, stored: Any, constants: Settings) -> dict[str, Any]:
    """`settings`, with `constants` wherever it is silent. They belong to the section `stored`."""
    completed = dict(settings)
    stored = stored if isinstance(stored, Mapping) else {}
    kind = settings.get("type")
    if MODELS.find(kind) is not MODELS.find(stored.get("type")):
        return completed
    if is_our_type(kind):
        completed["type"] = str(kind).removeprefix(f"{SCOPE}.")
    for name, constant in constants.items():
        given = settings.get(name)
        if isinstance(given, Mapping) and isinstance(constant, Mapping):
            completed[name] = _completed(given, stored.get(name), constant)
        elif given is None and _takes(kind, name):
            completed[name] = constant
    return completed


def _takes(kind: object, argument: str) -> bool:
    """A user's subclass inherits the constants of ours, but its constructor need not take them."""
    constructor = MODELS.find(kind)
    if constructor is None or is_our_type(kind):
        return True
    return argument in inspect.signature(constructor).parameters


def require_same_model(settings: Settings, checkpoint: Settings, path: Path, any_scale: bool = False) -> None:
    """Refuse a checkpoint of another model. Equal shapes are not enough: epsilon's weights would fit v's.

    Args:
        settings: A config's `model` section.
        checkpoint: What was read from `path`.
        path: Names the file in the message.
        any_scale: Whether the scale and the conditioning's dropout may differ, as in fine-tuning.

    Raises:
        CheckpointError: Names the first setting that differs.
    """
    stored = checkpoint["config"]["model"]
    ours = _completed(settings, stored, checkpoint["constants"])
    theirs = _completed(stored, stored, checkpoint["constants"])
    _require_equal(ours, theirs, path, any_scale)


def require_same_constants(model: BaseMethod, checkpoint: Settings, path: Path) -> None:
    """Refuse a checkpoint that was trained with other constants than `model` was built with."""
    built = model.constants()
    stored = checkpoint["config"]["model"]
    trained = _completed(stored, stored, checkpoint["constants"])
    # Each side lends the other what it lacks, so only what both state is compared.
    theirs = _overlaid(built, _overlaid(checkpoint["constants"], trained))
    _require_equal(_overlaid(theirs, built), theirs, path, any_scale=True)


def _overlaid(below: Settings, above: Settings) -> dict[str, Any]:
    merged = {**below, **above}
    for name, value in above.items():
        if isinstance(value, Mapping) and isinstance(below.get(name), Mapping):
            merged[name] = _overlaid(below[name], value)
    return merged


def _require_equal(ours: Settings, theirs: Settings, path: Path, any_scale: bool) -> None:
    free = _free_keys(ours)
    if any_scale:
        free.extend(_FREE_IN_FINE_TUNING)
    if difference := first_difference(ours, theirs, free, "model"):
        raise CheckpointError(f"{path} holds another model: {difference}.")
