"""What all operators do with their arguments: check them, and follow autocast."""

from collections.abc import Sequence

import torch
from torch import Tensor


def require_tensors(first: Tensor, **others: tuple[Tensor | None, Sequence[int]]) -> None:
    """Check the arguments that a kernel would otherwise read out of bounds.

    Args:
        first: The operator's main argument.
        **others: By name, each other tensor, or None, and the shape that it must have.

    Raises:
        ValueError: If one has another shape, or is not on the device of `first`.
    """
    for name, (tensor, shape) in others.items():
        if tensor is None:
            continue
        if tensor.shape != tuple(shape):
            raise ValueError(f"{name} must be {tuple(shape)}, not {tuple(tensor.shape)}.")
        if tensor.device != first.device:
            raise ValueError(f"The input is on {first.device}, but {name} is on {tensor.device}.")


def require_dropout(dropout: float) -> None:
    """Raise a ValueError unless `dropout` is a share that leaves something."""
    if not 0 <= dropout < 1:
        raise ValueError(f"dropout must be at least 0 and below 1, not {dropout}.")


def autocast_dtype(x: Tensor) -> torch.dtype:
    """The type in which a matrix product would read `x`: autocast's where that is on, and else its own."""
    device_type = "cpu" if x.is_cpu else x.device.type
    if device_type == "meta" or not torch.is_autocast_enabled(device_type):
        return x.dtype
    eligible = x.is_floating_point() and x.dtype != torch.float64
    return torch.get_autocast_dtype(device_type) if eligible else x.dtype


def autocast(x: Tensor) -> Tensor:
    """`x` in its `autocast_dtype`."""
    dtype = autocast_dtype(x)
    return x if dtype == x.dtype else x.to(dtype)
