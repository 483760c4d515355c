"""Counting events on the data's device, and from counts to a score for each threshold."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from openstl_llmdiff.core.encoding import TOP_CODE
from openstl_llmdiff.evaluation.protocols import THRESHOLDS, Protocol
from openstl_llmdiff.evaluation.totals import Arrays, ratios


def histogram(values: Tensor, bins: int) -> Tensor:
    """Count whole numbers below `bins` in each frame: (..., T, H, W) -> (T, bins)."""
    frames = values.shape[-3]
    all_bins = frames * bins
    if frames > 1:
        first_bins = torch.arange(0, all_bins, bins, dtype=torch.int32, device=values.device)
        values = values + first_bins[:, None, None]
    if values.is_cpu:
        return values.flatten().bincount(minlength=all_bins).view(frames, bins)
    # On a GPU, bincount makes the host wait for the greatest value.
    # histc does not, and deterministic mode allows it for integers.
    return values.long().histc(all_bins, 0, all_bins).view(frames, bins)


def count_events(codes: Tensor) -> Tensor:
    """Count the uint8 codes that reach each of `THRESHOLDS`: (..., T, H, W) -> (T, thresholds)."""
    at_most = histogram(codes, TOP_CODE + 1).cumsum(1)
    below = at_most.index_select(1, _highest_non_events(codes.device))
    return at_most[:, -1:] - below


def thresholds_reached(codes: Tensor) -> Tensor:
    """Give 1 where a frame of uint8 codes reaches each of `THRESHOLDS`: (T, H, W) -> (T, thresholds)."""
    peaks = codes.amax((-2, -1))
    return (peaks[:, None] > _highest_non_events(codes.device)).long()


@cache
def _highest_non_events(device: torch.device) -> Tensor:
    return torch.tensor(THRESHOLDS, device=device) - 1


def mean_where_observed(scores: np.ndarray, observed: np.ndarray) -> np.ndarray:
    """Average over the thresholds or lead times, on axis 0, at which the truth has an event.

    The truth alone chooses them, so the means of any two forecasts can be compared. A score that is
    undefined at one of them, such as the success ratio of a forecast without events, counts as 0.
    """
    chosen = observed > 0
    return ratios(np.nansum(scores * chosen, 0), chosen.sum(0))


def over_leads(
    protocol: Protocol, formula: Callable[..., np.ndarray], counts: Sequence[np.ndarray], observed: np.ndarray
) -> np.ndarray:
    """Compute a score at each threshold, with the lead times joined as the protocol says.

    Args:
        protocol: The rules to score by.
        formula: The score, as a function of `counts`.
        counts: Totals of shape (T, thresholds, ...).
        observed: Of the same shape, and above 0 where the truth has an event.

    Returns:
        (thresholds, ...).
    """
    of_sums = formula(*(count.sum(0) for count in counts))
    if not protocol.averages_leads:
        return of_sums
    averaged = mean_where_observed(formula(*counts), observed)
    return np.where(np.isnan(of_sums) | np.isnan(averaged), of_sums, averaged)


def by_threshold(name: str, values: np.ndarray, mean: np.ndarray) -> Arrays:
    """Name a mean `<name>_m`, and (thresholds, ...) values `<name>_16` ... `<name>_219`."""
    each = {f"{name}_{code}": value for code, value in zip(THRESHOLDS, values, strict=True)}
    return {f"{name}_m": mean, **each}


def skill_by_threshold(name: str, values: np.ndarray, observed: np.ndarray) -> Arrays:
    """`by_threshold`, with the mean over the thresholds at which `observed` (T, thresholds, ...) is not 0."""
    return by_threshold(name, values, mean_where_observed(values, observed.sum(0)))
