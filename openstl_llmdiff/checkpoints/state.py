"""A model's weights under the names that checkpoints give them, and loading them strictly."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from openstl_llmdiff.checkpoints.model_settings import require_same_constants
from openstl_llmdiff.core.errors import CheckpointError
from openstl_llmdiff.core.settings import Settings
from openstl_llmdiff.methods.base import BaseMethod
from openstl_llmdiff.models import FrozenLlama

SHOWN_HASH = 12  # Hexadecimal digits, which tell any two layers apart.


def _stored_name(name: str) -> str:
    """Without the level that `torch.compile` puts above each module that it wraps."""
    return ".".join(level for level in name.split(".") if level != "_orig_mod")


def weights_of(model: nn.Module) -> dict[str, Tensor]:
    """The state dict, under the same names whether or not any part of the model is compiled."""
    return {_stored_name(name): weight for name, weight in model.state_dict().items()}


def set_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """The reverse of `weights_of`."""
    model.load_state_dict({name: weights[_stored_name(name)] for name in model.state_dict()})


def llama_records(model: nn.Module) -> dict[str, dict[str, Any]]:
    """The `source`, `layer` and `sha256` of each frozen LLaMA layer, by its module's name."""
    return {
        _stored_name(name): module.record
        for name, module in model.named_modules()
        if isinstance(module, FrozenLlama)
    }


def load_weights(model: BaseMethod, checkpoint: Settings, path: Path) -> None:
    """Give a model the weights of the checkpoint that was read from `path`.

    Raises:
        CheckpointError: They were trained with other constants or another LLaMA layer, or `load_strictly`
            refuses them.
    """
    require_same_constants(model, checkpoint, path)
    for name, ours in llama_records(model).items():
        theirs = checkpoint["llama"].get(name, ours)
        if theirs["sha256"] != ours["sha256"]:
            raise CheckpointError(
                f"{path} was trained with layer {theirs['layer']} of {theirs['source']} "
                f"(sha256 {theirs['sha256'][:SHOWN_HASH]}), but layer {ours['layer']} of {ours['source']} "
                f"has other weights ({ours['sha256'][:SHOWN_HASH]})."
            )
    load_strictly(model, checkpoint["state_dict"], path)


def load_strictly(model: nn.Module, weights: Mapping[str, Any], path: Path) -> None:
    """Give a module the `weights` that were read from `path`.

    Raises:
        CheckpointError: A weight is absent, unknown, of another shape, or not finite.
    """
    wanted = weights_of(model)
    buffers = {_stored_name(name) for name, _ in model.named_buffers(remove_duplicate=False)}
    for name in {**wanted, **weights}:
        ours = _describe(wanted.get(name))
        theirs = _describe(weights.get(name))
        if ours != theirs or name not in wanted:
            raise CheckpointError(f"{path} holds another model: its {name} is {theirs}, and ours is {ours}.")
        if isinstance(weights[name], Tensor) and not _is_usable(weights[name], name in buffers):
            raise CheckpointError(
                f"{path} holds weights that are not finite ({name}), so it can make no forecast: "
                "use an earlier checkpoint, or train again."
            )
    set_weights(model, weights)


def _is_usable(weight: Tensor, is_buffer: bool) -> bool:
    # A buffer may be a mask, which holds minus infinity on purpose. An infinite variance silences a layer.
    if is_buffer and weight.is_floating_point():
        weight = weight[~weight.isneginf()]
    return bool(weight.isfinite().all())


def _describe(weight: object) -> str:
    return f"of shape {tuple(weight.shape)}" if isinstance(weight, Tensor) else "absent"
