"""Reads one decoder layer of a LLaMA checkpoint from a folder or from the Hugging Face hub."""

import errno
import json
import os
import pickle
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from openstl_llmdiff.core.checks import require_count
from openstl_llmdiff.core.errors import CheckpointError
from openstl_llmdiff.methods.networks.llama_cache import cached_layer
from openstl_llmdiff.models import LlamaLayer

FindFile = Callable[[str], Path | None]
"""A file's name in the checkpoint -> its local path, or None if there is no such file."""


def read_llama_layer(source: str, layer: int) -> LlamaLayer:
    """Read one decoder layer, and no other weights.

    Args:
        source: A folder in Hugging Face's format, or a hub name, whose layer is then cached.
        layer: Its number, counted from 0.

    Raises:
        CheckpointError: The source cannot be reached or read, or is no LLaMA with such a layer.
    """
    require_count("llama.layer", layer, least=0)
    folder = Path(source).expanduser()
    if folder.is_dir():
        return _extract(source, layer, partial(_file_in, folder))
    if not is_hub_name(source):
        raise CheckpointError(
            f"The LLaMA source '{source}' is neither a folder nor a hub name (owner/model)."
        )
    return cached_layer(source, layer, lambda: _extract(source, layer, partial(_download, source)))


def is_hub_name(source: str) -> bool:
    """Whether `source` has the form owner/model."""
    return re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source) is not None


def _file_in(folder: Path, name: str) -> Path | None:
    path = folder / name
    return path if path.is_file() else None


def _download(source: str, name: str) -> Path | None:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError

    try:
        return Path(hf_hub_download(source, name))
    except RemoteEntryNotFoundError:
        return None
    except Exception as error:  # the hub's client passes on those of its HTTP library and its Rust extension
        if isinstance(error, LocalEntryNotFoundError) and name == "model.safetensors":
            return None  # offline, the hub cannot say that a model is sharded; its shards may be cached
        raise CheckpointError(_explain_download(error, source, name)) from error


def _explain_download(error: Exception, source: str, name: str) -> str:
    from huggingface_hub.constants import HF_HUB_CACHE
    from huggingface_hub.errors import HFValidationError, LocalEntryNotFoundError, RepositoryNotFoundError

    kind = type(error).__name__
    # By its text, since the Rust extension reports the system's error as a RuntimeError.
    is_disk_full = any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT))
    if is_disk_full:
        return (
            f"The disk is full, so {name} of {source} cannot be downloaded to {HF_HUB_CACHE}: "
            "make room, or set HF_HOME to another disk."
        )
    if isinstance(error, RepositoryNotFoundError | HFValidationError):
        return (
            f"The LLaMA source '{source}' is no folder here, and the hub did not serve its {name} ({kind}): "
            "check the name, and your access to the model."
        )
    if isinstance(error, LocalEntryNotFoundError):
        return (
            f"The LLaMA source '{source}' is no folder here, and the hub cannot be reached for its {name}: "
            "check the network and HF_HUB_OFFLINE, or name a folder."
        )
    detail = str(error).partition("\n")[0]
    return f"The download of {name} of {source} failed ({kind}: {detail}): try again."


def _extract(source: str, layer: int, find_file: FindFile) -> LlamaLayer:
    config_file = find_file("config.json")
    if config_file is None:
        raise CheckpointError(f"{source} has no config.json, so it is not a Hugging Face checkpoint.")
    try:
        config = json.loads(config_file.read_bytes())
        _check_config(config, source, layer)
        return LlamaLayer(source, layer, _layer_settings(config), _read_weights(source, layer, find_file))
    except (json.JSONDecodeError, KeyError, RuntimeError, SafetensorError, pickle.UnpicklingError) as error:
        raise CheckpointError(f"The files of {source} are damaged ({type(error).__name__}).") from error


def _check_config(config: dict[str, Any], source: str, layer: int) -> None:
    if config.get("model_type") != "llama":
        raise CheckpointError(f"{source} is a '{config.get('model_type')}' model, not a LLaMA.")
    if config.get("quantization_config"):
        raise CheckpointError(f"{source} is quantised: name a checkpoint with floating-point weights.")
    layers = config["num_hidden_layers"]
    if layer >= layers:
        raise CheckpointError(f"{source} has layers 0 to {layers - 1}, so it has no layer {layer}.")


def _layer_settings(config: dict[str, Any]) -> dict[str, Any]:
    """What shapes a layer, with LLaMA's defaults written out so that a saved copy hashes alike.

    The rest of config.json is dropped, as it can name code for transformers to fetch.
    """
    heads = config["num_attention_heads"]
    defaults = {
        "hidden_size": config["hidden_size"],
        "intermediate_size": config["intermediate_size"],
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "head_dim": config["hidden_size"] // heads,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "attention_bias": False,
        "mlp_bias": False,
    }
    stated = {name: config[name] for name in defaults if config.get(name) is not None}
    return defaults | stated


def _read_weights(source: str, layer: int, find_file: FindFile) -> dict[str, Tensor]:
    """The layer's tensors in bf16, by their names within the layer."""
    # Old checkpoints also store the rotary frequencies, which the block does not use.
    of_layer = re.compile(rf"(?:model\.)?layers\.{layer}\.(?P<name>.*\.(?:weight|bias))")
    weights = {}
    for path in _weight_files(source, of_layer, find_file):
        for key, weight in _read_matching(path, of_layer).items():
            weights[of_layer.sub(r"\g<name>", key)] = weight.to(torch.bfloat16, copy=True)
    if not weights:
        raise CheckpointError(f"{source} has no weights for layer {layer} in safetensors or PyTorch files.")
    return weights


def _read_matching(path: Path, wanted: re.Pattern[str]) -> dict[str, Tensor]:
    # Both formats are mapped into memory, so the other layers are never read.
    if path.suffix == ".safetensors":
        with safe_open(path, "pt") as file:
            return {key: file.get_tensor(key) for key in filter(wanted.fullmatch, file.keys())}
    state = torch.load(path, map_location="cpu", mmap=True, weights_only=True)
    return {key: state[key] for key in filter(wanted.fullmatch, state)}


def _weight_files(source: str, wanted: re.Pattern[str], find_file: FindFile) -> list[Path]:
    """The one file of weights, or the shards that hold the wanted tensors."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        if whole := find_file(name):
            return [whole]
        if index := find_file(f"{name}.index.json"):
            shard_of = json.loads(index.read_bytes())["weight_map"]
            shards = {shard_of[key] for key in filter(wanted.fullmatch, shard_of)}
            return [_require_shard(source, shard, find_file) for shard in sorted(shards)]
    return []


def _require_shard(source: str, shard: str, find_file: FindFile) -> Path:
    path = find_file(shard)
    if path is None:
        raise CheckpointError(f"{source} lacks {shard}, which holds part of the layer.")
    return path
