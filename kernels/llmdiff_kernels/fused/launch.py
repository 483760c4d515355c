"""Allocates results and starts the kernels."""

import contextlib
import functools
import itertools
import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..cuboids import Cuboids
from .backward import cuboid_backward
from .forward import cuboid_forward
from .plan import INTERPRETED, Layout, Plan, layout, make_plan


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
    groups = plan.chunks * plan.queries.blocks
    wide: dict[str, Any] = {"dtype": torch.float32, "device": q.device}
    d_projections = [
        torch.zeros(x.shape, **wide) if plan.queries.blocks > 1 else x.new_empty(x.shape) for x in projections
    ]
    d_bias = d_scores = d_values = None
    if bias is not None and plan.split:
        d_bias = torch.zeros(1, *bias.shape, **wide)
    elif bias is not None:
        d_bias = torch.empty(len(q) * groups * plan.pack, *bias.shape, **wide)
    if global_scores is not None and global_values is not None:
        d_scores = global_scores.new_empty(global_scores.shape)
        d_values = torch.empty(len(q) * groups, *global_values.shape[1:], **wide)

    operands = [q, k, v, global_scores, global_values, d_out, *_unpack(d_projections), d_scores, d_values]
    _run(cuboid_backward, plan, operands, [_dense(bias), d_bias, seed])

    gradients = [x.to(q.dtype) for x in d_projections]
    if bias is not None and d_bias is not None:
        gradients.append(d_bias.sum(0).to(bias.dtype))
    if d_scores is not None and d_values is not None:
        gradients += [d_scores, d_values.unflatten(0, (len(q), groups)).sum(1).to(q.dtype)]
    return gradients


def start(kernel: Any, programs: int, arguments: list[Any], options: dict[str, int]) -> None:
    """The one place where a kernel is started, so that tests can compile exactly what would run."""
    kernel[(programs,)](*arguments, **options)


def _run(kernel: Any, plan: Plan, tensors: list[Tensor | None], others: list[Tensor | None]) -> None:
    q = tensors[0]
    assert q is not None
    programs = len(q) * plan.chunks * plan.queries.blocks * plan.heads
    if programs >= 2**31:
        raise ValueError(
            f"A batch of {len(q)} needs more programs than one CUDA grid holds. Split the batch."
        )
    if programs == 0:
        return
    data, layouts = zip(*map(_operand, tensors), strict=True)
    # Triton launches on the current device, wherever the tensors are.
    with torch.cuda.device(q.device) if q.is_cuda else contextlib.nullcontext():
        options = {"num_warps": plan.warps, "num_stages": plan.stages, "enable_fp_fusion": True}
        start(kernel, programs, [*data, *others, *layouts, plan], options)


def _plan(
    q: Tensor, k: Tensor, global_values: Tensor | None, cuboids: Cuboids, dropout: float, backward: bool
) -> Plan:
    if INTERPRETED and q.dtype == torch.bfloat16:
        raise ValueError("Triton's interpreter multiplies bfloat16 wrongly. Use float16 or float32 with it.")
    heads, dim = q.shape[4:]
    global_keys = 0 if global_values is None else global_values.shape[1]
    return make_plan(
        cuboids, q.shape[1:4], k.shape[1:4], heads, dim, q.itemsize, global_keys, dropout, backward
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
    return _operand(x.clone(memory_format=torch.contiguous_format)) if found is None else Operand(x, found)


@functools.cache
def _find_layout(shape: tuple[int, ...], strides: tuple[int, ...], single: bool) -> Layout | None:
    *grid, heads, width = shape
    # PyTorch gives an axis of length 1 any stride. Trusting those would only compile more variants.
    head = strides[-2] if heads > 1 else width
    spans = [(n, stride) for n, stride in zip(grid, strides[1:-2], strict=True) if n > 1]
    token = spans[-1][1] if spans else heads * head
    even = all(outer == n * inner for (_, outer), (n, inner) in itertools.pairwise(spans))
    if not even or head > token or (width > 1 and strides[-1] != 1):
        return None
    tokens = math.prod(grid)
    return layout(tokens * token if single else strides[0], token, head, tokens, width)


def _refuse_atomics(plan: Plan) -> None:
    message = (
        f"The triton attention backend's gradients are not deterministic for cuboids of {plan.keys.slots} "
        "tokens. Use smaller cuboids or the torch backend."
    )
    if not torch.is_deterministic_algorithms_warn_only_enabled():
        raise RuntimeError(message)
    warnings.warn(message, stacklevel=2)
