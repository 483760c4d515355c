"""Paired bootstrap intervals: both forecasts are scored on the same resamples of the events."""

import math

import numpy as np

RESAMPLES = 2000


def resample(chosen: np.ndarray) -> np.ndarray:
    """Draw from the `chosen` events (bool) with replacement. The seed is fixed, so a report can be repeated.

    Returns:
        (events, 1 + RESAMPLES): the chosen events once each, then how often each resample holds them.
    """
    size = int(chosen.sum())
    draws = np.random.default_rng(0).multinomial(size, np.full(size, 1 / size), RESAMPLES)
    counts = np.zeros((len(chosen), 1 + RESAMPLES))
    counts[chosen, 0] = 1
    counts[chosen, 1:] = draws.T
    return counts


def interval(differences: np.ndarray) -> tuple[float, float]:
    """Return the ends of the middle 95% of the resampled differences that are defined."""
    defined = differences[~np.isnan(differences)]
    if not len(defined):
        return math.nan, math.nan
    low, high = np.percentile(defined, [2.5, 97.5])
    return float(low), float(high)
