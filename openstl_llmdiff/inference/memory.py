"""A forecast that does not fit in memory ends in one sentence, not in a traceback or a killed process."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from openstl_llmdiff.core.errors import ConfigError, is_out_of_memory
from openstl_llmdiff.core.text import counted

BYTES_PER_VALUE = 4
CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


@contextmanager
def room_for(members: int, leads: int, grid_shape: tuple[int, ...]) -> Iterator[None]:
    """Around work that holds `leads` lead times of an ensemble at once.

    Raises:
        ConfigError: If they cannot fit on this machine, or an allocation fails.
    """
    needed = BYTES_PER_VALUE * members * leads * math.prod(grid_shape)
    refusal = ConfigError(
        f"There is too little memory for {counted(members, 'member')} of {grid_shape[0]} x {grid_shape[1]} "
        f"pixels, which need over {needed / 1e9:.3g} GB for {counted(leads, 'lead time')} at once; "
        "lower --ensemble (members= in Python), or give a smaller area."
    )
    # Linux grants more than it has, and kills the process once that is used. Other systems refuse.
    if sys.platform == "linux" and needed > machine_memory():
        raise refusal
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise refusal from error
        raise


@cache
def machine_memory() -> int:
    """The bytes of memory that this Linux machine has, or this container."""
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limit = CONTAINER_LIMIT.read_text().strip() if CONTAINER_LIMIT.exists() else "max"
    return memory if limit == "max" else min(memory, int(limit))
