"""This machine's cache of LLaMA layers: copies of the hub's, and where it has seen those of folders."""

import json
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from mmengine.logging import print_log
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from openstl_llmdiff.core.errors import CheckpointError
from openstl_llmdiff.core.files import replacing
from openstl_llmdiff.models import LlamaLayer


def cache_folder() -> Path:
    """`LLMDIFF_CACHE`, or else `~/.cache/openstl_llmdiff`."""
    return Path(os.environ.get("LLMDIFF_CACHE") or Path.home() / ".cache" / "openstl_llmdiff")


def cached_layer(source: str, index: int, fetch: Callable[[], LlamaLayer]) -> LlamaLayer:
    """Layer `index` of the hub's model `source`, from the cache, which `fetch` fills the first time.

    Raises:
        CheckpointError: The cache cannot be written, or its copy is damaged.
    """
    path = cache_folder() / f"{source.replace('/', '--')}--layer{index}.safetensors"
    if not path.exists():
        try:
            _fill(path, fetch)
        except OSError as error:
            raise CheckpointError(
                f"The LLaMA layer cannot be cached in {path.parent} ({error.strerror}): "
                "make room, or set LLMDIFF_CACHE to another folder."
            ) from error
    return _read(path, source, index)


def _fill(path: Path, fetch: Callable[[], LlamaLayer]) -> None:
    """One process fetches, and the others wait. NCCL would give up on a barrier after ten minutes."""
    from filelock import FileLock

    path.parent.mkdir(parents=True, exist_ok=True)
    lock = path.with_suffix(".lock")
    with FileLock(lock):
        if not path.exists():
            _write(path, fetch())
    with suppress(OSError):  # with the layer there, the lock guards nothing
        lock.unlink()


def _write(path: Path, layer: LlamaLayer) -> None:
    record = {"settings": json.dumps(layer.settings), "sha256": layer.sha256}
    # safetensors' own writer makes a file that only its owner can read, and hides the system's error.
    with replacing(path) as draft:
        draft.write_bytes(save(dict(layer.weights), record))


def _read(path: Path, source: str, index: int) -> LlamaLayer:
    damaged = CheckpointError(f"The cached LLaMA layer {path} is damaged: delete it to fetch it again.")
    try:
        with safe_open(path, "pt") as file:
            weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118, not a dict
            record = file.metadata()
    except SafetensorError as error:
        raise damaged from error
    layer = LlamaLayer(source, index, json.loads(record["settings"]), weights)
    if layer.sha256 != record["sha256"]:
        raise damaged
    return layer


def _folder_list(sha256: str) -> Path:
    return cache_folder() / f"{Path(sha256).name}.folders"


def remembered_folders(sha256: str) -> list[Path]:
    """The folders from which this machine has trained with the layer of this hash, latest first."""
    try:
        lines = _folder_list(sha256).read_bytes().splitlines()
    except OSError:
        return []
    return [Path(os.fsdecode(line)) for line in reversed(lines)]


def remember_folder(sha256: str, folder: Path) -> None:
    """Note where the layer of this hash is, since a checkpoint knows its folder only by name."""
    folder = folder.expanduser().resolve()
    if folder in remembered_folders(sha256):
        return
    try:
        cache_folder().mkdir(parents=True, exist_ok=True)
        with _folder_list(sha256).open("ab") as file:  # appended, as other jobs may be writing too
            file.write(os.fsencode(folder) + b"\n")
    except OSError as error:
        message = (
            f"The cache cannot be written ({error}), so this model will open only with --llama {folder}."
        )
        print_log(message, "current", logging.WARNING)
