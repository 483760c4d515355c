"""Compiles, without a GPU, exactly what a job would launch on one, and reports on the machine code.

Triton cannot both interpret and compile in one process, so the tests run this file as a program:
`offline_compiler.py ARCHITECTURE JOB [ARGUMENT...]` prints a JSON list with a report on each launch.
"""

import json
import re
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from llmdiff_kernels import Cuboids, self_check
from openstl_llmdiff.benchmarks import norms
from openstl_llmdiff.benchmarks.a100 import operators, pretend_a100
from openstl_llmdiff.benchmarks.attention_cases import Case, Standalone, config_networks, run_on_empty_frames

ENCODER = Case((13, 32, 32), 128, 4, Cuboids((None, 1, 1)), global_vectors=8, dropout=0.1)


def train_layer(case, dtype=torch.bfloat16, batch=2):
    with torch.device("meta"):
        layer, inputs = Standalone(case.layer()), case.layer_inputs(batch)
    with torch.autocast("cuda", dtype, enabled=dtype != torch.float32):
        changes = layer(*(x.to(dtype) for x in inputs))
    sum(x.sum() for x in changes).backward()


def one_of_each(*batches):
    """The first SEVIR attention layer in training, and the first benchmark case of each other operator."""
    cases = {case.call: case for case in reversed(norms.CASES.values())}.values()
    for batch in map(int, batches):
        train_layer(ENCODER, batch=batch)
        for case in cases:
            ours = norms.contenders(case, batch, torch.device("cuda"))[1]
            ours.train()
            if case.weights and len(case.weights[0]) == 2:  # the linear layer has another kernel in inference
                ours.infer()


def configs(*patterns):
    """Inference and training of the configs' networks."""
    for _, network, shape in config_networks(*patterns):
        with torch.autocast("cuda", torch.bfloat16):
            with torch.no_grad():
                run_on_empty_frames(network.eval(), shape)
            result = run_on_empty_frames(network.train(), shape)
        result.sum().backward()


def self_check_cases():
    for shapes, kernel, _ in self_check._cases(torch.bfloat16).values():
        inputs = [torch.empty(shape, dtype=torch.bfloat16, device="cuda") for shape in shapes]
        self_check._output_and_gradients(kernel, inputs)


def largest_tiles():
    shifted = Case((2, 16, 16), 256, 2, Cuboids((1, 8, 8), (0, 4, 4)), global_vectors=32, dropout=0.1)
    frame = Case((2, 32, 32), 256, 2, Cuboids((1, None, None)), global_vectors=32, dropout=0.1)
    train_layer(shifted, torch.float16)
    train_layer(frame)
    train_layer(frame, torch.float32)


def launches_of(job, *arguments):
    """The kernel, arguments and options of each launch. A tensor keeps only its type and alignment."""
    launches = []

    def stand_in(x):
        if not isinstance(x, torch.Tensor):
            return x
        misalignment = x.storage_offset() % 16
        return torch.empty(misalignment + 1, dtype=x.dtype, device="cpu")[misalignment:]

    def note(kernel, *arguments, **options):
        launches.append((kernel, [stand_in(x) for x in arguments], options))

    with patch.object(operators, "launch_triton", note), pretend_a100():
        job(*arguments)
    return launches


class AbsentGpu:
    """The part of a Triton driver that compiling asks for."""

    def __init__(self, architecture):
        self.architecture = architecture

    def get_current_target(self):
        return GPUTarget("cuda", self.architecture, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


@cache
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
        "shared": compiled.metadata.shared,
        "registers": number["REG"],
        "spilled": number["STACK"] + number["LOCAL"],
        "tensor_core": len(re.findall(r"mma\.sync|wgmma\.mma_async", ptx)),
        "wide_loads": len(re.findall(rf"ld\.global{wide}|cp\.async\.cg.*0x10", ptx)),
        "half_loads": len(re.findall(r"ld\.global(?:\.v\d)?\.b16", ptx)),
        "wide_stores": len(re.findall(rf"st\.global{wide}", ptx)),
        "atomics": len(re.findall(r"\b(?:atom|red)\.global", ptx)),
    }


def compile_launches(launches, architecture):
    triton.runtime.driver.set_active(AbsentGpu(architecture))
    return [
        describe(kernel.warmup(*arguments, grid=(1,), **options)) for kernel, arguments, options in launches
    ]


if __name__ == "__main__":
    architecture, job, *arguments = sys.argv[1:]
    print(json.dumps(compile_launches(launches_of(globals()[job], *arguments), int(architecture))))
