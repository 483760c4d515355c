import numpy as np
import pandas as pd
import pytest
import shapely
import xarray as xr

from openstl_llmdiff import InputError
from openstl_llmdiff.products import place_series, write_forecast


@pytest.fixture
def on_degrees(make_forecast, make_grid):
    """Makes a forecast whose pixel (row, column) spans 0.01 degrees from (-row, column) hundredths."""

    def make(members, **options):
        height, width = members.shape[2:]
        grid = make_grid(-0.01 * (np.arange(height) + 0.5), 0.01 * (np.arange(width) + 0.5), "degrees")
        return make_forecast(members, grid=grid, **options)

    return make


def in_degrees(geometry):
    return shapely.transform(geometry, lambda pixels: pixels * (0.01, -0.01))


def test_a_point_takes_the_pixel_that_it_lies_in_on_any_grid(marked):
    members, lon, lat = marked
    places = {"On": shapely.Point(lon, lat), "East": shapely.Point(lon + 0.02, lat)}
    places["Smaller than a pixel"] = places["On"].buffer(0.001)
    table = place_series(members, places)
    np.testing.assert_allclose(table["mean"], [12, 12, 0, 0, 12, 12], rtol=1e-6)
    np.testing.assert_allclose(table["covered"], 1)


def test_an_area_is_averaged_in_each_member_and_then_summarised(on_degrees, showers):
    outline = shapely.Point(8.3, 6.6).buffer(4.2).difference(shapely.box(7.5, 5.2, 9.1, 7))
    outline = outline.union(shapely.Polygon([(13, 1), (15.7, 1.2), (14, 3)]))
    rows, columns = np.mgrid[:12, :16]
    weights = shapely.intersection(shapely.box(columns, rows, columns + 1, rows + 1), outline)
    weights = shapely.area(weights) / outline.area
    means = np.nansum(showers * weights, axis=(2, 3))

    table = place_series(on_degrees(showers), {"A": in_degrees(outline)}, thresholds=[4], quantiles=[0.25])
    np.testing.assert_allclose(table["mean"], means.mean(0), rtol=1e-5)
    expected = np.quantile(means, [0.1, 0.25, 0.5, 0.9], axis=0).T
    np.testing.assert_allclose(table[["q10", "q25", "q50", "q90"]], expected, rtol=1e-5)
    np.testing.assert_allclose(table["probability_4"], (means >= 4).mean(0), rtol=1e-6)


def test_pixels_weigh_by_their_area_on_the_ground(make_forecast, make_grid):
    rates = np.zeros((1, 1, 2, 2))
    rates[..., 0, :] = 1
    forecast = make_forecast(rates, grid=make_grid([65.0, 55.0], [5.0, 15.0], "degrees"))
    south, middle, north = np.sin(np.radians([50, 60, 70]))
    (mean,) = place_series(forecast, {"All": shapely.box(0, 50, 20, 70)})["mean"]
    assert mean == pytest.approx((north - middle) / (north - south), rel=2e-3)


def test_what_radar_does_not_see_is_empty_counted_or_flagged(on_degrees, monkeypatch):
    lines = []
    monkeypatch.setattr("openstl_llmdiff.products.writing.print_log", lambda line, *_: lines.append(line))
    rates = np.full((2, 2, 4, 4), 6.0)
    rates[..., 0] = np.nan
    unseen = np.zeros((2, 4, 4), bool)
    unseen[1, :, :2] = True
    places = {
        "Half": shapely.box(-1, 1, 3, 2),
        "Blind": shapely.Point(0.5, 0.5),
        "Away": shapely.Point(-0.5, 0.5),
        "Far": shapely.box(90, 90, 99, 99),
    }
    places = {name: in_degrees(place) for name, place in places.items()}
    table = place_series(on_degrees(rates, unseen=unseen), places, accumulate=[20]).set_index("name")
    assert table.loc["Half", "variable"].tolist() == ["rain_rate", "rain_rate", "accumulation_20min"]
    expected = [[6, 0.5, 0], [6, 0.5, 0.5], [2, 0.5, 0.5]]
    np.testing.assert_allclose(table.loc["Half", ["mean", "covered", "unseen"]], expected, rtol=1e-5)
    outside = table.drop(index="Half")
    assert (outside["covered"] == 0).all() and outside.filter(regex="mean|q|probability").isna().all(
        axis=None
    )
    assert lines == ["Outside radar coverage, and so without values: Blind, Away, Far."]


def test_the_csv_agrees_with_the_netcdf_and_keeps_a_formula_as_text(on_degrees, showers, tmp_path):
    places = {"=1+1": in_degrees(shapely.Point(7.9, 5.1))}
    write_forecast(
        on_degrees(showers), tmp_path / "f.nc", series=tmp_path / "s.csv", places=places, accumulate=[30]
    )
    table, pixel = pd.read_csv(tmp_path / "s.csv"), xr.load_dataset(tmp_path / "f.nc").isel(y=5, x=7)
    np.testing.assert_allclose(
        table["mean"], [*pixel.rain_rate_mean, *pixel.accumulation_30min_mean], rtol=1e-5
    )
    first = table.iloc[0]
    assert first[["name", "time", "model", "seed"]].tolist() == ["'=1+1", "2024-06-01T12:40:00Z", "rain", 7]


def test_places_need_a_projection_and_a_use(make_forecast, make_grid, showers, tmp_path):
    places = {"A": shapely.Point(24, 60)}
    with pytest.raises(InputError, match="no projection, which places need"):
        place_series(make_forecast(showers, grid=make_grid(np.arange(12.0), np.arange(16.0))), places)
    with pytest.raises(InputError, match="add --series"):
        write_forecast(make_forecast(showers), tmp_path / "f.nc", places=places)
    with pytest.raises(InputError, match="add --places"):
        write_forecast(make_forecast(showers), series=tmp_path / "s.csv")


def test_an_area_may_cross_the_date_line_and_one_on_the_far_side_is_not_covered(make_forecast, make_grid):
    rates = np.zeros((1, 1, 4, 4))
    rates[..., 2:] = 8  # east of the date line
    grid = make_grid([1.5, 0.5, -0.5, -1.5], [178.5, 179.5, 180.5, 181.5], "degrees")
    places = {
        "Whole": shapely.Polygon([(179.5, -1), (-178.5, -1), (-178.5, 1), (179.5, 1)]),
        "Cut": shapely.MultiPolygon([shapely.box(179.5, -1, 180, 1), shapely.box(-180, -1, -178.5, 1)]),
        "Far": shapely.box(-1, -1, 1, 1),
    }
    table = place_series(make_forecast(rates, grid=grid), places)
    np.testing.assert_allclose(table[["mean", "covered"]], [[6, 1], [6, 1], [np.nan, 0]], rtol=1e-5)


def test_swapped_longitude_and_latitude_are_named_as_the_cause(make_forecast, showers, monkeypatch):
    lines = []
    monkeypatch.setattr("openstl_llmdiff.products.writing.print_log", lambda line, *_: lines.append(line))
    place_series(make_forecast(showers[:, :1]), {"Far": shapely.Point(5, 5), 7: shapely.Point(61.28, 25.28)})
    assert lines[0].endswith("Far, 7. 7 would lie on the grid with its longitude and latitude swapped.")


@pytest.mark.parametrize(
    ("places", "message"),
    [
        ({}, "holds no place"),
        ({"River": shapely.LineString([(25.2, 61.3), (25.3, 61.3)])}, "'River' is not one point or an area"),
        ({"In metres": shapely.box(401_000, 6_790_000, 402_000, 6_791_000)}, "in degrees"),
    ],
)
def test_geometries_from_python_are_checked_as_a_files_are(places, message, make_forecast, showers):
    with pytest.raises(InputError, match=message):
        place_series(make_forecast(showers), places)
