"""The tally of bytes, arithmetic, launches and waits, and the least time that an A100 needs for them."""

import math
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

# From NVIDIA's data sheet for the 40 GB card.
BYTES_PER_SECOND = 1555e9
HALF_FLOPS_PER_SECOND = 312e12
TF32_FLOPS_PER_SECOND = 156e12
FP32_FLOPS_PER_SECOND = 19.5e12

META = torch.device("meta")


@dataclass
class Cost:
    """What one call asks of the device.

    Attributes:
        launches: The kernels that it starts.
        bytes: What they read and write.
        flops: The arithmetic of their matrix products and convolutions.
        floor_ms: The sum over the launches of their bytes' time or their arithmetic's, whichever is longer.
        peak_bytes: The most that was allocated beyond what was live at the start.
        host_waits: How often the host waits for the device, by operator.
    """

    launches: int = 0
    bytes: int = 0
    flops: int = 0
    floor_ms: float = 0.0
    peak_bytes: int = 0
    host_waits: Counter[str] = field(default_factory=Counter)


_running: list[tuple[Cost, int]] = []
"""Each running count, with the bytes that were live at its start."""
_live: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()


def count(call: Callable[[], object]) -> Cost:
    """The cost of a call within `pretend_a100`. Make it once before, to leave out what it caches."""
    if not torch.empty(0, device=META).is_cuda:
        raise RuntimeError("count() works only inside `with pretend_a100():`.")
    cost = Cost()
    _running.append((cost, sum(_live.values())))
    try:
        call()
    finally:
        _running.pop()
    return cost


def tensors_in(values: Any) -> list[Tensor]:
    """The tensors in nested lists, tuples and dicts."""
    if isinstance(values, Tensor):
        return [values]
    if isinstance(values, dict):
        values = list(values.values())
    if not isinstance(values, list | tuple):
        return []
    return [x for value in values for x in tensors_in(value)]


def on_device(values: Any) -> list[Tensor]:
    """Those of `tensors_in` that are on the pretended device, whatever they say of themselves."""
    return [x for x in tensors_in(values) if torch._C._dispatch_keys(x).has(torch.DispatchKey.Meta)]


def size_of(x: Tensor) -> int:
    """A tensor's bytes, with a broadcast element counted once."""
    return x.itemsize * math.prod(length for length, step in zip(x.shape, x.stride(), strict=True) if step)


def record(name: str, moved: Any, flops: int = 0, waits: bool = False) -> None:
    """Add one launch, which reads or writes each of the tensors in `moved`, to the running counts."""
    if not _running:
        return
    tensors = on_device(moved)
    size = sum(map(size_of, tensors))
    arithmetic_seconds = flops / _flops_per_second(name, tensors[0]) if flops else 0.0
    for cost, _ in _running:
        cost.launches += size > 0
        cost.bytes += size
        cost.flops += flops
        cost.floor_ms += 1e3 * max(size / BYTES_PER_SECOND, arithmetic_seconds)
        if waits:
            cost.host_waits[name] += 1


def track(result: Any) -> Any:
    """Note the memory of an operator's result, and return the result."""
    _live.update({x.untyped_storage(): x.untyped_storage().nbytes() for x in on_device(result)})
    for cost, at_start in _running:
        cost.peak_bytes = max(cost.peak_bytes, sum(_live.values()) - at_start)
    return result


def _flops_per_second(name: str, operand: Tensor) -> float:
    if operand.itemsize <= 2:
        return HALF_FLOPS_PER_SECOND
    library: Any = torch.backends.cudnn if "convolution" in name else torch.backends.cuda.matmul
    return TF32_FLOPS_PER_SECOND if library.allow_tf32 and operand.itemsize == 4 else FP32_FLOPS_PER_SECOND
