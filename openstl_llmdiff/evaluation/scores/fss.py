"""The fractions skill score of the ensemble mean."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from openstl_llmdiff.evaluation.blocks import Block
from openstl_llmdiff.evaluation.counts import over_leads, skill_by_threshold, thresholds_reached
from openstl_llmdiff.evaluation.protocols import THRESHOLDS
from openstl_llmdiff.evaluation.specs import ScoreSpec
from openstl_llmdiff.evaluation.totals import Arrays, LeadAccumulator, ratios

WINDOWS = (1, 4, 16)
"""The sides of the neighbourhoods, in pixels."""


def window_counts(events: Tensor, side: int) -> Tensor:
    """Count the (..., H, W) bool events in a window around each pixel. There are none beyond the grid."""
    # Narrow integers add faster.
    dtype = next(
        dtype for dtype in (torch.uint8, torch.int16, torch.int32) if side**2 <= torch.iinfo(dtype).max
    )
    before, after = side // 2, (side - 1) // 2
    padded = pad(events, [before, after, before, after]).view(torch.uint8).to(dtype)
    return _running_sums(_running_sums(padded, side, axis=-2), side, axis=-1)


def _running_sums(values: Tensor, length: int, axis: int) -> Tensor:
    """The sum of each `length` neighbours along an axis. Doubling is several times as fast as a cumsum."""
    if length == 1:
        return values
    half = length // 2
    size = values.shape[axis] - length + 1
    halves = _running_sums(values, half, axis)
    sums = halves.narrow(axis, 0, size) + halves.narrow(axis, half, size)
    if length % 2:
        sums += values.narrow(axis, length - 1, size)
    return sums


class FSS(LeadAccumulator):
    """The fractions skill score. A missing pixel inside a window is no event, like one beyond the grid."""

    specs = tuple(
        ScoreSpec(
            f"fss{side}_*",
            f"FSS{side}-*",
            lower_is_better=False,
            definition="Fractions skill score of the ensemble mean in windows of 1, 4 and 16 pixels, dry "
            "beyond the grid as in pysteps",
        )
        for side in WINDOWS
    )
    whole_frames = True
    by_event = False

    def measure(self, block: Block) -> dict[str, Tensor]:
        """Sum the score's terms over each frame, for each window and threshold."""
        codes = self.protocol.whole_codes(torch.stack([block.mean, block.truth]))
        events = torch.stack([codes >= code for code in THRESHOLDS], 2)  # (2, T, thresholds, H, W)
        totals = {"reached": thresholds_reached(codes[1])}
        for side in WINDOWS:
            counts = window_counts(events, side) * block.valid[:, None]
            # In float64 whole numbers add up exactly, and a matrix product gives all three sums in one pass.
            pair = counts.flatten(-2).movedim(0, -2).double()
            products = pair @ pair.mT
            totals[f"shared{side}"] = 2 * products[..., 0, 1]
            totals[f"squares{side}"] = products[..., 0, 0] + products[..., 1, 1]
        return totals

    def scores(self, totals: Arrays) -> Arrays:
        """Return each window's score at each threshold, and their means."""
        scores: Arrays = {}
        for side in WINDOWS:
            sums = [totals[f"shared{side}"], totals[f"squares{side}"]]
            fss = over_leads(self.protocol, ratios, sums, totals["reached"])
            scores |= skill_by_threshold(f"fss{side}", fss, totals["reached"])
        return scores
