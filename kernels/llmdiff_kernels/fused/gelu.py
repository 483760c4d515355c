"""GELU, fused with the dropout after it for training, or with the product before it for inference."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..dropout import draw_seed
from .dropout import drop, rate_of
from .launch import TILE_ELEMENTS, launch, require_exact_products

# The mask is defined on a matrix, so the flat tensor is read as rows of this many elements.
_COLUMNS = tl.constexpr(256)
_ROWS = tl.constexpr(TILE_ELEMENTS // _COLUMNS.value)
_INVERSE_SQRT_2 = tl.constexpr(0.7071067811865476)
_INVERSE_SQRT_2_PI = tl.constexpr(0.3989422804014327)

# The product's tile. With its stages it fits the shared memory of every card from sm_80 on.
_TILE_SIDE = tl.constexpr(128)
_TILE_DEPTH = tl.constexpr(32)
_PRODUCT_WARPS = 8
_PRODUCT_STAGES = 4


@triton.jit
def _normal_cdf(x: tl.tensor) -> tl.tensor:
    return 0.5 + 0.5 * tl.erf(x * _INVERSE_SQRT_2)


@triton.jit(do_not_specialize=["count"])
def linear_gelu_forward(
    tokens: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    count: int,
    WIDTH: tl.constexpr,
    HIDDEN: tl.constexpr,
) -> None:
    """Write one tile of `out` (count, HIDDEN). Programs that run together share their tokens in the cache."""
    TILES_ACROSS: tl.constexpr = (HIDDEN + _TILE_SIDE - 1) // _TILE_SIDE
    token = (tl.program_id(0) // TILES_ACROSS).to(tl.int64) * _TILE_SIDE + tl.arange(0, _TILE_SIDE)[:, None]
    unit = tl.program_id(0) % TILES_ACROSS * _TILE_SIDE + tl.arange(0, _TILE_SIDE)[None, :]
    total = tl.full([_TILE_SIDE, _TILE_SIDE], 0.0, tl.float32)
    for start in range(0, WIDTH, _TILE_DEPTH):
        channel = start + tl.arange(0, _TILE_DEPTH)
        across = channel[None, :]
        down = channel[:, None]
        token_tile = tl.load(tokens + token * WIDTH + across, (token < count) & (across < WIDTH), other=0.0)
        weight_tile = tl.load(weight + unit * WIDTH + down, (unit < HIDDEN) & (down < WIDTH), other=0.0)
        total = tl.dot(token_tile, weight_tile, total)
    total += tl.load(bias + unit, mask=unit < HIDDEN, other=0.0).to(tl.float32)
    result = (total * _normal_cdf(total)).to(out.dtype.element_ty)
    tl.store(out + token * HIDDEN + unit, result, mask=(token < count) & (unit < HIDDEN))


def linear_gelu(tokens: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """The public `linear_gelu` on checked 16-bit arguments, without dropout or gradients."""
    require_exact_products(tokens)
    hidden, width = weight.shape
    count = tokens.numel() // width
    out = tokens.new_empty((*tokens.shape[:-1], hidden))
    programs = triton.cdiv(count, _TILE_SIDE.value) * triton.cdiv(hidden, _TILE_SIDE.value)
    arguments = tokens.contiguous(), weight.contiguous(), bias.contiguous(), out, count, width, hidden
    launch(linear_gelu_forward, programs, *arguments, warps=_PRODUCT_WARPS, stages=_PRODUCT_STAGES)
    return out


@triton.jit
def gelu_dropout_pass(
    x: tl.tensor, d_out: tl.tensor, result: tl.tensor, seed: tl.tensor, elements: int, RATE: tl.constexpr
) -> None:
    """Write the output to `result`, or, given the output's gradient `d_out`, the gradient of `x`."""
    row = tl.program_id(0).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)
    column = tl.arange(0, _COLUMNS)
    offset = row[:, None] * _COLUMNS + column[None, :]
    present = offset < elements
    value = tl.load(x + offset, mask=present, other=0.0).to(tl.float32)
    normal_cdf = _normal_cdf(value)
    if d_out is None:
        undropped = value * normal_cdf
    else:
        normal_pdf = tl.exp(-0.5 * value * value) * _INVERSE_SQRT_2_PI
        gradient = tl.load(d_out + offset, mask=present, other=0.0).to(tl.float32)
        undropped = gradient * (normal_cdf + value * normal_pdf)
    dropped = drop(undropped, seed, row, column, RATE)
    tl.store(result + offset, dropped.to(result.dtype.element_ty), mask=present)


def _run(x: Tensor, d_out: Tensor | None, seed: Tensor | None, dropout: float) -> Tensor:
    result = torch.empty_like(x)
    programs = triton.cdiv(x.numel(), TILE_ELEMENTS)
    launch(gelu_dropout_pass, programs, x, d_out, result, seed, x.numel(), rate_of(dropout))
    return result


class GeluDropout(torch.autograd.Function):
    """GELU and dropout in one pass. The backward pass reads only the input, and recomputes the mask."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dropout: float) -> Tensor:
        """Start the kernel, and keep its input and seed."""
        x = x.contiguous()
        seed = draw_seed(dropout, x.device)
        ctx.save_for_backward(x, seed)
        ctx.dropout = dropout
        return _run(x, None, seed, dropout)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, None]:
        """The gradient of `x`."""
        x, seed = ctx.saved_tensors
        return _run(x, d_out.contiguous(), seed, ctx.dropout), None
