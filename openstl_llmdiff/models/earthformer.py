"""Earthformer (Gao et al., 2022), the deterministic forecast of stage 1."""

from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from openstl_llmdiff.core.shape import Shape
from openstl_llmdiff.models.blocks import CrossBlock, Levels, PositionEmbedding, SelfBlock
from openstl_llmdiff.models.encoder import Encoder, Stem
from openstl_llmdiff.models.frames import ConvStack, Layer, Upsample, frame_by_frame, start_near_dry
from openstl_llmdiff.models.llama import LlamaLayer
from openstl_llmdiff.models.norm import Residual

PUBLISHED_STEM = Stem(widths=(16, 64, 128), scales=(3, 2, 2))
PUBLISHED_LEVELS = Levels(widths=(128, 256), feed_forward=(512, 1024))


class Earthformer(nn.Module):
    """An encoder, a decoder with one query for each future token, and a convolutional head.

    The defaults are the published SEVIR model's.

    On the same weights it matches `earthformer==0.2.1` to a relative error of 1e-4 at 384 x 384, or 2e-4 on
    mostly dry frames on a CPU, where the reference's GroupNorm rounds badly. Unlike the reference, it always
    masks the padding inside a cuboid, of which the published shape has none. New weights have PyTorch's
    initialisation, a smaller output layer and larger frame embeddings.

    Args:
        shape: The frames in and out.
        stem: The stages between pixels and tokens, which the head mirrors.
        levels: The transformer's levels.
        global_vectors: How many vectors all the encoder's cuboids share.
        llama: A frozen layer to put on the coarsest memory, or None.
    """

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
        longest = max(shape.observed, shape.predicted)
        both = shape.observed + shape.predicted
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
        start_near_dry(self.out)

    def forward(self, observed: Tensor) -> Tensor:
        """(B, observed, C, H, W) -> (B, predicted, C, H, W)."""
        memory = self.encoder(observed)
        queries = self.query(self.position.table()).expand(len(observed), -1, -1, -1, -1)
        tokens = self.cross[-1](Residual(queries), memory[-1])
        for level in reversed(range(len(self.blocks))):
            stream, _ = self.blocks[level](self.up[level](tokens))
            tokens = self.cross[level](stream, memory[level])
        canvas = self.encoder.canvas
        return canvas.leave(frame_by_frame(self._head(), tokens, canvas.pixels))

    def _head(self) -> Layer:
        """The layers from tokens to pixels, with their weights folded once for all frames."""
        pairs: Any = zip(self.head_convs, self.head_up, strict=True)
        stages = [convs.after(upsample) for convs, upsample in pairs]

        def head(tokens: Tensor) -> Tensor:
            for stage in stages:
                tokens = stage(tokens)
            return self.out(tokens)

        return head
