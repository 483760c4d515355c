"""A sample in pieces that are small enough to score at once."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from openstl_llmdiff.core.encoding import MISSING, TOP_CODE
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

    Attributes:
        codes: (1 + M, T, H, W): the truth, then the members.
        valid: (T, H, W) bool: where the truth is not missing.
        above: The row above the first, if the frame was cut there.
        lead: The index of the first frame among its sample's lead times.
        single_precision: Whether the members came with at most 32 bits, so that equal ones add up exactly.
    """

    codes: Tensor
    valid: Tensor
    above: "Block | None" = None
    lead: int = 0
    single_precision: bool = False

    @cached_property
    def truth(self) -> Tensor:
        """(T, H, W)."""
        return self.codes[0]

    @cached_property
    def members(self) -> Tensor:
        """(M, T, H, W)."""
        return self.codes[1:]

    @cached_property
    def mean(self) -> Tensor:
        """The ensemble mean, (T, H, W)."""
        members = self.members
        if len(members) == 1 or not self.single_precision:
            return member_mean(members)
        # As exact as `member_mean`, in one pass over the members.
        return members.sum(0).div_(members.new_full((), len(members)))

    @cached_property
    def pixels(self) -> Tensor:
        """The number of valid pixels in each frame, (T,)."""
        return self.valid.sum((-2, -1))


def cut_blocks(
    members: Tensor | np.ndarray, truth: Tensor | np.ndarray, unit: bool = False, whole_frames: bool = False
) -> Iterator[Block]:
    """Cut one sample into blocks on the members' device. Each block overwrites the one before.

    Args:
        members: (M, T, H, W) codes.
        truth: (T, H, W) codes, with 255 for missing.
        unit: Whether the members are on the models' 0..1 scale instead.
        whole_frames: Whether a frame must not be cut between rows.

    Raises:
        DataError: A value is no code. This comes after the last block, so a GPU is waited for only once.
    """
    device = members.device if isinstance(members, Tensor) else torch.device("cpu")
    frames, height, width = truth.shape
    block_frames, block_rows = _block_size(truth.shape, device, whole_frames)
    field_count = 1 + len(members)
    # One buffer serves all blocks: a CPU takes longer to map fresh memory than to fill it.
    buffer = torch.empty(field_count * block_frames * block_rows * width, dtype=torch.float64, device=device)
    everywhere = torch.ones(block_frames, block_rows, width, dtype=torch.bool, device=device)
    single_precision = unit or members.itemsize <= 4
    extremes = []
    for lead in range(0, frames, block_frames):
        above = None
        for row in range(0, height, block_rows):
            window = np.s_[..., lead : lead + block_frames, row : row + block_rows, :]
            shape = truth[window].shape
            codes = buffer[: field_count * math.prod(shape)].view(-1, *shape)
            _fill(codes[0], truth[window])
            _fill(codes[1:], to_codes(torch.as_tensor(members[window])) if unit else members[window])
            least_truth, greatest_truth = codes[0].aminmax()  # NaN if any value is
            extremes += [least_truth, greatest_truth, *codes[1:].aminmax()]
            if codes.is_cpu and greatest_truth < MISSING:
                # Nothing is missing, which saves masking and counting. Asking a GPU would mean a wait.
                block = Block(codes, everywhere[: shape[0], : shape[1]], above, lead, single_precision)
                block.pixels = torch.full(shape[:1], math.prod(shape[1:]))
            else:
                block = Block(codes, codes[0] != MISSING, above, lead, single_precision)
                codes.mul_(block.valid)
            yield block
            if row + block_rows < height:
                last_row = codes[..., -1:, :].clone()
                above = Block(last_row, block.valid[..., -1:, :], single_precision=single_precision)
    truth_extremes, member_extremes = torch.stack(extremes).view(-1, 2, 2).cpu().unbind(1)
    _require_codes("truth", truth_extremes, f"mark missing pixels with code {MISSING}")
    _require_codes("forecast", member_extremes, "give a number for every pixel")


def _block_size(shape: tuple[int, ...], device: torch.device, whole_frames: bool) -> tuple[int, int]:
    """The frames and rows in a block of a (T, H, W) sample."""
    frames, height, width = shape
    pixels = CPU_PIXELS if device.type == "cpu" else GPU_PIXELS
    frames_that_fit = max(1, pixels // (height * width))
    pieces_of_frame = 1 if whole_frames else math.ceil(height * width / pixels)
    return min(frames, frames_that_fit), math.ceil(height / pieces_of_frame)


def _fill(target: Tensor, values: Tensor | np.ndarray) -> None:
    if isinstance(values, Tensor):
        target.copy_(values.detach())
    elif target.is_cpu and not np.ma.is_masked(values):
        target.numpy()[...] = values
    else:
        # The copy also mends what torch refuses: negative strides, other byte orders, read-only memory.
        floats = values.astype(np.float64, order="C")
        target.copy_(torch.from_numpy(np.ma.filled(floats, np.nan)))


def _require_codes(name: str, extremes: Tensor, advice_on_nan: str) -> None:
    low, high = map(float, extremes.aminmax())
    if math.isnan(low):
        raise DataError(f"The {name} holds NaN or masked values; {advice_on_nan}.")
    if low < 0 or high > TOP_CODE:
        value = low if low < 0 else high
        raise DataError(f"The {name} holds {value}, outside 0..255; give codes, clipped to that range.")
