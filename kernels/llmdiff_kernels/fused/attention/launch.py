"""Allocates the attention kernels' results, and describes their operands."""

import functools
import itertools
import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...cuboids import Cuboids, grid_of
from ..launch import launch, require_exact_products
from .backward import cuboid_backward
from .forward import cuboid_forward
from .plan import Layout, Plan, layout, make_plan


class Operand(NamedTuple):
    """A kernel's pointer argument and its compile-time layout, or two Nones."""

    data: Tensor | None
    layout: Layout | None


def forward(
    projections: Sequence[Tensor],
    bias: Tensor | None,
    global_scores: Tensor | None,
    global_values: Tensor | None,
    seed: Tensor | None,
    cuboids: Cuboids,
    dropout: float,
) -> Tensor:
    """The output (B, T, H, W, heads, D) of `packed_cuboid_attention`."""
    q, k, v = _unpack(projections)
    plan = _plan(q, k, global_values, cuboids, dropout, backward=False)
    out = q.new_empty(q.shape)
    _run(cuboid_forward, plan, [q, k, v, global_scores, global_values, out], [_dense(bias), seed])
    return out


def backward(
    d_out: Tensor,
    projections: Sequence[Tensor],
    bias: Tensor | None,
    global_scores: Tensor | None,
    global_values: Tensor | None,
    seed: Tensor | None,
    cuboids: Cuboids,
    dropout: float,
) -> list[Tensor]:
    """The gradients of the projections, then those of the other floating-point tensors that are given."""
    q, k, v = _unpack(projections)
    plan = _plan(q, k, global_values, cuboids, dropout, backward=True)
    if plan.split and torch.are_deterministic_algorithms_enabled():
        _refuse_atomics(plan)
    groups = plan.chunks * plan.queries.blocks  # programs for one sample and head, each with its partial sums
    in_float32: dict[str, Any] = {"dtype": torch.float32, "device": q.device}
    if plan.queries.blocks > 1:  # several programs add to a key's gradient
        d_projections = [torch.zeros(x.shape, **in_float32) for x in projections]
    else:
        d_projections = [x.new_empty(x.shape) for x in projections]
    d_bias = d_scores = d_values = None
    if bias is not None and plan.split:
        d_bias = torch.zeros(1, *bias.shape, **in_float32)
    elif bias is not None:
        d_bias = torch.empty(len(q) * groups * plan.pack, *bias.shape, **in_float32)
    if global_scores is not None and global_values is not None:
        d_scores = global_scores.new_empty(global_scores.shape)
        d_values = torch.empty(len(q) * groups, *global_values.shape[1:], **in_float32)

    operands = [q, k, v, global_scores, global_values, d_out, *_unpack(d_projections), d_scores, d_values]
    _run(cuboid_backward, plan, operands, [_dense(bias), d_bias, seed])

    gradients = [x.to(q.dtype) for x in d_projections]
    if bias is not None and d_bias is not None:
        gradients.append(d_bias.sum(0).to(bias.dtype))
    if d_scores is not None and d_values is not None:
        d_values_by_sample = d_values.unflatten(0, (len(q), groups))
        gradients += [d_scores, d_values_by_sample.sum(1).to(q.dtype)]
    return gradients


def _run(kernel: Any, plan: Plan, strided: list[Tensor | None], dense: list[Tensor | None]) -> None:
    """Start a kernel whose arguments are `strided`, `dense`, the layouts of `strided`, and the plan."""
    q = strided[0]
    assert q is not None
    programs = len(q) * plan.chunks * plan.queries.blocks * plan.heads
    data, layouts = zip(*map(_operand, strided), strict=True)
    launch(kernel, programs, *data, *dense, *layouts, plan, warps=plan.warps, stages=plan.stages)


def _plan(
    q: Tensor, k: Tensor, global_values: Tensor | None, cuboids: Cuboids, dropout: float, backward: bool
) -> Plan:
    require_exact_products(q)
    heads, head_size = q.shape[4:]
    global_keys = 0 if global_values is None else global_values.shape[1]
    return make_plan(
        cuboids, grid_of(q), grid_of(k), heads, head_size, q.itemsize, global_keys, dropout, backward
    )


def _unpack(projections: Sequence[Tensor]) -> list[Tensor]:
    return [x for projection in projections for x in projection.unbind(4)]


def _dense(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


def _operand(x: Tensor | None) -> Operand:
    """Describes (B, ..., heads, width) in place if its tokens are evenly spaced rows, and else a copy."""
    if x is None:
        return Operand(None, None)
    found = _find_layout(x.shape[1:], x.stride(), len(x) == 1)
    if found is None:
        return _operand(x.clone(memory_format=torch.contiguous_format))
    return Operand(x, found)


@functools.cache
def _find_layout(shape: tuple[int, ...], strides: tuple[int, ...], one_sample: bool) -> Layout | None:
    *grid, heads, width = shape
    # PyTorch gives an axis of length 1 any stride. Trusting those would only compile more variants.
    head_stride = strides[-2] if heads > 1 else width
    spans = [(length, stride) for length, stride in zip(grid, strides[1:-2], strict=True) if length > 1]
    token_stride = spans[-1][1] if spans else heads * head_stride
    evenly_spaced = all(outer == length * inner for (_, outer), (length, inner) in itertools.pairwise(spans))
    if not evenly_spaced or head_stride > token_stride or (width > 1 and strides[-1] != 1):
        return None
    tokens = math.prod(grid)
    batch_stride = tokens * token_stride if one_sample else strides[0]
    return layout(batch_stride, token_stride, head_stride, tokens, width)


def _refuse_atomics(plan: Plan) -> None:
    message = (
        f"The triton attention backend's gradients are not deterministic for cuboids of {plan.keys.slots} "
        "tokens. Use smaller cuboids or the torch backend."
    )
    if not torch.is_deterministic_algorithms_warn_only_enabled():
        raise RuntimeError(message)
    warnings.warn(message, stacklevel=2)
