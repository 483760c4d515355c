"""The dataset for SEVIR as OpenSTL exports it: ready-cut windows in two HDF5 files."""

from pathlib import Path

import h5py
import numpy as np
import torch
from torch.utils.data import Dataset

from openstl_llmdiff.core.checks import require_choice, require_count
from openstl_llmdiff.core.encoding import MISSING
from openstl_llmdiff.core.errors import DataError
from openstl_llmdiff.data.samples import SPLITS, Sample, fixed_subset, make_sample
from openstl_llmdiff.radar.frames import readable

VALIDATION_ONE_IN = 5
"""The export has no times. The standard validation months are about a fifth of its training file."""
STRETCHES = 10
"""The export lists random events before storm events, so validation takes the end of each of so many equal
stretches. More would part more windows of one event, which lie near each other."""


class OpenSTLExportDataset(Dataset[Sample]):
    """The `IN` and `OUT` arrays (N, H, W, T) of `root/vil_training.h5` and `root/vil_testing.h5`.

    A fifth of the training file is the validation split.

    The export has no times, and lists random events before storm events. So the file is cut into ten
    stretches, and the last fifth of each validates. That is not the standard split, and windows of one event
    may fall on both sides of a cut. This reader was checked on generated files only.

    Args:
        root: The folder with the two files.
        split: "train", "val" or "test".
        observed: How many of the last frames of `IN` a model is given.
        predicted: How many of the first frames of `OUT` it forecasts.
        augment: Flip and rotate at random, from torch's global generator.
        subset: Keep a fixed random choice of at most this many samples.
    """

    def __init__(
        self,
        root: str | Path,
        split: str,
        observed: int = 13,
        predicted: int = 12,
        augment: bool = False,
        subset: int | None = None,
    ) -> None:
        require_choice("split", split, SPLITS)
        require_count("observed", observed)
        require_count("predicted", predicted)
        self.observed, self.predicted, self.augment = observed, predicted, augment
        file_name = "vil_testing.h5" if split == "test" else "vil_training.h5"
        self.path = Path(root).expanduser().absolute() / file_name
        if not self.path.is_file():
            raise DataError(
                f"{self.path} does not exist; give the folder of OpenSTL's export as the data root."
            )
        with readable(self.path), h5py.File(self.path) as file:
            past, future = file["IN"].shape, file["OUT"].shape
        if len(past) != 4 or past[:3] != future[:-1] or past[-1] < observed or future[-1] < predicted:
            raise DataError(
                f"{self.path} has IN {past} and OUT {future}, but the model needs (N, H, W, T) with "
                f"{observed} and {predicted} frames; use a config made for these data."
            )
        rows = _rows_of(split, count=past[0])
        if not len(rows):
            raise DataError(f"{self.path} has {past[0]} samples, and none for {split}; export more.")
        self._rows = rows[fixed_subset(len(rows), subset)]

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Sample:
        row = self._rows[index]
        with readable(self.path), h5py.File(self.path) as file:
            observed = file["IN"][row][..., -self.observed :]
            target = file["OUT"][row][..., : self.predicted]
        codes = np.concatenate([observed, target], axis=-1)
        if codes.dtype != np.uint8 and not np.array_equal(codes, codes.round().clip(0, MISSING)):
            raise DataError(
                f"Sample {row} of {self.path} is not whole codes on 0..255; export the raw values, unscaled."
            )
        frames = torch.from_numpy(codes.astype(np.uint8)).permute(2, 0, 1)[:, None].contiguous()
        return make_sample(frames, self.observed, f"{self.path.stem}:{row}", self.augment)


def _rows_of(split: str, count: int) -> np.ndarray:
    """Which of a file's `count` rows belong to a split."""
    rows = np.arange(count)
    if split == "test":
        return rows
    stretches = max(1, min(STRETCHES, count // VALIDATION_ONE_IN))
    ends = [np.array_split(stretch, VALIDATION_ONE_IN)[-1] for stretch in np.array_split(rows, stretches)]
    validation = np.concatenate(ends)
    return validation if split == "val" else np.setdiff1d(rows, validation)
