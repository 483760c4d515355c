"""Starts kernels."""

import contextlib
from typing import Any

import torch
import triton

from ..backends import is_real_gpu

MAX_PROGRAMS = 2**31 - 1  # along a CUDA grid's first axis. The others stop at 65,535, so no kernel uses them.
TILE_ELEMENTS = 2048  # in the norms and elementwise kernels: two 16-byte loads for each thread of four warps


def require_exact_products(x: torch.Tensor) -> None:
    """Raise a ValueError where `tl.dot` would multiply `x` wrongly without saying so."""
    if x.dtype == torch.bfloat16 and triton.knobs.runtime.interpret and (x.is_cpu or is_real_gpu(x.device)):
        raise ValueError("Triton's interpreter multiplies bfloat16 wrongly. Use float16 or float32 with it.")


def launch(kernel: Any, programs: int, *arguments: Any, warps: int = 4, stages: int = 1) -> None:
    """Run `programs` instances of a kernel on the device of its first argument.

    Args:
        kernel: A `triton.jit` function.
        programs: The size of the grid, which has one axis.
        *arguments: All of the kernel's arguments.
        warps: The warps of one program.
        stages: 2 fetches the operands of the next matrix product while this one is computed.
    """
    if programs > MAX_PROGRAMS:
        raise ValueError(f"The batch needs {programs} programs, more than one CUDA grid holds. Split it.")
    if programs == 0:
        return
    first = arguments[0]
    # Triton launches on the current device, wherever the tensors are.
    with torch.cuda.device(first.device) if first.is_cuda else contextlib.nullcontext():
        kernel[(programs,)](*arguments, num_warps=warps, num_stages=stages, enable_fp_fusion=True)
