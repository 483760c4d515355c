"""Measuring the time and memory of a call, on a CPU or a GPU."""

import importlib.metadata
import math
import platform
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

Call = Callable[[], object]
MEGABYTE = 1e6

# `getrusage` would count the parent's memory too.
_COMMAND = """
import pathlib, sys
from openstl_llmdiff.cli import main
main(sys.argv[1:])
status = pathlib.Path("/proc/self/status")
print(status.read_text().partition("VmHWM:")[2].split()[0] if status.exists() else "nan")
"""


def measure(call: Call, device: torch.device, repeats: int) -> dict[str, float]:
    """The `ms` that a call takes: on a CPU, the fastest of the repeats.

    On a GPU it is the device's median time from a cold cache. `wall_ms` then includes Python's time to
    launch, and `peak_mb` is the memory that the call needs.
    """
    if device.type != "cuda":
        return {"ms": min(_wall_ms(call, device, 1) for _ in range(repeats))}
    call()  # may compile
    waited = measure_wait(call, device, repeats)
    return waited | {"ms": _device_ms(call, device, repeats, waited["ms"]), "wall_ms": waited["ms"]}


def measure_wait(call: Call, device: torch.device, repeats: int = 1) -> dict[str, float]:
    """The mean `ms` that a user waits for a call, and on a GPU the `peak_mb` that it needs."""
    if device.type != "cuda":
        return {"ms": _wall_ms(call, device, repeats)}
    before = torch.cuda.memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    ms = _wall_ms(call, device, repeats)
    return {"ms": ms, "peak_mb": (torch.cuda.max_memory_allocated(device) - before) / MEGABYTE}


def _wall_ms(call: Call, device: torch.device, repeats: int) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    synchronize()
    return (time.perf_counter() - start) * 1e3 / repeats


def _device_ms(call: Call, device: torch.device, repeats: int, wall_ms: float) -> float:
    filler = torch.empty(2**28, dtype=torch.uint8, device=device)  # several times any L2 cache
    times = []
    # A large product keeps the GPU busy while the call is queued, so that Python's time is not counted.
    matrix = torch.randn(4096, 4096, device=device)
    products = math.ceil(2 * wall_ms / min(_wall_ms(lambda: matrix @ matrix, device, 1) for _ in range(3)))
    for _ in range(repeats):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for _ in range(products):
            matrix @ matrix
        filler.zero_()
        start.record()
        call()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return statistics.median(times)


def saved_megabytes(call: Call) -> float:
    """The memory that autograd keeps from a forward pass for the backward pass."""
    storages = {}

    def note(x: Tensor) -> Tensor:
        storages[id(x.untyped_storage())] = x.untyped_storage()
        return x.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        call()
    return sum(storage.nbytes() for storage in storages.values()) / MEGABYTE


def peak_megabytes(call: Call) -> float:
    """The most memory that a call's tensors hold at once on the CPU."""
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        call()
    events = [event for event in cast(Any, profile).kineto_results.events() if event.name() == "[memory]"]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return max(accumulate(changes, initial=0)) / MEGABYTE


def command_peak_megabytes(arguments: Sequence[object]) -> float:
    """Run `llmdiff` with these arguments in a fresh process, and return its peak resident memory."""
    command = [sys.executable, "-c", _COMMAND, *map(str, arguments)]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    kibibytes = float(output.split()[-1])
    return kibibytes * 1024 / MEGABYTE


def matrix_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Billions of operations a second in a product of large matrices."""
    side = 8192 if device.type == "cuda" else 2048
    matrix = torch.randn(side, side, device=device, dtype=dtype)
    return 2 * side**3 / measure(lambda: matrix @ matrix, device, repeats=5)["ms"] / 1e6


def copy_bandwidth(device: torch.device) -> float:
    """Gigabytes a second that a large copy reads and writes, both counted."""
    source = torch.zeros(2**28 if device.type == "cuda" else 2**26, device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / measure(lambda: target.copy_(source), device, repeats=5)["ms"] / 1e6


def describe_machine(device: torch.device) -> dict[str, object]:
    """The processor's name, the threads and the libraries' versions, to record with results."""
    versions = {"python": platform.python_version(), "torch": torch.__version__, "cuda": torch.version.cuda}
    for package in "triton", "earthformer":
        versions[package] = next((d.version for d in importlib.metadata.distributions(name=package)), None)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else _processor()
    return {"device": name, "threads": torch.get_num_threads(), "versions": versions}


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())
