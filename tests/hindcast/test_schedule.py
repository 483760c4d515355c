import numpy as np
import pytest

from openstl_llmdiff.hindcast.schedule import Schedule

START = np.datetime64("2024-06-01T00:00:00")


def at(minutes):
    return START + (np.asarray(minutes) * 60).astype("timedelta64[s]")


def issued(minutes, schedule, history=30):
    times = schedule.issue_times(at(minutes), step=10, history=history, horizon=60)
    return [round((time - START) / np.timedelta64(1, "m")) for time in times]


TWO_STRETCHES = [*range(0, 221, 10), *range(240, 331, 10)]


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (Schedule(60), [30, 90, 150, 270]),
        (Schedule(45), [30, 80, 130, 270]),
        (Schedule(60, until=at(90)), [30, 90]),
        (Schedule(60, start=at(95)), [100, 160, 270]),
        (Schedule(60, start=at(400)), []),
    ],
)
def test_each_stretch_starts_after_30_minutes_and_ends_a_horizon_early(schedule, expected):
    assert issued(TWO_STRETCHES, schedule) == expected


def test_a_longer_input_delays_the_first_case_and_a_shorter_one_does_not_advance_it():
    assert issued(range(0, 131, 10), Schedule(60), history=60) == [60]
    assert issued(range(0, 131, 10), Schedule(60), history=10) == [30]


def test_jitter_and_repeated_times_are_no_gaps():
    minutes = np.sort([*np.arange(0, 151, 10) + np.resize([0.3, -0.4, 0], 16), 50])
    assert issued(minutes, Schedule(60)) == [30, 90]
    assert Schedule(60).count_gaps(at(minutes), 10) == 0
    assert Schedule(60).count_gaps(at(TWO_STRETCHES), 10) == 1
    assert Schedule(60, until=at(200)).count_gaps(at(TWO_STRETCHES), 10) == 0
