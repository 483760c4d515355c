"""Switches the pretence on: the answers of `torch.cuda`, and the hooks into PyTorch and Triton."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import torch.utils.checkpoint

from openstl_llmdiff.benchmarks.a100 import operators
from openstl_llmdiff.benchmarks.a100.cost import record
from openstl_llmdiff.benchmarks.a100.redirect import CudaAsMeta, HostGenerator, autocast_as_cuda, redirected

_A100 = SimpleNamespace(name="A100", major=8, minor=0, multi_processor_count=108, total_memory=40 * 2**30)
_TORCH_CUDA_RESULTS = {
    "is_available": True,
    "is_bf16_supported": True,
    "is_current_stream_capturing": False,
    "device_count": 1,
    "current_device": 0,
    "set_device": None,
    "_exchange_device": 0,
    "_maybe_exchange_device": 0,
    "get_device_properties": _A100,
}


@contextmanager
def pretend_a100() -> Iterator[None]:
    """Make code take its CUDA branches.

    What is moved to "cuda" loses its values for good, and so does whatever is cached for that device.
    A process that also uses a real GPU must therefore leave the pretence to another process.
    """
    with ExitStack() as stack:
        _patch_python(stack)
        _override_operators(stack.enter_context(torch.library._scoped_library("aten", "IMPL")))
        # Meta tensors lack this key. `torch.autocast` still switches it on and off.
        stack.enter_context(torch._C._IncludeDispatchKeyGuard(torch.DispatchKey.AutocastCUDA))
        stack.enter_context(CudaAsMeta())
        stack.enter_context(operators.RecordLaunches())
        yield


def _patch_python(stack: ExitStack) -> None:
    enter = stack.enter_context
    for name, result in _TORCH_CUDA_RESULTS.items():
        enter(patch.object(torch.cuda, name, lambda *_, result=result, **__: result))
    enter(patch.object(torch.cuda, "synchronize", lambda *_, **__: record("synchronize", [], waits=True)))
    enter(patch.object(torch, "Generator", HostGenerator))
    backward = partial(redirected, torch.autograd.graph._engine_run_backward)
    enter(patch.object(torch.autograd, "_engine_run_backward", backward))
    # An activation checkpoint would see "meta" in its forward pass and "cuda" in its recomputation.
    checks = torch.utils.checkpoint._allowed_determinism_checks_to_fns
    enter(patch.dict(checks, default=lambda x: (x.shape, x.dtype)))
    if find_spec("triton"):
        launcher = "triton.runtime.jit.KernelInterface.__getitem__"
        enter(patch(launcher, lambda kernel, _grid: partial(operators.launch_triton, kernel)))


def _override_operators(library: Any) -> None:
    with warnings.catch_warnings(action="ignore"):  # about overriding kernels
        for name in torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA"):
            if name.startswith("aten::"):
                kernel = torch.library.get_kernel(name, "AutocastCUDA")
                library.impl(name, partial(autocast_as_cuda, kernel), "AutocastCUDA", with_keyset=True)
        library.impl("dropout", operators.dropout, "CompositeImplicitAutograd")
        library.impl("scaled_dot_product_attention", operators.attention, "CompositeImplicitAutograd")
