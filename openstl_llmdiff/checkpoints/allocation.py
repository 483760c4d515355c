"""A limit on the memory that building a stored model may take, before its weights can be compared."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from openstl_llmdiff.core.errors import CheckpointError

SPARE_VALUES = 2**25  # 128 MiB of float32, for tables that a state dict leaves out.
VALUES_PER_TENSOR = 1024  # What a tensor's Python objects take, so that many tiny layers count too.

_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn)


class AllocationLimit(TorchFunctionMode):
    """A context in which constructors may allocate twice the stored weights, and `SPARE_VALUES` more.

    Building on the meta device would also tell the sizes, but it imports the compiler, which takes a second.

    Args:
        weights: The state dict that the model is to hold.
        path: The file that they are from.

    Raises:
        CheckpointError: In place of the allocation that would pass the limit.
    """

    def __init__(self, weights: Mapping[str, Any], path: Path) -> None:
        super().__init__()
        self.path = path
        self.stored = sum(weight.numel() for weight in weights.values() if isinstance(weight, Tensor))
        self.left = 2 * (self.stored + VALUES_PER_TENSOR * len(weights)) + SPARE_VALUES

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _FACTORIES and str(kwargs.get("device")) != "meta":
            size = kwargs.get("size", args)
            if size and isinstance(size[0], list | tuple):
                size = size[0]
            self.left -= math.prod(size) + VALUES_PER_TENSOR
            if self.left < 0:
                raise CheckpointError(
                    f"{self.path} holds another model: its config describes far more than "
                    f"the {self.stored:,} weights that it has."
                )
        return func(*args, **kwargs)
