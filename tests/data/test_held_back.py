from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from openstl_llmdiff.core.errors import DataError
from openstl_llmdiff.data.held_back import cut_archive
from openstl_llmdiff.radar.arrays import from_xarray

MIDNIGHT = np.datetime64("2024-06-01T00:00")


def showers(rainy_hours, dry_hours=0):
    """A frame every 10 minutes."""
    rates = np.random.default_rng(0).gamma(1, 3, (6 * (rainy_hours + dry_hours), 16, 16))
    rates[6 * rainy_hours :] = 0
    return rates


def radar_of(rates):
    coordinates = {
        "time": pd.date_range(MIDNIGHT, periods=len(rates), freq="10min"),
        "y": ("y", np.arange(16) * -2.0, {"units": "km"}),
        "x": ("x", np.arange(16) * 2.0, {"units": "km"}),
    }
    return from_xarray(xr.DataArray(rates, coordinates, name="rain", attrs={"units": "mm/h"}))


def hours(times):
    return (np.array(times) - MIDNIGHT) / np.timedelta64(1, "h")


@pytest.mark.parametrize(
    ("rainy_hours", "dry_hours", "cuts"), [(6, 0, (3, 4)), (16, 0, (11, 12)), (8, 16, (5, 6))]
)
def test_the_last_quarter_of_the_rain_is_held_back_after_a_gap(rainy_hours, dry_hours, cuts):
    periods = cut_archive(radar_of(showers(rainy_hours, dry_hours)))
    assert hours([periods.train_until, periods.held_back_from]).tolist() == list(cuts)
    used = hours(periods.radar.times)
    assert not ((used >= cuts[0]) & (used < cuts[1])).any() and used.max() < rainy_hours + 3


def test_of_a_long_archive_both_periods_get_what_there_is_time_to_read():
    periods = cut_archive(radar_of(showers(500)), most_frames=400)
    held_back = np.count_nonzero(periods.radar.times >= periods.held_back_from)
    # A spell has 25 frames, and the last may go over.
    assert 100 <= held_back < 125 and 300 <= len(periods.radar.times) - held_back < 325


def test_blank_frozen_and_unreadable_frames_are_named_and_left_out():
    rates = showers(8)
    rates[6], rates[12] = 0, rates[11]
    radar = radar_of(rates)
    radar.frames[18] = radar.frames[18]._replace(stored=lambda: 1 / 0)
    sound = cut_archive(radar).radar
    assert len(sound.skipped) == 3 and len(sound.frames) == 7 * 6 - 3
    assert not {1, 2, 3} & set(hours(sound.times))


def test_a_second_copy_of_the_frames_adds_no_hours_of_rain():
    radar = radar_of(showers(4))
    twice = replace(radar, frames=[frame for frame in radar.frames for _copy in range(2)])
    with pytest.raises(DataError, match=r"about 4\.0 hours"):
        cut_archive(twice)
