"""A skip connection, a scale and shift, and LeakyReLU in one pass."""

import math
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


@triton.jit
def _in_patch_order(pixel: tl.tensor, WIDTH: tl.constexpr, SIDE: tl.constexpr) -> tl.tensor:
    """Where `fold_patches` puts each pixel of an image. One past the image's end stays past it."""
    row = pixel // WIDTH
    column = pixel % WIDTH
    patch = row // SIDE * (WIDTH // SIDE) + column // SIDE
    return (patch * SIDE + row % SIDE) * SIDE + column % SIDE


@triton.jit
def modulate_forward(
    pixels: tl.tensor,
    patches: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    out: tl.tensor,
    T: tl.constexpr,
    WIDTH: tl.constexpr,
    SIDE: tl.constexpr,
    SLOPE: tl.constexpr,
) -> None:
    """Write `out`."""
    scale_row = load_channels(scale, this_image(T), T)
    shift_row = load_channels(shift, this_image(T), T)
    for step in range(T.steps):
        pixel = pixels_at(step, T)
        total = load_tile(pixels, pixel, T)
        if patches is not None:
            total += load_tile(patches, _in_patch_order(pixel, WIDTH, SIDE), T)
        pre_activation = total * scale_row + shift_row
        store_tile(out, pixel, leaky(pre_activation, pre_activation, SLOPE), T)


@triton.jit
def modulate_backward(
    pixels: tl.tensor,
    patches: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    d_out: tl.tensor,
    d_pixels: tl.tensor,
    d_patches: tl.tensor,
    d_scale_partials: tl.tensor,
    d_shift_partials: tl.tensor,
    T: tl.constexpr,
    WIDTH: tl.constexpr,
    SIDE: tl.constexpr,
    SLOPE: tl.constexpr,
) -> None:
    """Write the gradients of the pixels and patches, and each chunk's share of the other two."""
    scale_row = load_channels(scale, this_image(T), T)
    shift_row = load_channels(shift, this_image(T), T)
    d_scale = tl.full([T.rows, T.columns], 0.0, tl.float32)
    d_shift = tl.full([T.rows, T.columns], 0.0, tl.float32)
    for step in range(T.steps):
        pixel = pixels_at(step, T)
        total = load_tile(pixels, pixel, T)
        if patches is not None:
            total += load_tile(patches, _in_patch_order(pixel, WIDTH, SIDE), T)
        d_pre_activation = leaky(load_tile(d_out, pixel, T), total * scale_row + shift_row, SLOPE)
        d_scale += d_pre_activation * total
        d_shift += d_pre_activation
        d_total = d_pre_activation * scale_row
        store_tile(d_pixels, pixel, d_total, T)
        if patches is not None:
            store_tile(d_patches, _in_patch_order(pixel, WIDTH, SIDE), d_total, T)
    store_partial(d_scale_partials, tl.sum(d_scale, 0), T)
    store_partial(d_shift_partials, tl.sum(d_shift, 0), T)


def _geometry(pixels: Tensor, patches: Tensor | None) -> tuple[int, Tiling, int, int]:
    """The number of programs, the tiling, an image's width and a patch's side."""
    *images, height, width, channels = pixels.shape
    tiling = tiling_of(height * width, channels)
    side = 1 if patches is None else width // patches.shape[-2]
    return math.prod(images) * tiling.chunks, tiling, width, side


class Modulate(torch.autograd.Function):
    """`modulate` on checked arguments."""

    @staticmethod
    def forward(
        ctx: Any, pixels: Tensor, patches: Tensor | None, scale: Tensor, shift: Tensor, slope: float
    ) -> Tensor:
        """Start the kernel, and keep its inputs."""
        inputs = [None if x is None else x.contiguous() for x in (pixels, patches, scale, shift)]
        programs, *geometry = _geometry(pixels, patches)
        out = pixels.new_empty(pixels.shape)
        launch(modulate_forward, programs, *inputs, out, *geometry, slope)
        ctx.save_for_backward(*inputs)
        ctx.slope = slope
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        """The gradients of the four tensors."""
        pixels, patches, scale, shift = inputs = ctx.saved_tensors
        programs, tiling, width, side = _geometry(pixels, patches)
        d_pixels = torch.empty_like(pixels)
        d_patches = None if patches is None else torch.empty_like(patches)
        partials = pixels.new_empty(
            (2, *scale.shape[:-1], tiling.chunks, tiling.channels), dtype=torch.float32
        )
        gradients = d_out.contiguous(), d_pixels, d_patches, *partials
        launch(modulate_backward, programs, *inputs, *gradients, tiling, width, side, ctx.slope)
        d_scale, d_shift = partials.sum(-2)
        return d_pixels, d_patches, d_scale.to(scale.dtype), d_shift.to(shift.dtype), None
