"""The fractions skill score of the ensemble mean."""

from collections.abc import Sequence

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


def fss_sums(events: Tensor, valid: Tensor, windows: Sequence[int]) -> list[tuple[Tensor, Tensor]]:
    """Sum the FSS's numerator and denominator over a window around each valid pixel.

    Args:
        events: (2, ..., H, W) bool: those of the forecast and of the truth. There are none beyond the grid.
        valid: (..., H, W) bool.
        windows: The windows' sides, in pixels.

    Returns:
        For each window, the sums of 2fo and of f² + o², of shape (...), where f and o count its events.
    """
    margin = max(windows) // 2
    # In a summed-area table, a window's count is a difference along each axis.
    summed_area = pad(events.int(), [margin + 1, margin] * 2).cumsum_(-2).cumsum_(-1)
    sums = []
    for side in windows:
        start = margin - side // 2
        counts = summed_area
        for axis in (-2, -1):
            length = events.shape[axis]
            counts = counts.narrow(axis, start + side, length) - counts.narrow(axis, start, length)
        forecast, truth = counts.mul_(valid)
        shared = 2 * (forecast * truth).sum((-2, -1))
        squares = (forecast * forecast + truth * truth).sum((-2, -1))
        sums.append((shared, squares))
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
        for side, sums in zip(WINDOWS, fss_sums(events, block.valid[:, None], WINDOWS), strict=True):
            totals[f"shared{side}"], totals[f"squares{side}"] = sums
        return totals

    def scores(self, totals: Arrays) -> Arrays:
        """Return each window's score at each threshold, and their means."""
        scores: Arrays = {}
        for side in WINDOWS:
            sums = [totals[f"shared{side}"], totals[f"squares{side}"]]
            fss = over_leads(self.protocol, ratios, sums, totals["reached"])
            scores |= skill_by_threshold(f"fss{side}", fss, totals["reached"])
        return scores
