"""The motion of rain between time steps: estimating it, and spreading a sum of rates along it."""

import math
import tempfile
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from openstl_llmdiff.motion.advection import pixel_coordinates, sample_at
from openstl_llmdiff.motion.flow import optical_flow, resize_flow
from openstl_llmdiff.motion.smoothing import enlarge, shrink, smooth

COARSENINGS = (1, 4)
"""Motion is estimated on grids this much coarser. The second finds small cells that jump far in a step."""

MOST_BYTES_IN_MEMORY = 2**26
"""A larger sum waits in a temporary file, so that any number of periods fit beside a large forecast."""

BAND_VALUES, MEMBERS_AT_ONCE = 2**23, 5
"""A sum is spread in bands of rows of about this size, and these many members share the interpolation."""


def motion_pattern(rates: Tensor) -> Tensor:
    """Members (M, H, W) in mm/h -> what motion is estimated from: light rain counts, and 50 mm/h is 1."""
    return rates.mean(0).nan_to_num_().clamp_(min=0).log1p_() / math.log1p(50)


def estimate_motion(patterns: Sequence[Tensor]) -> Tensor:
    """Patterns (H, W), one step apart -> their motion (2, H, W) in pixels a step along x and y."""
    frames = torch.stack(list(patterns))[None]
    size = frames.shape[-2:]
    if len(patterns) == 1:
        return torch.zeros(2, *size)
    candidates = []
    for factor in COARSENINGS:
        # Without the blur, a small cell would seem to jump from one coarse pixel to the next.
        coarse = shrink(smooth(frames, 2 * factor), factor)
        candidates.append(resize_flow(optical_flow(coarse), size))

    def mismatch(flow: Tensor) -> float:
        moved = sample_at(frames[:, :-1], pixel_coordinates(flow) - flow)
        return float((moved - frames[:, 1:]).abs().mean())

    return min(candidates, key=mismatch)[0]


class RateSum:
    """The rain that fell in the same part of several steps, in mm/h times minutes.

    Args:
        shape: (M, H, W).
        shortest: The minutes from the part's end to the end of its step.
        longest: The minutes from the part's start to the end of its step.
    """

    def __init__(self, shape: Sequence[int], shortest: float, longest: float) -> None:
        self._shape, self._shortest, self._longest = shape, shortest, longest
        self._file = tempfile.SpooledTemporaryFile(MOST_BYTES_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def add(self, rates: Tensor) -> None:
        """Add a step's rates (M, H, W), in mm/h."""
        total = torch.empty(self._shape[1:])
        for number, member in enumerate(rates):
            if not self._read(number, 0, total):
                total.zero_()
            total.add_(member, alpha=self._longest - self._shortest)
            self._file.seek(number * total.nbytes)
            self._file.write(total.numpy().data)

    def spread_onto(self, totals: Tensor, motion: Tensor) -> None:
        """Add the sum to `totals` (M, H, W), spread evenly over the way that the rain came.

        Args:
            totals: They are changed in place.
            motion: (2, h, w) over the same area, in pixels of `totals` a minute along x and y.
        """
        count, height, width = self._shape
        shifts = self._shifts(float(motion.square().sum(0).max().sqrt()))
        # Each shift reaches one row further than the rain moves, since it interpolates.
        halo = math.ceil(float(motion[1].abs().max()) * self._longest) + len(shifts)
        motion = enlarge(motion[None], (height, width))
        rows = max(4 * halo, BAND_VALUES // (count * width), 1)
        for top in range(0, height, rows):
            first, last = max(top - halo, 0), min(top + rows + halo, height)
            band = torch.empty(count, last - first, width)
            for number, member in enumerate(band):
                self._read(number, first, member)
            _blend_downwind(band, motion[:, :, first:last], shifts)
            totals[:, top : top + rows] += band[:, top - first :][:, :rows]

    def _shifts(self, top_speed: float) -> list[tuple[float, float]]:
        """The minutes and the weight of each blend with a shifted copy.

        Each shift is half the last, and doubles the samples along the way, until they are a pixel apart.
        """
        duration = self._longest - self._shortest
        passes = math.ceil(math.log2(max(top_speed * duration, 1)))
        shifts = [(duration / 2**number, 0.5) for number in range(1, passes + 1)]
        return [*shifts, (self._shortest, 1.0)] if self._shortest > 0 else shifts

    def _read(self, member: int, row: int, into: Tensor) -> bool:
        """Fill `into` (rows, W) from this row of a member on. False if nothing is stored there yet."""
        _, height, width = self._shape
        self._file.seek((member * height + row) * width * into.element_size())
        return bool(self._file.readinto(into.numpy().data.cast("B")))


def _blend_downwind(totals: Tensor, motion: Tensor, shifts: Sequence[tuple[float, float]]) -> None:
    """Blend (M, H, W) in place with what lies so many minutes downwind, for each of `shifts` in turn."""
    missing = totals.sum(0).isnan()[None, None].float()
    present = 1 - missing
    # PyTorch samples each image of a batch on one thread.
    batch = math.gcd(len(totals), torch.get_num_threads())
    for minutes, weight in shifts:
        downwind = pixel_coordinates(motion) + motion * minutes
        # Where the rain has gone out of coverage, the pixel's own total stands in for it.
        lost = sample_at(missing, downwind)
        for members in totals.unflatten(0, (batch, -1)).split(MEMBERS_AT_ONCE, dim=1):
            shifted = sample_at(members.nan_to_num().mul_(present), downwind.expand(batch, -1, -1, -1))
            members.lerp_(shifted.addcmul_(members, lost), weight)
