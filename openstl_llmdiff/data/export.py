"""The dataset for SEVIR as OpenSTL exports it: ready-cut windows in two HDF5 files."""

from pathlib import Path

import h5py
import numpy as np
import torch
from torch.utils.data import Dataset

from openstl_llmdiff.core.checks import require_choice, require_count
from openstl_llmdiff.core.encoding import MISSING
from openstl_llmdiff.core.errors import DataError
from openstl_llmdiff.data.sevir import Sample
from openstl_llmdiff.data.split import SPLITS, fixed_subset
from openstl_llmdiff.data.windows import random_symmetry
from openstl_llmdiff.radar.frames import readable

VAL_SHARE = 0.2
"""The export has no times. The standard validation months are about this share of its training file."""


class OpenSTLExportDataset(Dataset[Sample]):
    """The `IN` and `OUT` arrays (N, H, W, T) of `root/vil_training.h5` and `root/vil_testing.h5`.

    The last fifth of the training file is the validation split. A sample is the last `observed` frames of
    `IN` and the first `predicted` of `OUT`. `augment` and `subset` are as in `SEVIRDataset`.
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
        self.path = (
            Path(root).expanduser().absolute() / f"vil_{'testing' if split == 'test' else 'training'}.h5"
        )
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
        cut = past[0] - round(past[0] * VAL_SHARE)
        rows = {"train": range(cut), "val": range(cut, past[0]), "test": range(past[0])}[split]
        if not rows:
            raise DataError(f"{self.path} has {past[0]} samples, and none for {split}; export more.")
        self._rows = np.array(rows)[fixed_subset(len(rows), subset)]

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Sample:
        row = self._rows[index]
        with readable(self.path), h5py.File(self.path) as file:
            parts = file["IN"][row][..., -self.observed :], file["OUT"][row][..., : self.predicted]
        codes = np.concatenate(parts, axis=-1)
        if codes.dtype != np.uint8 and not np.array_equal(codes, codes.round().clip(0, MISSING)):
            raise DataError(
                f"Sample {row} of {self.path} is not whole codes on 0..255; export the raw values, unscaled."
            )
        frames = torch.from_numpy(codes.astype(np.uint8)).permute(2, 0, 1)[:, None].contiguous()
        if self.augment:
            frames = random_symmetry(frames)
        return Sample(
            observed=frames[: self.observed], target=frames[self.observed :], id=f"{self.path.stem}:{row}"
        )
