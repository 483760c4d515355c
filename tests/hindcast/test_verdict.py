import numpy as np
import pytest
from scipy import stats

from openstl_llmdiff.hindcast.verdict import compare, verdict


def cases(ours, theirs, per_day=1):
    return [
        {
            "time": f"2024-06-{1 + number // per_day:02}T{number % per_day:02}:00:00",
            "forecast": {"scores": {"crps_log": mine}},
            "steps": {"scores": {"crps_log": rivals}},
        }
        for number, (mine, rivals) in enumerate(zip(ours, theirs, strict=True))
    ]


@pytest.mark.parametrize("days", [5, 8, 30])
def test_against_a_steady_rival_the_interval_is_students(days):
    ours = np.random.default_rng(0).uniform(1.2, 2.2, days)
    low, high = stats.ttest_1samp(ours / 2, 1).confidence_interval()
    found = compare(cases(ours, [2] * days), "steps")
    assert found["ratio"] == pytest.approx(ours.mean() / 2)
    assert found["interval"] == pytest.approx([low, high], abs=1e-3)


def test_the_interval_is_paired_and_more_cases_on_the_same_days_do_not_narrow_it():
    weather = np.array([1.0, 30, 4, 0.2, 9])
    assert compare(cases(0.9 * weather, weather), "steps")["interval"] == pytest.approx([0.9, 0.9])
    ours = weather * [0.8, 0.9, 1, 1.1, 0.7]
    once = compare(cases(ours, weather), "steps")
    repeated = compare(cases(ours.repeat(6), weather.repeat(6), per_day=6), "steps")
    assert repeated["days"] == 5 and repeated["interval"] == pytest.approx(once["interval"])


@pytest.mark.parametrize(
    ("ours", "theirs", "words"),
    [
        ([0.9] * 5, [1] * 5, "rain is better than STEPS on this radar: its CRPS of log rain is 10.0% lower"),
        ([1.2] * 5, [1] * 5, "rain is worse than STEPS"),
        ([0.5, 1.3, 0.9, 1.1, 0.8], [1] * 5, "not clearly better or worse"),
        ([0.9] * 4, [1] * 4, "10.0% lower, but there are too few days for an interval: 4 of the 5"),
        ([0.9] * 5, [0] * 5, "no verdict"),
    ],
)
def test_the_verdict_claims_no_more_than_the_interval_shows(ours, theirs, words):
    assert words in verdict("rain", compare(cases(ours, theirs), "steps"))
