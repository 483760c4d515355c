"""Saves the members that a test scores, in the layout that `SavedForecasts` replays."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import h5py
import numpy as np
from mmengine.dist import all_gather_object, barrier, is_main_process
from mmengine.hooks import Hook
from mmengine.runner import Runner
from torch import Tensor

from openstl_llmdiff.core.encoding import CODES
from openstl_llmdiff.core.files import claim_output, writing
from openstl_llmdiff.core.scale import to_codes
from openstl_llmdiff.radar.signature import SIGNATURE


class SaveForecastsHook(Hook):
    """Appends each test sample's members to an open HDF5 file."""

    def __init__(self, file: h5py.File) -> None:
        self._file = file
        self._saved_ids: set[str] = set()
        file.attrs["source"] = SIGNATURE

    def after_test_iter(
        self, runner: Runner, data_batch: dict[str, Any], outputs: Sequence[dict[str, Tensor]], **_: Any
    ) -> None:
        """Save the samples of a batch. A single channel gets no axis."""
        for sample_id, fields in zip(data_batch["id"], outputs, strict=True):
            codes = to_codes(fields["forecast"]).squeeze(2)
            self.append(str(sample_id), codes.cpu().numpy())

    def append(self, sample_id: str, members: np.ndarray) -> None:
        """Save one sample's codes, unless a distributed sampler has repeated it."""
        if sample_id in self._saved_ids:
            return
        if not self._saved_ids:
            self._create_arrays(members.shape)
        self._saved_ids.add(sample_id)
        for name, value in {"ids": sample_id, "forecast": members}.items():
            self._file[name].resize(len(self._saved_ids), axis=0)
            self._file[name][-1] = value

    def _create_arrays(self, shape: tuple[int, ...]) -> None:
        self._file.create_dataset("ids", (0,), h5py.string_dtype(), maxshape=(None,))
        forecast = self._file.create_dataset(
            "forecast",
            (0, *shape),
            np.float32,
            maxshape=(None, *shape),
            chunks=(1, 1, *shape[1:]),
            shuffle=True,
            compression="gzip",
            compression_opts=1,
        )
        forecast.attrs["units"] = CODES


@contextmanager
def saving_forecasts(path: Path) -> Iterator[SaveForecastsHook]:
    """Yield a hook for this process's test. If that ends well, `path` gets the samples of all processes.

    Raises:
        InputError: `path` is no .h5 file, is somebody else's, or cannot be written.
    """
    claim_output(path, ".h5", _is_ours)
    # Beside the result, where the first process can read it and where there is room.
    with TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as folder:
        own_share = Path(folder) / path.name
        with h5py.File(own_share, "w") as file:
            hook = SaveForecastsHook(file)
            yield hook
            if not is_main_process():
                file.close()
            other_shares = all_gather_object(own_share)[1:]
            if is_main_process():
                for share in other_shares:
                    _copy_samples(share, hook)
        if is_main_process():
            with writing(path) as draft:
                own_share.replace(draft)
        barrier()


def _copy_samples(path: Path, hook: SaveForecastsHook) -> None:
    with h5py.File(path) as file:
        # A process may have had no sample.
        for row, sample_id in enumerate(file.get("ids", ())):
            hook.append(sample_id.decode(), file["forecast"][row])


def _is_ours(path: Path) -> bool:
    with h5py.File(path) as file:
        return file.attrs["source"] == SIGNATURE and "ids" in file
