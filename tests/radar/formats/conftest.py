from datetime import datetime

import numpy as np
import pyproj
import pytest

import openstl_llmdiff as ol


@pytest.fixture
def noon():
    return datetime(2024, 6, 1, 12)


@pytest.fixture
def stored():
    """6 x 8 numbers from 100 up, with a 0 in the north-west corner and 65535 beside it."""
    numbers = (100 + 10 * np.arange(48).reshape(6, 8)).astype("u2")
    numbers[0, :2] = 0, 65535
    return numbers


@pytest.fixture
def hundredths(stored):
    return np.where(stored == 65535, np.nan, stored / 100)


@pytest.fixture
def read():
    """The last frame of a file in mm/h."""
    return lambda path, **options: ol.open_radar(path, **options).rain_rate.values[-1]


@pytest.fixture
def corners():
    """The longitudes and latitudes of a Dataset's outer corners: first row left and right, then last row."""

    def find(radar):
        y, x = (radar[dim].values for dim in radar.rain_rate.dims[1:])
        (top, bottom), (left, right) = ((1.5 * v[0] - 0.5 * v[1], 1.5 * v[-1] - 0.5 * v[-2]) for v in (y, x))
        crs = pyproj.CRS.from_cf(radar.crs.attrs)
        to_degrees = pyproj.Transformer.from_crs(crs, crs.geodetic_crs, always_xy=True)
        return np.array(to_degrees.transform([left, right, left, right], [top, top, bottom, bottom])).T

    return find
