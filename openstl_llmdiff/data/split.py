"""SEVIR's standard split by date."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from openstl_llmdiff.core.checks import require_count

if TYPE_CHECKING:
    import pandas as pd

SPLITS = ("train", "val", "test")
CUTS = np.array(["2019-01-01T00:00", "2019-06-01T00:00"], dtype="datetime64[s]")
RULE = "train <= 2019-01-01 00:00 < val <= 2019-06-01 00:00 < test"


def split_of(times: pd.Series) -> np.ndarray:
    """The name of each UTC time's split. A time on a cut belongs to the earlier one."""
    return np.array(SPLITS)[np.searchsorted(CUTS, times.to_numpy(), side="left")]


def fixed_subset(count: int, subset: int | None) -> np.ndarray:
    """The indices, in order, of a fixed random choice of at most `subset` of `count` samples, or of all."""
    if subset is not None:
        require_count("subset", subset)
    # Unlike Generator, RandomState gives the same numbers in every NumPy version.
    return np.sort(np.random.RandomState(0).permutation(count)[:subset])
