"""Cuboid attention in plain PyTorch, for any device."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .cuboids import Axis, Cuboids

Axes = tuple[Axis, ...]


def _order(axes: Axes) -> list[int]:
    """The permutation from (B, T split, H split, W split, heads, D) to (B, cuboid, heads, slot, D)."""
    cuboid = [2 * i + 1 + axis.dilated for i, axis in enumerate(axes)]
    slot = [2 * i + 2 - axis.dilated for i, axis in enumerate(axes)]
    return [0, *cuboid, 7, *slot, 8]


def to_cuboids(x: Tensor, axes: Axes) -> Tensor:
    """(B, T, H, W, heads, D) -> (B, cuboids, heads, slots, D), with zeros for padding."""
    if any(axis.padded != axis.length for axis in axes):
        x = F.pad(x, [0, 0, 0, 0, *(n for axis in axes[::-1] for n in (0, axis.padded - axis.length))])
    if any(axis.shift for axis in axes):
        x = x.roll([-axis.shift for axis in axes], (1, 2, 3))
    batch, heads, dim = x.shape[0], x.shape[4], x.shape[5]
    split = [n for a in axes for n in ((a.size, a.cuboids) if a.dilated else (a.cuboids, a.size))]
    x = x.reshape(batch, *split, heads, dim).permute(_order(axes))
    cuboids, slots = math.prod([a.cuboids for a in axes]), math.prod([a.size for a in axes])
    return x.reshape(batch, cuboids, heads, slots, dim)


def from_cuboids(x: Tensor, axes: Axes) -> Tensor:
    """The inverse of `to_cuboids`."""
    batch, heads, dim = x.shape[0], x.shape[2], x.shape[4]
    order = _order(axes)
    x = x.reshape(batch, *(a.cuboids for a in axes), heads, *(a.size for a in axes), dim)
    x = x.permute([order.index(i) for i in range(9)]).reshape(batch, *(a.padded for a in axes), heads, dim)
    if any(axis.shift for axis in axes):
        x = x.roll([axis.shift for axis in axes], (1, 2, 3))
    if any(axis.padded != axis.length for axis in axes):
        x = x[:, : axes[0].length, : axes[1].length, : axes[2].length]
    return x.contiguous()


def regions(axes: Axes, device: torch.device) -> Tensor:
    """(cuboids, slots): 0 for padding, else a number shared by the tokens on one side of every wrap."""
    t, h, w = (torch.arange(axis.length, device=device) < axis.shift for axis in axes)
    grid = 1 + 4 * t[:, None, None] + 2 * h[:, None] + w
    return to_cuboids(grid[None, ..., None, None], axes)[0, :, 0, :, 0]


def visible(query_axes: Axes, key_axes: Axes, device: torch.device) -> Tensor | None:
    """(cuboids, 1, Nq, Nk): which keys each query sees, or None for all of them."""
    if all(axis.regular for axis in query_axes):
        return None
    # Padding sees padding, so that no row of the softmax is empty.
    return regions(query_axes, device)[:, None, :, None] == regions(key_axes, device)[:, None, None, :]


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cuboids: Cuboids,
    bias: Tensor | None,
    global_scores: Tensor | None,
    global_values: Tensor | None,
    dropout: float,
) -> Tensor:
    """`cuboid_attention` on checked arguments."""
    query_axes, key_axes = (cuboids.axes((x.shape[1], x.shape[2], x.shape[3])) for x in (q, k))
    q, k, v = to_cuboids(q, query_axes), to_cuboids(k, key_axes), to_cuboids(v, key_axes)
    scores = (q @ k.mT) * q.shape[-1] ** -0.5
    if bias is not None:
        scores = scores + bias
    mask = visible(query_axes, key_axes, q.device)
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf)
    if global_scores is not None and global_values is not None:
        scores = torch.cat([scores, to_cuboids(global_scores, query_axes)], -1)
        v = torch.cat([v, global_values.transpose(1, 2)[:, None].expand(-1, v.shape[1], -1, -1, -1)], -2)
    weights = F.dropout(scores.softmax(-1), dropout).to(v.dtype)
    return from_cuboids(weights @ v, query_axes)
