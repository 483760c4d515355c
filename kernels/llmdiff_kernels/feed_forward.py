"""The first half of a transformer's feed-forward layer, whose output is the largest tensor of a block."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .arguments import autocast, require_dropout, require_tensors
from .backends import fuses
from .dropout import drop


def linear_gelu(
    tokens: Tensor, weight: Tensor, bias: Tensor, *, dropout: float = 0.0, backend: str = "auto"
) -> Tensor:
    """A linear layer, the exact GELU, and dropout.

    In training, one kernel takes the last two steps. Without gradients or dropout, and in a 16-bit type,
    one kernel takes the first two, so that the layer's own output never reaches memory.

    Args:
        tokens: (..., C).
        weight: (hidden, C).
        bias: (hidden,).
        dropout: The share of the result to drop. Pass 0 when not training.
        backend: See `resolve_backend`.

    Returns:
        (..., hidden), under autocast in the narrow type.
    """
    require_dropout(dropout)
    hidden = len(weight)
    require_tensors(tokens, weight=(weight, [hidden, tokens.shape[-1]]), bias=(bias, [hidden]))
    if not fuses(backend, [tokens, weight, bias], {}):
        linear = F.linear(tokens, weight, bias)
        activated = F.gelu(linear) if linear.requires_grad else torch.ops.aten.gelu_.default(linear)
        return drop(activated, dropout)

    from .fused import gelu

    tokens, weight = autocast(tokens), autocast(weight)
    needs_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in (tokens, weight, bias))
    if dropout == 0 and not needs_gradient and tokens.dtype == weight.dtype != torch.float32:
        return gelu.linear_gelu(tokens, weight, bias)
    return gelu.GeluDropout.apply(F.linear(tokens, weight, bias), dropout)
