"""Cuboid self- and cross-attention layers. Tokens are (B, T, H, W, C), global vectors (B, G, C)."""

import math
from functools import cache

import torch
import torch.nn.functional as F
from einops import einsum, rearrange
from torch import Tensor, nn

from llmdiff_kernels import Cuboids, packed_cuboid_attention
from llmdiff_kernels.cuboids import Grid, grid_of
from llmdiff_kernels.dropout import drop
from openstl_llmdiff.models.norm import HasKernel, Residual, ResidualNorm

EMBEDDING_STD = 0.02  # the reference's initial size of trained tables and vectors


class Dropout(nn.Dropout):
    """Dropout with the kernels package's masks, which a CPU draws several times faster."""

    @property
    def share(self) -> float:
        """The share to drop now: none outside training."""
        return self.p if self.training else 0.0

    def forward(self, input: Tensor) -> Tensor:
        """Drop that share of a tensor's elements, and scale up the others."""
        return drop(input, self.p) if self.training else input


class RelativeBias(nn.Module):
    """A trained logit for each head and each offset within a cuboid of at most `span` tokens."""

    def __init__(self, span: Grid, heads: int) -> None:
        super().__init__()
        self.span = span
        offsets = math.prod(2 * side - 1 for side in span)
        self.table = nn.Parameter(EMBEDDING_STD * torch.randn(offsets, heads))

    def forward(self, queries: Grid, keys: Grid) -> Tensor:
        """The extents of the query and key cuboids -> (heads, Nq, Nk)."""
        rows = _table_rows(self.span, queries, keys, self.table.device)
        return F.embedding(rows, self.table).permute(2, 0, 1)


@cache
def _table_rows(span: Grid, queries: Grid, keys: Grid, device: torch.device) -> Tensor:
    """The bias table's row for each pair of tokens in a cuboid: (Nq, Nk)."""

    def positions(extent: Grid) -> Tensor:
        return torch.cartesian_prod(*[torch.arange(length, device=device) for length in extent])

    with torch.inference_mode(False):  # the cached result must also serve training
        offsets = positions(queries)[:, None] - positions(keys)
        t, h, w = (offsets[..., axis] + span[axis] - 1 for axis in range(3))
        return (t * (2 * span[1] - 1) + h) * (2 * span[2] - 1) + w


class GlobalAttention(nn.Module):
    """The exchange between all tokens and a few global vectors, which has projections of its own.

    The three projections that apply to tokens meet only the global vectors, so they are folded into
    those and never run over the tokens.
    """

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.scale = (width // heads) ** -0.5
        self.norm = nn.LayerNorm(width)
        self.token_q = nn.Linear(width, width, bias=False)
        self.kv_for_tokens = nn.Linear(width, 2 * width, bias=False)
        self.q_for_tokens = nn.Linear(width, width, bias=False)
        self.token_k = nn.Linear(width, width, bias=False)
        self.token_v = nn.Linear(width, width, bias=False)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width)
        self.dropout = Dropout(dropout)

    def forward(self, tokens: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Compute what each side gives the other.

        Args:
            tokens: (B, T, H, W, C), normalised.
            vectors: (B, G, C).

        Returns:
            The tokens' logits for the global keys (B, T, H, W, heads, G), the values that go with them
            (B, G, heads, D), and the change to the global vectors (B, G, C).
        """
        vectors = self.norm(vectors)
        # Products with the tokens go frame by frame. As one product a sample, their sums over all tokens,
        # forward or backward, would have so few outputs that most of a GPU stayed idle.
        frames = tokens.flatten(2, 3)
        keys, values = self.kv_for_tokens(vectors).unflatten(-1, (2, self.heads, -1)).unbind(2)
        scores = frames @ self._fold(keys, self.token_q).mT
        return scores.view(*tokens.shape[:4], self.heads, -1), values, self._change(frames, vectors)

    def _change(self, frames: Tensor, vectors: Tensor) -> Tensor:
        """The vectors attend to all tokens (B, T, N, C) and to each other, in one softmax."""
        queries = self.q_for_tokens(vectors).unflatten(-1, (self.heads, -1))
        token_logits = rearrange(self._fold(queries, self.token_k) @ frames.mT, "b t q n -> b q (t n)")
        q, k, v = rearrange(self.qkv(vectors), "b g (n h d) -> n b h g d", n=3, h=self.heads)
        vector_logits = (q * self.scale @ k.mT).flatten(1, 2)

        weights = self.dropout(torch.cat([token_logits, vector_logits], dim=-1).softmax(dim=-1))
        token_weights, vector_weights = weights.split([token_logits.shape[-1], vector_logits.shape[-1]], -1)
        token_weights = rearrange(token_weights, "b q (t n) -> b t q n", t=frames.shape[1])
        pooled_tokens = (token_weights @ frames).sum(1).unflatten(1, (self.heads, -1))
        from_tokens = pooled_tokens @ self._by_head(self.token_v).mT
        from_vectors = vector_weights.unflatten(1, (self.heads, -1)) @ v
        attended = rearrange(from_tokens + from_vectors, "b h g d -> b g (h d)")
        return self.dropout(self.out(attended))

    def _fold(self, vectors: Tensor, projection: nn.Linear) -> Tensor:
        """(B, G, heads, D) -> (B, 1, heads G, C), whose products with unprojected tokens are the logits."""
        folded = einsum(vectors * self.scale, self._by_head(projection), "b g h d, h d c -> b h g c")
        return folded.flatten(1, 2)[:, None]

    def _by_head(self, projection: nn.Linear) -> Tensor:
        return projection.weight.unflatten(0, (self.heads, -1))


class CuboidAttention(nn.Module, HasKernel):
    """What self- and cross-attention share.

    Args:
        width: The channels of a token.
        heads: How many heads share them.
        cuboids: Which tokens attend to each other.
        grid: The largest (T, H, W) that the bias table serves.
        dropout: The share of attention weights, and of the output, to drop in training.
    """

    def __init__(self, width: int, heads: int, cuboids: Cuboids, grid: Grid, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.cuboids = cuboids
        self.norm = ResidualNorm(width)
        self.bias = RelativeBias(cuboids.extent(grid), heads)
        self.out = nn.Linear(width, width)
        self.dropout = Dropout(dropout)

    def _attend(
        self, projections: list[Tensor], scores: Tensor | None = None, values: Tensor | None = None
    ) -> Tensor:
        """`projections` hold the queries, keys and values, in this order along their channels."""
        head_size = self.out.in_features // self.heads
        query_extent = self.cuboids.extent(grid_of(projections[0]))
        key_extent = self.cuboids.extent(grid_of(projections[-1]))
        attended = packed_cuboid_attention(
            [x.unflatten(-1, (-1, self.heads, head_size)) for x in projections],
            self.cuboids,
            bias=self.bias(query_extent, key_extent),
            global_scores=scores,
            global_values=values,
            dropout=self.dropout.share,
            backend=self.backend,
        )
        return self.out(attended.flatten(-2))


class SelfAttention(CuboidAttention):
    """Attention within each cuboid and, `with_globals`, between all tokens and the global vectors."""

    def __init__(
        self, width: int, heads: int, cuboids: Cuboids, grid: Grid, dropout: float, with_globals: bool = False
    ) -> None:
        super().__init__(width, heads, cuboids, grid, dropout)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.globals = GlobalAttention(width, heads, dropout) if with_globals else None

    def forward(self, stream: Residual, vectors: Tensor | None = None) -> tuple[Residual, Tensor | None]:
        """The stream after this layer, and the change to the global vectors if there are any."""
        tokens, normalised = self.norm(stream)
        scores = values = vectors_change = None
        if self.globals is not None:
            scores, values, vectors_change = self.globals(normalised, vectors)
        change = self._attend([self.qkv(normalised)], scores, values)
        return Residual(tokens, change, self.dropout.share), vectors_change


class CrossAttention(CuboidAttention):
    """Attention from the tokens of each cuboid to those of a memory at the same positions."""

    def __init__(self, width: int, heads: int, cuboids: Cuboids, grid: Grid, dropout: float) -> None:
        super().__init__(width, heads, cuboids, grid, dropout)
        self.q = nn.Linear(width, width, bias=False)
        self.kv = nn.Linear(width, 2 * width, bias=False)

    def forward(self, stream: Residual, memory: Tensor) -> Residual:
        """The stream after it has read a memory (B, T', H, W, C)."""
        tokens, normalised = self.norm(stream)
        change = self._attend([self.q(normalised), self.kv(memory)])
        return Residual(tokens, change, self.dropout.share)
