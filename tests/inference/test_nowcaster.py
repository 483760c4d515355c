import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
import xarray as xr

import openstl_llmdiff as ol
from openstl_llmdiff.checkpoints.format import write_checkpoint
from openstl_llmdiff.cli import main
from openstl_llmdiff.methods.base import Lead
from openstl_llmdiff.methods.rain.method import RainNowcast
from openstl_llmdiff.radar.arrays import from_xarray
from openstl_llmdiff.radar.observation import observe


@pytest.fixture(params=["tiled_doubling", "grid_free_doubling"])
def model(request):
    return request.getfixturevalue(request.param)


def stream(model, radar, **options):
    return model.stream(observe(from_xarray(radar), model.needs), **options)


def test_a_dataset_gives_physical_products_on_the_inputs_coordinates(model, radar):
    radar = radar.sortby("y").rename(y="northing").transpose("x", "time", "northing")
    product = model.forecast(radar.to_dataset(), members=2, leads=2, thresholds=[10])
    last = radar.isel(time=-1).T.values
    assert product.rain_rate.dims == ("member", "time", "northing", "x")
    np.testing.assert_array_equal(product.northing, radar.northing)
    np.testing.assert_allclose(product.rain_rate[1], [2 * last, 4 * last], rtol=1e-4)
    np.testing.assert_array_equal(product.no_coverage, np.isnan(last))
    reached = np.where(np.isnan(last), np.nan, 2 * last >= 10)
    np.testing.assert_array_equal(product.exceedance_probability[0, 0], reached)
    np.testing.assert_array_equal(product.time, np.array(["2020-07-01T12:40", "2020-07-01T12:50"], "M8[ns]"))


def test_local_times_come_out_in_utc(model, radar):
    local = radar.assign_coords(time=radar.indexes["time"].tz_localize("Europe/Helsinki"))
    assert model.forecast(local, 1, leads=1).forecast_reference_time == np.datetime64("2020-07-01T09:30")


@pytest.mark.parametrize("link", [{}, {"grid_mapping": "utm: x y"}])
def test_averaging_keeps_the_projection_without_the_finer_geotransform(link, tiled_doubling, make_radar):
    projection = {"grid_mapping_name": "transverse_mercator", "longitude_of_central_meridian": 27.0}
    gdal = {**projection, "GeoTransform": "0 1 0 500 0 -1"}
    radar = xr.Dataset({"rain": make_radar(km=1).assign_attrs(link), "utm": ((), 0, gdal)})
    product = tiled_doubling.forecast(radar)
    assert "GeoTransform" not in product.crs.attrs and projection.items() <= product.crs.attrs.items()
    means = radar.rain[-1].coarsen(x=2, y=2).reduce(np.mean)
    np.testing.assert_allclose(product.rain_rate[0, 0], 2 * means, rtol=1e-4)
    np.testing.assert_array_equal(product.x, means.x)


@pytest.mark.parametrize(
    ("units", "of_rate"),
    [
        ("mm/h", lambda rate: rate),
        ("mm", lambda rate: rate / 6),
        ("in/h", lambda rate: rate / 25.4),
        ("dBZ", lambda rate: 10 * np.log10(200 * rate**1.6)),
        ("codes", lambda rate: 83.9 + 38.9 * np.log(rate)),
    ],
)
def test_an_array_comes_back_in_the_units_that_it_is_said_to_have(units, of_rate, model):
    rates = np.random.default_rng(0).uniform(1, 8, (3, 16, 16))
    members = model.forecast(of_rate(rates), members=2, horizon=10, units=units, minutes=10, pixel_km=2)
    assert members.shape == (2, 1, 16, 16) and members.dtype == np.float32
    np.testing.assert_allclose(members[1, 0], of_rate(2 * rates[-1]), rtol=1e-4)


def test_an_array_without_units_must_hold_whole_codes_for_a_tiled_model(
    tiled_doubling, grid_free_doubling, radar
):
    codes = np.full((3, 16, 16), 100.0)
    for frames in codes, codes.astype(np.uint8), torch.from_numpy(codes), codes.tolist():
        np.testing.assert_allclose(tiled_doubling.forecast(frames)[0, 0], 100 + 38.9 * np.log(2), rtol=1e-5)
    for frames in radar.values, radar.fillna(0).values, radar.round().values:
        with pytest.raises(ol.InputError, match="has no units; describe it, as in units='mm/h'"):
            tiled_doubling.forecast(frames)
    with pytest.raises(ol.InputError, match="has no units"):
        grid_free_doubling.forecast(codes, minutes=10, pixel_km=2)
    with pytest.raises(ol.InputError, match="give minutes= and pixel_km="):
        tiled_doubling.forecast(radar.values, units="mm/h")


def test_an_array_is_not_forecast_at_another_step_than_its_own(grid_free_doubling, make_radar):
    radar = make_radar(frames=5, minutes=1)
    with pytest.raises(ol.InputError, match=r"1 min apart, but .* every 2 min"):
        grid_free_doubling.forecast(radar.values, leads=3, units="mm/h", minutes=1, pixel_km=2)
    assert grid_free_doubling.forecast(radar, leads=3).forecast_period.values.tolist() == [2, 4, 6]


def test_a_method_of_any_grid_gets_the_radars_own_and_gives_20_members_for_two_hours(
    grid_free_doubling, make_radar
):
    radar = make_radar(frames=8, minutes=6, km=0.5, shape=(5, 7)).drop_isel(time=4)
    members = grid_free_doubling.forecast(radar)
    given = grid_free_doubling.method.given
    assert members.shape == (20, 20, 5, 7) and members.time[-1] == np.datetime64("2020-07-01T14:30")
    assert given["ages"] == [30, 24, 12, 6, 0] and given["pixel_km"] == pytest.approx((0.5, 0.5))
    np.testing.assert_allclose(given["frames"], radar[2:], rtol=1e-6)
    assert grid_free_doubling.shape is None and grid_free_doubling.scale is None


@pytest.mark.parametrize(("minutes", "horizon", "last"), [(5, 12, 15), (7, 180, 175), (15, 180, 180)])
def test_a_horizon_is_rounded_up_to_a_step_within_the_models_limit(
    minutes, horizon, last, grid_free_doubling
):
    assert grid_free_doubling.lead_minutes(minutes, horizon) == list(range(minutes, last + 1, minutes))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"horizon": 181}, "180 minutes ahead at most, not 181"),
        ({"leads": 19}, "180 minutes ahead at most, not 190"),
        ({"horizon": float("nan")}, "positive number of minutes"),
        ({"leads": 0}, "at least 1"),
        ({"leads": 1, "horizon": 10}, "give one of them"),
        ({"members": 0}, "members must be a whole number"),
        ({"seed": -1}, "seed must be a whole number"),
        ({"members": 10**12}, r"too little memory for 1000000000000 members.* GB .*lower --ensemble"),
    ],
)
def test_a_request_that_cannot_be_served_is_refused(options, message, model, radar):
    with pytest.raises(ol.InputError, match=message):
        model.forecast(radar, **options)


def test_a_failed_allocation_says_what_is_needed_and_other_errors_pass(tiled_doubling, radar, monkeypatch):
    monkeypatch.setattr(tiled_doubling.method, "predict", lambda *_: torch.empty(2**55))
    for frames in radar, np.zeros((3, 16, 16)):
        with pytest.raises(
            ol.InputError, match=r"500 members of 16 x 16 pixels, which need over 0\.00102 GB"
        ):
            tiled_doubling.forecast(frames, members=500)
    monkeypatch.setattr(tiled_doubling.method, "predict", lambda *_: torch.ones(2) @ torch.ones(3))
    with pytest.raises(RuntimeError):
        tiled_doubling.forecast(radar)


def test_noise_depends_on_the_seed_and_the_issue_time(grid_free_doubling, radar):
    def seed_of(radar, seed):
        grid_free_doubling.forecast(radar, 1, seed, leads=1)
        return grid_free_doubling.method.given["seed"]

    later = radar.assign_coords(time=radar.time + np.timedelta64(10, "m"))
    assert seed_of(radar, 1) == seed_of(radar * 1, 1)
    assert len({seed_of(radar, 1), seed_of(radar, 2), seed_of(later, 1)}) == 3


def test_a_tiled_model_draws_the_same_members_from_codes_and_from_rain(make_model, make_radar):
    model = ol.Nowcaster(make_model(scale={"quantity": "rain_rate", "minutes": 10, "pixel_km": 2}))
    codes = np.random.default_rng(0).integers(20, 200, (3, 16, 16))
    from_codes = model.forecast(codes, seed=3, leads=3)
    from_rain = model.forecast(make_radar(model.scale.to_physical(codes)), seed=3, leads=3)
    assert from_codes.shape == (3, 3, 16, 16)
    # Near the bend of the curve, and at its dry end, a rounding error moves a value by up to 0.04.
    np.testing.assert_allclose(from_rain, model.scale.to_physical(from_codes), rtol=1e-3, atol=0.04)


def test_on_one_covered_tile_the_forecast_is_the_one_that_is_scored(make_model):
    method = make_model()
    codes = torch.randint(200, (1, 5, 1, 16, 16), dtype=torch.uint8)
    (scored,) = method.test_step({"observed": codes[:, :3], "target": codes[:, 3:], "id": ["forecast"]})
    shipped = ol.Nowcaster(method).forecast(codes[0, :3, 0])
    np.testing.assert_allclose(shipped, 255 * scored["forecast"][:, :, 0].detach(), atol=1e-3)


def test_only_what_the_newest_frame_misses_has_no_forecast(model, radar):
    radar[0, 8:12, 8:12] = np.nan
    members = model.forecast(radar, members=1, leads=2)
    np.testing.assert_array_equal(members.isnull(), np.broadcast_to(radar[-1].isnull(), (1, 2, 16, 16)))


def test_lead_times_are_computed_when_read_and_are_neither_copied_nor_kept(grid_free_doubling, radar):
    made = []

    def remembering(frames, ages, pixel_km, lead_minutes, members, seed):
        def make():
            assert not torch.is_grad_enabled() and all(earlier() is None for earlier, _ in made)
            memory = np.ones((members, 16, 16), np.float32)
            made.append((weakref.ref(memory), memory.ctypes.data))
            return Lead(torch.from_numpy(memory), frames[-1].isnan())

        return (make() for _ in lead_minutes)

    grid_free_doubling.method.stream = remembering
    lead_times = iter(stream(grid_free_doubling, radar, horizon=30))
    for done in range(3):
        assert len(made) == done and torch.is_grad_enabled()
        assert next(lead_times).members.ctypes.data == made[-1][1]


def test_a_model_that_gives_nan_is_refused_and_not_read_as_dry(tiled_doubling, radar, monkeypatch):
    broken = {"forecast": torch.full((1, 1, 2, 1, 16, 16), torch.nan)}
    monkeypatch.setattr(tiled_doubling.method, "predict", lambda *_: broken)
    for frames in radar, np.zeros((3, 16, 16)):
        with pytest.raises(ol.InputError, match="not finite"):
            tiled_doubling.forecast(frames)


def test_the_forecast_warns_of_what_lies_beyond_a_tiled_model(tiled_doubling, radar):
    radar[:, 8, 8] = 150
    assert stream(tiled_doubling, radar, horizon=30).provenance.warnings == (
        "Lead times 3 to 3 are past the model's trained range.",
        "The input has 3 values held at the top of the model's scale.",
    )


def test_the_precision_can_be_set(tiled_doubling):
    tiled_doubling.precision = "bf16"
    assert tiled_doubling.method.in_bf16
    with pytest.raises(ol.InputError, match="choose from auto, bf16, fp32"):
        tiled_doubling.precision = "half"


def test_forecasting_loads_no_library_that_only_training_needs(make_radar, tmp_path):
    main(["train", "radar_mini/extrapolation.py", "--work-dir", str(tmp_path)])
    rain = RainNowcast()
    write_checkpoint(tmp_path / "rain.pth", rain, {"model": {"type": "RainNowcast"}}, rain.state_dict())
    make_radar(frames=4).to_netcdf(tmp_path / "in.nc")
    program = """
import sys, openstl_llmdiff as ol, openstl_llmdiff.cli, xarray
ol.load("model.pth").forecast(xarray.open_dataset("in.nc"))
ol.cli.main(["predict", "rain.pth", "in.nc", "--out", "out.nc", "--horizon", "10"])
unwanted = {"mmengine.runner", "mmengine.model", "cv2", "tensorboard", "diffusers", "transformers"}
sys.exit(" ".join(unwanted & set(sys.modules)) or 0)
"""
    result = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "out.nc").exists()
