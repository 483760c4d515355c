"""Joining the processes that `torchrun` or Slurm's `srun` starts. mmengine's own start-up assumes CUDA."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
import torch.distributed as dist

# These ports end below 32768, where those that Linux hands out itself begin. Their number is prime.
_FIRST_PORT, _PORTS = 20000, 12007
_PORTS_PER_JOB = 16  # one for each of its steps, since jobs and steps can share a node


def slurm_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """What torchrun would have set for a task of `srun`. For any other process, nothing."""
    # Not SLURM_NTASKS: a batch script has that too, and its lone process would wait for the others for ever.
    if "RANK" in environment or int(environment.get("SLURM_STEP_NUM_TASKS", 1)) == 1:
        return {}
    # Rank 0 is on the first node: gpu03 of "gpu[03-06,09],big1".
    nodes = re.sub(r"\[(\d+)[^\]]*\]", r"\1", environment["SLURM_STEP_NODELIST"])
    first_node = nodes.partition(",")[0]
    job, step = int(environment["SLURM_JOB_ID"]), int(environment["SLURM_STEP_ID"])
    port = _FIRST_PORT + (_PORTS_PER_JOB * job + step) % _PORTS
    return {
        "RANK": environment["SLURM_PROCID"],
        "LOCAL_RANK": environment["SLURM_LOCALID"],
        "WORLD_SIZE": environment["SLURM_STEP_NUM_TASKS"],
        "MASTER_ADDR": environment.get("MASTER_ADDR", first_node),
        "MASTER_PORT": environment.get("MASTER_PORT", str(port)),
    }


@contextmanager
def process_group() -> Iterator[None]:
    """Join the job's other processes, by NCCL on GPUs and gloo on CPUs. A lone process has no group."""
    os.environ.update(slurm_variables(os.environ))
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or dist.is_initialized():
        yield
        return
    if torch.cuda.is_available():
        # Slurm can show each task its own GPU alone.
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    yield
    # Not after a failure, when waiting for the other ranks would keep the launcher from stopping them.
    dist.destroy_process_group()
