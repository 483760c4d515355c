"""The public operator: it checks its arguments and picks an implementation."""

import importlib.util
import math
import os
from collections.abc import Sequence

import torch
from torch import Tensor

from . import fused_op, plain
from .cuboids import Cuboids

BACKENDS = ("auto", "triton", "torch")
_HAS_TRITON = importlib.util.find_spec("triton") is not None


def resolve_backend(backend: str, device: torch.device) -> str:
    """The implementation, "triton" or "torch", that a `backend` setting means on that device."""
    if backend not in BACKENDS:
        raise ValueError(f"The attention backend is one of {', '.join(BACKENDS)}, not {backend!r}.")
    if backend == "auto":
        return "triton" if device.type == "cuda" and _HAS_TRITON else "torch"
    if backend == "triton" and not _HAS_TRITON:
        raise ValueError("The triton attention backend needs the triton package. Install it, or use 'torch'.")
    if backend == "triton" and device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        raise ValueError(
            f"The triton attention backend needs a CUDA device, not {device.type}. Use 'auto' or 'torch', "
            "or set TRITON_INTERPRET=1 to run the kernel slowly in Triton's interpreter."
        )
    return backend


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
        backend: "triton", "torch", or "auto" for Triton on CUDA and PyTorch elsewhere.

    Returns:
        (B, T, H, W, heads, D), contiguous.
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
    """
    if (
        any(x.ndim != 7 or x.shape[4] == 0 for x in projections)
        or sum([x.shape[4] for x in projections]) != 3
    ):
        raise ValueError(
            "Projections must be (B, T, H, W, n, heads, D), with the n adding up to 3, "
            f"but are {[tuple(x.shape) for x in projections]}."
        )
    device = projections[0].device
    backend = resolve_backend(backend, device)
    if device.type != "meta" and torch.is_autocast_enabled(device.type):
        dtype = torch.get_autocast_dtype(device.type)
        projections = [_autocast(x, dtype) for x in projections]
        global_values = None if global_values is None else _autocast(global_values, dtype)
    _check(projections, cuboids, bias, global_scores, global_values, dropout)
    if global_scores is not None and global_scores.shape[-1] == 0:
        global_scores = global_values = None
    attend = fused_op.attend if backend == "triton" else plain.attend
    return attend(projections, cuboids, bias, global_scores, global_values, dropout)


def _autocast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x


def _check(
    projections: Sequence[Tensor],
    cuboids: Cuboids,
    bias: Tensor | None,
    global_scores: Tensor | None,
    global_values: Tensor | None,
    dropout: float,
) -> None:
    q, k, v = (x for x in projections for _ in range(x.shape[4]))
    q_shape, k_shape, v_shape = ((*x.shape[:4], *x.shape[5:]) for x in (q, k, v))
    batch, frames, height, width, heads, dim = q_shape
    key_frames = k_shape[1]
    if min(frames, key_frames, height, width, heads, dim) == 0:
        raise ValueError(f"Only the batch may be empty, but q is {q_shape} and k is {k_shape}.")
    if key_frames != frames and cuboids.size[0] is not None:
        raise ValueError(
            f"q has {frames} frames and k has {key_frames}, so cuboids must span time: size[0] must be None."
        )
    if (global_scores is None) != (global_values is None):
        raise ValueError("global_scores and global_values go together: pass both or neither.")
    if not 0 <= dropout < 1:
        raise ValueError(f"dropout must be at least 0 and below 1, not {dropout}.")

    shapes = [("k", k_shape, (batch, key_frames, height, width, heads, dim)), ("v", v_shape, k_shape)]
    if bias is not None:
        queries, keys = (math.prod(cuboids.extent((t, height, width))) for t in (frames, key_frames))
        shapes.append(("bias", tuple(bias.shape), (heads, queries, keys)))
    if global_scores is not None and global_values is not None:
        count = global_scores.shape[-1] if global_scores.ndim else 0
        shapes.append(("global_scores", tuple(global_scores.shape), (*q_shape[:5], count)))
        shapes.append(("global_values", tuple(global_values.shape), (batch, count, heads, dim)))
    for name, shape, expected in shapes:
        if shape != expected:
            raise ValueError(f"For q of shape {q_shape}, {name} must be {expected}, not {shape}.")

    tensors = {
        "q": q,
        "k": k,
        "v": v,
        "bias": bias,
        "global_scores": global_scores,
        "global_values": global_values,
    }
    for name, x in tensors.items():
        if x is None:
            continue
        if x.device != q.device:
            raise ValueError(f"q is on {q.device}, but {name} is on {x.device}.")
        if not x.is_floating_point():
            raise ValueError(f"{name} must hold floating-point numbers, not {x.dtype}.")
        if x.dtype != q.dtype and name not in ("bias", "global_scores"):
            raise ValueError(f"q is {q.dtype}, so {name} must be too, not {x.dtype}.")
