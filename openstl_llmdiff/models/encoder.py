"""From observed frames to a memory at each level. Both stages have an encoder of this kind."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from openstl_llmdiff.core.checks import require_count
from openstl_llmdiff.core.errors import ConfigError
from openstl_llmdiff.core.shape import Shape
from openstl_llmdiff.models.attention import EMBEDDING_STD
from openstl_llmdiff.models.blocks import Levels, PositionEmbedding, SelfBlock
from openstl_llmdiff.models.frames import ConvStack, PatchMerge, frame_by_frame
from openstl_llmdiff.models.llama import LlamaBlock, LlamaLayer
from openstl_llmdiff.models.norm import CHANNELS_PER_GROUP


@dataclass(frozen=True)
class Stem:
    """The stages between pixels and tokens.

    Attributes:
        widths: The channels of each stage, finest first.
        scales: By how much each stage shrinks a frame's height and width.
        convs: The convolutions in each stage.
        leak: The slope of the LeakyReLU below zero.
    """

    widths: Sequence[int]
    scales: Sequence[int]
    convs: int = 2
    leak: float = 0.1

    def __post_init__(self) -> None:
        if not self.widths or len(self.widths) != len(self.scales):
            raise ConfigError("stem.widths and stem.scales need one value for each stage.")
        if any(width < CHANNELS_PER_GROUP or width % CHANNELS_PER_GROUP for width in self.widths):
            raise ConfigError(
                f"stem.widths must be multiples of {CHANNELS_PER_GROUP}, not {list(self.widths)}."
            )
        for count in (self.convs, *self.scales):
            require_count("Each of stem.convs and stem.scales", count)


class Canvas:
    """A frame padded with dry pixels until the stem and all levels divide it.

    Attributes:
        pixels: The pixels of a padded frame.
        grids: The rows and columns of tokens at each level.
    """

    def __init__(self, shape: Shape, stem: Stem, levels: Levels) -> None:
        self.height, self.width = shape.height, shape.width
        strides = [math.prod(stem.scales) * 2**level for level in range(len(levels))]
        below = -shape.height % strides[-1]
        right = -shape.width % strides[-1]
        self.padding = (0, right, 0, below)
        height, width = shape.height + below, shape.width + right
        self.pixels = height * width
        self.grids = [(height // stride, width // stride) for stride in strides]

    def enter(self, frames: Tensor) -> Tensor:
        """(B, T, C, H, W) -> padded (B, T, H, W, C)."""
        padded = F.pad(frames, self.padding) if any(self.padding) else frames
        return rearrange(padded, "b t c h w -> b t h w c").contiguous()

    def leave(self, pixels: Tensor) -> Tensor:
        """Padded (B, T, H, W, C) -> (B, T, C, H, W)."""
        return rearrange(pixels[:, :, : self.height, : self.width], "b t h w c -> b t c h w")


class Encoder(nn.Module):
    """A convolutional stem, then a block of self-attention at each level.

    Args:
        shape: The frames that it reads.
        stem: The stages between pixels and tokens.
        levels: The transformer's levels.
        global_vectors: How many vectors all cuboids share.
        llama: A frozen layer to put on the coarsest level, or None.
    """

    def __init__(
        self, shape: Shape, stem: Stem, levels: Levels, global_vectors: int, llama: LlamaLayer | None
    ) -> None:
        super().__init__()
        require_count("global_vectors", global_vectors, least=0)
        self.canvas = Canvas(shape, stem, levels)
        grids = [(shape.observed, *grid) for grid in self.canvas.grids]
        stage_inputs = [shape.channels, *stem.widths[:-1]]
        stage_outputs = [*stem.widths[:-1], levels.widths[0]]
        self.convs = nn.ModuleList(
            ConvStack(channels, width, stem.convs, stem.leak)
            for channels, width in zip(stage_inputs, stem.widths, strict=True)
        )
        self.merges = nn.ModuleList(map(PatchMerge, stem.widths, stage_outputs, stem.scales))
        self.position = PositionEmbedding(grids[0], levels.widths[0])
        self.blocks = nn.ModuleList(
            SelfBlock(levels, level, grid, global_vectors > 0) for level, grid in enumerate(grids)
        )
        self.down = nn.ModuleList(PatchMerge(fine, coarse, 2) for fine, coarse in pairwise(levels.widths))
        self.vectors = None
        if global_vectors:
            self.vectors = nn.Parameter(EMBEDDING_STD * torch.randn(global_vectors, levels.widths[0]))
            self.vectors_down = nn.ModuleList(nn.Linear(*widths) for widths in pairwise(levels.widths))
        self.llama = nn.Identity() if llama is None else LlamaBlock(levels.widths[-1], llama)

    def _stem(self, tokens: Tensor) -> Tensor:
        for convs, merge in zip(self.convs, self.merges, strict=True):
            tokens = merge(convs(tokens))
        return tokens

    def forward(self, observed: Tensor) -> list[Tensor]:
        """(B, T, C, H, W) -> the tokens (B, T, h, w, c) of each level, finest first."""
        pixels = self.canvas.enter(observed)
        tokens = self.position(frame_by_frame(self._stem, pixels, self.canvas.pixels))
        vectors = None if self.vectors is None else self.vectors.expand(len(tokens), -1, -1)
        memory = []
        for level, block in enumerate(self.blocks):
            if level:
                tokens = self.down[level - 1](tokens)
                vectors = None if vectors is None else self.vectors_down[level - 1](vectors)
            stream, vectors = block(tokens, vectors)
            tokens = stream.total()
            memory.append(tokens)
        return [*memory[:-1], self.llama(tokens)]
