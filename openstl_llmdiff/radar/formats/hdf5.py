"""Reading HDF5, for the formats that are built on it."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from openstl_llmdiff.radar.files import RadarFile
from openstl_llmdiff.radar.grid import MAX_PIXELS


class Attributes(Mapping[str, Any]):
    """The attributes of a group in an open file, as Python's text and numbers.

    Writers store them as bytes or as text, alone or in an array of one. Each is read when it is asked
    for, since reading all of them takes longer than reading a small image.
    """

    def __init__(self, parent: Any, name: str) -> None:
        self._attrs = parent[name].attrs if name in parent else {}
        self._names = list(self._attrs)
        self._values: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        if name not in self._values:
            if name not in self._names:
                raise KeyError(f"no attribute {name}")
            self._values[name] = _plain(self._attrs[name])
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def read_dataset(file: RadarFile, name: str) -> np.ndarray:
    """The whole of one dataset."""
    with file.hdf5() as root:
        dataset = root[name]
        if dataset.dtype.kind not in "fiu" or math.prod(dataset.chunks or ()) > MAX_PIXELS:
            raise ValueError("its pixels are not numbers, or come in chunks of an absurd size")
        return dataset[()]


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic) and value.size == 1:
        value = value.item()
    if isinstance(value, bytes):
        value = value.decode("latin-1")
    return value.strip("\0 ") if isinstance(value, str) else value
