"""Sorting a tensor when only its values are needed."""

import numpy as np
import torch
from torch import Tensor


def in_order(values: Tensor, axis: int) -> Tensor:
    """A copy of `values` that ascends along `axis`."""
    # NumPy's sort is vectorised and makes no indices.
    return torch.from_numpy(np.sort(values.numpy(), axis)) if values.is_cpu else values.sort(axis).values
