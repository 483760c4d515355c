"""A file as readers see it: its first bytes, and its content whether it is compressed or not."""

import bz2
import gzip
import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Any, Self

from openstl_llmdiff.core.errors import DataError

HEAD_BYTES = 4096
"""Holds every format's mark, and the whole header of PGM and RADOLAN."""
MAX_UNPACKED_BYTES = 2**29
"""512 MB. A compressed file is unpacked in memory."""
HDF5_MARK = b"\x89HDF\r\n\x1a\n"
_BLOCK_BYTES = 2**22
_COMPRESSIONS = {b"\x1f\x8b\x08": "gzip", b"BZh": "bzip2"}


class NotObservedError(DataError):
    """The file is sound, but holds a forecast. It is passed over in a folder."""


@dataclass(frozen=True)
class RadarFile:
    """Where a file is, and how to get at its content. It stays valid if the working directory changes.

    Attributes:
        name: The path as the user gave it, for messages.
        path: The absolute path.
        compression: "gzip", "bzip2" or None.
    """

    name: str
    path: Path
    compression: str | None

    @classmethod
    def at(cls, path: Path) -> Self:
        """The file, or the Zarr store, at `path`."""
        compression = None
        if not path.is_dir():
            with path.open("rb") as stream:
                compression = _COMPRESSIONS.get(stream.read(3))
        return cls(str(path), path.absolute(), compression)

    def __str__(self) -> str:
        return self.name

    def stream(self) -> IO[bytes]:
        """The content, open for reading."""
        opener: Any = {"gzip": gzip.open, "bzip2": bz2.open, None: open}[self.compression]
        return opener(self.path, "rb")

    def head(self) -> bytes:
        """The first `HEAD_BYTES` of the content. A folder has none."""
        if self.path.is_dir():
            return b""
        with self.stream() as stream:
            return stream.read(HEAD_BYTES)

    def content(self, limit: int = MAX_UNPACKED_BYTES) -> bytes:
        """All of the content, so that a compressed file's checksum is tested.

        Raises:
            DataError: If there are more than `limit` bytes.
        """
        blocks, size = [], 0
        declared = self._declared_size()
        with self.stream() as stream:
            # In a file that is cut short the declared size is arbitrary, so a first block must confirm it.
            while block := stream.read(_BLOCK_BYTES):
                blocks.append(block)
                size += len(block)
                if size > limit or (declared > limit and size >= 4 * _BLOCK_BYTES):
                    raise DataError(
                        f"{self} holds or declares more than the {limit:,} bytes that it may have; "
                        "replace it, or unpack it if it is a sound archive of many frames."
                    )
        return b"".join(blocks)

    @cached_property
    def hdf5_names(self) -> frozenset[str]:
        """The groups and datasets at the top of an HDF5 file. Any other file has none."""
        if not self.head().startswith(HDF5_MARK):
            return frozenset()
        with self.hdf5() as root:
            return frozenset(root)

    @contextmanager
    def hdf5(self) -> Iterator[Any]:
        """The content as an open `h5py.File`."""
        import h5py

        source = io.BytesIO(self.content()) if self.compression else self.path
        with h5py.File(source, "r") as file:
            yield file

    def _declared_size(self) -> int:
        """What the end of a gzip file says its content has, or 0."""
        if self.compression != "gzip":
            return 0
        with self.path.open("rb") as stream:
            stream.seek(-4, io.SEEK_END)
            return int.from_bytes(stream.read(4), "little")
