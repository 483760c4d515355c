"""Trained methods from files, and from the weights that ship with the package."""

import sys
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import nn

from openstl_llmdiff.checkpoints.allocation import AllocationLimit
from openstl_llmdiff.checkpoints.format import as_checkpoint, read_checkpoint, read_tensors
from openstl_llmdiff.checkpoints.model_settings import (
    first_stage,
    is_our_type,
    require_same_model,
    sections,
    with_constants,
)
from openstl_llmdiff.checkpoints.paths import llama_name
from openstl_llmdiff.checkpoints.state import SHOWN_HASH, load_strictly, load_weights
from openstl_llmdiff.core.errors import CheckpointError, ConfigError
from openstl_llmdiff.core.files import file_hash
from openstl_llmdiff.core.settings import Settings, build, llama_sections
from openstl_llmdiff.methods.base import BaseMethod
from openstl_llmdiff.methods.networks.llama_cache import remembered_folders
from openstl_llmdiff.methods.networks.llama_layers import is_hub_name
from openstl_llmdiff.models import Earthformer
from openstl_llmdiff.models.published import PUBLISHED_SHAPE, from_reference
from openstl_llmdiff.registry import MODELS

SHIPPED_WEIGHTS = Path(__file__).with_name("weights")


@dataclass(frozen=True)
class ModelFile:
    """Where a loaded method came from.

    Attributes:
        name: A shipped model's name, or else the file's.
        path: The checkpoint.
        sha256: The hash of its bytes.
        version: The release that wrote it.
        trained_on: The data that it has seen, with their licence and credit. Empty if unknown.
    """

    name: str
    path: Path
    sha256: str
    version: str
    trained_on: Settings


def find_checkpoint(model: str | Path) -> Path:
    """The file that a path, or the name of a shipped model, stands for. A file of that name comes first.

    Raises:
        CheckpointError: It is a bare name, and neither a file nor a shipped model has it.
    """
    path = Path(model).expanduser()
    is_bare_name = str(model) == path.stem
    if path.is_file() or not is_bare_name:
        return path
    shipped = {file.stem: file for file in sorted(SHIPPED_WEIGHTS.glob("*.pth"))}
    if path.stem in shipped:
        return shipped[path.stem]
    if not path.exists():
        raise CheckpointError(
            f"The model '{model}' does not exist: give a checkpoint's path, "
            f"or the name of a shipped model ({', '.join(shipped) or 'this installation has none'})."
        )
    return path


def load_method(
    model: str | Path,
    device: str | torch.device | None = None,
    attention: str = "auto",
    llama: str | Path | None = None,
) -> tuple[BaseMethod, ModelFile]:
    """Build the method that a checkpoint defines.

    Args:
        model: A checkpoint's path, or the name of a shipped model.
        device: Where it runs. By default, a GPU if there is one.
        attention: The backend of cuboid attention.
        llama: A folder or hub name to read the frozen layer from, if it has moved since training.

    Returns:
        The method in evaluation mode, and where it came from.

    Raises:
        CheckpointError: The file cannot be read, or holds no usable model.
        ConfigError: Its settings are refused.
    """
    path = find_checkpoint(model)
    checkpoint = read_checkpoint(path)
    settings = deepcopy(with_constants(checkpoint["config"]["model"], checkpoint))
    _refuse_imports(settings, path)
    if attention != "auto" or "attention" in settings:
        settings["attention"] = attention
    for section in llama_sections(settings):
        section["source"] = _llama_source(section, checkpoint, path) if llama is None else str(llama)

    # A user's own type may need any memory, such as for a backbone of which it keeps a few layers.
    all_ours = all(is_our_type(section["type"]) for _, section in sections(settings) if "type" in section)
    limit = AllocationLimit(checkpoint["state_dict"], path) if all_ours else nullcontext()
    # The initial weights must not use up the caller's random numbers.
    with torch.random.fork_rng(devices=[]), limit:
        method = build_method(settings)
    load_weights(method, checkpoint, path)
    method.to(device or ("cuda" if torch.cuda.is_available() else "cpu")).eval()

    name = path.stem if path.parent == SHIPPED_WEIGHTS else path.name
    return method, ModelFile(name, path, file_hash(path), checkpoint["version"], checkpoint["trained_on"])


def _refuse_imports(settings: Settings, path: Path) -> None:
    """Refuse the names that mmengine would import, if a registered type gave them to `Registry.build`."""
    scopes = (MODELS.root.scope, *MODELS.root.children)
    for _, section in sections(settings):
        kind, scope = section.get("type"), section.get("_scope_")
        if isinstance(kind, str) and MODELS.find(kind) is None and _is_importable(kind.partition(".")[0]):
            unknown = kind
        elif scope and str(scope) not in scopes:
            unknown = str(scope)
        else:
            continue
        raise CheckpointError(
            f"{path} names {unknown!r}, which is not registered: import the code that registers it first."
        )


def _is_importable(package: str) -> bool:
    return bool(package) and (package in sys.modules or find_spec(package) is not None)


def _llama_source(section: Settings, checkpoint: Settings, path: Path) -> str:
    """The hub name of a stored `llama` section, or the folder in which this machine has its layer."""
    name = section["source"]
    if is_hub_name(name):
        return name
    for record in checkpoint["llama"].values():
        if (llama_name(record["source"]), record["layer"]) != (name, section["layer"]):
            continue
        # The record's own source is a whole path in format 1, and otherwise a name in the working directory.
        for folder in (*remembered_folders(record["sha256"]), Path(record["source"]).expanduser()):
            if folder.is_dir():
                return str(folder)
        raise CheckpointError(
            f"{path} needs layer {record['layer']} of the LLaMA folder '{name}' "
            f"(sha256 {record['sha256'][:SHOWN_HASH]}), which this machine does not know or no longer has: "
            "give its folder or hub name as --llama, or as llama= in Python."
        )
    return name


def build_method(settings: Settings) -> BaseMethod:
    """Build the untrained method of a config's `model` section.

    Raises:
        ConfigError: The section is refused, or its type is no method.
    """
    method = build(MODELS, settings, "model")
    if not isinstance(method, BaseMethod):
        raise ConfigError(f"model.type is {settings['type']!r}, which is not a forecasting method.")
    return method


def weightless_method(settings: Settings) -> BaseMethod | None:
    """The method of a config's `model` section if it has nothing to train, and otherwise None."""
    # A model with a LLaMA layer has weights, and building it to find that out could start a download.
    if any(llama_sections(settings)):
        return None
    method = build_method(settings)
    return None if any(weight.requires_grad for weight in method.parameters()) else method


def load_stage1(
    stage1: Any, path: Path, settings: Settings | None = None, any_scale: bool = False
) -> Settings | None:
    """Give a first stage its weights.

    Args:
        stage1: The method.
        path: One of our checkpoints, of either stage, or a state dict of the reference Earthformer.
        settings: If given, the checkpoint's first stage must be this model.
        any_scale: Whether its quantity, time step and pixel size may differ from those of `settings`.

    Returns:
        The first stage's checkpoint, or None for a reference state dict.

    Raises:
        CheckpointError: The file cannot be read, or holds another model.
    """
    content = read_tensors(path)
    if "format_version" not in content:
        _load_reference(stage1.network, content, path)
        return None
    checkpoint = first_stage(as_checkpoint(content, path))
    if settings is not None:
        require_same_model(settings, checkpoint, path, any_scale)
    load_weights(stage1, checkpoint, path)
    return checkpoint


def load_earthformer(path: str | Path) -> Earthformer:
    """Load the published SEVIR Earthformer.

    Args:
        path: A state dict of the reference code.

    Returns:
        The network, on the CPU and in evaluation mode.

    Raises:
        CheckpointError: The file cannot be read, or holds another model.
    """
    path = Path(path).expanduser()
    network = Earthformer(PUBLISHED_SHAPE)
    _load_reference(network, read_tensors(path), path)
    return network.eval()


def _load_reference(network: nn.Module, content: dict[str, Any], path: Path) -> None:
    load_strictly(network, from_reference(content.get("state_dict", content)), path)
