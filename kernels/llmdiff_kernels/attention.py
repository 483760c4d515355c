"""Cuboid attention: the public operator, which checks its arguments and picks an implementation."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from . import attention_op, plain_attention
from .arguments import autocast, require_dropout
from .backends import MAX_TILE_TOKENS, Limits, runs_kernel
from .cuboids import Cuboids, grid_of

MAX_HEAD_SIZE = 128
MAX_GLOBAL_KEYS = 32
MAX_TOKENS = 2**28 - 1  # tokens are numbered in 32 bits, and padding can double each of the three axes
MAX_BIAS_ELEMENTS = 2**31 - 1


def cuboid_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cuboids: Cuboids,
    *,
    bias: Tensor | None = None,
    global_scores: Tensor | None = None,
    global_values: Tensor | None = None,
    dropout: float = 0.0,
    backend: str = "auto",
) -> Tensor:
    """Softmax attention within each cuboid of a grid of tokens, scaled by `D ** -0.5`.

    Padding is masked, and a shifted cuboid does not attend across the edge that it wraps around.
    Every tensor argument gets a gradient.

    Args:
        q: (B, T, H, W, heads, D). Like `k` and `v`, it may be a strided view of a projection's output.
        k: (B, Tk, H, W, heads, D). `Tk` may differ from `T` if `cuboids.size[0]` is None.
        v: Shaped like `k`.
        cuboids: Which tokens attend to each other.
        bias: (heads, Nq, Nk), added to the logits of every cuboid, whose tokens are in row-major
            (t, h, w) order. It may be float32 whatever the type of `q`.
        global_scores: (B, T, H, W, heads, G): each token's logits, already scaled, for G further keys
            that join its softmax.
        global_values: (B, G, heads, D): the values of those keys.
        dropout: The share of attention weights to drop. Pass 0 when not training.
        backend: See `resolve_backend`.

    Returns:
        (B, T, H, W, heads, D), contiguous.

    Raises:
        ValueError: If the arguments do not fit each other, or `backend` is "triton" and cannot serve them.
    """
    if not q.ndim == k.ndim == v.ndim == 6:
        raise ValueError(
            f"q, k and v must be (B, T, H, W, heads, D), but have {q.ndim}, {k.ndim} and {v.ndim} axes."
        )
    return packed_cuboid_attention(
        [q.unsqueeze(4), k.unsqueeze(4), v.unsqueeze(4)],
        cuboids,
        bias=bias,
        global_scores=global_scores,
        global_values=global_values,
        dropout=dropout,
        backend=backend,
    )


def packed_cuboid_attention(
    projections: Sequence[Tensor],
    cuboids: Cuboids,
    *,
    bias: Tensor | None = None,
    global_scores: Tensor | None = None,
    global_values: Tensor | None = None,
    dropout: float = 0.0,
    backend: str = "auto",
) -> Tensor:
    """`cuboid_attention` on projections that hold several of q, k and v.

    The kernel writes each projection's gradient in one piece, where separate views of it would have
    autograd stack three gradients into a fourth tensor.

    Args:
        projections: Tensors (B, T, H, W, n, heads, D) that hold q, k and v in this order along `n`:
            `[qkv]` for self-attention, or `[q, kv]` for cross-attention.
        cuboids: As for `cuboid_attention`, like all that follow.
        bias: (heads, Nq, Nk).
        global_scores: (B, T, H, W, heads, G).
        global_values: (B, G, heads, D).
        dropout: The share of attention weights to drop.
        backend: See `resolve_backend`.

    Returns:
        (B, T, H, W, heads, D), contiguous.
    """
    parts = [x.shape[4] if x.ndim == 7 else 0 for x in projections]
    if 0 in parts or sum(parts) != 3:
        raise ValueError(
            "Projections must be (B, T, H, W, n, heads, D), with the n adding up to 3, "
            f"but are {[tuple(x.shape) for x in projections]}."
        )
    if (global_scores is None) != (global_values is None):
        raise ValueError("global_scores and global_values go together: pass both or neither.")
    require_dropout(dropout)
    projections = [autocast(x) for x in projections]
    global_values = None if global_values is None else autocast(global_values)
    # For each of q, k and v, the projection that holds it.
    q, k, v = (x for x in projections for _ in range(x.shape[4]))
    _check_shapes(q, k, v, cuboids, bias, global_scores, global_values)
    _check_types(q, k=k, v=v, bias=bias, global_scores=global_scores, global_values=global_values)

    if global_scores is not None and global_scores.shape[-1] == 0:
        global_scores = global_values = None
    fused = runs_kernel(backend, [q, bias, global_scores], _kernel_limits(q, k, bias, global_scores))
    if fused and backend == "auto" and _needs_forbidden_atomics(q, k, cuboids):
        fused = False
    attend = attention_op.attend if fused else plain_attention.attend
    return attend(projections, cuboids, bias, global_scores, global_values, dropout)


def _kernel_limits(q: Tensor, k: Tensor, bias: Tensor | None, global_scores: Tensor | None) -> Limits:
    return {
        "channels in a head": (q.shape[-1], MAX_HEAD_SIZE),
        "global keys": (0 if global_scores is None else global_scores.shape[-1], MAX_GLOBAL_KEYS),
        "tokens in a sample": (max(math.prod(grid_of(q)), math.prod(grid_of(k))), MAX_TOKENS),
        "elements of bias": (0 if bias is None else bias.numel(), MAX_BIAS_ELEMENTS),
    }


def _needs_forbidden_atomics(q: Tensor, k: Tensor, cuboids: Cuboids) -> bool:
    """Whether deterministic mode would refuse the kernel's backward pass, as a cuboid spans several tiles."""
    if not (torch.is_grad_enabled() and torch.are_deterministic_algorithms_enabled()):
        return False
    return any(math.prod(cuboids.extent(grid_of(x))) > MAX_TILE_TOKENS[q.itemsize] for x in (q, k))


def _check_shapes(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cuboids: Cuboids,
    bias: Tensor | None,
    global_scores: Tensor | None,
    global_values: Tensor | None,
) -> None:
    q_shape, k_shape, v_shape = ((*x.shape[:4], *x.shape[5:]) for x in (q, k, v))
    batch, frames, height, width, heads, head_size = q_shape
    key_frames = k_shape[1]
    if min(frames, key_frames, height, width, heads, head_size) == 0:
        raise ValueError(f"Only the batch may be empty, but q is {q_shape} and k is {k_shape}.")
    if key_frames != frames and cuboids.size[0] is not None:
        raise ValueError(
            f"q has {frames} frames and k has {key_frames}, so cuboids must span time: size[0] must be None."
        )

    shapes = [("k", k_shape, (batch, key_frames, height, width, heads, head_size)), ("v", v_shape, k_shape)]
    if bias is not None:
        queries = math.prod(cuboids.extent(grid_of(q)))
        keys = math.prod(cuboids.extent((key_frames, height, width)))
        shapes.append(("bias", tuple(bias.shape), (heads, queries, keys)))
    if global_scores is not None and global_values is not None:
        global_keys = global_scores.shape[-1] if global_scores.ndim else 0
        shapes.append(("global_scores", tuple(global_scores.shape), (*q_shape[:5], global_keys)))
        shapes.append(("global_values", tuple(global_values.shape), (batch, global_keys, heads, head_size)))
    for name, shape, expected in shapes:
        if shape != expected:
            raise ValueError(f"For q of shape {q_shape}, {name} must be {expected}, not {shape}.")


def _check_types(q: Tensor, **others: Tensor | None) -> None:
    for name, x in {"q": q, **others}.items():
        if x is None:
            continue
        if x.device != q.device:
            raise ValueError(f"q is on {q.device}, but {name} is on {x.device}.")
        if not x.is_floating_point():
            raise ValueError(f"{name} must hold floating-point numbers, not {x.dtype}.")
        if x.dtype != q.dtype and name not in ("bias", "global_scores"):
            raise ValueError(f"q is {q.dtype}, so {name} must be too, not {x.dtype}.")
