"""The files that a user's files, folders and patterns name."""

import glob
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from openstl_llmdiff.core.errors import DataError
from openstl_llmdiff.radar.signature import is_forecast

Inputs = str | os.PathLike | Sequence[str | os.PathLike]
"""A file, Zarr store, folder or glob pattern, or several."""
_UNFINISHED = (".part", ".partial", ".filepart", ".tmp", ".temp", ".crdownload", "~")
"""How downloaders and editors end the name of a file that is still being written."""
_NUMBERS_AND_COMPRESSION = re.compile(r"\d+|\.(gz|bz2)$")


class Entry(NamedTuple):
    """A file or Zarr store.

    Attributes:
        path: As text, since making 20,000 `Path`s takes a noticeable time.
        is_named: The user named it, and not its folder or a pattern.
    """

    path: str
    is_named: bool

    @property
    def name(self) -> str:
        """Without the folders."""
        return self.path.rpartition(os.sep)[2]

    @property
    def family(self) -> str:
        """What the names of one feed's files have in common."""
        return _NUMBERS_AND_COMPRESSION.sub("", self.name)


def list_entries(inputs: Inputs) -> list[Entry]:
    """Each file once. Folders are searched at every depth, but for hidden and unfinished files.

    Raises:
        DataError: If one of `inputs` does not exist or is empty.
    """
    entries: dict[str, Entry] = {}
    for name in [inputs] if isinstance(inputs, str | os.PathLike) else inputs:
        path = Path(name).expanduser()
        exists = path.exists()
        matches = [path] if exists else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
        if not matches:
            raise DataError(f"{name} does not exist; name radar files, or a folder of them.")
        found = [file for match in matches for file in _files_in(str(match))]
        if not found:
            raise DataError(f"{name} holds no files; name radar files, or a folder of them.")
        entries |= {file: Entry(file, exists and file == str(path)) for file in found}
    if not entries:
        raise DataError("No input is named; name radar files, or a folder of them.")
    return list(entries.values())


def inputs_among(inputs: Inputs, outputs: Iterable[Path | None]) -> list[Path]:
    """Those files of `inputs` that writing one of `outputs` might harm, without our own forecasts."""
    names = {name for output in filter(None, outputs) for name in (output.name, *output.resolve().parts)}
    paths = (Path(entry.path) for entry in list_entries(inputs) if entry.name in names)
    return [path for path in paths if not is_forecast(path)]


def is_store(path: Path) -> bool:
    """Whether a folder is a Zarr store."""
    return any((path / name).exists() for name in ("zarr.json", ".zgroup"))


def _files_in(path: str, ancestors: frozenset[Path] = frozenset()) -> Iterator[str]:
    folder = Path(path)
    if not folder.is_dir() or is_store(folder):
        yield path
        return
    if (real := folder.resolve()) in ancestors:
        return  # a link back to a folder above
    with os.scandir(path) as listing:
        children = sorted(listing, key=lambda child: child.name)
    for child in children:
        if child.name.startswith(".") or child.name.endswith(_UNFINISHED):
            continue
        if child.is_dir():
            yield from _files_in(child.path, ancestors | {real})
        elif child.is_file():
            yield child.path
