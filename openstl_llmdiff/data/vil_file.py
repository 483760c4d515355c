"""One of SEVIR's HDF5 files: where it is, and its events, checked against the catalog."""

import os
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from openstl_llmdiff.core.errors import DataError


def find_file(root: Path, name: str) -> Path | None:
    """The catalog's `vil/<year>/<file>` under `root/data`, under `root`, or with the year in `root`."""
    candidates = (root / "data" / name, root / name, root / name.removeprefix("vil/"))
    return next((path for path in candidates if path.is_file()), None)


class VILFile:
    """The `vil` array of a file: uint8 (N, H, W, T). Each process that reads opens the file for itself."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self._opened: tuple[int, h5py.Dataset] | None = None
        shape = self._array().shape
        self.events: int = shape[0]
        self.event_shape: tuple[int, int, int] = shape[1:]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_opened": None}

    def read(self, index: int, data_max: float) -> np.ndarray:
        """A whole (H, W, T) event: with time last, that is quicker than any part of its frames."""
        if index >= self.events:
            raise self._damaged(f"it holds {self.events} events, but the catalog lists one at index {index}")
        try:
            event = self._array()[index]
        except OSError as error:
            raise self._damaged(f"event {index} cannot be read: {error}") from error
        # An interrupted download leaves zeros, which HDF5 reads as dry weather.
        if not event[-1].any() and event.max() < data_max:
            raise self._damaged(
                f"event {index} ends in zeros and lacks the catalog's data_max of {data_max:g}"
            )
        return event

    def close(self) -> None:
        """Let go of the file until the next read."""
        self._opened = None

    def _array(self) -> h5py.Dataset:
        if self._opened is None or self._opened[0] != os.getpid():
            self.close()
            self._opened = os.getpid(), self._open()
        return self._opened[1]

    def _open(self) -> h5py.Dataset:
        try:
            # Each read takes whole chunks, so a chunk cache would only add a copy.
            array = h5py.File(self.path, "r", rdcc_nbytes=0)["vil"]
        except (PermissionError, BlockingIOError) as error:
            raise DataError(
                f"{self.path} cannot be opened ({error.strerror}); "
                "check its access, and that nothing is writing to it."
            ) from error
        except (OSError, KeyError, RuntimeError) as error:
            raise self._damaged(f"its vil array cannot be opened: {error}") from error
        if not isinstance(array, h5py.Dataset) or array.ndim != 4 or array.dtype != np.uint8:
            raise DataError(
                f"{self.path} holds {array!r}, but a SEVIR file has uint8 codes of shape "
                "(events, height, width, frames); store them so."
            )
        return array

    def _damaged(self, cause: str) -> DataError:
        return DataError(f"{self.path} is incomplete or damaged ({cause}); delete it and download it again.")
