"""Which implementation runs: a Triton kernel, or its definition in plain PyTorch."""

import functools
import importlib.util
import os
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

BACKENDS = ("auto", "triton", "torch")
KERNEL_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
MIN_CAPABILITY = 8  # sm_80, the first with bfloat16 products, and the oldest that Triton supports
# The most tokens in a tile of attention, by the bytes of an element. A float32 product is three TF32
# products, whose operands would outgrow shared memory at 64.
MAX_TILE_TOKENS = {2: 64, 4: 32}

Limits = Mapping[str, tuple[int, int]]
"""For each size that a kernel limits: its value in this call, and the largest that the kernel takes."""

_HAS_TRITON = importlib.util.find_spec("triton") is not None
_self_check_failures: dict[int, str | None] = {}
"""For each GPU that has been checked, by index: what went wrong, or None."""


def resolve_backend(backend: str, device: torch.device) -> str:
    """Say which implementation a `backend` setting means on a device.

    The first call for a GPU compiles the kernels, and compares them with their definitions on small cases.

    Args:
        backend: "triton", "torch", or "auto". That is Triton on an NVIDIA GPU from sm_80 on, unless the
            comparison fails there, which gives one warning.
        device: Where the tensors are.

    Returns:
        "triton" or "torch".

    Raises:
        ValueError: If the setting is unknown, or is "triton" where the kernels cannot run.
    """
    if backend not in BACKENDS:
        raise ValueError(f"The backend is one of {', '.join(BACKENDS)}, not {backend!r}.")
    if backend == "triton":
        _require_triton(device)
    if backend != "auto":
        return backend
    if device.type != "cuda" or not _HAS_TRITON or _is_unsupported_gpu(device):
        return "torch"
    if failure := _self_check_failure(device):
        _warn_once(failure)
        return "torch"
    return "triton"


def runs_kernel(backend: str, tensors: Sequence[Any], limits: Limits) -> bool:
    """Say whether one call of an operator goes to its kernel.

    Args:
        backend: The setting, as for `resolve_backend`.
        tensors: The call's floating-point tensors, with None for those left out. The first gives the device.
        limits: The kernel's limits, past which "auto" means plain PyTorch.

    Raises:
        ValueError: If the setting is "triton", and the kernel cannot serve this call.
    """
    if backend == "auto" and tensors[0].is_cpu:  # the usual case, in which a small layer has no time to spare
        return False
    if resolve_backend(backend, tensors[0].device) == "torch":
        return False
    obstacles = [
        f"up to {largest} {what}, not {size}" for what, (size, largest) in limits.items() if size > largest
    ]
    obstacles += [
        f"bfloat16, float16 and float32, not {tensor.dtype}"
        for tensor in tensors
        if tensor is not None and tensor.dtype not in KERNEL_DTYPES
    ]
    if obstacles and backend == "triton":
        raise ValueError(f"The triton backend takes {obstacles[0]}. Use the torch backend.")
    return not obstacles


def fuses(backend: str, tensors: Sequence[Any], limits: Limits) -> bool:
    """`runs_kernel` for operators other than attention, whose definitions `torch.compile` fuses itself."""
    return runs_kernel(backend, tensors, limits) and not torch.compiler.is_compiling()


def is_real_gpu(device: torch.device) -> bool:
    """Whether `device` is a CUDA device that computes values.

    A cost counter only pretends to have one: it passes meta tensors off as CUDA tensors.
    """
    return device.type == "cuda" and torch.cuda.is_available() and not torch.empty(0, device="meta").is_cuda


def _require_triton(device: torch.device) -> None:
    if not _HAS_TRITON:
        raise ValueError("The triton backend needs the triton package. Install it, or use 'torch'.")
    if device.type == "cuda":
        if failure := _self_check_failure(device):
            raise ValueError(f"{failure} Use 'auto' or 'torch'.")
    elif os.environ.get("TRITON_INTERPRET") != "1":
        raise ValueError(
            f"The triton backend needs a CUDA device, not {device.type}. Use 'auto' or 'torch', "
            "or set TRITON_INTERPRET=1 to run the kernels slowly in Triton's interpreter."
        )


def _is_unsupported_gpu(device: torch.device) -> bool:
    if torch.version.hip is not None:
        return True
    return torch.cuda.is_available() and torch.cuda.get_device_properties(device).major < MIN_CAPABILITY


def _self_check_failure(device: torch.device) -> str | None:
    """A sentence on why the kernels fail on this GPU, or None."""
    if torch.compiler.is_compiling():  # no kernel can run inside a trace
        return _self_check_failures.get(device.index)
    if not is_real_gpu(device):
        return None
    index = torch.cuda.current_device() if device.index is None else device.index
    if index not in _self_check_failures:
        _self_check_failures[index] = _run_self_check(torch.device("cuda", index))
    return _self_check_failures[index]


def _run_self_check(device: torch.device) -> str | None:
    try:
        from . import self_check

        # A new thread has none of the caller's modes: no autocast, `no_grad` or activation checkpoint.
        with ThreadPoolExecutor(max_workers=1) as thread:
            thread.submit(self_check.check_kernels, device, torch.bfloat16).result()
    except Exception as error:  # a missing compiler, header or driver library each raise their own kind
        first_line = str(error).strip().partition("\n")[0]
        return (
            f"The Triton kernels failed their self-check on {device} ({type(error).__name__}: {first_line})."
        )
    return None


@functools.cache
def _warn_once(failure: str) -> None:
    warnings.warn(
        f"{failure} Plain PyTorch runs in their place, more slowly. Triton needs a C compiler and Python.h.",
        RuntimeWarning,
        stacklevel=2,
    )
