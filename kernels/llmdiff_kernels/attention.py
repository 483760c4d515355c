"""The public operator: it checks its arguments and picks an implementation."""

import importlib.util
import math
import os

import torch
from torch import Tensor

from . import plain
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
    resolve_backend(backend, q.device)
    _check(q, k, v, cuboids, bias, global_scores, global_values, dropout)
    return plain.attend(q, k, v, cuboids, bias, global_scores, global_values, dropout)


def _check(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cuboids: Cuboids,
    bias: Tensor | None,
    global_scores: Tensor | None,
    global_values: Tensor | None,
    dropout: float,
) -> None:
    if q.ndim != 6 or k.ndim != 6 or 0 in (*q.shape[1:], k.shape[1]):
        raise ValueError(
            f"q and k must be (B, T, H, W, heads, D), empty in B at most, but are {tuple(q.shape)} "
            f"and {tuple(k.shape)}."
        )
    batch, frames, height, width, heads, dim = q.shape
    if k.shape[1] != frames and cuboids.size[0] is not None:
        raise ValueError(
            f"q has {frames} frames and k has {k.shape[1]}, so cuboids must span time: size[0] must be None."
        )
    if (global_scores is None) != (global_values is None):
        raise ValueError("global_scores and global_values go together: pass both or neither.")
    if not 0 <= dropout < 1:
        raise ValueError(f"dropout must be at least 0 and below 1, not {dropout}.")
    queries, keys = (math.prod(cuboids.extent((x.shape[1], height, width))) for x in (q, k))
    global_keys = 0 if global_scores is None else global_scores.shape[-1]
    for name, x, shape in (
        ("k", k, (batch, k.shape[1], height, width, heads, dim)),
        ("v", v, tuple(k.shape)),
        ("bias", bias, (heads, queries, keys)),
        ("global_scores", global_scores, (batch, frames, height, width, heads, global_keys)),
        ("global_values", global_values, (batch, global_keys, heads, dim)),
    ):
        if x is not None and x.shape != shape:
            raise ValueError(
                f"For q of shape {tuple(q.shape)}, {name} must be {shape}, not {tuple(x.shape)}."
            )
        if x is not None and x.device != q.device:
            raise ValueError(f"q is on {q.device}, but {name} is on {x.device}.")
