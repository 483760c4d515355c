"""The Triton kernels as PyTorch operators, which autograd, `torch.compile` and CUDA graphs can see through.

This module does not import Triton until an operator runs.
"""

import functools
import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .cuboids import Cuboids

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
MAX_HEAD_SIZE = 128
MAX_GLOBAL_KEYS = 32

# Up to three projections are separate arguments, since autograd is much slower on a list of tensors.
# `cuboids` is the size (0 for a whole axis), shift and dilation along T, H and W.
_ARGUMENTS = (
    "Tensor first, Tensor? second, Tensor? third, Tensor? bias, Tensor? global_scores, "
    "Tensor? global_values, Tensor? seed, int[] cuboids, float dropout"
)
_FORWARD, _BACKWARD = "llmdiff::cuboid_attention", "llmdiff::cuboid_attention_backward"
torch.library.define(_FORWARD, f"({_ARGUMENTS}) -> Tensor", tags=[torch.Tag.pt2_compliant_tag])
torch.library.define(
    _BACKWARD, f"(Tensor d_out, {_ARGUMENTS}) -> Tensor[]", tags=[torch.Tag.pt2_compliant_tag]
)


def attend(
    projections: Sequence[Tensor],
    cuboids: Cuboids,
    bias: Tensor | None,
    global_scores: Tensor | None,
    global_values: Tensor | None,
    dropout: float,
) -> Tensor:
    """`packed_cuboid_attention` on checked arguments."""
    _check_supported(projections, bias, global_scores)
    # The seed stays on the device, so that a replayed CUDA graph draws a new one.
    seed = torch.randint(2**63 - 1, (1,), device=projections[0].device) if dropout > 0 else None
    first, second, third = [*projections, None, None][:3]
    numbers = [*(n or 0 for n in cuboids.size), *cuboids.shift, *(int(d) for d in cuboids.dilated)]
    return torch.ops.llmdiff.cuboid_attention.default(
        first, second, third, bias, global_scores, global_values, seed, numbers, dropout
    )


def _check_supported(
    projections: Sequence[Tensor], bias: Tensor | None, global_scores: Tensor | None
) -> None:
    limits = [
        ("channels in a head", projections[0].shape[-1], MAX_HEAD_SIZE),
        ("global keys", 0 if global_scores is None else global_scores.shape[-1], MAX_GLOBAL_KEYS),
        # Tokens are numbered in 32 bits, and padding can double each of the three axes.
        ("tokens in a sample", max([math.prod(x.shape[1:4]) for x in projections]), 2**28 - 1),
        ("elements of bias", 0 if bias is None else bias.numel(), 2**31 - 1),
    ]
    for what, count, limit in limits:
        if count > limit:
            raise ValueError(
                f"The triton attention backend takes up to {limit} {what}, not {count}. "
                "Use the torch backend."
            )
    for x in (projections[0], bias, global_scores):
        if x is not None and x.dtype not in DTYPES:
            raise ValueError(
                f"The triton attention backend takes bfloat16, float16 and float32, not {x.dtype}. "
                "Use the torch backend."
            )


@functools.cache
def _launcher() -> ModuleType:
    from .fused import launch

    return launch


@functools.cache
def _cuboids(*numbers: int) -> Cuboids:
    t, h, w = (n or None for n in numbers[:3])
    return Cuboids(
        (t, h, w), (numbers[3], numbers[4], numbers[5]), (numbers[6] > 0, numbers[7] > 0, numbers[8] > 0)
    )


def _for_launcher(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    *tensors, numbers, dropout = arguments
    return [x for x in tensors[:3] if x is not None], *tensors[3:], _cuboids(*numbers), dropout


@torch.library.impl(_FORWARD, ("cpu", "cuda"))
def _forward(*arguments: Any) -> Tensor:
    return _launcher().forward(*_for_launcher(arguments))


@torch.library.impl(_BACKWARD, ("cpu", "cuda"))
def _backward(d_out: Tensor, *arguments: Any) -> list[Tensor]:
    return _launcher().backward(d_out, *_for_launcher(arguments))


@torch.library.register_fake(_FORWARD)
def _forward_shape(first: Tensor, *arguments: Any) -> Tensor:
    return first.new_empty((*first.shape[:4], *first.shape[5:]))


@torch.library.register_fake(_BACKWARD)
def _backward_shapes(d_out: Tensor, *arguments: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in arguments[:6] if x is not None]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:7])
    ctx.settings = inputs[7:]


def _differentiate(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
    tensors = ctx.saved_tensors
    gradients = iter(torch.ops.llmdiff.cuboid_attention_backward.default(d_out, *tensors, *ctx.settings))
    return *(None if x is None else next(gradients) for x in tensors[:6]), None, None, None


def _refuse_second_derivative(ctx: Any, *gradients: Any) -> None:
    raise NotImplementedError("The triton attention backend has no second derivative. Use the torch backend.")


torch.library.register_autograd(_FORWARD, _differentiate, setup_context=_remember)
torch.library.register_autograd(_BACKWARD, _refuse_second_derivative)
