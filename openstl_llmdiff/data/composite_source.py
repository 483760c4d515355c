"""One archive of whole composites, read frame by frame into what training samples are cut from."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from openstl_llmdiff.core.errors import DataError
from openstl_llmdiff.motion.scene import SceneSettings
from openstl_llmdiff.radar.frames import Radar
from openstl_llmdiff.radar.times import MINUTE

# Pixels are cached as one byte of encoded rain. A step is 3% of a rate, and the last is about 1,000 mm/h.
CODES_PER_UNIT = 100
MISSING_CODE = 255
# Scans are late by up to a minute, so a frame of 30 minutes ago may be 31 minutes old.
JITTER_MINUTES = 1


class Cache:
    """Keeps computed tensors up to a size in bytes, and then forgets the oldest."""

    def __init__(self, capacity: float) -> None:
        self.free = capacity
        self._entries: dict[Hashable, Sequence[Tensor]] = {}

    def get(self, key: Hashable, compute: Callable[[], Sequence[Tensor]]) -> Sequence[Tensor]:
        """The tensors under `key`, which `compute` gives if they are not there."""
        if key in self._entries:
            return self._entries[key]
        tensors = self._entries[key] = compute()
        self.free -= sum(tensor.nbytes for tensor in tensors)
        while self.free < 0:
            oldest = self._entries.pop(next(iter(self._entries)))
            self.free += sum(tensor.nbytes for tensor in oldest)
        return tensors


class Neighbours(NamedTuple):
    """Frames near an issue time: their indices, and their distances from it in minutes."""

    indices: list[int]
    minutes: list[float]


class CompositeSource:
    """The frames of one grid as cells, pixels and flows. Each is computed when it is first needed.

    Args:
        radar: The archive.
        settings: The model's.
        horizon: The longest lead time, in minutes.
        coarsen: Average this many pixels a side, as a coarser radar would.
        cache: Where to keep what has been read.

    Attributes:
        issues: The indices of the frames that have an earlier frame to start from and a later one to score.
        chances: How often to draw each of them. Those with only a short future count less.

    Raises:
        DataError: The archive holds no rain rates, or no issue time.
    """

    def __init__(
        self, radar: Radar, settings: SceneSettings, horizon: float, coarsen: int, cache: Cache
    ) -> None:
        for frame in radar.frames:
            frame.require_quantity("rain_rate")
        self.radar = radar
        self.settings = settings
        self.coarsen = coarsen
        self._cache = cache
        self._minutes = (radar.times - radar.times[:1]) / MINUTE

        history = max(settings.ages) + JITTER_MINUTES
        self._first_past = np.searchsorted(self._minutes, self._minutes - history)
        self._last_future = np.searchsorted(self._minutes, self._minutes + horizon, side="right") - 1
        past = self._minutes - self._minutes[self._first_past]
        future = self._minutes[self._last_future] - self._minutes
        self.issues = np.flatnonzero((past > 0) & (future > 0))
        if not len(self.issues):
            raise DataError(
                f"{radar.name} has no frame with another in the {max(settings.ages):g} minutes before it "
                f"and one in the {horizon:g} minutes after it; give a longer period."
            )
        shares = (past / history * np.minimum(future / (0.7 * horizon), 1))[self.issues]
        self.chances = shares / shares.sum()

        encoded = torch.arange(MISSING_CODE + 1) / CODES_PER_UNIT
        self._rates = settings.encoding.decode(encoded)
        self._rates[MISSING_CODE] = torch.nan

    def past(self, issue: int) -> Neighbours:
        """The frames that a forecast may start from, oldest first, with the issue time's own."""
        indices = np.arange(self._first_past[issue], issue + 1)
        return Neighbours(indices.tolist(), (self._minutes[issue] - self._minutes[indices]).tolist())

    def future(self, issue: int) -> Neighbours:
        """The frames within the horizon."""
        indices = np.arange(issue + 1, self._last_future[issue] + 1)
        return Neighbours(indices.tolist(), (self._minutes[indices] - self._minutes[issue]).tolist())

    def chosen(self, past: Neighbours) -> Neighbours:
        """The four of these frames that the model uses."""
        picks = self.settings.choose_frames(past.minutes)
        return Neighbours([past.indices[pick] for pick in picks], [past.minutes[pick] for pick in picks])

    def cells(self, index: int) -> Tensor:
        """A frame's cells, (4, h, w) in half precision."""
        return self._frame(index)[0]

    def codes(self, index: int) -> Tensor:
        """A frame's pixels, (H, W) bytes."""
        return self._frame(index)[1]

    def rates_at(self, index: int, pixels: Tensor) -> Tensor:
        """A frame's rates in mm/h at whole `pixels` (2, h, w), x and then y. NaN is missing or outside."""
        codes = self.codes(index)
        height, width = codes.shape
        x, y = pixels.long()
        inner_x, inner_y = x.clamp(0, width - 1), y.clamp(0, height - 1)
        found = codes.take(inner_y * width + inner_x)
        found.masked_fill_((x != inner_x) | (y != inner_y), MISSING_CODE)
        return self._rates.take(found.long())

    def flows(self, issue: int) -> Tensor:
        """The flows (2, 2, h, w) of an issue time, from all the frames that the model would use."""

        def estimate() -> list[Tensor]:
            frames = self.chosen(self.past(issue))
            cells = torch.stack([self.cells(index) for index in frames.indices]).float()
            return [self.settings.estimate_flows(cells, frames.minutes).half()]

        return self._cache.get((self, "flows", issue), estimate)[0]

    def _frame(self, index: int) -> Sequence[Tensor]:
        return self._cache.get((self, "frame", index), lambda: self._read(index))

    def _read(self, index: int) -> list[Tensor]:
        rate = torch.from_numpy(np.ascontiguousarray(self.radar.frames[index].linear(), np.float32))
        if self.coarsen > 1:
            rate = F.avg_pool2d(rate[None], self.coarsen)[0]
        rate = self.settings.without_drizzle(rate)
        cells = self.settings.to_cells(rate, [side * self.coarsen for side in self.radar.grid.sides])
        codes = (self.settings.encoding.encode(rate) * CODES_PER_UNIT).round_().clamp_(max=MISSING_CODE - 1)
        return [cells.half(), codes.nan_to_num_(MISSING_CODE).byte()]
