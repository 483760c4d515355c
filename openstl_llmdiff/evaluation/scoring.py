"""All scores of arrays in one call."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from openstl_llmdiff.core.errors import DataError
from openstl_llmdiff.evaluation.blocks import cut_blocks
from openstl_llmdiff.evaluation.protocols import find_protocol
from openstl_llmdiff.evaluation.verification import FAMILIES, Verification


def score(
    ensemble: Tensor | ArrayLike,
    truth: Tensor | ArrayLike,
    protocol: str = "llmdiff",
    families: Sequence[str] = ("csi", "error", "crps"),
) -> dict[str, float]:
    """Score (N, M, T, H, W) forecasts against the (N, T, H, W) truth, both codes on 0..255.

    By default, returns `csi_m`, `csi_16` ... `csi_219`, `mse` and `mae` of the ensemble mean, `crps` and
    `crps_fair`, and for M > 1 `spread_skill` and `spread_correlation`. Errors are on the 0..1 scale. Pixels
    where the truth is 255 are left out. An undefined score is nan, and `csi_m` averages the defined ones.
    """
    return verify(ensemble, truth, protocol, families).compute()


def verify(
    ensemble: Tensor | ArrayLike,
    truth: Tensor | ArrayLike,
    protocol: str = "llmdiff",
    families: Sequence[str] = tuple(FAMILIES),
) -> Verification:
    """The totals of every score of the arrays that `score` takes, to `compute()`, `curves()` or `merge`."""
    totals = Verification(find_protocol(protocol), families)
    forecasts, truths = _real_array("ensemble", ensemble), _real_array("truth", truth)
    shape, truth_shape = tuple(forecasts.shape), tuple(truths.shape)
    if len(shape) != 5 or shape[:1] + shape[2:] != truth_shape or 0 in shape:
        raise DataError(
            f"The ensemble has shape {shape} and the truth {truth_shape}; give (samples, members, frames, "
            "height, width) and (samples, frames, height, width), with no axis empty."
        )
    for sample in range(len(truths)):
        for block in cut_blocks(forecasts[sample], truths[sample], whole_frames=totals.whole_frames):
            totals.update(block)
    return totals


def _real_array(name: str, values: Tensor | ArrayLike) -> Tensor | np.ndarray:
    try:
        array = values if isinstance(values, Tensor) else np.asanyarray(values)
    except ValueError as error:
        raise DataError(f"The {name} has parts of different shapes; give one array.") from error
    if array.is_complex() if isinstance(array, Tensor) else array.dtype.kind not in "biuf":
        raise DataError(f"The {name} has dtype {array.dtype}; give real numbers, as codes on 0..255.")
    return array
