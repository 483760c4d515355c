"""Paired bootstrap intervals over events."""

import math
from collections.abc import Sequence

import numpy as np

from openstl_llmdiff.evaluation.events import source_of

RESAMPLES = 2000


def sources(events: Sequence[str]) -> dict[str, np.ndarray]:
    """For each source, which events are from it. Empty unless there are several."""
    names = np.array([source_of(event) or "other" for event in events])
    found = {str(name): names == name for name in np.unique(names)}
    return found if len(found) > 1 else {}


def resample(chosen: np.ndarray) -> np.ndarray:
    """(events, 1 + RESAMPLES): the `chosen` events once each, then how often each draw holds them."""
    size = int(chosen.sum())
    draws = np.random.default_rng(0).multinomial(size, np.full(size, 1 / size), RESAMPLES)
    counts = np.zeros((len(chosen), 1 + RESAMPLES))
    counts[chosen, 0], counts[chosen, 1:] = 1, draws.T
    return counts


def interval(differences: np.ndarray) -> tuple[float, float]:
    """The middle 95% of the resampled differences that are defined."""
    defined = differences[~np.isnan(differences)]
    low, high = np.percentile(defined, [2.5, 97.5]) if len(defined) else (math.nan, math.nan)
    return float(low), float(high)
