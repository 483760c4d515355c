"""Shipped configs as methods with random weights, whose time is that of trained ones. Nothing is fetched."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

import torch
from safetensors.torch import save_file

from openstl_llmdiff.checkpoints.loading import build_method
from openstl_llmdiff.core.settings import llama_sections
from openstl_llmdiff.engine.config import read_config, shipped_configs
from openstl_llmdiff.methods import Method

_SIZES = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
LLAMA_SIZES = {"huggyllama/llama-7b": (4096, 11008, 32, 32), "HuggingFaceTB/SmolLM2-135M": (576, 1536, 9, 3)}


def untrained(config: str, device: torch.device, **changes: Any) -> Method:
    """`changes` are keys of the model section, with `__` for a dot."""
    overrides = {f"model.{key.replace('__', '.')}": value for key, value in changes.items()}
    settings = read_config(shipped_configs() / config, overrides)["model"]
    torch.manual_seed(0)
    with TemporaryDirectory() as folder:
        for llama in llama_sections(settings):
            _write_llama(Path(folder), dict(zip(_SIZES, LLAMA_SIZES[llama["source"]], strict=True)))
            llama.update(source=folder, layer=0)
        return cast(Method, build_method(settings)).to(device).eval()


def _write_llama(folder: Path, sizes: dict[str, int]) -> None:
    from transformers import LlamaConfig
    from transformers.models.llama.modeling_llama import LlamaDecoderLayer

    weights = LlamaDecoderLayer(LlamaConfig(**sizes), layer_idx=0).bfloat16().state_dict(prefix="layers.0.")
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "num_hidden_layers": 1, **sizes}))
