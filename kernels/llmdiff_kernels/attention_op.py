"""The attention kernels as PyTorch operators, which autograd, `torch.compile` and CUDA graphs see through.

This module does not import Triton until an operator runs.
"""

import functools
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .cuboids import Cuboids
from .dropout import draw_seed

# Up to three projections are separate arguments, since autograd is much slower on a list of tensors.
# `cuboids` is the size (0 for a whole axis), shift and dilation along T, H and W.
_ARGUMENTS = (
    "Tensor first, Tensor? second, Tensor? third, Tensor? bias, Tensor? global_scores, "
    "Tensor? global_values, Tensor? seed, int[] cuboids, float dropout"
)
_DIFFERENTIABLE = 6  # how many of those arguments get a gradient
_TENSORS = 7  # those and the seed
_FORWARD = "llmdiff::cuboid_attention"
_BACKWARD = "llmdiff::cuboid_attention_backward"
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
    seed = draw_seed(dropout, projections[0].device)
    first, second, third = [*projections, None, None][:3]
    return torch.ops.llmdiff.cuboid_attention.default(
        first, second, third, bias, global_scores, global_values, seed, _encode(cuboids), dropout
    )


def _encode(cuboids: Cuboids) -> list[int]:
    sizes = [size or 0 for size in cuboids.size]
    return [*sizes, *cuboids.shift, *[int(dilated) for dilated in cuboids.dilated]]


@functools.cache
def _decode(*numbers: int) -> Cuboids:
    size_t, size_h, size_w, shift_t, shift_h, shift_w, dilated_t, dilated_h, dilated_w = numbers
    return Cuboids(
        size=(size_t or None, size_h or None, size_w or None),
        shift=(shift_t, shift_h, shift_w),
        dilated=(bool(dilated_t), bool(dilated_h), bool(dilated_w)),
    )


@functools.cache
def _launcher() -> ModuleType:
    from .fused.attention import launch

    return launch


def _for_launcher(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    first, second, third, *others, cuboids, dropout = arguments
    projections = [x for x in (first, second, third) if x is not None]
    return projections, *others, _decode(*cuboids), dropout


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
    return [x.new_empty(x.shape) for x in arguments[:_DIFFERENTIABLE] if x is not None]


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:_TENSORS])
    ctx.settings = inputs[_TENSORS:]


def _differentiate(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
    tensors = ctx.saved_tensors
    computed = iter(torch.ops.llmdiff.cuboid_attention_backward.default(d_out, *tensors, *ctx.settings))
    gradients = [None if x is None else next(computed) for x in tensors[:_DIFFERENTIABLE]]
    return *gradients, None, None, None


def _refuse_second_derivative(ctx: Any, *gradients: Any) -> None:
    raise NotImplementedError("The triton attention backend has no second derivative. Use the torch backend.")


torch.library.register_autograd(_FORWARD, _differentiate, setup_context=_save_inputs)
torch.library.register_autograd(_BACKWARD, _refuse_second_derivative)
