"""CRPS and CSI of averages and maxima over windows, which forgive a small displacement."""

from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor

from openstl_llmdiff.evaluation.blocks import Block
from openstl_llmdiff.evaluation.scores.contingency import CSI_SPEC, csi_scores, csi_totals
from openstl_llmdiff.evaluation.scores.crps import CRPS
from openstl_llmdiff.evaluation.totals import Arrays, LeadAccumulator, prefixed, under

_KINDS = ("avg", "max")
# Each window's side in pixels, with its stride.
_TILE_STRIDES = {4: 4, 16: 16}
_PAPER_STRIDES = {4: 2, 16: 4}
_ONE_MEMBER = "member_max16_"

POOLINGS = {f"{kind}{side}_": f"{kind} {side}" for kind in _KINDS for side in _TILE_STRIDES}
"""What the keys of each pooling's scores start with, and its name in tables."""


class PooledCRPS(CRPS):
    """Both forms of the CRPS, of pooled members."""

    specs = tuple(
        spec.variant(
            prefix,
            f"{{}}, {pooling}",
            "Both forms of CRPS after average or maximum pooling of members and truth: 4 pixels at stride 2, "
            "16 at stride 4",
            in_summary=spec.name == "crps",
        )
        for prefix, pooling in POOLINGS.items()
        for spec in CRPS.specs
    )
    whole_frames = True

    def measure(self, block: Block) -> dict[str, Tensor]:
        """Sum the CRPS over each pooling's windows."""
        strides = _TILE_STRIDES if self.protocol.tiled else _PAPER_STRIDES
        totals: dict[str, Tensor] = {}
        for kind in _KINDS:
            for prefix, pooled in _pool(block.codes, block.valid, kind, strides):
                totals |= prefixed(prefix, super().measure(pooled))
        return totals

    def scores(self, totals: Arrays) -> Arrays:
        """Return each pooling's scores."""
        scores: Arrays = {}
        for prefix in POOLINGS:
            scores |= prefixed(prefix, super().scores(under(prefix, totals)))
        return scores


class PooledCSI(LeadAccumulator):
    """The CSI of the pooled ensemble mean, and of one member's maxima.

    The stride is the window's side under every protocol: the LLMDiff paper has no pooled CSI.
    """

    specs = (
        *(
            CSI_SPEC.variant(
                prefix,
                f"{{}}, {pooling}",
                "CSI of the pooled ensemble mean, in windows that do not overlap, as in CasCast and FlowCast",
            )
            for prefix, pooling in POOLINGS.items()
        ),
        CSI_SPEC.variant(_ONE_MEMBER, "One member's {}, max 16", "One member's CSI of maxima over 16 pixels"),
    )
    whole_frames = True

    def measure(self, block: Block) -> dict[str, Tensor]:
        """Count the events in each pooling's windows."""
        truth_and_mean = torch.stack([block.truth, block.mean])
        poolings: dict[str, Block] = {}
        for kind in _KINDS:
            poolings.update(_pool(truth_and_mean, block.valid, kind, _TILE_STRIDES))
        _, poolings[_ONE_MEMBER] = next(_pool(block.codes, block.valid, "max", {16: 16}))
        totals: dict[str, Tensor] = {}
        for prefix, pooled in poolings.items():
            totals |= prefixed(prefix, csi_totals(self.protocol, pooled.members, pooled.truth))
        return totals

    def scores(self, totals: Arrays) -> Arrays:
        """Return each pooling's scores."""
        scores: Arrays = {}
        for prefix in (*POOLINGS, _ONE_MEMBER):
            scores |= prefixed(prefix, csi_scores(self.protocol, under(prefix, totals)))
        return scores


def _pool(codes: Tensor, valid: Tensor, kind: str, strides: Mapping[int, int]) -> Iterator[tuple[str, Block]]:
    """For each side and its stride, the key's prefix and the windows of (1 + M, T, H, W) inside the grid.

    A window with a missing pixel is missing. Sides and strides are powers of 2, and the strides rise.
    """
    join = torch.add if kind == "avg" else torch.maximum
    tile_side = 1
    for side, stride in strides.items():
        # Tiles first, then windows of tiles: each pixel is read once, however much the windows overlap.
        while tile_side < stride:
            codes = _join_four(codes, join, gap=1, stride=2)
            valid = _join_four(valid, torch.minimum, gap=1, stride=2)
            tile_side *= 2
        windows, complete, tiles_across = codes, valid, 1
        while tiles_across < side // stride:
            windows = _join_four(windows, join, gap=tiles_across)
            complete = _join_four(complete, torch.minimum, gap=tiles_across)
            tiles_across *= 2
        if not complete.numel():
            # The grid is smaller than a window. One missing window leaves the score undefined.
            windows = codes.new_zeros(*codes.shape[:2], 1, 1)
            complete = valid.new_zeros(len(valid), 1, 1)
        weights = complete / side**2 if kind == "avg" else complete
        yield f"{kind}{side}_", Block(windows * weights, complete)


def _join_four(values: Tensor, join: Callable[[Tensor, Tensor], Tensor], gap: int, stride: int = 1) -> Tensor:
    """Join each value with those `gap` below and beside it. PyTorch's pooling is several times slower."""
    rows = join(values[..., :-gap:stride, :], values[..., gap::stride, :])
    return join(rows[..., :-gap:stride], rows[..., gap::stride])
