"""A pretended A100, which counts what eager PyTorch code would cost without a GPU and without computing.

    with pretend_a100():
        model, x = Model().cuda(), torch.empty(1, 3, 384, 384, device="cuda")
        print(count(lambda: model(x).sum().backward()))

Its tensors are meta tensors that name cuda:0 as their device, and every value read from one is 1. Code takes
its CUDA branches, and an operator refuses tensors on the wrong device as CUDA would.

The floor is no prediction of time. It cannot see `torch.compile`, CUDA graphs, the cost of a launch,
occupancy, cache hits, workspaces, or cuDNN's and cuBLAS's own transposes. A Triton kernel is not compiled,
and moves each tensor argument once. CUDA events, streams and pinned memory raise errors.

PyTorch has no public way to do this, so this package, and no other, uses its internals.
"""

from openstl_llmdiff.benchmarks.a100.cost import Cost, count
from openstl_llmdiff.benchmarks.a100.device import pretend_a100

__all__ = ["Cost", "count", "pretend_a100"]
