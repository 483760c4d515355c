"""The checkpoint format: tensors and plain data only, written atomically and loaded strictly."""

import glob
import zipfile
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from openstl_llmdiff.core.errors import CheckpointError
from openstl_llmdiff.core.files import replacing
from openstl_llmdiff.core.settings import Settings, first_difference
from openstl_llmdiff.methods import Method
from openstl_llmdiff.models import FrozenLlama

FORMAT_VERSION = 1

_RUN_TIME_KEYS = (
    "attention",
    "precision",
    "sampling",
    "validation",
    "draws",
    "objective",
    "dropout",
    "source",
)
"""Model settings that do not change what trained weights mean. A LLaMA layer is known by its hash."""

_FIELDS = ("config", "scale", "llama", "state_dict")


def _stored_name(name: str) -> str:
    """Without the level that `torch.compile` puts above each module that it wraps."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def weights_of(model: nn.Module) -> dict[str, Tensor]:
    """The state dict, under the same names whether or not any part of the model is compiled."""
    return {_stored_name(name): weight for name, weight in model.state_dict().items()}


def set_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """The reverse of `weights_of`."""
    model.load_state_dict({name: weights[_stored_name(name)] for name in model.state_dict()})


def _llama_records(model: nn.Module) -> dict[str, dict[str, Any]]:
    return {_stored_name(name): x.record for name, x in model.named_modules() if isinstance(x, FrozenLlama)}


def write_checkpoint(
    path: Path,
    model: Method,
    config: Settings,
    weights: Mapping[str, Tensor],
    training: Settings | None = None,
    partial_training: bool = False,
) -> None:
    """Store `weights` of `model`. `training` is what resuming needs besides."""
    if not all(weight.isfinite().all() for weight in model.parameters() if weight.requires_grad):
        raise CheckpointError(
            f"The weights are not finite, so {path} is left as it was: "
            "resume with a lower optim_wrapper.optimizer.lr."
        )
    checkpoint = {
        "format_version": FORMAT_VERSION,
        "config": dict(config),
        "scale": asdict(model.scale),
        "llama": _llama_records(model),
        "partial_training": partial_training,
        "state_dict": {name: weight.cpu() for name, weight in weights.items()},
    }
    if training is not None:
        checkpoint["training"] = dict(training)
    try:
        for left_by_a_kill in path.parent.glob(f".{glob.escape(path.name)}.*.part"):
            left_by_a_kill.unlink()
        with replacing(path) as draft, draft.open("wb") as file:
            torch.save(checkpoint, file)
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__ or error
        raise CheckpointError(
            f"{path} could not be written ({cause}), and earlier checkpoints are intact: "
            "make room or check its access, and continue with --resume."
        ) from error


def read_tensors(path: Path) -> dict[str, Any]:
    """The dict in a PyTorch file. Nothing in the file is run."""
    if not path.is_file():
        raise CheckpointError(
            f"The checkpoint {path} {'is a folder' if path.is_dir() else 'does not exist'}."
        )
    unreadable = CheckpointError(f"{path} is damaged, or is not a PyTorch file of tensors and plain data.")
    with path.open("rb") as file:
        try:
            content = torch.load(file, map_location="cpu", weights_only=True)
            _verify_checksums(path)
        except Exception as error:  # arbitrary bytes make the unpickler fail in arbitrary ways
            raise unreadable from error
    if not isinstance(content, dict):
        raise unreadable
    return content


def _verify_checksums(path: Path) -> None:
    """PyTorch writes them but does not read them, so a zeroed or flipped stretch would load as weights."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            for entry in archive.infolist():
                if entry.CRC:  # 0 if the writer was told not to compute it
                    archive.read(entry)


def read_checkpoint(path: Path) -> dict[str, Any]:
    return as_checkpoint(read_tensors(path), path)


def as_checkpoint(content: dict[str, Any], path: Path) -> dict[str, Any]:
    version = content.get("format_version")
    if version not in (None, FORMAT_VERSION):
        raise CheckpointError(
            f"{path} has format {version}, and this release reads {FORMAT_VERSION}: upgrade the package."
        )
    complete = all(isinstance(content.get(field), dict) for field in _FIELDS)
    if version is None or not complete or not isinstance(content["config"].get("model"), dict):
        raise CheckpointError(f"{path} is not an openstl-llmdiff checkpoint, such as a run's model.pth.")
    return content


def trained_on_part(checkpoint: Settings) -> bool:
    """Whether data files were absent in training. A file without that record counts if they could be."""
    dataset = (checkpoint["config"].get("train_dataloader") or {}).get("dataset") or {}
    return bool(checkpoint.get("partial_training", dataset.get("allow_partial")))


def require_same_model(settings: Settings, stored: Settings, path: Path, any_scale: bool = False) -> None:
    """Equal tensor shapes are not enough: an epsilon model's weights would fit a v model."""
    if any_scale:
        stored = {**stored, "scale": settings.get("scale")}
    if difference := first_difference(settings, stored, _RUN_TIME_KEYS, "model"):
        raise CheckpointError(f"{path} holds another model: {difference}.")


def load_weights(model: nn.Module, checkpoint: Settings, path: Path) -> None:
    for name, ours in _llama_records(model).items():
        theirs = checkpoint["llama"].get(name, ours)
        if theirs["sha256"] != ours["sha256"]:
            raise CheckpointError(
                f"{path} was trained with layer {theirs['layer']} of {theirs['source']} "
                f"(sha256 {theirs['sha256'][:12]}), but layer {ours['layer']} of {ours['source']} "
                f"has other weights ({ours['sha256'][:12]})."
            )
    load_strictly(model, checkpoint["state_dict"], path)


def load_strictly(model: nn.Module, weights: Mapping[str, Any], path: Path) -> None:
    wanted = weights_of(model)
    for name in {**wanted, **weights}:
        ours, theirs = (_describe(state.get(name)) for state in (wanted, weights))
        if ours != theirs or name not in wanted:
            raise CheckpointError(f"{path} holds another model: its {name} is {theirs}, and ours is {ours}.")
    set_weights(model, weights)


def _describe(weight: object) -> str:
    return f"of shape {tuple(weight.shape)}" if isinstance(weight, Tensor) else "absent"
