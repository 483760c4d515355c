"""Dropout in plain PyTorch, and the seeds of the kernels' dropout."""

import torch
import torch.nn.functional as F
from torch import Tensor

_DRAW_LEVELS = 2**16  # on a CPU, 16 random bits decide whether an element is dropped


def drop(x: Tensor, share: float) -> Tensor:
    """`F.dropout`. The CPU's generator is slow, so there each 64-bit draw decides four elements."""
    if share == 0:
        return x
    if not x.is_cpu or torch.compiler.is_compiling():
        return F.dropout(x, share)
    words = torch.empty((x.numel() + 3) // 4, dtype=torch.int64).random_(-(2**63), None)
    draws = words.view(torch.int16)[: x.numel()]
    dropped_levels = min(round(share * _DRAW_LEVELS), _DRAW_LEVELS - 1)
    kept = draws.float().ge_(dropped_levels - _DRAW_LEVELS // 2)
    factor = kept.mul_(_DRAW_LEVELS / (_DRAW_LEVELS - dropped_levels))
    return x * factor.to(x.dtype).view(x.shape)


def draw_seed(share: float, device: torch.device) -> Tensor | None:
    """A kernel's seed (1,), or None at a share of 0. It stays on the device, so a CUDA graph redraws it."""
    return torch.randint(2**63 - 1, (1,), device=device) if share > 0 else None
