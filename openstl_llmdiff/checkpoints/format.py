"""The checkpoint file: tensors and plain data only, written atomically and checked when read.

Format 2 is a dict with these keys:

- `format_version` and `version`: 2, and the release that wrote the file.
- `config`: The run's config. After fine-tuning, `load_from_sha256` is the hash of the starting file.
- `constants`: The settings that shape a forecast, with all defaults written out. A method gives them in
  `constants()`. For a user's own network, the numeric defaults are stored.
- `trained_on`: The data that the weights have seen, with their licence and credit.
- `partial_training`: Whether data files were absent in training, also in that of any starting weights.
- `scale` and `structure`: For a tiled model, its `Scale`, and the few numbers that no config can set.
- `llama`: The `source`, `layer` and `sha256` of each frozen block.
- `state_dict`: The weights, without the frozen block's, under the same names for eager, compiled and
  distributed models.
- `training`: In `last.pth` only, the update count, the current weights, and the state of the optimiser and
  the hooks.
"""

import glob
import zipfile
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from openstl_llmdiff.checkpoints.migration import from_format_1
from openstl_llmdiff.checkpoints.paths import cut_paths, llama_name, without_paths
from openstl_llmdiff.checkpoints.state import llama_records
from openstl_llmdiff.checkpoints.structure import present_structure, require_same_structure
from openstl_llmdiff.core.errors import CheckpointError
from openstl_llmdiff.core.files import replacing
from openstl_llmdiff.core.settings import Settings
from openstl_llmdiff.core.version import __version__
from openstl_llmdiff.methods.base import BaseMethod, Method
from openstl_llmdiff.methods.networks.llama_cache import remember_folder

FORMAT_VERSION = 2

_SECTIONS_OF_FORMAT = {
    1: ("config", "scale", "llama", "state_dict"),
    2: ("config", "constants", "trained_on", "llama", "state_dict"),
}


def write_checkpoint(
    path: Path,
    model: BaseMethod,
    config: Settings,
    weights: Mapping[str, Tensor],
    training: Settings | None = None,
    partial_training: bool = False,
    trained_on: Settings | None = None,
) -> None:
    """Write a checkpoint, which holds no path of this machine.

    Args:
        path: The file. An earlier one is replaced only once the new one is whole.
        model: Gives the constants and the LLaMA layers' hashes.
        config: The run's config, whose `model` section built `model`.
        weights: The model's present or best weights, named as by `weights_of`.
        training: What resuming needs besides.
        partial_training: Whether data files were absent in training.
        trained_on: The data that the weights have seen, with their licence and credit.

    Raises:
        CheckpointError: The weights are not finite, or the file cannot be written.
    """
    if not all(weight.isfinite().all() for weight in model.parameters() if weight.requires_grad):
        raise CheckpointError(
            f"The weights are not finite, so {path} is left as it was: "
            "resume with a lower optim_wrapper.optimizer.lr."
        )
    checkpoint = {
        "format_version": FORMAT_VERSION,
        "version": __version__,
        "config": without_paths(config),
        "constants": model.constants(),
        "trained_on": cut_paths(trained_on or {}),
        "partial_training": partial_training,
        "llama": _public_llama_records(model),
        "state_dict": {name: weight.cpu() for name, weight in weights.items()},
    }
    if isinstance(model, Method):
        checkpoint["scale"] = asdict(model.scale)
        checkpoint["structure"] = present_structure()
    if training is not None:
        checkpoint["training"] = dict(training)
    _save(checkpoint, path)


def _public_llama_records(model: BaseMethod) -> dict[str, dict[str, Any]]:
    """The frozen layers' records with folders cut to their names. This machine's cache keeps the rest."""
    records = {}
    for module, record in llama_records(model).items():
        if Path(record["source"]).expanduser().is_dir():
            remember_folder(record["sha256"], Path(record["source"]))
        records[module] = {**record, "source": llama_name(record["source"])}
    return records


def _save(checkpoint: Settings, path: Path) -> None:
    try:
        for left_by_a_kill in path.parent.glob(f".{glob.escape(path.name)}.*.part"):
            left_by_a_kill.unlink()
        with replacing(path) as draft, draft.open("wb") as file:
            torch.save(checkpoint, file)
    except (OSError, RuntimeError) as error:
        # PyTorch's writer hides a full disk behind a RuntimeError of its own.
        cause = error if isinstance(error, OSError) else error.__context__ or error
        raise CheckpointError(
            f"{path} could not be written ({cause}), and earlier checkpoints are intact: "
            "make room or check its access, and continue with --resume."
        ) from error


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Read a checkpoint of any released format as one of the present format.

    Raises:
        CheckpointError: The file is absent or damaged, is no checkpoint of ours, or has a later format.
    """
    return as_checkpoint(read_tensors(path), path)


def as_checkpoint(content: dict[str, Any], path: Path) -> dict[str, Any]:
    """`read_checkpoint` for what `read_tensors` has already read from `path`."""
    version = content.get("format_version")
    foreign = CheckpointError(f"{path} is not an openstl-llmdiff checkpoint, such as a run's model.pth.")
    if not isinstance(version, int) or version < 1:
        raise foreign
    if version > FORMAT_VERSION:
        raise CheckpointError(
            f"{path} has format {version}, and this release reads 1 to {FORMAT_VERSION}: upgrade it."
        )
    has_sections = all(isinstance(content.get(name), dict) for name in _SECTIONS_OF_FORMAT[version])
    if not has_sections or not isinstance(content["config"].get("model"), dict):
        raise foreign
    checkpoint = from_format_1(content) if version == 1 else content
    if "structure" in checkpoint:
        require_same_structure(checkpoint["structure"], path)
    return checkpoint


def read_tensors(path: Path) -> dict[str, Any]:
    """Read the dict in a PyTorch file. Nothing in the file is run.

    Raises:
        CheckpointError: The file is absent or damaged, or pickles objects.
    """
    if not path.is_file():
        fault = "is a folder" if path.is_dir() else "does not exist"
        raise CheckpointError(f"The checkpoint {path} {fault}.")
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
