"""GroupNorm, with the convolution's bias before it and the activation after it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .arguments import require_tensors
from .backends import fuses
from .modulation import image_limits

MAX_GROUP_CHANNELS = 32  # one program holds all partial sums of a group
MAX_PIXELS_FOR_TORCH_ON_CPU = 64 * 64  # see `_ColumnwiseGroupNorm`


def group_norm_leaky_relu(
    images: Tensor,
    groups: int,
    weight: Tensor,
    bias: Tensor,
    *,
    negative_slope: float,
    input_bias: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    eps: float = 1e-5,
    backend: str = "auto",
) -> Tensor:
    """`leaky_relu(group_norm(images + input_bias) * scale + shift)`, with statistics in float32.

    Args:
        images: (N, C, H, W). The kernel reads channels-last memory in place, and copies other layouts.
        groups: How many groups of adjacent channels there are.
        weight: (C,).
        bias: (C,).
        negative_slope: The activation's slope below 0.
        input_bias: (C,): the bias of the convolution that made `images`, if it has not been added yet.
        scale: (N, C): a factor for each image and channel. It goes together with `shift`.
        shift: (N, C).
        eps: Added to the variance.
        backend: See `resolve_backend`.

    Returns:
        A tensor like `images`, of the same type also under autocast.
    """
    count, channels, height, width = images.shape
    if groups < 1 or channels % groups:
        raise ValueError(f"{channels} channels do not divide into {groups} groups.")
    if (scale is None) != (shift is None):
        raise ValueError("scale and shift go together: pass both or neither.")
    require_tensors(
        images,
        weight=(weight, [channels]),
        bias=(bias, [channels]),
        input_bias=(input_bias, [channels]),
        scale=(scale, [count, channels]),
        shift=(shift, [count, channels]),
    )
    limits = {
        **image_limits(height * width, channels),
        "channels in a group": (channels // groups, MAX_GROUP_CHANNELS),
    }
    if fuses(backend, [images, weight, bias, input_bias, scale, shift], limits):
        from .fused.group_norm import GroupNormLeakyRelu

        if scale is not None and shift is not None:  # the two affine maps are one
            weight = weight * scale
            bias = torch.addcmul(shift, bias, scale)
        return GroupNormLeakyRelu.apply(images, input_bias, weight, bias, groups, eps, negative_slope)

    biased = images if input_bias is None else images + input_bias[:, None, None]
    result = _group_norm(biased, groups, weight, bias, eps)
    if scale is not None and shift is not None:
        result = torch.addcmul(shift[..., None, None], result, scale[..., None, None])
    return F.leaky_relu(result, negative_slope, inplace=negative_slope >= 0).to(images.dtype)


def _group_norm(images: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    large = images.shape[2] * images.shape[3] > MAX_PIXELS_FOR_TORCH_ON_CPU
    if large and images.is_cpu and images.is_contiguous(memory_format=torch.channels_last):
        return _ColumnwiseGroupNorm.apply(images, weight, bias, groups, eps)
    return F.group_norm(images, groups, weight, bias, eps)


class _ColumnwiseGroupNorm(torch.autograd.Function):
    """GroupNorm that sums down each column first, and then the columns in float64.

    For channels-last images, PyTorch's CPU kernel adds the pixels up one by one in float32. On a mostly dry
    frame of 384 x 384, whose roundings all fall the same way, its result is off by 1e-3.
    The backward pass is PyTorch's.
    """

    @staticmethod
    def forward(ctx: Any, images: Tensor, weight: Tensor, bias: Tensor, groups: int, eps: float) -> Tensor:
        pixels = images.permute(0, 2, 3, 1).to(weight.dtype)

        def group_mean(values: Tensor) -> Tensor:
            """(N, H, W, C) -> (N, groups)."""
            by_channel = values.mean(1).double().mean(1)
            return by_channel.unflatten(1, (groups, -1)).mean(2)

        def as_row(values: Tensor) -> Tensor:
            """(N, groups, C / groups) -> (N, 1, W, C), as a whole row vectorises better than one pixel."""
            return values.flatten(1).to(pixels)[:, None, None].repeat(1, 1, pixels.shape[2], 1)

        mean = group_mean(pixels)
        variance = (group_mean(pixels.square()) - mean.square()).clamp(min=0)
        inverse_std = (variance + eps).rsqrt()
        scale = inverse_std[..., None] * weight.view(groups, -1)
        shift = bias.view(groups, -1) - mean[..., None] * scale
        ctx.save_for_backward(images, mean.to(weight), inverse_std.to(weight), weight)
        output = torch.empty_like(images)
        torch.addcmul(as_row(shift), pixels, as_row(scale), out=output.permute(0, 2, 3, 1))
        return output

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        images, mean, inverse_std, weight = ctx.saved_tensors
        count, channels, height, width = images.shape
        sizes = count, channels, height * width, mean.shape[1]
        d_output = d_output.contiguous(memory_format=torch.channels_last)
        gradients = torch.ops.aten.native_group_norm_backward(
            d_output, images, mean, inverse_std, weight, *sizes, [True] * 3
        )
        return *gradients, None, None
