"""Reads one decoder layer of a LLaMA checkpoint from a folder or from the Hugging Face hub."""

import json
import os
import pickle
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from openstl_llmdiff.core.checks import require_count
from openstl_llmdiff.core.errors import CheckpointError
from openstl_llmdiff.core.files import replacing
from openstl_llmdiff.models import LlamaLayer

Fetch = Callable[[str], Path | None]
"""A file's name in the checkpoint -> its local path, or None if there is no such file."""


def read_llama_layer(source: str, layer: int) -> LlamaLayer:
    """Layer `layer`, counted from 0, of a folder or a hub name. A hub's layer is cached as one small file."""
    require_count("llama.layer", layer, least=0)
    folder = Path(source).expanduser()
    if folder.is_dir():
        return _extract(source, layer, lambda name: folder / name if (folder / name).is_file() else None)
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source):
        raise CheckpointError(
            f"The LLaMA source '{source}' is neither a folder nor a hub name (owner/model)."
        )

    cache = Path(os.environ.get("LLMDIFF_CACHE") or Path.home() / ".cache" / "openstl_llmdiff")
    cached = cache / f"{source.replace('/', '--')}--layer{layer}.safetensors"
    if not cached.exists():
        _fill_cache(cached, source, layer)
    return _read_cached(cached, source, layer)


def _fill_cache(path: Path, source: str, layer: int) -> None:
    """One process fetches, and the others wait. NCCL would give up on a barrier after ten minutes."""
    from filelock import FileLock

    path.parent.mkdir(parents=True, exist_ok=True)
    lock = path.with_suffix(".lock")
    with FileLock(lock):
        if not path.exists():
            found = _extract(source, layer, lambda name: _download(source, name))
            record = {"settings": json.dumps(found.settings), "sha256": found.sha256}
            with replacing(path) as draft:
                save_file(dict(found.weights), draft, record)
    with suppress(OSError):  # with the layer there, the lock guards nothing
        lock.unlink()


def _read_cached(path: Path, source: str, layer: int) -> LlamaLayer:
    damaged = CheckpointError(f"The cached LLaMA layer {path} is damaged: delete it to fetch it again.")
    try:
        with safe_open(path, "pt") as file:
            weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118, not a dict
            record = file.metadata()
    except SafetensorError as error:
        raise damaged from error
    found = LlamaLayer(source, layer, json.loads(record["settings"]), weights)
    if found.sha256 != record["sha256"]:
        raise damaged
    return found


def _download(source: str, name: str) -> Path | None:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError

    try:
        return Path(hf_hub_download(source, name))
    except RemoteEntryNotFoundError:
        return None
    except (OSError, ValueError) as error:
        if isinstance(error, LocalEntryNotFoundError) and name == "model.safetensors":
            return None  # offline, the hub cannot say that a model is sharded; its shards may be cached
        raise CheckpointError(
            f"The LLaMA source '{source}' is no folder here, and the hub did not serve its {name} "
            f"({type(error).__name__}): check the name, the network and your access to the model."
        ) from error


def _extract(source: str, layer: int, fetch: Fetch) -> LlamaLayer:
    config_file = fetch("config.json")
    if config_file is None:
        raise CheckpointError(f"{source} has no config.json, so it is not a Hugging Face checkpoint.")
    try:
        config = json.loads(config_file.read_bytes())
        if config.get("model_type") != "llama":
            raise CheckpointError(f"{source} is a '{config.get('model_type')}' model, not a LLaMA.")
        if config.get("quantization_config"):
            raise CheckpointError(f"{source} is quantised: name a checkpoint with floating-point weights.")
        if layer >= (count := config["num_hidden_layers"]):
            raise CheckpointError(f"{source} has layers 0 to {count - 1}, so it has no layer {layer}.")
        return LlamaLayer(source, layer, _layer_settings(config), _read_weights(source, layer, fetch))
    except (json.JSONDecodeError, KeyError, RuntimeError, SafetensorError, pickle.UnpicklingError) as error:
        raise CheckpointError(f"The files of {source} are damaged ({type(error).__name__}).") from error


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
    return {name: default if config.get(name) is None else config[name] for name, default in defaults.items()}


def _read_weights(source: str, layer: int, fetch: Fetch) -> dict[str, Tensor]:
    # Old checkpoints also store the rotary frequencies, which the block does not use.
    wanted = re.compile(rf"(?:model\.)?layers\.{layer}\.(.*\.(?:weight|bias))")
    weights: dict[str, Tensor] = {}
    for path in _weight_files(source, wanted, fetch):
        # Both formats are mapped into memory, so the other layers are never read.
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                weights |= {m[1]: file.get_tensor(m[0]) for m in map(wanted.fullmatch, file.keys()) if m}
        else:
            state = torch.load(path, map_location="cpu", mmap=True, weights_only=True)
            weights |= {m[1]: state[m[0]] for m in map(wanted.fullmatch, state) if m}
    if not weights:
        raise CheckpointError(f"{source} has no weights for layer {layer} in safetensors or PyTorch files.")
    return {name: weight.to(torch.bfloat16, copy=True) for name, weight in weights.items()}


def _weight_files(source: str, wanted: re.Pattern[str], fetch: Fetch) -> list[Path]:
    """The one file of weights, or the shards that hold the wanted tensors."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        if whole := fetch(name):
            return [whole]
        if index := fetch(f"{name}.index.json"):
            shard_of = json.loads(index.read_bytes())["weight_map"]
            shards = {
                shard: fetch(shard) for shard in {shard_of[key] for key in filter(wanted.match, shard_of)}
            }
            if absent := sorted(shard for shard, path in shards.items() if path is None):
                raise CheckpointError(f"{source} lacks {absent[0]}, which holds part of the layer.")
            return [path for path in shards.values() if path]
    return []
