"""Input as people have it: the same frames in many forms, and the forms that must be refused."""

import tracemalloc

import cftime
import numpy as np
import pytest
import xarray as xr

from openstl_llmdiff import InputError, open_radar
from openstl_llmdiff.core.needs import InputNeeds
from openstl_llmdiff.data import Scale
from openstl_llmdiff.inference import Nowcaster
from openstl_llmdiff.methods.extrapolation.method import Extrapolation
from openstl_llmdiff.radar.arrays import from_xarray
from openstl_llmdiff.radar.conversion import averaging_factor, block_means, observed_codes
from openstl_llmdiff.radar.feed import observe_files
from openstl_llmdiff.radar.opening import open_archive
from openstl_llmdiff.radar.reading import Reading

SCALE = Scale("rain_rate", minutes=10, pixel_km=2)
MINUTE = np.timedelta64(1, "m")


def forecast(rain):
    shape = {"observed": 3, "predicted": 3, "height": 4, "width": 4}
    return Nowcaster(Extrapolation(shape, vars(SCALE))).forecast(rain)


def model_input(*inputs, scale=SCALE, **options):
    observation = observe_files(inputs, InputNeeds.fixed(scale, 3, 30, 30), Reading(**options))
    factor = averaging_factor(observation.grid, scale.pixel_km, "the input")
    return np.stack([observed_codes(block_means(frame, factor)) for frame in observation.frames])


def codes_of(rain):
    """SEVIR's curve, for rates that are 0 or on its logarithmic part."""
    with np.errstate(divide="ignore"):
        return np.nan_to_num(np.maximum(83.9 + 38.9 * np.log(np.asarray(rain)), 0), nan=255)


def in_units(values, units):
    return values.assign_attrs(units=units)


def encoded(rain, **encoding):
    rain.encoding = encoding
    return rain


def on_degrees(rain):
    lat, lon = 40.3 - 0.02 * np.arange(16), (359.9 + 0.02 * np.arange(16)) % 360
    return rain.rename(y="lat", x="lon").assign_coords(lat=lat, lon=lon)


def on_curved_degrees(rain):
    lat, lon = np.meshgrid(40.3 - 0.02 * np.arange(16), 0.02 * np.arange(16), indexing="ij")
    return rain.drop_vars(["y", "x"]).assign_coords(lat=(("y", "x"), lat), lon=(("y", "x"), lon))


def hourly_sums(rain):
    dataset = in_units(rain, "mm").to_dataset()
    dataset["time_bnds"] = ("time", "ends"), np.stack([rain.time - 60 * MINUTE, rain.time], axis=1)
    dataset.time.encoding = {"bounds": "time_bnds", "units": "minutes since 2020-01-01"}
    return dataset


def with_axis_attributes(rain):
    rain = rain.rename(y="a", x="b", time="valid")
    rain.b.attrs["axis"] = "X"
    return rain.transpose("b", "valid", "a")


def timed(rain, clock):
    """`clock` makes a time from the minutes after noon."""
    return rain.assign_coords(time=[clock(minute) for minute in (0, 10, 20)])


CLOCKS = {
    "text": lambda minute: f"2020-07-01T12:{minute:02}:00Z",
    "local text": lambda minute: f"2020-07-01 14:{minute:02}+02:00",
    "bytes": lambda minute: b"20200701T12%02d" % minute,
    "standard": lambda minute: cftime.DatetimeGregorian(2020, 7, 1, 12, minute),
    "proleptic": lambda minute: cftime.DatetimeProlepticGregorian(2020, 7, 1, 12, minute),
}


@pytest.mark.parametrize("clock", CLOCKS)
def test_times_as_text_or_cftime_give_the_same_forecast(clock, rain, tmp_path):
    other = timed(rain, CLOCKS[clock])
    found, clean = (forecast(r) for r in (other, rain))
    xr.testing.assert_identical(found, clean)
    other[::-1].to_netcdf(tmp_path / "rain.nc")
    np.testing.assert_allclose(model_input(tmp_path / "rain.nc"), codes_of(rain), atol=1e-3)


def with_text_bounds(rain):
    dataset = hourly_sums(rain)
    dataset["time_bnds"] = dataset.time_bnds.dims, np.datetime_as_string(dataset.time_bnds.values, "s")
    dataset = timed(dataset, CLOCKS["text"])
    dataset.time.attrs["bounds"] = "time_bnds"
    return dataset


def packed_without_fill(rain, dtype, fill, **attrs):
    stored = (rain * 100).round().fillna(fill).astype(dtype)
    return encoded(stored.assign_attrs(units="mm/h", scale_factor=0.01, **attrs), _FillValue=None)


def running_totals(rain, earlier=0):
    """Sums since one start, with `earlier` more steps before the first frame."""
    dataset = hourly_sums((rain / 6).cumsum("time", skipna=False))
    start = rain.time.values[0] - 10 * (1 + earlier) * MINUTE
    dataset["time_bnds"] = ("time", "ends"), np.stack([np.repeat(start, len(rain)), rain.time], axis=1)
    return dataset


def as_radx(rain):
    """Reflectivity at several heights, of which the first is not the lowest."""
    dbz = in_units((10 * np.log10(200 * rain**1.6)).clip(min=-32), "dBZ").rename(y="y0", x="x0")
    levels = xr.concat(
        [dbz - 9, dbz], xr.DataArray([3, 1], dims="z0", attrs={"units": "km", "positive": "up"})
    )
    half = 2 * MINUTE
    times = {"start_time": rain.time - half, "stop_time": rain.time + half}
    return xr.Dataset({"DBZ": levels, "VEL": in_units(levels, "m/s"), **times}).transpose("time", ...)


def as_cfgrib(rain):
    """The axis is the start of each sum, and the valid time lies beside it."""
    sums = (rain / 12).assign_attrs(units="kg m**-2", long_name="Total Precipitation", GRIB_stepType="accum")
    start = "time", rain.time.values - 5 * MINUTE, {"standard_name": "forecast_reference_time"}
    valid = "time", rain.time.values, {"standard_name": "time"}
    return on_degrees(sums).assign_coords(time=start, valid_time=valid, step=5 * MINUTE).rename("tp")


SAME = {
    "the type's default fill": lambda r: packed_without_fill(r, "u2", 65535),
    "a valid range": lambda r: packed_without_fill(r, "i2", 30000, valid_range=np.int16([0, 20000])),
    "a valid range, unpacked": lambda r: packed_without_fill(r, "i2", 30000, valid_max=200.0),
    "a valid range, packed as floats": lambda r: packed_without_fill(r, "i2", 30000, valid_range=[0.0, 2e4]),
    "unsigned in a signed type": lambda r: packed_without_fill(
        r, "i2", -2, _Unsigned="true", missing_value=np.int16(-2)
    ),
    "running totals": running_totals,
    "a period in cell_methods": lambda r: r.assign_attrs(
        units="mm", cell_methods="time: sum (interval: 1 hour)"
    ),
    "a time of creation": lambda r: r.to_dataset().assign(created=r.time + 7 * MINUTE).rename(time="t"),
    "an error beside the rain": lambda r: xr.Dataset({"rain_error": r / 2, "rain": r}).map(
        in_units, units="mm/h"
    ),
    "Radx": as_radx,
    "cfgrib": as_cfgrib,
    "accumulation with bounds as text": with_text_bounds,
    "clean": lambda r: r,
    "time last": lambda r: r.transpose("x", "y", "time"),
    "other names": with_axis_attributes,
    "xc first": lambda r: r.rename(y="yc", x="xc").transpose("xc", "yc", "time"),
    "km beside the axes": lambda r: r.sortby("y").swap_dims(y="a", x="b").transpose("b", "a", "time"),
    "degrees beside the axes": lambda r: on_degrees(r).swap_dims(lat="a", lon="b").T,
    "2-d degrees, x first": lambda r: on_curved_degrees(r).rename(y="a", x="b").T,
    "south up": lambda r: r.sortby("y"),
    "east first": lambda r: r.sortby("x", ascending=False),
    "latest first": lambda r: r.sortby("time", ascending=False),
    "one height": lambda r: r.expand_dims(z=[1500.0], axis=1),
    "metres": lambda r: r.assign_coords(y=in_units(r.y * 1000, "m"), x=in_units(r.x * 1000, "metres")),
    "degrees": lambda r: on_degrees(r).sortby("lat").transpose("lon", "lat", "time"),
    "2-d degrees": lambda r: on_curved_degrees(r)[:, ::-1],
    "packed": lambda r: encoded(r, dtype="u2", scale_factor=0.01, _FillValue=65535),
    "fill value": lambda r: encoded(r, _FillValue=-1.0),
    "undeclared negative fill": lambda r: r.fillna(-999),
    "undeclared positive fill": lambda r: r.fillna(9999),
    "undeclared 999": lambda r: r.fillna(999),
    "dBZ from bytes": lambda r: in_units((10 * np.log10(200 * r**1.6)).clip(min=-32).fillna(95.5), "dBZ"),
    "dBZ with no echo at 0": lambda r: in_units((10 * np.log10(200 * r**1.6)).clip(min=0), "dBZ"),
    "dBZ": lambda r: in_units(10 * np.log10(200 * r**1.6), "dBZ"),
    "dBZ with a floor": lambda r: in_units((10 * np.log10(200 * r**1.6)).clip(min=-32), "dBZ"),
    "accumulation": lambda r: in_units(r / 6, "mm"),
    "accumulation with bounds": hourly_sums,
    "flux": lambda r: in_units(r / 3600, "kg m-2 s-1"),
    "a quality field": lambda r: xr.Dataset({"rain": r, "quality": in_units(r * 0, "1")}),
    "clock jitter": lambda r: r.assign_coords(time=r.time + np.array([3, -12, 8], "m8[s]")),
}


@pytest.mark.filterwarnings("ignore:divide by zero")
@pytest.mark.parametrize("form", SAME)
def test_the_model_sees_the_same_frames(form, rain, tmp_path):
    expected = codes_of(rain)
    SAME[form](rain).to_netcdf(tmp_path / "rain.nc")
    np.testing.assert_allclose(model_input(tmp_path / "rain.nc"), expected, atol=1e-3)
    with xr.open_dataset(tmp_path / "rain.nc") as decoded:
        last = from_xarray(decoded).frames[-1]
        np.testing.assert_allclose(observed_codes(last.linear()), expected[-1], atol=1e-3)
    assert abs(last.time - rain.time.values[-1]) < MINUTE


@pytest.mark.parametrize("share", [0, 0.5])
def test_totals_may_be_dated_by_the_start_or_the_middle_of_their_period(share, rain):
    totals = running_totals(rain)
    start, end = totals.time_bnds.values.T
    radar = from_xarray(totals.assign_coords(time=totals.time.copy(data=start + share * (end - start))))
    np.testing.assert_array_equal(radar.times, rain.time)
    np.testing.assert_allclose([frame.linear() for frame in radar.frames], rain, atol=1e-4)


@pytest.mark.parametrize("minutes_early", [10, 5, 0])
@pytest.mark.parametrize("attrs", [{"units": "mm"}, {"units": "mm/10min", "cell_methods": "time: mean"}])
def test_a_sum_is_dated_by_the_end_of_its_period(minutes_early, attrs, rain, tmp_path):
    sums = hourly_sums(rain / 6)
    sums.rain.attrs = attrs
    sums["time_bnds"] = ("time", "ends"), np.stack([rain.time - 10 * MINUTE, rain.time], axis=1)
    sums["time"] = sums.time.copy(data=rain.time - minutes_early * MINUTE)
    for index, label in enumerate(sums.indexes["time"]):
        sums.isel(time=[index]).to_netcdf(tmp_path / f"{label:%Y%m%d%H%M}.nc")
    radar = open_radar(tmp_path)
    np.testing.assert_array_equal(radar.time, rain.time)
    np.testing.assert_allclose(radar.rain_rate, rain, rtol=1e-6)
    np.testing.assert_allclose(model_input(tmp_path), codes_of(rain), atol=1e-3)


def test_totals_that_state_no_start_do_not_pass_for_ever_heavier_rain(rain):
    with pytest.raises(InputError, match="only ever grow"):
        forecast(in_units((rain / 6).cumsum("time", skipna=False), "mm"))


def test_the_first_of_totals_that_began_long_ago_is_not_recent_rain(rain):
    radar = from_xarray(running_totals(rain, earlier=20))
    np.testing.assert_array_equal(radar.times, rain.time[1:])
    np.testing.assert_allclose(radar.frames[0].linear(), rain[1], atol=1e-4)


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("name", ["rain.nc", "rain.zarr"])
def test_a_variable_in_a_group_finds_its_coordinates_above(name, rain, tmp_path):
    groups = {"/": xr.Dataset(coords=rain.coords), "/radar/surface": xr.Dataset({"rain": rain.variable})}
    tree = xr.DataTree.from_dict(groups)
    (tree.to_netcdf if name.endswith("nc") else tree.to_zarr)(tmp_path / name)
    for variable in None, "rain", "/radar/surface/rain":
        np.testing.assert_allclose(model_input(tmp_path / name, variable=variable), codes_of(rain), atol=1e-3)


def test_pixels_that_are_masked_for_lack_of_an_echo_are_asked_about(rain, tmp_path):
    rain = rain.where(rain > 4, 0)
    encoded(rain.where(rain > 0), _FillValue=-9999.0).to_netcdf(tmp_path / "grid.nc")
    with pytest.raises(InputError, match=r"move with the rain; .* --undetect=-9999"):
        model_input(tmp_path)
    np.testing.assert_allclose(model_input(tmp_path, undetect=-9999), codes_of(rain), atol=1e-3)


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_zarr_single_frames_in_any_order_and_npy_are_read_alike(rain, tmp_path):
    rain.to_zarr(tmp_path / "rain.zarr")
    (tmp_path / "frames").mkdir()
    for name, frame in zip("cab", rain, strict=True):
        frame.to_netcdf(tmp_path / "frames" / f"{name}.nc")
        np.save(tmp_path / f"radar_{frame.time.dt.strftime('%Y%m%d_%H%M').item()}.npy", frame)
    np.save(tmp_path / "all.npy", rain)
    for codes in (
        model_input(tmp_path / "rain.zarr"),
        model_input(tmp_path / "frames"),
        model_input(tmp_path / "frames" / "**"),
        model_input(tmp_path / "radar_*.npy", units="mm/h", pixel_km=2),
        model_input(tmp_path / "all.npy", units="mm/h", pixel_km=2, minutes=10),
    ):
        np.testing.assert_allclose(codes, codes_of(rain), atol=1e-3)


def test_finer_frames_are_thinned_and_averaged_in_linear_units(make_rain, tmp_path):
    rain = make_rain(frames=6, minutes=5, km=1, shape=(33, 32)) + 0.5
    rain[:, 10, 11] = np.nan
    in_units(10 * np.log10(300 * rain**1.4), "dBZ").sortby("y").to_netcdf(tmp_path / "fine.nc")
    means = rain.values[1::2, :32].reshape(3, 16, 2, 16, 2).mean(axis=(2, 4))
    np.testing.assert_allclose(model_input(tmp_path / "fine.nc", zr=(300, 1.4)), codes_of(means), atol=1e-3)


def test_longitudes_are_averaged_across_a_meridian_that_cuts_the_western_edge(make_rain):
    rows, columns = np.mgrid[:16, :16]
    lat, lon = 40.3 - 0.01 * rows, -0.0025 + 0.001 * rows + 0.01 * columns
    rain = make_rain().drop_vars(["y", "x"])
    rain = rain.assign_coords(lat=(("y", "x"), lat), lon=(("y", "x"), lon % 360))
    members = forecast(rain)
    np.testing.assert_allclose(members.lon - 360, lon.reshape(8, 2, 8, 2).mean(axis=(1, 3)), atol=1e-9)


def test_an_archive_keeps_its_coordinates_once_and_not_for_each_file(make_rain, tmp_path):
    lat, lon = np.meshgrid(40 - 0.02 * np.arange(200), 0.02 * np.arange(200), indexing="ij")
    rain = make_rain(frames=6, shape=(200, 200)).assign_coords(lat=(("y", "x"), lat), lon=(("y", "x"), lon))
    for index, frame in enumerate(rain):
        frame.to_netcdf(tmp_path / f"{index}.nc")
    model_input(tmp_path)  # so that imports are not counted
    tracemalloc.start()
    radar = open_archive(tmp_path)
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(radar.frames) == 6 and kept < 4 * (lat.nbytes + lon.nbytes)


REFUSED = {
    "impossible rain .* --units": lambda make: in_units(make(), "kg m-2 s-1"),
    "impossibly faint rain": lambda make: in_units(make() / 3600, "mm/h"),
    "holds echo_top, which is not rain": lambda make: in_units(make(), "dBZ").rename("echo_top"),
    "holds MESH, which is not rain": lambda make: in_units(make(), "mm").rename("MESH"),
    "holds rain, which is not rain": lambda make: make().assign_attrs(units="1", flag_meanings="dry wet"),
    "too few frames": lambda make: make(frames=2),
    r"too few frames \(1\)": lambda make: make()[0],
    "gap at 2020-07-01 12:20": lambda make: make(frames=4)[[0, 1, 3]],
    "gap at 2020-07-01 12:40": lambda make: make(frames=6)[[0, 1, 3, 5]],
    "time step of 3 minutes": lambda make: make(frames=20, minutes=3),
    r"time bounds \(time_bnds\) are absent": lambda make: hourly_sums(make()).rain,
    "12:10 is repeated": lambda make: make(frames=4).assign_coords(time=make().time[[0, 1, 1, 2]]),
    "time step of 15 minutes": lambda make: make(minutes=15),
    "time step of 6 minutes": lambda make: make(frames=9, minutes=6),
    "pixel size of 4 km": lambda make: make(km=4),
    "pixel size of 1.35 km": lambda make: make(km=1.35),
    "pixel size is unknown": lambda make: make().drop_vars(["y", "x"]),
    "far from square": lambda make: make(km=1)[:, ::4],
    "uneven steps in x": lambda make: make().drop_isel(x=[4, 5]),
    "VIL in kg/m², which cannot be converted": lambda make: in_units(make(), "kg m-2").rename("vil"),
    "has no units": lambda make: make().drop_attrs(deep=False),
    "has the units 'K'": lambda make: in_units(make(), "K"),
    "has no times": lambda make: make().drop_vars("time"),
    "no times; .* ISO 8601": lambda make: timed(make(), "minute {}".format),
    "360_day calendar": lambda make: timed(make(), lambda m: cftime.Datetime360Day(2020, 7, 1, 12, m)),
    "has the axes": lambda make: make().expand_dims(z=2),
    r"several variables .* \(raw, corrected\)": lambda make: xr.Dataset({"raw": make(), "corrected": make()}),
    "Every pixel .* is missing": lambda make: in_units(make() * np.nan, "mm/h"),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_one_sentence_names_the_cause(cause, make_rain):
    with pytest.raises(InputError, match=cause) as error:
        forecast(REFUSED[cause](make_rain))
    assert ". " not in str(error.value) and "\n" not in str(error.value)


def test_files_that_do_not_belong_together_or_cannot_be_read_are_named(rain, tmp_path):
    rain[:2].to_netcdf(tmp_path / "a.nc")
    rain[2:].assign_coords(x=in_units(rain.x + 100, "km")).to_netcdf(tmp_path / "b.nc")
    with pytest.raises(InputError, match=r"a\.nc .* another grid than .*b\.nc"):
        model_input(tmp_path)
    (tmp_path / "b.nc").write_bytes((tmp_path / "a.nc").read_bytes()[:900])
    with pytest.raises(InputError, match=r"b\.nc cannot be read"):
        model_input(tmp_path)
    np.save(tmp_path / "floats.npy", rain)
    with pytest.raises(InputError, match="has no units"):
        model_input(tmp_path / "floats.npy")


def test_seconds_since_1970_in_single_precision_keep_the_period_of_sums(tmp_path):
    times = np.datetime64("2024-06-01T12:00", "s") + np.arange(4) * np.timedelta64(5, "m")
    seconds = times.astype(np.int64).astype(np.float32)
    coords = {"time": ("time", seconds, {"units": "seconds since 1970-01-01"})}
    sums = xr.DataArray(np.full((4, 8, 8), 0.5), coords, ("time", "y", "x"), "rain", {"units": "mm"})
    sums.to_netcdf(tmp_path / "sums.nc")
    radar = open_radar(tmp_path / "sums.nc", pixel_km=1)
    np.testing.assert_array_equal(radar.time, times)
    np.testing.assert_allclose(radar.rain_rate, 6)
