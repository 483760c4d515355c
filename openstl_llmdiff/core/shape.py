"""The size of a forecasting task."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

from openstl_llmdiff.core.checks import require_count
from openstl_llmdiff.core.errors import DataError

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Shape:
    """Frames in, frames out, and the size of a frame in pixels."""

    observed: int
    predicted: int
    height: int
    width: int
    channels: int = 1

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            require_count(f"shape.{name}", value)

    def check(self, observed: Tensor, target: Tensor | None = None) -> None:
        """Refuse batches (B, T, C, H, W) of another shape."""
        self._check_frames(observed, self.observed, "takes")
        if target is not None:
            self._check_frames(target, self.predicted, "predicts")

    def _check_frames(self, frames: Tensor, length: int, verb: str) -> None:
        wanted, found = (length, self.channels, self.height, self.width), frames.shape[1:]
        if found != wanted:
            raise DataError(f"The model {verb} {_describe(*wanted)}, but the data has {_describe(*found)}.")


def _describe(frames: int, channels: int, height: int, width: int) -> str:
    size = f"{frames} frames of {height} x {width} pixels"
    return f"{size} in {channels} channels" if channels > 1 else size
