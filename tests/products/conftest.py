import numpy as np
import pyproj
import pytest
import xarray as xr

from openstl_llmdiff.core.units import Units
from openstl_llmdiff.products.forecast import Forecast, LeadTime, Provenance
from openstl_llmdiff.radar.arrays import from_xarray
from openstl_llmdiff.radar.reading import Reading

ISSUED = np.datetime64("2024-06-01T12:30")


def radar_with(frames, y, x, units="km", crs=None):
    """A Dataset of frames (T, H, W), 10 minutes apart, as a file with these axes would give it."""
    y_units, x_units = ("degrees_north", "degrees_east") if units == "degrees" else (units, units)
    times = ISSUED + np.arange(1, len(frames) + 1) * np.timedelta64(10, "m")
    coords = {"time": times, "y": ("y", y, {"units": y_units}), "x": ("x", x, {"units": x_units})}
    radar = xr.Dataset({"rain": (("time", "y", "x"), frames, {"units": "mm/h"})}, coords)
    if crs is not None:
        radar.coords["crs"] = ((), 0, pyproj.CRS(crs).to_cf())
        radar["rain"].attrs["grid_mapping"] = "crs"
    return radar


def grid_with(y, x, units="km", crs=None):
    """The grid that the readers make of a file with these axes."""
    return from_xarray(radar_with(np.zeros((1, len(y), len(x))), y, x, units, crs), Reading()).grid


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


GRIDS = {
    "metres": (6_800_500.0 - 1000 * np.arange(20), 400_500.0 + 1000 * np.arange(30), "m", "EPSG:3067"),
    "south up": (6_780_500.0 + 1000 * np.arange(20), 400_500.0 + 1000 * np.arange(30), "m", "EPSG:3067"),
    "oblong": (6_800_750.0 - 1500 * np.arange(20), 430_500.0 - 1000 * np.arange(30), "m", "EPSG:3067"),
    "km": (6800.5 - np.arange(20), 400.5 + np.arange(30), "km", "EPSG:3067"),
    "degrees": (40.005 + 0.01 * np.arange(20), 260.005 + 0.01 * np.arange(30), "degrees", None),
    "date line": (-16.005 - 0.01 * np.arange(20), 179.855 + 0.01 * np.arange(30), "degrees", None),
}


@pytest.fixture(params=GRIDS)
def marked(request):
    """Members on each kind of grid with 12 mm/h in one pixel, and its centre's longitude and latitude."""
    y, x, units, crs = GRIDS[request.param]
    rates = np.zeros((2, 2, 20, 30), np.float32)
    rates[..., 4, 21] = 12
    members = radar_with(rates[0], y, x, units, crs)["rain"].expand_dims(member=2)
    metres = 1000 if units == "km" else 1
    to_degrees = pyproj.Transformer.from_crs(crs or "EPSG:4326", "EPSG:4326", always_xy=True)
    lon, lat = to_degrees.transform(x[21] * metres, y[4] * metres)
    return members, (lon + 180) % 360 - 180, lat
