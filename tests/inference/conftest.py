import numpy as np
import pytest
import xarray as xr


@pytest.fixture
def make_radar():
    """Makes a DataArray in mm/h that ends at 12:30, of given rates or of showers with an uncovered corner."""

    def make(rates=None, frames=3, minutes=10, km=2, shape=(16, 16)):
        if rates is None:
            rates = np.random.default_rng(0).uniform(0.5, 8, (frames, *shape))
            rates[rates < 2] = 0
            rates[:, :2, :4] = np.nan
        frames, height, width = rates.shape
        before = np.arange(frames)[::-1] * np.timedelta64(minutes, "m")
        coords = {
            "time": np.datetime64("2020-07-01T12:30", "ns") - before,
            "y": ("y", 500.0 - km * (np.arange(height) + 0.5), {"units": "km"}),
            "x": ("x", km * (np.arange(width) + 0.5), {"units": "km"}),
        }
        return xr.DataArray(rates, coords, ("time", "y", "x"), name="rain", attrs={"units": "mm/h"})

    return make


@pytest.fixture
def radar(make_radar):
    return make_radar()
