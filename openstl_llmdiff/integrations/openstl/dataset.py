"""Our SEVIR dataset in the form that OpenSTL's methods read."""

from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils.data import Dataset

from openstl_llmdiff.core.scale import to_unit
from openstl_llmdiff.data import SEVIRDataset


class OpenSTLSEVIR(Dataset[tuple[Tensor, Tensor]]):
    """Pairs of float32 (T, 1, H, W) on 0..1, with missing pixels dry. The arguments are `SEVIRDataset`'s.

    Its `mean` is 0 and its `std` 255, so OpenSTL scores codes.
    """

    # OpenSTL scores `values * std + mean`, so its scores and thresholds are in codes.
    mean = 0.0
    std = 255.0
    data_name = "vil"

    def __init__(self, root: str | Path, split: str, **options: Any) -> None:
        self.windows = SEVIRDataset(root, split, **options)

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        sample = self.windows[index]
        return to_unit(sample["observed"]), to_unit(sample["target"])
