"""Paired intervals: from resamples of a test's many events, and from a hindcast's few days."""

import math
from collections import defaultdict
from collections.abc import Iterable
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

RESAMPLES = 2000
LEAST_DAYS = 5
"""With fewer, the spread between days is itself too uncertain for an interval."""


class LossRatio(NamedTuple):
    """One forecaster's mean loss over another's.

    Attributes:
        days: How many the cases fall on.
        ratio: None if the other makes no error.
        interval: Its 95% interval, or None for too few days.
    """

    days: int
    ratio: float | None = None
    interval: list[float] | None = None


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


def ratio_over_days(losses: Iterable[tuple[str, float, float]]) -> LossRatio:
    """Compare two forecasters. The cases of one day share their weather, so a day is the independent unit.

    Args:
        losses: For each case, its time in ISO 8601, one forecaster's loss, and the other's.
    """
    by_day: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
    for time, *pair in losses:
        by_day[time.partition("T")[0]] += pair
    days = len(by_day)
    ours, theirs = np.reshape(list(by_day.values()), (days, 2)).T
    if theirs.sum() == 0:
        return LossRatio(days)
    ratio = float(ours.sum() / theirs.sum())
    if days < LEAST_DAYS:
        return LossRatio(days, ratio)
    # The standard error of a ratio of sums, from how far each day lies from that ratio.
    residuals = ours - ratio * theirs
    standard_error = residuals.std(ddof=1) * math.sqrt(days) / theirs.sum()
    margin = float(_student_quantile(days - 1) * standard_error)
    return LossRatio(days, ratio, [max(0.0, ratio - margin), ratio + margin])


def _student_quantile(freedom: int) -> float:
    """The 97.5% point of Student's t by Fisher's series, which is within 0.3% from 4 degrees of freedom."""
    z = NormalDist().inv_cdf(0.975)
    terms = [
        z,
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
    ]
    return sum(term / freedom**power for power, term in enumerate(terms))
