"""GroupNorm on channels-last images, with a bias before it and LeakyReLU after it.

An image is too large for one program, so each direction has three launches: sums over each chunk, their
totals for each group, and the result. The images are read twice, and nothing is added atomically.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from .images import (
    Tiling,
    leaky,
    load_channels,
    load_tile,
    pixels_at,
    store_partial,
    store_tile,
    this_image,
    tiling_of,
)
from .launch import launch


@dataclass(frozen=True)
class Groups:
    """What the kernels know of the groups at compile time."""

    count: int  # in an image
    size: int  # channels in a group
    rows: int  # an image's chunks, rounded up to a power of two
    columns: int  # `size`, rounded up likewise
    weight_step: int  # 1 if each image has its own row of weight and bias, and 0 if all share one


@triton.jit
def group_norm_moments(
    x: tl.tensor, mean_partials: tl.tensor, square_partials: tl.tensor, T: tl.constexpr
) -> None:
    """Write each channel's mean over a chunk, and its sum of squared differences from that mean.

    This is Welford's method. On a mostly dry frame, the mean square less the squared mean would cancel.
    """
    count = tl.full([T.rows, 1], 0.0, tl.float32)
    mean = tl.full([T.rows, T.columns], 0.0, tl.float32)
    squares = tl.full([T.rows, T.columns], 0.0, tl.float32)
    for step in range(T.steps):
        pixel = pixels_at(step, T)
        present = (pixel < T.pixels)[:, None]
        value = load_tile(x, pixel, T)
        difference = tl.where(present, value - mean, 0.0)
        count += present.to(tl.float32)
        mean += difference * (1.0 / (step + 1))
        squares += difference * (value - mean)
    chunk_mean = tl.sum(count * mean, 0) / tl.sum(count)
    chunk_mean += tl.sum(count * (mean - chunk_mean[None, :]), 0) / tl.sum(count)  # that sum's rounding
    difference = mean - chunk_mean[None, :]
    store_partial(mean_partials, chunk_mean, T)
    store_partial(square_partials, tl.sum(squares + count * difference * difference, 0), T)


@triton.jit
def _this_group(T: tl.constexpr, G: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For a program that serves one group: its image, its channels (columns,), and which of them exist."""
    member = tl.arange(0, G.columns)
    image = (tl.program_id(0) // G.count).to(tl.int64)
    return image, tl.program_id(0) % G.count * G.size + member, member < G.size


@triton.jit
def _load_partials(table: tl.tensor, T: tl.constexpr, G: tl.constexpr) -> tl.tensor:
    """This group's part (rows, columns) of a table (images, chunks, channels), with zeros past the ends."""
    image, channel, present = _this_group(T, G)
    chunk = tl.arange(0, G.rows)[:, None]
    offset = (image * T.chunks + chunk) * T.channels + channel[None, :]
    return tl.load(table + offset, mask=(chunk < T.chunks) & present[None, :], other=0.0)


@triton.jit
def group_norm_statistics(
    mean_partials: tl.tensor,
    square_partials: tl.tensor,
    input_bias: tl.tensor,
    centre: tl.tensor,
    inverse_std: tl.tensor,
    T: tl.constexpr,
    G: tl.constexpr,
    EPS: tl.constexpr,
) -> None:
    """Write two tables (images, channels) with which `(x - centre) * inverse_std` is normalised."""
    image, channel, present = _this_group(T, G)
    chunk_pixels: tl.constexpr = T.steps * T.rows
    pixels_left = T.pixels - tl.arange(0, G.rows) * chunk_pixels
    pixels_in_chunk = tl.minimum(tl.maximum(pixels_left, 0), chunk_pixels)
    share = tl.where(present[None, :], pixels_in_chunk[:, None] / (T.pixels * G.size), 0.0)

    bias = tl.full([G.columns], 0.0, tl.float32)
    if input_bias is not None:
        bias = tl.load(input_bias + channel, mask=present, other=0.0).to(tl.float32)
    means = _load_partials(mean_partials, T, G) + bias[None, :]
    mean = tl.sum(share * means)
    within_chunks = tl.sum(_load_partials(square_partials, T, G)) / (T.pixels * G.size)
    between_chunks = tl.sum(share * (means - mean) * (means - mean))

    offset = image * T.channels + channel
    tl.store(centre + offset, mean - bias, mask=present)
    tl.store(inverse_std + offset, tl.rsqrt(within_chunks + between_chunks + EPS), mask=present)


@triton.jit
def _load_coefficients(
    centre: tl.tensor,
    inverse_std: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    T: tl.constexpr,
    G: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """This image's row (1, columns) of each of the four tables."""
    image = this_image(T)
    return (
        load_channels(centre, image, T),
        load_channels(inverse_std, image, T),
        load_channels(weight, image * G.weight_step, T),
        load_channels(bias, image * G.weight_step, T),
    )


@triton.jit
def _normalise(value: tl.tensor, coefficients: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A tile with mean 0 and variance 1, and that tile after the weight and bias."""
    centre, inverse_std, weight, bias = coefficients
    normalised = (value - centre) * inverse_std
    return normalised, normalised * weight + bias


@triton.jit
def group_norm_forward(
    x: tl.tensor,
    centre: tl.tensor,
    inverse_std: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    T: tl.constexpr,
    G: tl.constexpr,
    SLOPE: tl.constexpr,
) -> None:
    """Write `out`."""
    coefficients = _load_coefficients(centre, inverse_std, weight, bias, T, G)
    for step in range(T.steps):
        pixel = pixels_at(step, T)
        pre_activation = _normalise(load_tile(x, pixel, T), coefficients)[1]
        store_tile(out, pixel, leaky(pre_activation, pre_activation, SLOPE), T)


@triton.jit
def group_norm_gradient_sums(
    x: tl.tensor,
    centre: tl.tensor,
    inverse_std: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    d_out: tl.tensor,
    d_weight_partials: tl.tensor,
    d_bias_partials: tl.tensor,
    T: tl.constexpr,
    G: tl.constexpr,
    SLOPE: tl.constexpr,
) -> None:
    """Write each chunk's share of the gradients of the weight and the bias."""
    coefficients = _load_coefficients(centre, inverse_std, weight, bias, T, G)
    d_weight = tl.full([T.rows, T.columns], 0.0, tl.float32)
    d_bias = tl.full([T.rows, T.columns], 0.0, tl.float32)
    for step in range(T.steps):
        pixel = pixels_at(step, T)
        normalised, pre_activation = _normalise(load_tile(x, pixel, T), coefficients)
        d_pre_activation = leaky(load_tile(d_out, pixel, T), pre_activation, SLOPE)
        d_weight += d_pre_activation * normalised
        d_bias += d_pre_activation
    store_partial(d_weight_partials, tl.sum(d_weight, 0), T)
    store_partial(d_bias_partials, tl.sum(d_bias, 0), T)


@triton.jit
def group_norm_gradient_totals(
    d_weight_partials: tl.tensor,
    d_bias_partials: tl.tensor,
    weight: tl.tensor,
    d_weight: tl.tensor,
    d_bias: tl.tensor,
    projection: tl.tensor,
    mean_gradient: tl.tensor,
    T: tl.constexpr,
    G: tl.constexpr,
) -> None:
    """Write four tables (images, channels).

    With g the gradient of the normalised values, `projection` is a group's mean of g times those values,
    and `mean_gradient` is its mean of g.
    """
    image, channel, present = _this_group(T, G)
    weights = tl.load(weight + image * G.weight_step * T.channels + channel, mask=present, other=0.0)
    d_weights = tl.sum(_load_partials(d_weight_partials, T, G), 0)
    d_biases = tl.sum(_load_partials(d_bias_partials, T, G), 0)
    offset = image * T.channels + channel
    tl.store(d_weight + offset, d_weights, mask=present)
    tl.store(d_bias + offset, d_biases, mask=present)
    tl.store(projection + offset, tl.sum(weights * d_weights) / (T.pixels * G.size), mask=present)
    tl.store(mean_gradient + offset, tl.sum(weights * d_biases) / (T.pixels * G.size), mask=present)


@triton.jit
def group_norm_backward(
    x: tl.tensor,
    centre: tl.tensor,
    inverse_std: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    d_out: tl.tensor,
    projection: tl.tensor,
    mean_gradient: tl.tensor,
    d_x: tl.tensor,
    d_input_bias_partials: tl.tensor,
    T: tl.constexpr,
    G: tl.constexpr,
    SLOPE: tl.constexpr,
) -> None:
    """Write `d_x`, and its sum over each chunk."""
    coefficients = _load_coefficients(centre, inverse_std, weight, bias, T, G)
    inverse_std_row = coefficients[1]
    weight_row = coefficients[2]
    projection_row = load_channels(projection, this_image(T), T)
    mean_gradient_row = load_channels(mean_gradient, this_image(T), T)
    d_input_bias = tl.full([T.rows, T.columns], 0.0, tl.float32)
    for step in range(T.steps):
        pixel = pixels_at(step, T)
        normalised, pre_activation = _normalise(load_tile(x, pixel, T), coefficients)
        d_normalised = leaky(load_tile(d_out, pixel, T), pre_activation, SLOPE) * weight_row
        gradient = (d_normalised - mean_gradient_row - normalised * projection_row) * inverse_std_row
        store_tile(d_x, pixel, gradient, T)
        d_input_bias += tl.where((pixel < T.pixels)[:, None], gradient, 0.0)
    store_partial(d_input_bias_partials, tl.sum(d_input_bias, 0), T)


@functools.cache
def _groups_of(tiling: Tiling, count: int, weight_step: int) -> Groups:
    size = tiling.channels // count
    rows = triton.next_power_of_2(tiling.chunks)
    return Groups(count, size, rows, triton.next_power_of_2(size), weight_step)


def _tables(count: int, images: Tensor, *rows: int) -> tuple[Tensor, ...]:
    """`count` float32 tables (images, *rows, channels)."""
    shape = len(images), *rows, images.shape[1]
    return tuple(images.new_empty(shape, dtype=torch.float32) for _ in range(count))


class GroupNormLeakyRelu(torch.autograd.Function):
    """`group_norm_leaky_relu` on checked arguments. `weight` and `bias` are both (C,) or both (N, C)."""

    @staticmethod
    def forward(
        ctx: Any,
        images: Tensor,
        input_bias: Tensor | None,
        weight: Tensor,
        bias: Tensor,
        group_count: int,
        eps: float,
        slope: float,
    ) -> Tensor:
        """Start the kernels, and keep the images and their statistics."""
        count, channels, height, width = images.shape
        tiling = tiling_of(height * width, channels)
        groups = _groups_of(tiling, group_count, weight_step=weight.ndim - 1)
        images = images.contiguous(memory_format=torch.channels_last)
        input_bias = None if input_bias is None else input_bias.contiguous()

        partials = _tables(2, images, tiling.chunks)
        launch(group_norm_moments, count * tiling.chunks, images, *partials, tiling)
        statistics = _tables(2, images)
        launch(
            group_norm_statistics,
            count * groups.count,
            *partials,
            input_bias,
            *statistics,
            tiling,
            groups,
            eps,
        )
        inputs = images, *statistics, weight.contiguous(), bias.contiguous()
        out = torch.empty_like(images)
        launch(group_norm_forward, count * tiling.chunks, *inputs, out, tiling, groups, slope)
        ctx.save_for_backward(*inputs)
        ctx.settings = tiling, groups, slope
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        """The gradients of the four tensors. Autograd sums them over the images where a tensor is (C,)."""
        images, _, _, weight, _ = inputs = ctx.saved_tensors
        tiling, groups, _ = ctx.settings
        chunks = len(images) * tiling.chunks
        d_out = d_out.contiguous(memory_format=torch.channels_last)

        *partials, d_input_bias_partials = _tables(3, images, tiling.chunks)
        launch(group_norm_gradient_sums, chunks, *inputs, d_out, *partials, *ctx.settings)
        d_weight, d_bias, *means = totals = _tables(4, images)
        launch(
            group_norm_gradient_totals, len(images) * groups.count, *partials, weight, *totals, tiling, groups
        )
        d_images = torch.empty_like(images)
        launch(
            group_norm_backward,
            chunks,
            *inputs,
            d_out,
            *means,
            d_images,
            d_input_bias_partials,
            *ctx.settings,
        )
        d_input_bias = d_input_bias_partials if ctx.needs_input_grad[1] else None
        return d_images, d_input_bias, d_weight, d_bias, None, None, None
