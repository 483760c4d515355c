"""The dataset for a radar archive: windows of regular times, cut to the model's size."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.logging import print_log
from torch.utils.data import Dataset

from openstl_llmdiff.core.checks import require_choice, require_count
from openstl_llmdiff.core.encoding import MISSING
from openstl_llmdiff.core.errors import DataError
from openstl_llmdiff.core.scale import Scale
from openstl_llmdiff.data.provenance import fingerprint_of
from openstl_llmdiff.data.schedule import Schedule
from openstl_llmdiff.data.sevir import Sample
from openstl_llmdiff.data.split import SPLITS, fixed_subset
from openstl_llmdiff.data.windows import random_symmetry
from openstl_llmdiff.radar.conversion import Conversion
from openstl_llmdiff.radar.frames import Part
from openstl_llmdiff.radar.opening import find_files, open_radar
from openstl_llmdiff.radar.reading import Reading
from openstl_llmdiff.radar.times import show

RAINY = 16
"""The lowest code that counts as rain when choosing crops: 0.15 mm/h."""
CACHE_BYTES = 2**28
LARGE_GRID = 2**18
"""Up to this many pixels, it is faster to read whole frames and keep them than to read each crop."""
REDRAWS = 8


class ArchiveDataset(Dataset[Sample]):
    """Random rainy crops of the training period, or the fixed tiles of the validation or test period.

    Args:
        root: A file, Zarr store, folder or glob pattern, or a list of them.
        split: "train", "val" or "test".
        scale: The model's quantity, minutes and pixel_km, to which the frames are converted.
        val_from, test_from: The first times of these two splits, in UTC.
        observed, predicted, size: The model's frames in and out, and its side or (height, width).
        crops: Training samples for each window in an epoch. They are drawn from torch's global generator.
        augment: Flip and rotate at random.
        subset: Keep a fixed random choice of at most this many samples.
        reading: The fields of a `Reading`.
    """

    def __init__(
        self,
        root: str | Path | Sequence[str | Path],
        split: str,
        scale: Mapping[str, Any],
        val_from: str,
        test_from: str,
        observed: int = 4,
        predicted: int = 4,
        size: int | Sequence[int] = 64,
        crops: int = 16,
        augment: bool = False,
        subset: int | None = None,
        reading: Mapping[str, Any] | None = None,
    ) -> None:
        require_choice("split", split, SPLITS)
        height, width = size if isinstance(size, Sequence) else (size, size)
        for name, value in (
            ("observed", observed),
            ("predicted", predicted),
            ("crops", crops),
            ("size", height),
            ("size", width),
        ):
            require_count(name, value)
        self.split, self.observed, self.size, self.augment = split, observed, (height, width), augment
        self.scale, options = Scale(**scale), Reading(**reading or {})
        roots = [root] if isinstance(root, str | Path) else root
        self.files = find_files(roots, options)
        self.name = Path(roots[0]).expanduser().resolve().name
        self.radar = open_radar(self.files, options, self.scale)
        self.schedule = Schedule(self.radar, self.scale.minutes, observed + predicted, val_from, test_from)
        self.conversion = Conversion(self.radar, self.scale)
        if any(np.less(self.conversion.grid.shape, self.size)):
            raise DataError(
                f"{self.radar.name} gives {self.conversion.grid}, fewer than the model's {height} x {width}; "
                "use a smaller model."
            )
        self.windows = self.schedule.windows(split, apart=None if split == "train" else predicted)
        if split == "train":
            self._corners = np.zeros((len(self.windows) * crops, 3), dtype=np.int32)
            self._corners[:, 0] = np.arange(len(self._corners)) // crops
        else:
            self._corners = self._covered_tiles()
        self._corners = self._corners[fixed_subset(len(self), subset)]
        print_log(f"{split}: {self.conversion.summary}.", "current")

    @property
    def period(self) -> list[str]:
        """The UTC times of the first and the last frame of this split's windows, in ISO 8601."""
        times = self.radar.times[self.windows]
        return [str(times.min()), str(times.max())]

    @property
    def place(self) -> str:
        """The grid at the model's scale, which packing an archive does not change."""
        return str(self.conversion.grid)

    @property
    def fingerprint(self) -> str:
        """A hash of every window's times, and of some samples' frames."""
        times = self.radar.times[np.unique(self.windows)]
        return fingerprint_of(self, listing=" ".join(times.astype(str)))

    def __len__(self) -> int:
        return len(self._corners)

    def __getitem__(self, index: int) -> Sample:
        window, top, left = self._corners[index]
        if self.split == "train":
            window, top, left = self._rainy_crop(window)
        crops = [self._read(frame, self._tile(top, left)) for frame in self.windows[window]]
        frames = torch.from_numpy(np.stack(crops)[:, None])
        if self.augment:
            frames = random_symmetry(frames)
        start = show(self.radar.frames[self.windows[window][0]].time)
        name = f"{start.replace(' ', 'T').replace(':', '')}:{top},{left}"
        return Sample(observed=frames[: self.observed], target=frames[self.observed :], id=name)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_frame", "_row_totals")}

    @cached_property
    def _frame(self) -> Any:
        """The codes of the frame with an index. Each process keeps those that it read last."""
        pixels = self.conversion.grid.shape[0] * self.conversion.grid.shape[1]
        keep = lru_cache(max(self.windows.shape[1], CACHE_BYTES // pixels))
        return keep(lambda index: self.conversion.whole_codes(self.radar.frames[index]))

    @cached_property
    def _row_totals(self) -> Any:
        """How many `_candidates` lie in and above each row. With these kept, a draw reads only one row."""
        keep = lru_cache(CACHE_BYTES // (4 * self.conversion.grid.shape[0]))
        return keep(lambda window, least: self._candidates(window, least).sum(1).cumsum(dtype=np.int32))

    def _read(self, index: int, part: Part | None) -> np.ndarray:
        frame = self.radar.frames[index]
        if part and frame.in_parts and math.prod(self.radar.grid.shape) > LARGE_GRID:
            return self.conversion.whole_codes(frame, part)
        return self._frame(index)[part or ...]

    def _tile(self, top: int, left: int) -> Part:
        return slice(top, top + self.size[0]), slice(left, left + self.size[1])

    def _covered_tiles(self) -> np.ndarray:
        """(window, top, left) of the abutting tiles that have coverage at the issue time, wet or dry."""
        sides = zip(self.conversion.grid.shape, self.size, strict=True)
        corners = list(product(*(range(whole % side // 2, whole - side + 1, side) for whole, side in sides)))
        tiles = [
            (window, *corner)
            for window, frames in enumerate(self.windows)
            for corner in corners
            if (self._frame(frames[self.observed - 1])[self._tile(*corner)] != MISSING).any()
        ]
        if not tiles:
            raise DataError(
                f"Every pixel of the {self.split} split is missing; choose another period for it."
            )
        return np.array(tiles)

    def _candidates(self, window: int, least: int, part: Part | None = None) -> np.ndarray:
        """The pixels that all observed frames cover, and that have code `least` or more in the last."""
        observed = [self._read(frame, part) for frame in self.windows[window][: self.observed]]
        return np.logical_and.reduce([codes != MISSING for codes in observed]) & (observed[-1] >= least)

    def _random_pixel(self, window: int, least: int) -> tuple[int, int] | None:
        """One of the `_candidates`, if there is any."""
        totals = self._row_totals(window, least)
        if not totals[-1]:
            return None
        rank = _draw(int(totals[-1]))
        row = int(totals.searchsorted(rank, side="right"))
        in_row = self._candidates(window, least, np.s_[row : row + 1, 0 : self.conversion.grid.shape[1]])
        return row, int(in_row.cumsum().searchsorted(rank - (totals[row - 1] if row else 0), side="right"))

    def _rainy_crop(self, window: int) -> tuple[int, int, int]:
        """A crop around a random pixel that is rainy at the issue time. A dry window gives way to another."""
        shape = self.conversion.grid.shape
        for redraw in range(REDRAWS + 1):
            window = _draw(len(self.windows)) if redraw else int(window)
            if pixel := self._random_pixel(window, RAINY):
                break
        else:
            pixel = self._random_pixel(window, 0) or divmod(_draw(math.prod(shape)), shape[1])
        top, left = (
            min(max(at - _draw(side), 0), whole - side)
            for at, side, whole in zip(pixel, self.size, shape, strict=True)
        )
        return window, top, left


def _draw(count: int) -> int:
    return int(torch.randint(count, ()))
