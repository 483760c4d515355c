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
from openstl_llmdiff.data.samples import SPLITS, Sample, fixed_subset, make_sample, random_index
from openstl_llmdiff.data.schedule import Schedule
from openstl_llmdiff.radar.conversion import Conversion
from openstl_llmdiff.radar.frames import Part, Radar
from openstl_llmdiff.radar.opening import open_archive
from openstl_llmdiff.radar.reading import Reading
from openstl_llmdiff.radar.times import show

RAINY = 16
"""The lowest code that counts as rain when choosing crops: 0.15 mm/h."""
CACHE_BYTES = 2**28
"""What each process may keep of decoded frames, and again of counts of rainy pixels."""
LARGE_GRID = 2**18
"""Up to this many pixels, it is faster to read whole frames and keep them than to read each crop."""
REDRAWS = 8
"""How often a dry training window gives way to another, before a dry crop is accepted."""


class ArchiveDataset(Dataset[Sample]):
    """Random rainy crops of the training period, or the fixed tiles of the validation or test period.

    No window crosses a split's start, a gap or a repeated time. A training sample lies around a pixel with at
    least 0.15 mm/h at the issue time. Validation and test windows start `predicted` steps apart, and are cut
    into abutting tiles, of which all with coverage are scored.

    Each process keeps 256 MB of frames, and as much of counts by which it finds the rain. Loader workers keep
    them between epochs only with `persistent_workers=True`. On a grid over 512 x 512, a sample reads only its
    own crop of .npy files, packed files, and NetCDF or Zarr with small chunks or none.

    Args:
        root: A file, Zarr store, folder or glob pattern, a list of them, or a `Radar`.
        split: "train", "val" or "test".
        scale: The model's quantity, minutes and pixel_km, to which the frames are converted.
        val_from: The first time of the validation split, in UTC.
        test_from: The first time of the test split.
        observed: The frames that the model is given.
        predicted: The frames that it forecasts.
        size: The side of its grid, or (height, width).
        crops: Training samples for each window in an epoch. They are drawn from torch's global generator.
        augment: Flip and rotate at random.
        subset: Keep a fixed random choice of at most this many samples.
        reading: The fields of a `Reading`.
    """

    def __init__(
        self,
        root: str | Path | Sequence[str | Path] | Radar,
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
        self.split = split
        self.observed = observed
        self.size = height, width
        self.augment = augment
        self.scale = Scale(**scale)
        if isinstance(root, Radar):
            self.name, self.radar = root.name, root
        else:
            roots = [root] if isinstance(root, str | Path) else root
            self.name = Path(roots[0]).expanduser().resolve().name
            self.radar = open_archive(roots, Reading(**reading or {}), self.scale, strict=True)
        self.files = self.radar.files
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
        """Where the radar is, which packing an archive does not change."""
        return self.conversion.grid.place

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
        start = show(self.radar.frames[self.windows[window][0]].time)
        name = f"{start.replace(' ', 'T').replace(':', '')}:{top},{left}"
        return make_sample(frames, self.observed, name, self.augment)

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
        tops, lefts = map(_centred_starts, self.conversion.grid.shape, self.size)
        corners = list(product(tops, lefts))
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
        rank = random_index(int(totals[-1]))
        row = int(totals.searchsorted(rank, side="right"))
        in_row = self._candidates(window, least, np.s_[row : row + 1, 0 : self.conversion.grid.shape[1]])
        rank_in_row = rank - (totals[row - 1] if row else 0)
        column = int(in_row.cumsum().searchsorted(rank_in_row, side="right"))
        return row, column

    def _rainy_crop(self, window: int) -> tuple[int, int, int]:
        """A crop around a random pixel that is rainy at the issue time. A dry window gives way to another."""
        shape = self.conversion.grid.shape
        for redraw in range(REDRAWS + 1):
            window = random_index(len(self.windows)) if redraw else int(window)
            if pixel := self._random_pixel(window, RAINY):
                break
        else:
            pixel = self._random_pixel(window, 0) or divmod(random_index(math.prod(shape)), shape[1])
        top, left = map(_random_start, pixel, shape, self.size)
        return window, top, left


def _centred_starts(pixels: int, side: int) -> range:
    """Where abutting tiles start along an axis, with what is left over shared between its two ends."""
    return range(pixels % side // 2, pixels - side + 1, side)


def _random_start(inside: int, pixels: int, side: int) -> int:
    """Where a crop starts along an axis, at random, so that it holds the pixel `inside`."""
    start = inside - random_index(side)
    return min(max(start, 0), pixels - side)
