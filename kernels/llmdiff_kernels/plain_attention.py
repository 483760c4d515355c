"""Cuboid attention in plain PyTorch, for any device."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .cuboids import Axis, Cuboids, grid_of
from .dropout import drop

Axes = tuple[Axis, ...]

# Under this many multiplications a matrix, PyTorch's CPU product leaves BLAS for a much slower loop.
_MIN_BLAS_WORK = 400
# The CPU's softmax is up to nine times slower along a last axis that does not fill one vector.
_CPU_VECTOR_LENGTH = 8
_GRID_AXES = (1, 2, 3)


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
    query_axes = cuboids.axes(grid_of(q))
    key_axes = query_axes if k.shape == q.shape else cuboids.axes(grid_of(k))
    q = to_cuboids(q, query_axes)
    k = to_cuboids(k, key_axes)
    v = to_cuboids(v, key_axes)

    scores = _product(q, k.mT).mul_(q.shape[-1] ** -0.5)
    if bias is not None:
        scores += bias
    mask = visible(query_axes, key_axes, q.device)
    if mask is not None:
        scores += torch.where(mask, 0.0, -math.inf)
    all_scores = [scores]
    if global_scores is not None and global_values is not None:
        all_scores.append(to_cuboids(global_scores, query_axes))
        v = append_global_values(v, global_values)
    weights = drop(_joint_softmax(all_scores), dropout).to(v.dtype)
    return from_cuboids(_product(weights, v), query_axes)


def to_cuboids(x: Tensor, axes: Axes) -> Tensor:
    """(B, T, H, W, heads, D) -> (B, cuboids, heads, slots, D), with zeros for padding."""
    batch, *_, heads, head_size = x.shape
    if any(axis.padded != axis.length for axis in axes):
        after_t, after_h, after_w = (axis.padded - axis.length for axis in axes)
        x = F.pad(x, [0, 0, 0, 0, 0, after_w, 0, after_h, 0, after_t])
    if any(axis.shift for axis in axes):
        x = x.roll([-axis.shift for axis in axes], _GRID_AXES)
    split = []
    for axis in axes:
        split += [axis.size, axis.cuboids] if axis.dilated else [axis.cuboids, axis.size]
    x = x.reshape(batch, *split, heads, head_size).permute(_cuboid_order(axes))
    cuboids = math.prod([axis.cuboids for axis in axes])
    slots = math.prod([axis.size for axis in axes])
    return x.reshape(batch, cuboids, heads, slots, head_size)


def from_cuboids(x: Tensor, axes: Axes) -> Tensor:
    """The inverse of `to_cuboids`."""
    batch, _, heads, _, head_size = x.shape
    order = _cuboid_order(axes)
    x = x.reshape(batch, *[axis.cuboids for axis in axes], heads, *[axis.size for axis in axes], head_size)
    x = x.permute([order.index(position) for position in range(x.ndim)])
    x = x.reshape(batch, *[axis.padded for axis in axes], heads, head_size)
    if any(axis.shift for axis in axes):
        x = x.roll([axis.shift for axis in axes], _GRID_AXES)
    if any(axis.padded != axis.length for axis in axes):
        x = x[:, : axes[0].length, : axes[1].length, : axes[2].length]
    return x.contiguous()


def append_global_values(v: Tensor, global_values: Tensor) -> Tensor:
    """Values (B, cuboids, heads, slots, D) and (B, G, heads, D) -> (B, cuboids, heads, slots + G, D)."""
    by_head = global_values.transpose(1, 2)
    for_each_cuboid = by_head[:, None].expand(-1, v.shape[1], -1, -1, -1)
    return torch.cat([v, for_each_cuboid], dim=-2)


def visible(query_axes: Axes, key_axes: Axes, device: torch.device) -> Tensor | None:
    """(cuboids, 1, Nq, Nk): which keys each query sees, or None for all of them."""
    if all(axis.regular for axis in query_axes):
        return None
    # Padding sees padding, so that no row of the softmax is empty.
    return _regions(query_axes, device)[:, None, :, None] == _regions(key_axes, device)[:, None, None, :]


def _regions(axes: Axes, device: torch.device) -> Tensor:
    """(cuboids, slots): 0 for padding, else a number shared by the tokens on one side of every wrap."""
    wraps_t, wraps_h, wraps_w = (torch.arange(axis.length, device=device) < axis.shift for axis in axes)
    region = 1 + 4 * wraps_t[:, None, None] + 2 * wraps_h[:, None] + wraps_w
    return to_cuboids(region[None, ..., None, None], axes)[0, :, 0, :, 0]


def _cuboid_order(axes: Axes) -> list[int]:
    """The permutation from (B, T split, H split, W split, heads, D) to (B, cuboid, heads, slot, D)."""
    # Each axis is split in two. A cuboid's slots are the inner part, or the outer if it is dilated.
    cuboid = [2 * index + (2 if axis.dilated else 1) for index, axis in enumerate(axes)]
    slot = [2 * index + (1 if axis.dilated else 2) for index, axis in enumerate(axes)]
    heads = 2 * len(axes) + 1
    return [0, *cuboid, heads, *slot, heads + 1]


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
    axis = 0 if parts[0].is_cpu and keys < _CPU_VECTOR_LENGTH else -1
    parts = [part.movedim(-1, axis) for part in parts]
    joined = torch.cat(parts, axis) if len(parts) > 1 else parts[0]
    return joined.softmax(axis).movedim(axis, -1)
