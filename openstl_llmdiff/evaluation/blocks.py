"""A sample in pieces that are small enough to score at once."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from openstl_llmdiff.core.encoding import MISSING
from openstl_llmdiff.core.errors import DataError
from openstl_llmdiff.core.scale import to_codes
from openstl_llmdiff.products.ensemble import member_mean

# Pixels of one member in a block: what a CPU's cache holds, and what keeps a GPU busy between launches.
# They do not depend on the ensemble's size, so that sums are taken in the same order for any.
CPU_PIXELS = 2**16
GPU_PIXELS = 2**20


@dataclass
class Block:
    """Some frames, or some rows of one frame, as float64 codes.

    Where the truth is missing, truth and members are 0: no event, no error and no spread.
    """

    codes: Tensor
    """(1 + M, T, H, W): the truth, then the members."""
    valid: Tensor
    """(T, H, W), bool."""
    above: "Block | None" = None
    """The row above the first, if the frame was cut there."""
    lead: int = 0
    """The place of the first frame in its sample."""
    narrow: bool = False
    """Whether the members came with at most 32 bits, so that equal ones add up exactly."""

    @cached_property
    def truth(self) -> Tensor:
        return self.codes[0]

    @cached_property
    def members(self) -> Tensor:
        return self.codes[1:]

    @cached_property
    def mean(self) -> Tensor:
        members = self.members
        if len(members) == 1 or not self.narrow:
            return member_mean(members)
        # As exact as `member_mean`, in one pass over the members.
        return members.sum(0).div_(members.new_full((), len(members)))

    @cached_property
    def pixels(self) -> Tensor:
        """(T,): how many count."""
        return self.valid.sum((-2, -1))


def cut_blocks(
    members: Tensor | np.ndarray, truth: Tensor | np.ndarray, unit: bool = False, whole_frames: bool = False
) -> Iterator[Block]:
    """Blocks of (M, T, H, W) and (T, H, W) codes, on the members' device. Each overwrites the one before.

    With `unit`, the members are on the models' 0..1 scale. Values that are no codes are refused after the
    last block, so that a GPU is waited for once a sample.
    """
    device = members.device if isinstance(members, Tensor) else torch.device("cpu")
    pixels = CPU_PIXELS if device.type == "cpu" else GPU_PIXELS
    frames, height, width = truth.shape
    frames_at_once = min(frames, max(1, pixels // (height * width)))
    rows_at_once = height if whole_frames else math.ceil(height / math.ceil(height * width / pixels))
    # One for all blocks: a CPU takes longer to map fresh memory than to fill it.
    memory = torch.empty(
        (1 + len(members)) * frames_at_once * rows_at_once * width, dtype=torch.float64, device=device
    )
    everywhere = torch.ones(frames_at_once, rows_at_once, width, dtype=torch.bool, device=device)
    narrow = unit or members.itemsize <= 4
    extremes = []
    for frame in range(0, frames, frames_at_once):
        above = None
        for row in range(0, height, rows_at_once):
            part = np.s_[..., frame : frame + frames_at_once, row : row + rows_at_once, :]
            seen, forecast = truth[part], members[part]
            codes = memory[: (1 + len(members)) * math.prod(seen.shape)].view(-1, *seen.shape)
            _fill(codes[0], seen)
            _fill(codes[1:], to_codes(torch.as_tensor(forecast)) if unit else forecast)
            least, greatest = codes[0].aminmax()  # NaN if any value is
            extremes += [least, greatest, *codes[1:].aminmax()]
            if codes.is_cpu and greatest < MISSING:
                block = Block(codes, everywhere[: seen.shape[0], : seen.shape[1]], above, frame, narrow)
                block.pixels = torch.full(seen.shape[:1], math.prod(seen.shape[1:]))
            else:
                block = Block(codes, codes[0] != MISSING, above, frame, narrow)
                codes.mul_(block.valid)
            yield block
            if row + rows_at_once < height:
                above = Block(codes[..., -1:, :].clone(), block.valid[..., -1:, :], narrow=narrow)
    _check_range(torch.stack(extremes).view(-1, 2, 2))


def _fill(target: Tensor, values: Tensor | np.ndarray) -> None:
    if isinstance(values, Tensor):
        target.copy_(values.detach())
    elif target.is_cpu and not np.ma.is_masked(values):
        target.numpy()[...] = values
    else:
        # The copy also mends what torch refuses: negative strides, other byte orders, read-only memory.
        target.copy_(torch.from_numpy(np.ma.filled(values.astype(np.float64, order="C"), np.nan)))


def _check_range(extremes: Tensor) -> None:
    """(blocks, truth and forecast, least and greatest)."""
    for name, values in zip(("truth", "forecast"), extremes.cpu().unbind(1), strict=True):
        low, high = map(float, values.aminmax())
        if math.isnan(low):
            advice = {"truth": f"mark missing pixels with code {MISSING}"}.get(name)
            raise DataError(
                f"The {name} holds NaN or masked values; {advice or 'give a number for every pixel'}."
            )
        if low < 0 or high > 255:
            value = low if low < 0 else high
            raise DataError(f"The {name} holds {value}, outside 0..255; give codes, clipped to that range.")
