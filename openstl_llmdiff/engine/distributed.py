"""Joining the processes that `torchrun` starts. mmengine's own start-up assumes CUDA."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist


@contextmanager
def process_group() -> Iterator[None]:
    """NCCL on GPUs and gloo on CPUs. A lone process has no group."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or dist.is_initialized():
        yield
        return
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    yield
    # Not after a failure, when waiting for the other ranks would keep torchrun from stopping them.
    dist.destroy_process_group()
