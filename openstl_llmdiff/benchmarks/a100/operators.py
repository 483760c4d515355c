"""What CUDA would launch for each of PyTorch's operators, and for a Triton kernel."""

from typing import Any

import torch
from torch import DispatchKey, DispatchKeySet, Tensor
from torch._prims_common import suggest_memory_format
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import flop_registry

from openstl_llmdiff.benchmarks.a100.cost import META, on_device, record, size_of, tensors_in, track
from openstl_llmdiff.benchmarks.a100.redirect import ShownAsCuda, redirected

aten = torch.ops.aten
_COPIES = {"_to_copy", "copy_"}
_FILLS = {"copy_", "fill_", "zero_", "normal_", "uniform_", "bernoulli_"}  # never read their first argument
_GATHERS = {"embedding", "gather", "index", "index_select"}  # read only as much as they return
_INDEXINGS = {"index", "index_put", "index_put_", "_index_put_impl_"}  # copy indices from the host themselves
_NEED_CONTIGUOUS = {"native_layer_norm", "native_layer_norm_backward", "_softmax", "_softmax_backward_data"}


class RecordLaunches(TorchDispatchMode):
    """Records the cost of each operator on the pretended device."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if ShownAsCuda in types:
            return NotImplemented
        kwargs = kwargs or {}
        if not on_device((args, kwargs)) and kwargs.get("device") != META:
            return func(*args, **kwargs)
        if _is_written_in_python(func):
            with self:
                return redirected(func.redispatch, DispatchKeySet(DispatchKey.CUDA), *args, **kwargs)
        with torch._C.DisableTorchFunction():
            if torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), "CompositeImplicitAutograd"):
                with self:
                    return func._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
            if func._opname not in _COPIES | _INDEXINGS:
                _require_one_device(func._opname, (args, kwargs))
            if func is aten.convolution.default:
                return _convolution(*args)
            if func is aten.convolution_backward.default:
                return _convolution_backward(*args)
            if func._opname in _NEED_CONTIGUOUS:
                args = tree_map_only(Tensor, _laid_out, args)
            return _launch(func, *args, **kwargs)


def launch_triton(kernel: Any, /, *args: Any, **kwargs: Any) -> None:
    """Stands in for a Triton kernel. Its arithmetic is free, but for our one large matrix product."""
    name = kernel.fn.__name__
    _require_one_device(name, (args, kwargs))
    flops = 0
    if name == "linear_gelu_forward":
        tokens, weight = args[:2]
        flops = 2 * tokens.numel() * len(weight)
    record(name, (args, kwargs), flops)


def dropout(x: Tensor, share: float, train: bool) -> Tensor:
    """CUDA's dropout, which is one launch."""
    return aten.native_dropout(x, share, train)[0] if train and share else x


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Any = None, *args: Any, **kwargs: Any) -> Tensor:
    """`scaled_dot_product_attention`, assuming that CUDA has a fused kernel for four axes and equal heads."""
    if mask is not None and not mask.is_floating_point():
        mask = mask.to(q.dtype).log()
    if on_device(q) and q.ndim == 4 and q.shape[1] == k.shape[1]:
        return aten._scaled_dot_product_efficient_attention(q, k, v, mask, True, *args)[0]
    return aten._scaled_dot_product_attention_math(q, k, v, mask, *args, **kwargs)[0]


def _is_written_in_python(operator: Any) -> bool:
    path = operator.name().replace("::", "/")
    return bool({f"{path}/CUDA", f"{path}/CompositeExplicitAutograd"} & torch.library._impls)


def _require_one_device(name: str, arguments: Any) -> None:
    """Meta kernels take any mixture. CUDA's take only single numbers from the host."""
    if any(x.ndim and not on_device(x) for x in tensors_in(arguments)):
        raise RuntimeError(f"{name} expected all tensors on one device, but found cuda:0 and cpu.")


def _launch(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run an operator on meta tensors, and record it unless it only makes a view or allocates."""
    name = operator._opname
    result, waits = _run(operator, args, kwargs)
    read = on_device((args, {**kwargs, "out": None}))
    written = on_device(result)
    in_place = operator._schema.is_mutable and torch.Tag.inplace_view not in operator.tags
    is_view = written and {x.untyped_storage() for x in written} <= {x.untyped_storage() for x in read}
    has_effect = written or in_place or waits or "copy" in name
    if (is_view and not in_place) or "empty" in name or not has_effect:
        return track(result)

    if name in _FILLS or name.endswith("_like") or name.startswith("new_"):
        read = on_device(args[1:])
    elif name in _GATHERS:
        read = [min(args[0], written[0], key=size_of), *read[1:]]
    if in_place and result is None:
        written = on_device(args[0])
    formula = flop_registry.get(operator.overloadpacket)
    flops = formula(*args, **kwargs, out_val=result) if formula else 0
    record(name, (read, written), flops, waits)
    return track(result)


def _run(operator: Any, args: Any, kwargs: Any) -> tuple[Any, bool]:
    """The operator's result, and whether the host has to wait for it."""
    name = operator._opname
    if name in _COPIES:
        source = args[1] if name == "copy_" else args[0]
        target = kwargs.get("device") or args[0].device
        non_blocking = kwargs.get("non_blocking") or any(args[2:])
        result = operator(*(args if target == META else _as_ones_on_host(args)), **kwargs)
        return result, source.device != target and not non_blocking

    indices = tensors_in(args[1]) if name in _INDEXINGS else []
    if name == "index":
        reads_values = any(index.dtype == torch.bool for index in indices)
    else:
        reads_values = bool(
            {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*operator.tags}
        )
    if reads_values and not kwargs.get("output_size"):
        result = operator(*_as_ones_on_host(args), **kwargs)
        return tree_map_only(Tensor, lambda x: x.to(META), result), True
    return operator(*args, **kwargs), any(index.is_cpu and index.ndim for index in indices)


def _as_ones_on_host(args: Any) -> Any:
    return tree_map_only(Tensor, lambda x: torch.ones_like(x, device="cpu") if x.is_meta else x, args)


def _laid_out(x: Tensor, layout: torch.memory_format = torch.contiguous_format) -> Tensor:
    if x.is_contiguous(memory_format=layout):
        return x
    return _launch(aten.clone.default, x, memory_format=layout)


def _cudnn_layout(x: Tensor, weight: Tensor) -> torch.memory_format:
    layout = suggest_memory_format(x)
    return suggest_memory_format(weight) if layout == torch.contiguous_format else layout


def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    """For cuDNN, PyTorch gives the operands one layout, and adds the bias in a launch of its own."""
    layout = _cudnn_layout(x, weight)
    x = _laid_out(x, layout)
    weight = _laid_out(weight, layout)
    y = torch.empty_like(aten.convolution(x, weight, None, *settings), memory_format=layout)
    flops = flop_registry[aten.convolution](x, weight, None, *settings, out_val=y)
    record("convolution", (x, weight, y), flops)
    if bias is not None:
        record("bias", (y, bias, y))
    return track(y)


def _convolution_backward(d_y: Tensor, x: Tensor, weight: Tensor, bias_size: Any, *settings: Any) -> Any:
    """Each of the three gradients is a launch of its own."""
    wants_input, wants_weight, wants_bias = settings[-1]
    layout = _cudnn_layout(x, weight)
    d_y, x, weight = (_laid_out(operand, layout) for operand in (d_y, x, weight))
    flops = flop_registry[aten.convolution](x, weight, None, *settings[:-1], out_val=d_y)
    d_x = d_weight = d_bias = None
    if wants_input:
        d_x = torch.empty_like(x, memory_format=layout)
        record("convolution input gradient", (d_y, weight, d_x), flops)
    if wants_weight:
        d_weight = torch.empty_like(weight, memory_format=layout)
        record("convolution weight gradient", (d_y, x, d_weight), flops)
    if wants_bias:
        d_bias = d_y.new_empty(d_y.shape[1])
        record("bias gradient", (d_y, d_bias))
    return track((d_x, d_weight, d_bias))
