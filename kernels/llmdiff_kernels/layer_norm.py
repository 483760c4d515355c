"""LayerNorm, with the residual sum or the folding of patches that comes before it."""

import torch.nn.functional as F
from torch import Tensor

from .arguments import autocast, autocast_dtype, require_dropout, require_tensors
from .backends import fuses
from .dropout import drop
from .patches import fold_patches

MAX_WIDTH = 4096  # a program holds a whole token in its registers


def add_layer_norm(
    tokens: Tensor,
    change: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    *,
    dropout: float = 0.0,
    eps: float = 1e-5,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Add one layer's output to the residual stream, and normalise the sum for the next layer.

    Args:
        tokens: (..., C).
        change: Shaped like `tokens`, or None to add nothing.
        weight: (C,).
        bias: (C,).
        dropout: The share of `change` to drop. Pass 0 when not training.
        eps: Added to the variance.
        backend: See `resolve_backend`.

    Returns:
        The sum, and its LayerNorm in the type in which a linear layer would read `tokens`.
    """
    width = tokens.shape[-1]
    require_dropout(dropout)
    require_tensors(tokens, change=(change, tokens.shape), weight=(weight, [width]), bias=(bias, [width]))
    if fuses(backend, [tokens, change, weight, bias], {"channels in a token": (width, MAX_WIDTH)}):
        from .fused.layer_norm import LayerNorm

        return LayerNorm.apply(tokens, change, weight, bias, 1, dropout, eps, autocast_dtype(tokens))
    total = tokens if change is None else tokens + drop(change, dropout)
    normalised = F.layer_norm(total, [width], weight, bias, eps)
    return total, normalised.to(autocast_dtype(tokens))


def patch_layer_norm(
    pixels: Tensor, side: int, weight: Tensor, bias: Tensor, *, eps: float = 1e-5, backend: str = "auto"
) -> Tensor:
    """Fold each square patch of pixels into one token, and normalise it.

    Args:
        pixels: (..., H, W, C), where `side` divides H and W.
        side: A patch's height and width.
        weight: (side * side * C,), for a patch's pixels row by row.
        bias: Like `weight`.
        eps: Added to the variance.
        backend: See `resolve_backend`.

    Returns:
        (..., H / side, W / side, side * side * C), under autocast in the narrow type.
    """
    rows, columns, channels = pixels.shape[-3:]
    if rows % side or columns % side:
        raise ValueError(f"Patches of side {side} do not divide {rows} x {columns} pixels.")
    width = side * side * channels
    require_tensors(pixels, weight=(weight, [width]), bias=(bias, [width]))
    if fuses(backend, [pixels, weight, bias], {"channels in a token": (width, MAX_WIDTH)}):
        from .fused.layer_norm import LayerNorm

        _, normalised = LayerNorm.apply(pixels, None, weight, bias, side, 0.0, eps, autocast_dtype(pixels))
        return normalised
    return autocast(F.layer_norm(fold_patches(pixels, side), [width], weight, bias, eps))
