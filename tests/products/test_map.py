import base64
import json
import re
import zlib

import numpy as np
import pytest
import shapely
import xarray as xr

from openstl_llmdiff.products import write_forecast, write_map
from openstl_llmdiff.products.colours import PROBABILITY_COLOURS, RAIN_COLOURS
from openstl_llmdiff.products.map.layers import PALETTES


def data_of(path):
    return json.loads(re.search(r'id="data"[^>]*>(.*?)</script>', path.read_text("utf-8"))[1])


def test_a_value_gets_the_byte_of_the_edges_that_it_lies_between():
    rain, probability = PALETTES["rain"], PALETTES["probability"]
    assert rain.to_bytes(np.float32([np.nan, -1, 0, 0.09, 0.1, 1e9])).tolist() == [
        0,
        1,
        1,
        1,
        2,
        len(rain.edges) + 1,
    ]
    np.testing.assert_array_equal(rain.to_bytes(np.float32(rain.edges)), np.arange(len(rain.edges)) + 2)
    np.testing.assert_array_equal(probability.to_bytes(np.arange(21, dtype="f4") / 20), 5 * np.arange(21) + 1)
    assert all(set(palette.levels) <= set(palette.edges) for palette in PALETTES.values())


@pytest.mark.parametrize("colours", [RAIN_COLOURS[:5], RAIN_COLOURS[5:], PROBABILITY_COLOURS])
def test_each_run_of_colours_can_be_told_apart_by_lightness_alone(colours):
    linear = (np.array([list(bytes.fromhex(colour[1:])) for colour in colours]) / 255) ** 2.2
    lightness = 116 * np.cbrt(linear @ [0.2126, 0.7152, 0.0722]) - 16
    assert (np.diff(lightness) < -9).all()


def test_layers_are_coarsened_to_fit_and_lose_no_cell(make_forecast, tmp_path, monkeypatch):
    monkeypatch.setattr("openstl_llmdiff.products.map.layers.MOST_BYTES", 8000)
    rates = np.random.default_rng(0).gamma(0.7, 4, (3, 4, 41, 50))
    rates[..., 40, 7] = 500
    write_map(make_forecast(rates), tmp_path / "map.html")
    layers = data_of(tmp_path / "map.html")["layers"]
    assert sum(len(base64.b64decode(frame)) for layer in layers for frame in layer["frames"]) <= 8000
    (mean,) = [layer for layer in layers if layer["label"] == "Ensemble mean"]
    block = mean["block"]
    differences = np.frombuffer(zlib.decompress(base64.b64decode(mean["frames"][0])), np.uint8)
    codes = differences.reshape(-1, -(-50 // block)).cumsum(0, dtype=np.uint8)
    assert block > 1 and PALETTES["rain"].edges[codes[40 // block, 7 // block] - 2] == 500


@pytest.mark.parametrize(
    ("lon", "lat", "land", "sea"),
    [(3, 53.5, (5.1, 52.1), (3.5, 52.8)), (178, -15.5, (179.3, -16.6), (180.8, -15.8))],
    ids=["Netherlands", "Fiji"],
)
def test_coasts_part_land_from_sea(lon, lat, land, sea, make_forecast, make_grid, tmp_path):
    grid = make_grid(lat - 0.05 * (np.arange(60) + 0.5), lon + 0.05 * (np.arange(80) + 0.5), "degrees")
    write_map(make_forecast(np.zeros((1, 1, 60, 80)), grid=grid), tmp_path / "map.html")
    paths = data_of(tmp_path / "map.html")["geography"]["land"].split("M")[1:]
    rings = [shapely.Polygon([pair.split(",") for pair in path.split()]) for path in paths]
    for (x, y), is_land in (land, True), (sea, False):
        assert shapely.contains_xy(rings, (x - lon) / 0.05, (lat - y) / 0.05).any() == is_land


def test_a_written_forecast_gives_its_map_later_with_observations(make_forecast, showers, tmp_path):
    write_forecast(make_forecast(showers, unseen=showers[0] > 5, warnings=("Late.",)), tmp_path / "f.nc")
    stored = xr.load_dataset(tmp_path / "f.nc")
    observed = stored.rain_rate[0, :3].assign_coords(time=stored.time[:3].values - np.timedelta64(20, "m"))
    write_map(stored, tmp_path / "map.html", observed=observed)
    data = data_of(tmp_path / "map.html")
    assert data["layers"][0]["minutes"] == [-10, 0] and data["layers"][1]["minutes"][-1] == 60
    assert (data["issued"], data["warnings"], data["madeBy"]["seed"]) == (
        "2024-06-01T12:30:00Z",
        ["Late."],
        "7",
    )
    assert data["geography"] is not None
