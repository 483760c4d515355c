"""Cuboid attention in plain PyTorch, for any device."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .cuboids import Cuboids, Grid, grid_of
from .dropout import drop

# Under this many multiplications a matrix, PyTorch's CPU product leaves BLAS for a much slower loop.
_MIN_BLAS_WORK = 400
# The CPU's softmax is up to nine times slower along a last axis that does not fill one vector.
_CPU_VECTOR_LENGTH = 8
_GRID_AXES = (1, 2, 3)


class Reordering:
    """Copies tokens from a grid into their cuboids, and back."""

    def __init__(self, cuboids: Cuboids, grid: Grid) -> None:
        self.axes = cuboids.axes(grid)
        self.grid = grid
        self.counts = [axis.cuboids for axis in self.axes]
        self.sizes = [axis.size for axis in self.axes]
        self.shifts = [axis.shift for axis in self.axes]
        self.padded = tuple([count * size for count, size in zip(self.counts, self.sizes, strict=True)])

        # Each axis is split in two. A cuboid's slots are the inner part, or the outer if it is dilated.
        self.split: list[int] = []
        cuboid_axes, slot_axes = [], []
        for axis, count in zip(self.axes, self.counts, strict=True):
            outer, inner = len(self.split) + 1, len(self.split) + 2
            self.split += [axis.size, count] if axis.dilated else [count, axis.size]
            cuboid_axes.append(inner if axis.dilated else outer)
            slot_axes.append(outer if axis.dilated else inner)
        heads_axis = len(self.split) + 1
        self.order = [0, *cuboid_axes, heads_axis, *slot_axes, heads_axis + 1]

    def to_cuboids(self, x: Tensor) -> Tensor:
        """(B, T, H, W, heads, D) -> (B, cuboids, heads, slots, D), with zeros for padding."""
        batch, *_, heads, head_size = x.shape
        if self.padded != self.grid:
            after_t, after_h, after_w = (axis.padded - axis.length for axis in self.axes)
            x = F.pad(x, [0, 0, 0, 0, 0, after_w, 0, after_h, 0, after_t])
        if any(self.shifts):
            x = x.roll([-shift for shift in self.shifts], _GRID_AXES)
        x = x.reshape(batch, *self.split, heads, head_size).permute(self.order)
        return x.reshape(batch, math.prod(self.counts), heads, math.prod(self.sizes), head_size)

    def from_cuboids(self, x: Tensor) -> Tensor:
        """The inverse of `to_cuboids`."""
        batch, _, heads, _, head_size = x.shape
        x = x.reshape(batch, *self.counts, heads, *self.sizes, head_size)
        x = x.permute([self.order.index(position) for position in range(x.ndim)])
        x = x.reshape(batch, *self.padded, heads, head_size)
        if any(self.shifts):
            x = x.roll(self.shifts, _GRID_AXES)
        if self.padded != self.grid:
            frames, height, width = self.grid
            x = x[:, :frames, :height, :width]
        return x.contiguous()

    def regions(self, device: torch.device) -> Tensor:
        """(cuboids, slots): 0 for padding, else a number shared by the tokens on one side of every wrap."""
        wraps_t, wraps_h, wraps_w = (
            torch.arange(axis.length, device=device) < axis.shift for axis in self.axes
        )
        region = 1 + 4 * wraps_t[:, None, None] + 2 * wraps_h[:, None] + wraps_w
        return self.to_cuboids(region[None, ..., None, None])[0, :, 0, :, 0]


def attend(
    projections: Sequence[Tensor],
    cuboids: Cuboids,
    bias: Tensor | None,
    global_scores: Tensor | None,
    global_values: Tensor | None,
    dropout: float,
) -> Tensor:
    """`packed_cuboid_attention` on checked arguments."""
    q, k, v = (part for projection in projections for part in _unpack(projection))
    queries = Reordering(cuboids, grid_of(q))
    keys = queries if k.shape == q.shape else Reordering(cuboids, grid_of(k))
    q = queries.to_cuboids(q)
    k = keys.to_cuboids(k)
    v = keys.to_cuboids(v)

    scores = _product(q, k.mT).mul_(q.shape[-1] ** -0.5)
    if bias is not None:
        scores += bias
    mask = visible(queries, keys, q.device)
    if mask is not None:
        scores += torch.where(mask, 0.0, -math.inf)
    all_scores = [scores]
    if global_scores is not None and global_values is not None:
        all_scores.append(queries.to_cuboids(global_scores))
        v = append_global_values(v, global_values)
    weights = drop(_joint_softmax(all_scores), dropout).to(v.dtype)
    return queries.from_cuboids(_product(weights, v))


def append_global_values(v: Tensor, global_values: Tensor) -> Tensor:
    """Values (B, cuboids, heads, slots, D) and (B, G, heads, D) -> (B, cuboids, heads, slots + G, D)."""
    by_head = global_values.transpose(1, 2)
    for_each_cuboid = by_head[:, None].expand(-1, v.shape[1], -1, -1, -1)
    return torch.cat([v, for_each_cuboid], dim=-2)


def visible(queries: Reordering, keys: Reordering, device: torch.device) -> Tensor | None:
    """(cuboids, 1, Nq, Nk): which keys each query sees, or None for all of them."""
    if queries.padded == queries.grid and not any(queries.shifts):
        return None
    # Padding sees padding, so that no row of the softmax is empty.
    return queries.regions(device)[:, None, :, None] == keys.regions(device)[:, None, None, :]


def _unpack(projection: Tensor) -> Sequence[Tensor]:
    # The gradient of `unbind` is a copy, even of a single part.
    return projection.unbind(4) if projection.shape[4] > 1 else [projection.squeeze(4)]


def _product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` for a batch of small matrices. On a CPU, those just too small for BLAS are padded up to it."""
    rows = a.shape[-2]
    work = rows * a.shape[-1] * b.shape[-1]
    if a.is_cpu and _MIN_BLAS_WORK // 2 <= work < _MIN_BLAS_WORK:
        padded_rows = (_MIN_BLAS_WORK * rows + work - 1) // work
        return (F.pad(a, (0, 0, 0, padded_rows - rows)) @ b)[..., :rows, :]
    return a @ b


def _joint_softmax(parts: list[Tensor]) -> Tensor:
    """One softmax over the last axes of all parts."""
    keys = sum(part.shape[-1] for part in parts)
    if not parts[0].is_cpu or keys >= _CPU_VECTOR_LENGTH:
        return _join(parts, -1).softmax(-1)
    keys_first = [part.movedim(-1, 0) for part in parts]
    return _join(keys_first, 0).softmax(0).movedim(0, -1)


def _join(parts: list[Tensor], axis: int) -> Tensor:
    return torch.cat(parts, axis) if len(parts) > 1 else parts[0]
