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
        for role, frames, length in ("takes", observed, self.observed), ("predicts", target, self.predicted):
            wanted = (length, self.channels, self.height, self.width)
            if frames is not None and frames.shape[1:] != wanted:
                raise DataError(
                    f"The model {role} {_describe(*wanted)}, but the data has {_describe(*frames.shape[1:])}."
                )


def _describe(frames: int, channels: int, height: int, width: int) -> str:
    return f"{frames} frames of {height} x {width} pixels" + (f" in {channels} channels" * (channels > 1))
