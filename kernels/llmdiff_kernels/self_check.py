"""Compares each kernel, forward and backward, with its definition on one small case."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from . import attention_op, plain_attention
from .cuboids import Cuboids
from .fused.gelu import GeluDropout, linear_gelu
from .fused.group_norm import GroupNormLeakyRelu
from .fused.layer_norm import LayerNorm
from .fused.modulation import Modulate
from .group_norm import group_norm_leaky_relu
from .layer_norm import add_layer_norm, patch_layer_norm
from .modulation import modulate

TOLERANCE = 3e-2  # relative, in the norm of each result: a few roundings in bfloat16
_EPS = 1e-5
_SLOPE = 0.1
_WINDOWS = Cuboids((2, 2, 2), shift=(1, 0, 0))

Operator = Callable[..., Tensor]


def check_kernels(device: torch.device, dtype: torch.dtype) -> None:
    """Run every kernel on `device` in `dtype`, and its definition on the CPU in float32.

    Raises:
        ArithmeticError: If an output or a gradient differs. Triton's own errors pass through.
    """
    generator = torch.Generator().manual_seed(0)  # the caller's random numbers stay as they are
    for name, (shapes, kernel, definition) in _cases(dtype).items():
        inputs = [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]
        expected = _output_and_gradients(definition, [x.float() for x in inputs])
        found = _output_and_gradients(kernel, [x.to(device) for x in inputs])
        for ours, exact in zip(found, expected, strict=True):
            error = (ours.float().cpu() - exact).norm() / exact.norm()
            if not error <= TOLERANCE:
                raise ArithmeticError(f"{name} differs from plain PyTorch by {error:.0%}")


def _output_and_gradients(operator: Operator, inputs: Sequence[Tensor]) -> list[Tensor]:
    leaves = [x.detach().requires_grad_() for x in inputs]
    output = operator(*leaves)
    d_output = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output)
    return [output.detach(), *torch.autograd.grad(output, leaves, d_output)]


def _cases(dtype: torch.dtype) -> dict[str, tuple[list[tuple[int, ...]], Operator, Operator]]:
    """For each operator: the shapes of its inputs, its kernel and its definition.

    The kernels are called directly, as the public functions wait for this check's verdict.
    """
    return {
        "cuboid_attention": (
            [(1, 3, 2, 2, 3, 1, 16), (1, 8, 8), (1, 3, 2, 2, 1, 2), (1, 2, 1, 16)],
            lambda qkv, bias, scores, values: attention_op.attend([qkv], _WINDOWS, bias, scores, values, 0.0),
            lambda qkv, bias, scores, values: plain_attention.attend(
                [qkv], _WINDOWS, bias, scores, values, 0.0
            ),
        ),
        "group_norm_leaky_relu": (
            [(1, 8, 5, 7), (8,), (8,), (8,)],
            lambda *tensors: GroupNormLeakyRelu.apply(*tensors, 2, _EPS, _SLOPE),
            lambda images, input_bias, weight, bias: group_norm_leaky_relu(
                images, 2, weight, bias, input_bias=input_bias, negative_slope=_SLOPE
            ),
        ),
        "add_layer_norm": (
            [(5, 24), (5, 24), (24,), (24,)],
            lambda *tensors: torch.stack(LayerNorm.apply(*tensors, 1, 0.0, _EPS, dtype)),
            lambda *tensors: torch.stack(add_layer_norm(*tensors)),
        ),
        "patch_layer_norm": (
            [(4, 6, 8), (32,), (32,)],
            lambda pixels, *affine: LayerNorm.apply(pixels, None, *affine, 2, 0.0, _EPS, dtype)[1],
            lambda pixels, *affine: patch_layer_norm(pixels, 2, *affine),
        ),
        "modulate": (
            [(1, 4, 6, 8), (1, 2, 3, 32), (1, 8), (1, 8)],
            lambda *tensors: Modulate.apply(*tensors, _SLOPE),
            lambda pixels, patches, *affine: modulate(
                pixels, *affine, patches=patches, negative_slope=_SLOPE
            ),
        ),
        "linear_gelu": (  # the kernel of inference, which has no gradient, plus that of training
            [(5, 16), (32, 16), (32,)],
            lambda *tensors: linear_gelu(*tensors) + GeluDropout.apply(F.linear(*tensors), 0.0),
            lambda *tensors: F.gelu(F.linear(*tensors)).detach() + F.gelu(F.linear(*tensors)),
        ),
    }
