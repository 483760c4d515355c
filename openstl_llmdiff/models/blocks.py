"""Transformer blocks over tokens (B, T, H, W, C)."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from llmdiff_kernels import linear_gelu
from llmdiff_kernels.cuboids import Grid
from openstl_llmdiff.core.checks import require_count, require_share
from openstl_llmdiff.core.errors import ConfigError
from openstl_llmdiff.models.attention import EMBEDDING_STD, CrossAttention, Dropout, SelfAttention
from openstl_llmdiff.models.norm import HasKernel, Residual, ResidualNorm
from openstl_llmdiff.models.patterns import cross_pattern, self_pattern

# Frames start further apart than rows and columns: nothing else tells attention which one is the latest.
FRAME_EMBEDDING_STD = 0.2


@dataclass(frozen=True)
class Levels:
    """The transformer's levels, finest first. Each has half the height and width of the one before.

    The patterns are `axial`, `divided_st`, `video_swin_PxM` and `spatial_lg_M` (local, then dilated). The
    cross patterns are `cross_KxK`, `cross_KxK_lg` (adds dilated cuboids) and `cross_KxK_heter` (adds shifted
    ones too).

    Attributes:
        widths: The channels of a token at each level.
        feed_forward: The hidden channels of each level's feed-forward layers.
        heads: The attention heads of every layer.
        dropout: The share of activations and attention weights to drop in training.
        pattern: The cuboids of self-attention, as `self_pattern` names them.
        cross_pattern: Those of cross-attention, as `cross_pattern` names them.
    """

    widths: Sequence[int]
    feed_forward: Sequence[int]
    heads: int = 4
    dropout: float = 0.1
    pattern: str = "axial"
    cross_pattern: str = "cross_1x1"

    def __post_init__(self) -> None:
        if not self.widths or len(self.widths) != len(self.feed_forward):
            raise ConfigError("levels.widths and levels.feed_forward need one value for each level.")
        for size in (*self.widths, *self.feed_forward, self.heads):
            require_count("Each of levels.widths, levels.feed_forward and levels.heads", size)
        require_share("levels.dropout", self.dropout)
        if any(width % self.heads for width in self.widths):
            raise ConfigError(f"levels.widths {list(self.widths)} do not divide into {self.heads} heads.")

    def __len__(self) -> int:
        return len(self.widths)


class PositionEmbedding(nn.Module):
    """Adds one trained vector each for a token's frame, row and column."""

    def __init__(self, grid: Grid, width: int) -> None:
        super().__init__()
        frames, rows, columns = grid
        self.frames = nn.Parameter(FRAME_EMBEDDING_STD * torch.randn(frames, width))
        self.rows = nn.Parameter(EMBEDDING_STD * torch.randn(rows, width))
        self.columns = nn.Parameter(EMBEDDING_STD * torch.randn(columns, width))

    def table(self) -> Tensor:
        """The sum of the three for each token: (T, H, W, C)."""
        return self.frames[:, None, None] + self.rows[:, None] + self.columns

    def forward(self, tokens: Tensor) -> Tensor:
        """(B, T, H, W, C), in the same type: under autocast the residual stream stays narrow."""
        return tokens + self.table().to(tokens.dtype)


class FeedForward(nn.Module, HasKernel):
    """A transformer's MLP, from `width` channels through `hidden` and back."""

    def __init__(self, width: int, hidden: int, dropout: float) -> None:
        super().__init__()
        self.norm = ResidualNorm(width)
        self.expand = nn.Linear(width, hidden)
        self.reduce = nn.Linear(hidden, width)
        self.dropout = Dropout(dropout)

    def forward(self, stream: Residual) -> Residual:
        """The stream after this layer."""
        tokens, normalised = self.norm(stream)
        dropout = self.dropout.share
        hidden = linear_gelu(
            normalised, self.expand.weight, self.expand.bias, dropout=dropout, backend=self.backend
        )
        return Residual(tokens, self.reduce(hidden), dropout)


def _feed_forwards(levels: Levels, level: int, count: int) -> nn.ModuleList:
    sizes = levels.widths[level], levels.feed_forward[level]
    return nn.ModuleList(FeedForward(*sizes, levels.dropout) for _ in range(count))


class SelfBlock(nn.Module):
    """One self-attention and one feed-forward layer for each cuboid shape of the pattern."""

    def __init__(self, levels: Levels, level: int, grid: Grid, with_globals: bool = False) -> None:
        super().__init__()
        self.attention = nn.ModuleList(
            SelfAttention(levels.widths[level], levels.heads, cuboids, grid, levels.dropout, with_globals)
            for cuboids in self_pattern(levels.pattern, *grid[1:])
        )
        self.feed_forward = _feed_forwards(levels, level, len(self.attention))

    def forward(self, tokens: Tensor, vectors: Tensor | None = None) -> tuple[Residual, Tensor | None]:
        """Tokens (B, T, H, W, C) and any global vectors (B, G, C) -> both after this block."""
        stream = Residual(tokens)
        for attention, feed_forward in zip(self.attention, self.feed_forward, strict=True):
            stream, vectors_change = attention(stream, vectors)
            stream = feed_forward(stream)
            if vectors is not None:
                vectors = vectors + vectors_change
        return stream, vectors


class CrossBlock(nn.Module):
    """One cross-attention and one feed-forward layer for each cuboid shape of the pattern."""

    def __init__(self, levels: Levels, level: int, grid: Grid) -> None:
        super().__init__()
        self.attention = nn.ModuleList(
            CrossAttention(levels.widths[level], levels.heads, cuboids, grid, levels.dropout)
            for cuboids in cross_pattern(levels.cross_pattern, *grid[1:])
        )
        self.feed_forward = _feed_forwards(levels, level, len(self.attention))

    def forward(self, stream: Residual, memory: Tensor) -> Tensor:
        """The tokens (B, T, H, W, C) after they have read a memory (B, T', H, W, C)."""
        for attention, feed_forward in zip(self.attention, self.feed_forward, strict=True):
            stream = feed_forward(attention(stream, memory))
        return stream.total()
