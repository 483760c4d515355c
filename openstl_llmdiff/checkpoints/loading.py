"""Trained models from files."""

import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import nn

from openstl_llmdiff.checkpoints.format import (
    as_checkpoint,
    load_strictly,
    load_weights,
    read_checkpoint,
    read_tensors,
    require_same_model,
    trained_on_part,
)
from openstl_llmdiff.core.errors import CheckpointError, ConfigError
from openstl_llmdiff.core.settings import Settings, build, llama_sections
from openstl_llmdiff.methods import Method
from openstl_llmdiff.methods.llmdiff.method import stage1_settings
from openstl_llmdiff.models import Earthformer
from openstl_llmdiff.models.published import PUBLISHED_SHAPE, from_reference
from openstl_llmdiff.registry import MODELS


def build_method(settings: Settings) -> Method:
    model = build(MODELS, settings, "model")
    if not isinstance(model, Method):
        raise ConfigError(f"model.type is {settings['type']!r}, which is not a forecasting method.")
    return model


def weightless_method(settings: Settings) -> Method | None:
    """The method, if it has nothing to train."""
    # A model with a LLaMA layer has weights, and building it to find that out could start a download.
    if any(llama_sections(settings)):
        return None
    model = build_method(settings)
    return None if any(weight.requires_grad for weight in model.parameters()) else model


def load(
    path: str | Path,
    device: str | torch.device | None = None,
    attention: str = "auto",
    llama: str | Path | None = None,
) -> Method:
    """A trained model, ready to `forecast`, on `device` or else on a GPU if there is one.

    `llama` is a folder or hub name to read the frozen layer from, if it has moved since training.
    """
    path = Path(path).expanduser()
    checkpoint = read_checkpoint(path)
    settings = {**checkpoint["config"]["model"], "attention": attention}
    if found := next(_imports(settings), None):
        raise CheckpointError(
            f"{path} names {found!r}, which is not registered: import the code that registers it first."
        )
    if llama is not None:
        for section in llama_sections(settings):
            section["source"] = str(llama)
    with torch.random.fork_rng(devices=[]):  # initial weights must not use up the caller's random numbers
        model = build_method(settings)
    load_weights(model, checkpoint, path)
    return model.to(device or ("cuda" if torch.cuda.is_available() else "cpu")).eval()


def _imports(value: Any) -> Iterator[str]:
    """The names that mmengine would import, if a registered type passed its settings to `Registry.build`."""
    if isinstance(value, dict):
        kind = value.get("type")
        if isinstance(kind, str) and MODELS.find(kind) is None:
            package = kind.partition(".")[0]
            if package and (package in sys.modules or find_spec(package)):
                yield kind
        if value.get("_scope_") and str(value["_scope_"]) not in (MODELS.root.scope, *MODELS.root.children):
            yield str(value["_scope_"])
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from _imports(item)


def load_earthformer(path: str | Path) -> Earthformer:
    """The published SEVIR Earthformer from a state dict of the reference code, on the CPU."""
    path = Path(path).expanduser()
    network = Earthformer(PUBLISHED_SHAPE)
    _load_reference(network, read_tensors(path), path)
    return network.eval()


def _load_reference(network: nn.Module, content: dict[str, Any], path: Path) -> None:
    load_strictly(network, from_reference(content.get("state_dict", content)), path)


def load_stage1(stage1: Any, path: Path, settings: Settings | None = None, any_scale: bool = False) -> bool:
    """Load a first stage from one of our checkpoints, of either stage, or from a reference state dict.

    Returns whether it is known to have been trained on a partial download.
    """
    content = read_tensors(path)
    if "format_version" not in content:
        _load_reference(stage1.network, content, path)
        return False
    checkpoint = as_checkpoint(content, path)
    stored = checkpoint["config"]["model"]
    if settings is not None:
        require_same_model(settings, stage1_settings(stored), path, any_scale)
    if "stage1" in stored:
        for field in ("state_dict", "llama"):
            owned = {name: value for name, value in checkpoint[field].items() if name.startswith("stage1.")}
            checkpoint[field] = {name.removeprefix("stage1."): value for name, value in owned.items()}
    load_weights(stage1, checkpoint, path)
    return trained_on_part(checkpoint)
