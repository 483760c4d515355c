"""Earthformer (Gao et al., 2022), the deterministic forecast of stage 1."""

from itertools import pairwise
from typing import Any, cast

from torch import Tensor, nn

from openstl_llmdiff.core.shape import Shape
from openstl_llmdiff.models.blocks import CrossBlock, Levels, PositionEmbedding, SelfBlock
from openstl_llmdiff.models.encoder import Encoder, Stem
from openstl_llmdiff.models.frames import ConvStack, Upsample, frame_by_frame
from openstl_llmdiff.models.llama import LlamaLayer

PUBLISHED_STEM = Stem(widths=(16, 64, 128), scales=(3, 2, 2))
PUBLISHED_LEVELS = Levels(widths=(128, 256), feed_forward=(512, 1024))


class Earthformer(nn.Module):
    """(B, observed, C, H, W) -> (B, predicted, C, H, W). The defaults are the published SEVIR model's."""

    def __init__(
        self,
        shape: Shape,
        stem: Stem = PUBLISHED_STEM,
        levels: Levels = PUBLISHED_LEVELS,
        global_vectors: int = 8,
        llama: LlamaLayer | None = None,
    ) -> None:
        super().__init__()
        self.encoder = Encoder(shape, stem, levels, global_vectors, llama)
        grids = self.encoder.canvas.grids
        self.position = PositionEmbedding((shape.predicted, *grids[-1]), levels.widths[-1])
        self.query = nn.Linear(levels.widths[-1], levels.widths[-1])
        # The frame counts only size the bias tables, which are as large as the published ones.
        longest, both = max(shape.observed, shape.predicted), shape.observed + shape.predicted
        self.blocks = nn.ModuleList(
            SelfBlock(levels, level, (longest, *grid)) for level, grid in enumerate(grids[:-1])
        )
        self.cross = nn.ModuleList(
            CrossBlock(levels, level, (both, *grid)) for level, grid in enumerate(grids)
        )
        self.up = nn.ModuleList(Upsample(coarse, fine, 2) for fine, coarse in pairwise(levels.widths))

        widths = [levels.widths[0], *reversed(stem.widths)]
        self.head_up = nn.ModuleList(map(Upsample, widths, widths, reversed(stem.scales)))
        self.head_convs = nn.ModuleList(ConvStack(*pair, stem.convs, stem.leak) for pair in pairwise(widths))
        self.out = nn.Linear(widths[-1], shape.channels)
        # Radar varies by about 0.1 on the 0..1 scale, and the last activations by about 1.
        nn.init.normal_(self.out.weight, std=0.1 / widths[-1] ** 0.5)
        nn.init.zeros_(self.out.bias)

    def forward(self, observed: Tensor) -> Tensor:
        memory = self.encoder(observed)
        tokens = self.query(self.position.table()).expand(len(observed), -1, -1, -1, -1)
        tokens = self.cross[-1](tokens, memory[-1])
        for level in reversed(range(len(self.blocks))):
            tokens, _ = self.blocks[level](self.up[level](tokens))
            tokens = self.cross[level](tokens, memory[level])
        stages = list(map(ConvStack.after, cast(Any, self.head_convs), cast(Any, self.head_up)))

        def head(tokens: Tensor) -> Tensor:
            for stage in stages:
                tokens = stage(tokens)
            return self.out(tokens)

        return self.encoder.canvas.leave(frame_by_frame(head, tokens, self.encoder.canvas.pixels))
