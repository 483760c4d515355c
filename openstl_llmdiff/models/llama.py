"""One frozen LLaMA decoder layer as an encoder layer over radar tokens (Pang et al., 2024)."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

from openstl_llmdiff.core.errors import CheckpointError

RMS_EPSILON = 1e-6  # LLaMA's own
ATTENTION_NAME = "openstl_llmdiff_unmasked"  # in transformers' registry


@dataclass(frozen=True)
class LlamaLayer:
    """A decoder layer as read from a checkpoint.

    Attributes:
        source: The checkpoint's name on the hub, or its folder.
        index: The layer's number there, from 0.
        settings: The arguments of `LlamaConfig` that size the layer.
        weights: Its tensors by name, in bf16.
    """

    source: str
    index: int
    settings: Mapping[str, Any]
    weights: Mapping[str, Tensor] = field(repr=False)

    @cached_property
    def sha256(self) -> str:
        """Identifies the layer wherever it is stored, and however it is sharded."""
        digest = hashlib.sha256(json.dumps(self.settings, sort_keys=True).encode())
        for name in sorted(self.weights):
            digest.update(name.encode())
            digest.update(self.weights[name].contiguous().view(torch.uint8).numpy().data)
        return digest.hexdigest()

    def shuffled(self) -> Self:
        """A control with random weights: each tensor keeps its values and loses their order."""
        # Unlike torch's generators, RandomState gives the same order on every machine and in every version.
        random = np.random.RandomState(0)
        weights = {
            name: weight.flatten()[random.permutation(weight.numel())].view_as(weight)
            for name, weight in sorted(self.weights.items())
        }
        return replace(self, weights=weights)


class FrozenLlama(nn.Module):
    """A LLaMA decoder layer with no causal mask and no rotary embedding.

    The weights stay in bf16, get no gradient, and are no part of a state dict.

    Under fp32 they are widened, since a CPU without bf16 instructions is several times slower in bf16.
    """

    def __init__(self, layer: LlamaLayer) -> None:
        from transformers import AttentionInterface, LlamaConfig
        from transformers.models.llama.modeling_llama import LlamaDecoderLayer

        super().__init__()
        self.record = {"source": layer.source, "layer": layer.index, "sha256": layer.sha256}
        AttentionInterface.register(ATTENTION_NAME, _unmasked_attention)
        config = LlamaConfig(**layer.settings, attn_implementation=ATTENTION_NAME)
        self.width = config.hidden_size
        with torch.device("meta"):  # so that no weight can be left random
            self.layer = LlamaDecoderLayer(config, layer_idx=0)
        for name, wanted in self.layer.state_dict().items():
            if name not in layer.weights or layer.weights[name].shape != wanted.shape:
                raise CheckpointError(
                    f"Layer {layer.index} of {layer.source} has no {name} of shape {tuple(wanted.shape)}, "
                    "which its config.json calls for."
                )
        self.layer.requires_grad_(False).load_state_dict(layer.weights, assign=True)
        self.register_state_dict_post_hook(_hide_weights)
        self.register_load_state_dict_pre_hook(_keep_weights)

    def forward(self, tokens: Tensor) -> Tensor:
        """(B, N, width) -> (B, N, width)."""
        # The arithmetic follows the tokens: bf16 under autocast, and otherwise the same weights widened,
        # since a CPU without bf16 instructions multiplies them several times slower than float32.
        weights = {name: weight.to(tokens.dtype) for name, weight in self.layer.named_parameters()}
        unrotated = tokens.new_ones(1, 1, 1), tokens.new_zeros(1, 1, 1)  # cosine and sine of angle 0
        return functional_call(self.layer, weights, (tokens,), {"position_embeddings": unrotated})


def _unmasked_attention(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, *_: object, scaling: float, **__: object
) -> tuple[Tensor, None]:
    """Queries (B, heads, N, D), and keys and values with as many or fewer heads -> (B, N, heads, D).

    Heads that share their keys become one longer sequence of queries. Given fewer key heads than query
    heads, CUDA has no fused kernel in float32, and would store all N x N weights.
    """
    grouped = q.reshape(len(q), k.shape[1], -1, q.shape[-1])
    attended = F.scaled_dot_product_attention(grouped, k, v, scale=scaling)
    return attended.reshape(q.shape).transpose(1, 2), None


def _hide_weights(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    for name, _weight in module.named_parameters():
        del state[prefix + name]


def _keep_weights(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    state.update({prefix + name: weight for name, weight in module.named_parameters()})


class LlamaBlock(nn.Module):
    """Linear, frozen layer, linear (the paper's equation 7) over all tokens of (B, T, H, W, C) at once."""

    def __init__(self, width: int, layer: LlamaLayer) -> None:
        super().__init__()
        self.frozen = FrozenLlama(layer)
        self.before = nn.Linear(width, self.frozen.width)
        self.after = nn.Linear(self.frozen.width, width)

    def forward(self, tokens: Tensor) -> Tensor:
        """(B, T, H, W, C) -> the same shape."""
        hidden = self.frozen(self.before(tokens.flatten(1, 3)))
        # A decoder layer's output can be a hundred times its input.
        hidden = F.rms_norm(hidden, hidden.shape[-1:], eps=RMS_EPSILON)
        return self.after(hidden).view_as(tokens)
