"""Passes meta tensors off as CUDA tensors: to Python code, and to PyTorch's own autocast rules."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from openstl_llmdiff.benchmarks.a100.cost import META, on_device, tensors_in

CUDA = torch.device("cuda", 0)
_PRETENDED_ATTRIBUTES = {"device": CUDA, "is_cuda": True, "is_meta": False, "get_device": CUDA.index}


class CudaAsMeta(TorchFunctionMode):
    """Turns "cuda" into "meta" on the way into PyTorch, and back on the way out."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        kwargs = dict(kwargs or {})
        attribute = getattr(func.__self__, "__name__", "") if name == "__get__" else name
        if attribute in _PRETENDED_ATTRIBUTES and on_device(args):
            return _PRETENDED_ATTRIBUTES[attribute]
        if name == "cuda":
            return args[0].to(META, non_blocking=kwargs.get("non_blocking", False))
        if name == "to":
            args = [_as_meta(value) for value in args]
        if "device" in kwargs:
            kwargs["device"] = _as_meta(kwargs["device"])
        if name in ("tensor", "as_tensor") and kwargs.get("device") == META and not on_device(args):
            # Numbers from Python reach a GPU by a copy, for which the host waits.
            requires_grad = kwargs.pop("requires_grad", False)
            return func(*args, **kwargs | {"device": "cpu"}).to(META).requires_grad_(requires_grad)
        result = func(*args, **kwargs)
        generator = kwargs.get("generator")
        if generator is not None and (generator.device.type == "cuda") != bool(on_device(result)):
            raise RuntimeError(
                f"{name} got a generator on {generator.device} for a tensor on another device."
            )
        return result


def redirected(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call back into Python with `CudaAsMeta`, which PyTorch suspends within its own functions."""
    with torch._C._EnableTorchFunction(), CudaAsMeta():
        return function(*args, **kwargs)


def _as_meta(value: Any) -> Any:
    return META if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value


class HostGenerator(torch.Generator):
    """A CPU generator that names the device it was asked for."""

    device = torch.device("cpu")

    def __new__(cls, device: Any = "cpu") -> Any:
        """Make it on the CPU, whatever the device."""
        generator = super().__new__(cls)
        generator.device = torch.device(device)
        return generator


class ShownAsCuda(Tensor):
    """Wraps a meta tensor for PyTorch's autocast kernels, which cast only CUDA tensors."""

    meta: Tensor
    keys: Any
    """The dispatcher's included and excluded keys outside the autocast kernel."""

    def __new__(cls, meta: Tensor, keys: Any) -> Any:
        """Wrap `meta`."""
        wrapper = Tensor._make_wrapper_subclass(cls, meta.shape, dtype=meta.dtype, device=CUDA)
        wrapper.meta = meta
        wrapper.keys = keys
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any, kwargs: Any = None) -> Any:  # type: ignore[override]
        keys = next(x.keys for x in tensors_in((args, kwargs)) if isinstance(x, cls))
        args, kwargs = tree_map_only(cls, lambda x: x.meta, (args, kwargs or {}))
        with torch._C._ForceDispatchKeyGuard(*keys):
            result = func(*args, **kwargs)
        return tree_map_only(Tensor, lambda x: cls(x, keys), result)


def autocast_as_cuda(kernel: Any, keyset: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run one of PyTorch's CUDA autocast kernels, so that its own rules choose the types."""
    if not on_device((args, kwargs)):
        return kernel.call_boxed(keyset, *args, **kwargs)
    included = torch._C._dispatch_tls_local_include_set()
    excluded = torch._C._dispatch_tls_local_exclude_set().add(torch.DispatchKey.AutocastCUDA)

    def shown(x: Tensor) -> Tensor:
        return ShownAsCuda(x, (included, excluded)) if x.is_meta else x

    with torch._C.DisableTorchFunction(), torch._C._AutoDispatchBelowAutograd():
        args, kwargs = tree_map_only(Tensor, shown, (args, kwargs))
        return tree_map_only(ShownAsCuda, lambda x: x.meta, kernel.call_boxed(keyset, *args, **kwargs))
