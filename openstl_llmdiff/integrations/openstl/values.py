"""The linear map between the values of an OpenSTL loader and the 0..1 that our methods work on."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from openstl_llmdiff.core.errors import ConfigError, DataError


class ValueRange(nn.Module):
    """Each channel's lowest and highest value. They are stored with the weights, which depend on them."""

    bounds: Tensor
    known: Tensor

    def __init__(self, channels: int, given: Sequence[Any] | None) -> None:
        super().__init__()
        self.register_buffer("bounds", torch.tensor([[0.0], [1.0]]).repeat(1, channels))
        self.register_buffer("known", torch.tensor(given is not None))
        if given is None:
            return
        refusal = ConfigError(
            f"value_range is {given!r}: give [low, high] with low below high, "
            f"each one number or a list of {channels}."
        )
        try:
            low, high = (torch.as_tensor(bound, dtype=torch.float32).expand(channels) for bound in given)
        except (RuntimeError, TypeError, ValueError) as error:
            raise refusal from error
        if not ((high - low).isfinite() & (low < high)).all():
            raise refusal
        self.bounds = torch.stack([low, high])

    def measure(self, batches: Iterable[Sequence[Tensor]]) -> None:
        """Take the range from batches of inputs and targets, each (B, T, C, H, W)."""
        axes = (0, 1, 3, 4)
        low, high = torch.tensor(torch.inf), torch.tensor(-torch.inf)
        for batch in batches:
            for frames in batch:
                low, high = low.minimum(frames.amin(axes)), high.maximum(frames.amax(axes))
        if not (high - low).isfinite().all():
            raise DataError("The training data hold NaN or infinite values: fill them in the dataset.")
        self.bounds.copy_(torch.stack([low, torch.where(high > low, high, low + 1)]))
        self.known.fill_(True)

    def to_unit(self, values: Tensor) -> Tensor:
        """(..., C, H, W) -> the same, with the range on 0..1. Nothing is clipped."""
        low, high = self.bounds[..., None, None]
        return (values.float() - low) / (high - low)

    def from_unit(self, unit: Tensor) -> Tensor:
        """The inverse of `to_unit`."""
        low, high = self.bounds[..., None, None]
        return low + unit * (high - low)
