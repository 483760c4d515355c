"""Cutting events into samples, and turning samples for training."""

from dataclasses import asdict, dataclass
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from openstl_llmdiff.core.checks import require_count
from openstl_llmdiff.core.errors import DataError

BAND_BYTES = 2**17  # Moving time to the front is over twice as fast in bands of rows that stay in the cache.


@dataclass(frozen=True)
class Window:
    """How an event is cut into samples. Lengths and stride count the frames that `frame_step` keeps."""

    observed: int
    predicted: int
    stride: int
    frame_step: int
    pool: int

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            require_count(name, value)

    @property
    def span(self) -> int:
        """Stored frames from a window's first to its last."""
        return (self.observed + self.predicted - 1) * self.frame_step + 1

    def starts(self, shape: tuple[int, int, int], source: object) -> range:
        """The stored frame at which each window of an (H, W, T) event from `source` begins."""
        height, width, frames = shape
        if frames < self.span:
            raise DataError(
                f"A window of {self.observed} observed and {self.predicted} predicted frames spans "
                f"{self.span}, but the events of {source} have {frames}; use a config made for these data."
            )
        if height % self.pool or width % self.pool:
            raise DataError(
                f"pool={self.pool} does not divide the {height} x {width} grid of {source}; "
                "choose a pool that does."
            )
        return range(0, frames - self.span + 1, self.stride * self.frame_step)

    def cut(self, event: np.ndarray, start: int) -> Tensor:
        """(H, W, T) codes -> (observed + predicted, 1, H / pool, W / pool).

        Pooling takes the maximum, so a block with a missing pixel is missing.
        """
        pool = self.pool
        # Pooling first works on whole runs of memory, and leaves less to transpose.
        event = reduce(np.maximum, (event[row::pool] for row in range(pool)))
        event = reduce(np.maximum, (event[:, column::pool] for column in range(pool)))
        stored = event[..., start : start + self.span : self.frame_step].transpose(2, 0, 1)
        frames = np.empty(stored.shape, dtype=np.uint8)
        rows = max(1, BAND_BYTES // event[0].size)
        for row in range(0, len(event), rows):
            frames[:, row : row + rows] = stored[:, row : row + rows]
        return torch.from_numpy(frames[:, None])


def random_symmetry(frames: Tensor) -> Tensor:
    """One of the flips and rotations that keep the shape of (..., H, W), from torch's global generator."""
    choice = int(torch.randint(8 if frames.shape[-2] == frames.shape[-1] else 4, ()))
    frames = frames.flip([axis for bit, axis in ((1, -1), (2, -2)) if choice & bit])
    return frames.mT.contiguous() if choice & 4 else frames
