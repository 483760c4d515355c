import numpy as np
import pyproj
import pytest
import xarray as xr

from openstl_llmdiff.core.units import Units
from openstl_llmdiff.products.forecast import Forecast, LeadTime, Provenance
from openstl_llmdiff.radar.arrays import from_xarray
from openstl_llmdiff.radar.reading import Reading

ISSUED = np.datetime64("2024-06-01T12:30")


def grid_with(y, x, units="km", crs=None):
    """The grid that the readers make of a file with these axes."""
    y_units, x_units = ("degrees_north", "degrees_east") if units == "degrees" else (units, units)
    coords = {"time": [ISSUED], "y": ("y", y, {"units": y_units}), "x": ("x", x, {"units": x_units})}
    radar = xr.Dataset(
        {"rain": (("time", "y", "x"), np.zeros((1, len(y), len(x))), {"units": "mm/h"})}, coords
    )
    if crs is not None:
        radar["crs"] = ((), 0, pyproj.CRS(crs).to_cf())
        radar["rain"].attrs["grid_mapping"] = "crs"
    return from_xarray(radar, Reading()).grid


@pytest.fixture(scope="session")
def make_grid():
    return grid_with


@pytest.fixture(scope="session")
def make_forecast():
    """Makes a forecast of given members (M, T, H, W), north up, by default on 1 km pixels in Finland."""

    def make(members, minutes=10, grid=None, motion=None, unseen=None, warnings=(), **changes):
        members = np.asarray(members, np.float32)
        count, leads, height, width = members.shape
        if grid is None:
            y, x = 6_800_500.0 - 1000 * np.arange(height), 400_500.0 + 1000 * np.arange(width)
            grid = grid_with(y, x, "m", "EPSG:3067")
        unseen = np.zeros(members.shape[1:], bool) if unseen is None else unseen
        motion = None if motion is None else np.float32(motion).reshape(2, 1, 1)
        given = {
            "grid": grid,
            "issue_time": ISSUED,
            "lead_minutes": tuple(minutes * (lead + 1.0) for lead in range(leads)),
            "member_count": count,
            "units": Units("rain_rate"),
            "no_coverage": np.isnan(members[0, 0]),
            "observed": members[0, [0, 0]],
            "observed_ages": (minutes, 0),
            "provenance": Provenance("rain", "c0ffee" * 10, 7, ("a.nc", "b.nc"), warnings=warnings),
            "lead_times": (LeadTime(members[:, lead].copy(), unseen[lead], motion) for lead in range(leads)),
        }
        return Forecast(**given | changes)

    return make


@pytest.fixture
def showers():
    """5 members and 6 leads of 12 x 16 pixels: a third dry, and with no coverage in the north-west corner."""
    rates = np.random.default_rng(0).gamma(0.7, 6, (5, 6, 12, 16)).astype(np.float32)
    rates[rates < 1] = 0
    rates[..., :2, :4] = np.nan
    return rates
