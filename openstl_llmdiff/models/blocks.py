"""Transformer blocks over tokens (B, T, H, W, C)."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from llmdiff_kernels.cuboids import Grid
from openstl_llmdiff.core.checks import require_count, require_share
from openstl_llmdiff.core.errors import ConfigError
from openstl_llmdiff.models.attention import CrossAttention, Dropout, SelfAttention
from openstl_llmdiff.models.patterns import cross_pattern, self_pattern


@dataclass(frozen=True)
class Levels:
    """The transformer's levels, finest first. Each has half the height and width of the one before."""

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
        # Frames start further apart than places: nothing else tells attention which one is the latest.
        self.frames = nn.Parameter(0.2 * torch.randn(grid[0], width))
        self.rows, self.columns = (nn.Parameter(0.02 * torch.randn(n, width)) for n in grid[1:])

    def table(self) -> Tensor:
        return self.frames[:, None, None] + self.rows[:, None] + self.columns

    def forward(self, tokens: Tensor) -> Tensor:
        return tokens + self.table()


class FeedForward(nn.Module):
    def __init__(self, width: int, hidden: int, dropout: float) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.expand = nn.Linear(width, hidden)
        self.reduce = nn.Linear(hidden, width)
        self.dropout = Dropout(dropout)

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.dropout(nn.functional.gelu(self.expand(self.norm(tokens))))
        return tokens + self.dropout(self.reduce(hidden))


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

    def forward(self, tokens: Tensor, vectors: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        for attention, feed_forward in zip(self.attention, self.feed_forward, strict=True):
            change, update = attention(tokens, vectors)
            tokens = feed_forward(tokens + change)
            if vectors is not None:
                vectors = vectors + update
        return tokens, vectors


class CrossBlock(nn.Module):
    """One cross-attention and one feed-forward layer for each cuboid shape of the pattern."""

    def __init__(self, levels: Levels, level: int, grid: Grid) -> None:
        super().__init__()
        self.attention = nn.ModuleList(
            CrossAttention(levels.widths[level], levels.heads, cuboids, grid, levels.dropout)
            for cuboids in cross_pattern(levels.cross_pattern, *grid[1:])
        )
        self.feed_forward = _feed_forwards(levels, level, len(self.attention))

    def forward(self, tokens: Tensor, memory: Tensor) -> Tensor:
        for attention, feed_forward in zip(self.attention, self.feed_forward, strict=True):
            tokens = feed_forward(tokens + attention(tokens, memory))
        return tokens
