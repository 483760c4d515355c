"""A sample in pieces that are small enough to score at once."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from openstl_llmdiff.data import MISSING, to_codes
from openstl_llmdiff.errors import DataError

# Pixels of one member in a block: what a CPU's cache holds, and what keeps a GPU busy between launches.
# They do not depend on the ensemble's size, so that sums are taken in the same order for any.
CPU_PIXELS = 2**15
GPU_PIXELS = 2**19


def member_mean(values: Tensor) -> Tensor:
    """The mean over axis 0: exact for equal values, and for whole numbers whose mean is whole."""
    if len(values) == 1:
        return values[0]
    # CUDA would multiply by a Python scalar's reciprocal, which can land just below a threshold.
    return values[0] + (values[1:] - values[0]).sum(0) / values.new_full((), len(values))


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

    @property
    def truth(self) -> Tensor:
        return self.codes[0]

    @property
    def members(self) -> Tensor:
        return self.codes[1:]

    @cached_property
    def mean(self) -> Tensor:
        return member_mean(self.members)


def cut_blocks(
    members: Tensor | np.ndarray, truth: Tensor | np.ndarray, unit: bool = False
) -> Iterator[Block]:
    """Checked blocks of (M, T, H, W) and (T, H, W) codes, on the members' device.

    With `unit`, the members are on the models' 0..1 scale.
    """
    device = members.device if isinstance(members, Tensor) else torch.device("cpu")
    pixels = CPU_PIXELS if device.type == "cpu" else GPU_PIXELS
    frames, height, width = truth.shape
    frames_at_once, rows_at_once = max(1, pixels // (height * width)), max(1, pixels // width)
    for frame in range(0, frames, frames_at_once):
        above = None
        for row in range(0, height, rows_at_once):
            part = np.s_[..., frame : frame + frames_at_once, row : row + rows_at_once, :]
            codes = torch.empty(1 + len(members), *truth[part].shape, dtype=torch.float64, device=device)
            forecast = _as_tensor(members[part])
            codes[0], codes[1:] = _as_tensor(truth[part]), to_codes(forecast) if unit else forecast
            _check_range(codes)
            valid = codes[0] != MISSING
            yield Block(codes.mul_(valid), valid, above)
            above = Block(codes[..., -1:, :], valid[..., -1:, :])


def _as_tensor(values: Tensor | np.ndarray) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach()
    # The copy also mends what torch refuses: negative strides, other byte orders, read-only memory.
    return torch.from_numpy(np.ma.filled(values.astype(np.float64, order="C"), np.nan))


def _check_range(codes: Tensor) -> None:
    low, high = codes.aminmax()  # NaN if any value is
    if (low >= 0) & (high <= 255):
        return
    in_truth = not ((codes[0] >= 0) & (codes[0] <= 255)).all()
    name, values = ("truth", codes[0]) if in_truth else ("forecast", codes[1:])
    if values.isnan().any():
        advice = f"mark missing pixels with code {MISSING}" if in_truth else "give a number for every pixel"
        raise DataError(f"The {name} holds NaN or masked values; {advice}.")
    value = float(values.min() if values.min() < 0 else values.max())
    raise DataError(f"The {name} holds {value}, outside 0..255; give codes, clipped to that range.")
