"""LayerNorm that gathers its input as it reads: a residual sum with dropout, or a patch of pixels.

A program holds whole tokens, so each direction is one launch. The backward pass recomputes the statistics.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..dropout import draw_seed
from .dropout import drop, rate_of
from .launch import TILE_ELEMENTS, launch

# A backward program writes partial sums for the weight and bias, which this many tiles amortise.
BACKWARD_STEPS = tl.constexpr(8)
ELEMENTS_PER_WARP = 512


@dataclass(frozen=True)
class Layout:
    """What the kernels know of the tokens at compile time. Their number is not part of it."""

    width: int  # channels in a token
    rows: int  # tokens in a tile
    columns: int  # `width` rounded up to a power of two
    side: int  # of a patch, or 1 if the input already holds tokens
    patches_across: int  # in one row of an image
    eps: float
    warps: int


@functools.cache
def _layout_of(width: int, side: int, patches_across: int, eps: float) -> Layout:
    columns = triton.next_power_of_2(width)
    rows = max(1, TILE_ELEMENTS // columns)
    return Layout(width, rows, columns, side, patches_across, eps, warps=rows * columns // ELEMENTS_PER_WARP)


@triton.jit
def _locate(tile: tl.tensor, count: tl.tensor, L: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A tile's tokens (rows,), and for its elements: their offsets in the output and input, and a mask."""
    token = tile * L.rows + tl.arange(0, L.rows)
    channel = tl.arange(0, L.columns)
    offset = token[:, None] * L.width + channel[None, :]
    input_offset = offset
    if L.side > 1:
        # Each row of a patch is one run of adjacent elements, and its next row is an image's row further on.
        RUN: tl.constexpr = L.width // L.side
        start = token // L.patches_across * (L.patches_across * L.width) + token % L.patches_across * RUN
        within_patch = channel // RUN * (L.patches_across * RUN) + channel % RUN
        input_offset = start[:, None] + within_patch[None, :]
    return token, offset, input_offset, (token < count)[:, None] & (channel < L.width)[None, :]


@triton.jit
def _load(pointers: tl.tensor, present: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask=present, other=0.0).to(tl.float32)


@triton.jit
def _token_mean(values: tl.tensor, L: tl.constexpr) -> tl.tensor:
    """(rows, columns) with zeros past the width -> (rows, 1)."""
    return tl.sum(values, 1)[:, None] / L.width


@triton.jit
def _normalise(values: tl.tensor, present: tl.tensor, L: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The tokens with mean 0 and variance 1, and the inverse of their standard deviation."""
    centred = tl.where(present, values - _token_mean(values, L), 0.0)
    inverse_std = tl.rsqrt(_token_mean(centred * centred, L) + L.eps)
    return centred * inverse_std, inverse_std


@triton.jit(do_not_specialize=["count"])
def layer_norm_forward(
    x: tl.tensor,
    change: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    seed: tl.tensor,
    total: tl.tensor,
    out: tl.tensor,
    count: int,
    L: tl.constexpr,
    RATE: tl.constexpr,
) -> None:
    """Write `out`, and `total` if there is a `change`, for `count` tokens."""
    token, offset, input_offset, present = _locate(tl.program_id(0).to(tl.int64), count, L)
    channel = tl.arange(0, L.columns)
    values = _load(x + input_offset, present)
    if change is not None:
        values += drop(_load(change + offset, present), seed, token, channel, RATE)
        # The rounded sum is normalised, as that is what the backward pass reads.
        rounded = values.to(total.dtype.element_ty)
        tl.store(total + offset, rounded, mask=present)
        values = rounded.to(tl.float32)
    weight_row = _load(weight + channel, channel < L.width)[None, :]
    bias_row = _load(bias + channel, channel < L.width)[None, :]
    result = _normalise(values, present, L)[0] * weight_row + bias_row
    tl.store(out + offset, result.to(out.dtype.element_ty), mask=present)


@triton.jit(do_not_specialize=["count"])
def layer_norm_backward(
    total: tl.tensor,
    weight: tl.tensor,
    seed: tl.tensor,
    d_total: tl.tensor,
    d_out: tl.tensor,
    d_x: tl.tensor,
    d_change: tl.tensor,
    partials: tl.tensor,
    count: int,
    L: tl.constexpr,
    RATE: tl.constexpr,
) -> None:
    """Write `d_x`, `d_change` if dropout makes it differ, and `partials` (programs, 2, width).

    Those are each program's shares of the gradients of the weight and the bias.
    """
    program = tl.program_id(0).to(tl.int64)
    channel = tl.arange(0, L.columns)
    weight_row = _load(weight + channel, channel < L.width)[None, :]
    d_weight = tl.full([L.rows, L.columns], 0.0, tl.float32)
    d_bias = tl.full([L.rows, L.columns], 0.0, tl.float32)
    for step in range(BACKWARD_STEPS):
        token, offset, input_offset, present = _locate(program * BACKWARD_STEPS + step, count, L)
        normalised, inverse_std = _normalise(_load(total + input_offset, present), present, L)
        d_result = _load(d_out + offset, present)
        d_weight += d_result * normalised
        d_bias += d_result
        d_normalised = d_result * weight_row
        projection = _token_mean(d_normalised * normalised, L)
        gradient = (d_normalised - _token_mean(d_normalised, L) - normalised * projection) * inverse_std
        if d_total is not None:
            gradient += _load(d_total + input_offset, present)
        tl.store(d_x + input_offset, gradient.to(d_x.dtype.element_ty), mask=present)
        if d_change is not None:
            dropped = drop(gradient, seed, token, channel, RATE)
            tl.store(d_change + offset, dropped.to(d_change.dtype.element_ty), mask=present)
    row = partials + program * (2 * L.width)
    tl.store(row + channel, tl.sum(d_weight, 0), mask=channel < L.width)
    tl.store(row + L.width + channel, tl.sum(d_bias, 0), mask=channel < L.width)


class LayerNorm(torch.autograd.Function):
    """`add_layer_norm`, and with `side` above 1 `patch_layer_norm`, on checked arguments."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        change: Tensor | None,
        weight: Tensor,
        bias: Tensor,
        side: int,
        dropout: float,
        eps: float,
        dtype: torch.dtype,
    ) -> tuple[Tensor, Tensor]:
        """The sum, which is `x` if there is no `change`, and the normalised tokens in `dtype`."""
        x, weight, bias = x.contiguous(), weight.contiguous(), bias.contiguous()
        width = len(weight)
        shape, patches_across = x.shape, 1
        if side > 1:
            patches_across = x.shape[-2] // side
            shape = torch.Size([*x.shape[:-3], x.shape[-3] // side, patches_across, width])
        layout = _layout_of(width, side, patches_across, eps)
        seed = total = None
        if change is not None:
            change = change.contiguous()
            seed = draw_seed(dropout, x.device)
            total = torch.empty_like(x, dtype=torch.promote_types(x.dtype, change.dtype))

        out = x.new_empty(shape, dtype=dtype)
        count = x.numel() // width
        tensors = x, change, weight, bias, seed, total, out
        programs = triton.cdiv(count, layout.rows)
        launch(layer_norm_forward, programs, *tensors, count, layout, rate_of(dropout), warps=layout.warps)
        total = x if total is None else total
        ctx.save_for_backward(total, weight, seed)
        ctx.settings = count, layout, rate_of(dropout)
        ctx.set_materialize_grads(False)
        return total, out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_total: Tensor | None, d_out: Tensor | None) -> tuple[Tensor | None, ...]:
        """The gradients of the four tensors. Autograd gives each its tensor's type."""
        total, weight, seed = ctx.saved_tensors
        count, layout, _ = ctx.settings
        d_total = None if d_total is None else d_total.contiguous()
        d_out = torch.zeros_like(total) if d_out is None else d_out.contiguous()
        d_x = torch.empty_like(total)
        d_change = None if seed is None else torch.empty_like(total)
        programs = triton.cdiv(count, layout.rows * BACKWARD_STEPS.value)
        partials = total.new_empty((programs, 2, layout.width), dtype=torch.float32)
        tensors = total, weight, seed, d_total, d_out, d_x, d_change, partials
        launch(layer_norm_backward, programs, *tensors, *ctx.settings, warps=layout.warps)
        d_weight, d_bias = partials.sum(0)
        if d_change is None and ctx.needs_input_grad[1]:
            d_change = d_x
        return d_x, d_change, d_weight, d_bias, None, None, None, None
