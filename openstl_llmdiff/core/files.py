"""Writing that never leaves half a file, and never replaces somebody else's."""

import hashlib
import os
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from openstl_llmdiff.core.errors import ConfigError, DataError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a draft to write to. It takes the place of `path` only once it is complete and on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.part")
    try:
        yield draft
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def writing(path: Path) -> Iterator[Path]:
    """As `replacing`, but a full disk or a refused write is a `DataError` that names `path`."""
    try:
        with replacing(path) as draft:
            yield draft
    except OSError as error:
        raise DataError(
            f"{path} cannot be written ({error}); free some space, or choose another place."
        ) from error


def file_hash(path: Path) -> str:
    """The SHA-256 of a file's bytes, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def prepare_output(path: Path | None, suffix: str) -> None:
    """Refuse a wrong name, and make the folder, before the work whose result goes there.

    Args:
        path: The file to be written, or None if none is asked for.
        suffix: What its name must end in, such as ".nc".

    Raises:
        ConfigError: The name has another suffix, or is a folder's.
    """
    if path is None:
        return
    if path.suffix.lower() != suffix or path.is_dir():
        raise ConfigError(f"{path} must name a {suffix} file.")
    path.parent.mkdir(parents=True, exist_ok=True)


def refuse_inputs(outputs: Iterable[Path | None], inputs: Sequence[Path]) -> None:
    """Refuse to write over an input under any of its names, or into one that is a folder.

    Raises:
        ConfigError: One of `outputs` is one of `inputs`, or lies inside it.
    """
    for output in filter(None, outputs):
        output_and_folders = [path for path in (output, *output.resolve().parents) if path.exists()]
        for source in filter(Path.exists, inputs):
            if any(source.samefile(path) for path in output_and_folders):
                raise ConfigError(f"{output} is an input of this command; write the result somewhere else.")


def refuse_foreign(path: Path | None, is_ours: Callable[[Path], bool]) -> None:
    """Refuse to replace a file unless an earlier run wrote it. An empty one, as from mktemp, holds nothing.

    Args:
        path: The file to be written, or None if none is asked for.
        is_ours: Whether an existing file has the mark of this kind of output. It may fail on other files.

    Raises:
        ConfigError: The file exists and is somebody else's.
    """
    if path is None or not path.exists() or (path.is_file() and path.stat().st_size == 0):
        return
    with suppress(Exception):  # arbitrary bytes make readers fail in arbitrary ways
        if is_ours(path):
            return
    raise ConfigError(
        f"{path} exists and is not an earlier output of this kind, so it is not replaced; "
        "move it away, or write the result somewhere else."
    )


def claim_output(path: Path | None, suffix: str, is_ours: Callable[[Path], bool]) -> None:
    """`prepare_output` and `refuse_foreign`, for a file that is about to be written."""
    prepare_output(path, suffix)
    refuse_foreign(path, is_ours)
