"""Compiles, without a GPU, exactly what the launcher would start, and reports on the machine code.

Triton cannot both interpret and compile in one process, so the tests run this file as a program. It reads a
pickled list of calls on stdin and prints one JSON list of reports.
"""

import json
import pickle
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget

from llmdiff_kernels import packed_cuboid_attention
from llmdiff_kernels.fused import launch


class AbsentGpu:
    """The part of a Triton driver that compiling asks for. Each architecture is a device of its own."""

    architecture = 80

    def get_current_target(self):
        return GPUTarget("cuda", self.architecture, 32)

    def get_current_device(self):
        return self.architecture

    def get_current_stream(self, device):
        return 0


def describe(compiled):
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder) / "kernel.cubin"
        cubin.write_bytes(compiled.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    ptx = compiled.asm["ptx"]
    number = {name: int(n) for name, n in re.findall(r"(REG|STACK|LOCAL):(\d+)", usage)}
    wide = r"\.(?:v4\.b32|v2\.b64)"
    return {
        "kernel": compiled.name,
        "hash": compiled.hash,
        "warps": compiled.metadata.num_warps,
        "shared": compiled.metadata.shared,
        "registers": number["REG"],
        "spilled": number["STACK"] + number["LOCAL"],
        "tensor_core": len(re.findall(r"mma\.sync|wgmma\.mma_async", ptx)),
        "wide_loads": len(re.findall(rf"ld\.global{wide}|cp\.async\.cg.*0x10", ptx)),
        "narrow_copies": len(re.findall(r"cp\.async\.ca.*0x[48]\b", ptx)),
        "half_loads": len(re.findall(r"ld\.global(?:\.v\d)?\.b16", ptx)),
        "wide_stores": len(re.findall(rf"st\.global{wide}", ptx)),
        "atomics": len(re.findall(r"\b(?:atom|red)\.global", ptx)),
    }


def compile_call(call, gpu):
    """Reports for the forward and backward kernels of one call, whose tensors are (shape, strides, dtype)."""
    reports = []

    def start(kernel, programs, arguments, options):
        reports.append({"programs": programs, **describe(kernel.warmup(*arguments, grid=(1,), **options))})

    def tensor(description):
        if description is None:
            return None
        shape, strides, dtype = description
        return torch.empty_strided(shape, strides, dtype=dtype).requires_grad_(call["backward"])

    launch.start = start
    gpu.architecture = call["architecture"]
    out = packed_cuboid_attention(
        [tensor(x) for x in call["projections"]],
        call["cuboids"],
        **{name: tensor(call[name]) for name in ("bias", "global_scores", "global_values")},
        dropout=call["dropout"],
        backend="triton",
    )
    if call["backward"]:
        out.grad_fn.apply(torch.empty_like(out))
    return reports


def main():
    gpu = AbsentGpu()
    triton.runtime.driver.set_active(gpu)
    # CPU tensors stand in for CUDA ones. Nothing reads them, so they cost no memory.
    sys.modules["llmdiff_kernels.attention"].resolve_backend = lambda backend, device: backend
    print(json.dumps([compile_call(call, gpu) for call in pickle.load(sys.stdin.buffer)]))


if __name__ == "__main__":
    main()
