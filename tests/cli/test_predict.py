import contextlib
import hashlib
import io
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from PIL import Image

import openstl_llmdiff as ol
from openstl_llmdiff.data import Scale
from openstl_llmdiff.radar.opening import open_archive
from openstl_llmdiff.radar.reading import Reading

pytestmark = pytest.mark.filterwarnings("ignore:The ioos_sos checker is deprecated")
SCALE = Scale("rain_rate", minutes=10, pixel_km=2)
MERCATOR = {
    "grid_mapping_name": "transverse_mercator",
    "scale_factor_at_central_meridian": 0.9996,
    "longitude_of_central_meridian": 27.0,
    "latitude_of_projection_origin": 0.0,
}


def test_the_gif_is_in_the_units_of_the_output(checkpoint, rain, llmdiff, tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr("openstl_llmdiff.products.animation._animate", lambda *given: calls.append(given))
    xr.full_like(rain, 35).assign_attrs(units="dBZ").to_netcdf(tmp_path / "in.nc")
    outputs = "--out", tmp_path / "out.nc", "--gif", tmp_path / "out.gif"
    llmdiff("predict", checkpoint, tmp_path / "in.nc", *outputs, "--quantity=reflectivity", "--zr", 300, 1.4)
    ((_, frames, scale, _),) = calls
    observed = [codes for minutes in (-20, -10, 0) for _, codes in frames[minutes]]
    np.testing.assert_allclose(scale.to_physical(observed), 35, rtol=1e-4)


def test_a_model_gives_an_xarray_for_an_xarray_and_a_dry_forecast_for_a_dry_sky(checkpoint, rain):
    model = ol.load(checkpoint)
    members = model.forecast(rain, members=2, seed=3)
    plain = model.forecast(
        np.nan_to_num(SCALE.from_physical(rain), nan=255), members=2, seed=3, units="codes"
    )
    assert members.units == "mm h-1"
    np.testing.assert_allclose(
        members[..., 2:, :], SCALE.to_physical(plain)[..., 2:, :], rtol=1e-3, atol=1e-3
    )
    assert (model.forecast(xr.zeros_like(rain), members=2) == 0).all()


def test_predict_writes_cf_netcdf_and_a_gif_for_any_grid_and_horizon(
    checkpoint, make_rain, llmdiff, assert_follows_cf, tmp_path
):
    rain = make_rain(frames=7, minutes=5, km=1, shape=(41, 36)).assign_attrs(grid_mapping="utm")
    xr.Dataset({"rain": rain, "utm": ((), 0, MERCATOR)}).to_netcdf(tmp_path / "in.nc")
    out, gif = tmp_path / "out.nc", tmp_path / "out.gif"
    options = "--ensemble 2 --horizon 30 --issue-time 2020-07-01T14:25+02:00"
    options += " --quantity reflectivity --thresholds 15"
    llmdiff("predict", checkpoint, tmp_path / "in.nc", "--out", out, "--gif", gif, *options.split())
    assert_follows_cf(out)
    product = xr.load_dataset(out)
    assert product.reflectivity.shape == (2, 3, 20, 18)
    assert product.time[-1] == np.datetime64("2020-07-01T12:55")
    assert (product.y[0], product.x[0]) == (499, 1)
    assert product[product.reflectivity.grid_mapping].attrs.items() >= MERCATOR.items()
    reached = (product.reflectivity >= 15).mean("member").where(product.no_coverage == 0)
    np.testing.assert_array_equal(product.exceedance_probability[0], reached)
    with Image.open(gif) as picture:
        assert picture.n_frames == 3 + 3
        # The uncovered corner, 1 x 2 of 20 x 18 pixels in each panel, outnumbers its swatch in the key.
        assert (np.asarray(picture.convert("RGB")) == (200, 215, 235)).all(axis=-1).sum() > 1500


def test_plain_codes_without_a_date_get_lead_times_alone(checkpoint, llmdiff, tmp_path):
    codes = np.random.default_rng(0).integers(0, 200, (3, 16, 16), dtype=np.uint8)
    np.save(tmp_path / "codes.npy", codes)
    llmdiff("predict", checkpoint, tmp_path / "codes.npy", "--out", tmp_path / "out.nc")
    product = xr.load_dataset(tmp_path / "out.nc", decode_timedelta=False)
    assert "time" not in product.variables and list(product.forecast_period) == [10, 20]
    expected = SCALE.to_physical(ol.load(checkpoint).forecast(codes))
    assert len(expected) == 3  # the config's ensemble
    np.testing.assert_allclose(product.rain_rate, expected, rtol=5e-3, atol=1e-2)


def test_an_output_never_replaces_an_input(checkpoint, rain, refusal, tmp_path):
    rain.to_netcdf(tmp_path / "in.nc")
    before = (tmp_path / "in.nc").read_bytes()
    (tmp_path / "link").symlink_to(tmp_path)
    for source in tmp_path / "in.nc", tmp_path / "*.nc":
        assert "is an input" in refusal("predict", checkpoint, source, "--out", tmp_path / "link" / "in.nc")
    assert (tmp_path / "in.nc").read_bytes() == before


def test_a_failed_forecast_leaves_the_earlier_one(checkpoint, rain, llmdiff, refusal, tmp_path, monkeypatch):
    def fill_the_disk(descriptor):
        raise OSError(28, "No space left on device")

    rain.to_netcdf(tmp_path / "in.nc")
    command = "predict", checkpoint, tmp_path / "in.nc", "--out", tmp_path / "out.nc"
    llmdiff(*command)
    earlier = (tmp_path / "out.nc").read_bytes()
    assert "threshold 200 is outside" in refusal(*command, "--thresholds", 200)
    assert "cannot be converted to vil" in refusal(*command, "--quantity", "vil")
    assert "no frame at 2020-07-01 12:25" in refusal(*command, "--issue-time", "2020-07-01 12:25")
    monkeypatch.setattr("os.fsync", fill_the_disk)
    assert "cannot be written" in refusal(*command)
    assert (tmp_path / "out.nc").read_bytes() == earlier
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.nc", "out.nc"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "shape"), [("knmi", (382, 350)), ("fmi", (613, 380)), ("mrms_northern_plains.nc", (310, 530))]
)
def test_real_archives_give_files_that_follow_cf(
    name, shape, test_data, checkpoint, llmdiff, assert_follows_cf, tmp_path, monkeypatch
):
    pytest.importorskip("pysteps")
    monkeypatch.setattr(
        type(ol.load(checkpoint).method),
        "predict",
        lambda _, observed, *__: {"forecast": observed[:, None, -2:].clone()},
    )
    llmdiff(
        "predict", checkpoint, test_data / "archives" / name, "--out", tmp_path / "out.nc", "--ensemble=2"
    )
    assert_follows_cf(tmp_path / "out.nc")
    assert xr.load_dataset(tmp_path / "out.nc").rain_rate.shape == (2, 2, *shape)


def test_forecasts_in_the_input_folder_are_not_radar(checkpoint, rain, llmdiff, refusal, tmp_path):
    radar, out, gif = (tmp_path / name for name in ("rain.nc", "next.nc", "next.gif"))
    rain.to_netcdf(radar)
    llmdiff("predict", checkpoint, tmp_path, "--out", out, "--gif", gif)
    first = xr.load_dataset(out)
    llmdiff("predict", checkpoint, tmp_path, "--out", out)
    xr.testing.assert_equal(xr.load_dataset(out), first)
    assert open_archive(tmp_path / "*.nc").files == [radar]
    assert open_archive(tmp_path, Reading(importer="mch_gif"), strict=True).files == [radar]
    assert "next.nc is a forecast" in refusal("predict", checkpoint, radar, out, "--out", tmp_path / "b.nc")
    radar.unlink()
    assert "holds only forecasts" in refusal("predict", checkpoint, tmp_path, "--out", out)


def test_predict_writes_every_product_and_replaces_only_its_own_files(
    checkpoint, rain, llmdiff, refusal, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    xr.Dataset({"rain": rain.assign_attrs(grid_mapping="utm"), "utm": ((), 0, MERCATOR)}).to_netcdf("in.nc")
    Path("places.csv").write_text("name,lon,lat\nHere,27.1,4.4\n")
    options = (
        "--out f.nc --no-members --accumulate 20 --accumulation-thresholds 2 --quantiles 0.9 --ensemble 2"
    )
    options += " --geotiff tiffs --map map.html --places places.csv --series series.csv"
    command = "predict", checkpoint, ".", *options.split()
    llmdiff(*command)
    llmdiff(*command)
    product = xr.load_dataset("f.nc")
    assert "rain_rate" not in product and product.accumulation_20min_quantile.shape == (1, 1, 16, 16)
    assert product.attrs["model_sha256"] == hashlib.sha256(checkpoint.read_bytes()).hexdigest()

    for name in "f.nc", "map.html", "series.csv", "tiffs/accumulation_20min_mean_+020min.tif":
        ours = Path(name).read_bytes()
        Path(name).write_text("name,mine")
        assert f"{name} exists and is not an earlier output" in refusal(*command[:2], "in.nc", *command[3:])
        assert Path(name).read_text() == "name,mine"
        Path(name).write_bytes(ours)
    assert "is an input" in refusal(*command, "--series", "places.csv")
    assert not list(tmp_path.rglob("*.part"))


def test_each_command_of_a_program_logs_to_the_stream_of_its_own_time(checkpoint, rain, llmdiff, tmp_path):
    rain.to_netcdf(tmp_path / "in.nc")
    for _ in range(2):
        with io.StringIO() as stream, contextlib.redirect_stdout(stream):
            llmdiff("predict", checkpoint, tmp_path / "in.nc", "--out", tmp_path / "out.nc")
            assert "Input: 3 frames" in stream.getvalue()
