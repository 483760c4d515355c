import gzip
from datetime import timedelta

import h5py
import numpy as np
import pytest

import openstl_llmdiff as ol
from openstl_llmdiff.benchmarks.radar_files import odim_groups, write_hdf5
from openstl_llmdiff.radar.opening import open_archive

WHAT, DATA = "dataset1/data1/what", "dataset1/data1/data"


@pytest.fixture
def groups(stored, noon):
    return odim_groups(stored, noon)


@pytest.fixture
def written(groups, tmp_path):
    """Writes `groups` as they then are, under a name that says nothing."""

    def write():
        write_hdf5(tmp_path / "composite", groups)
        return tmp_path / "composite"

    return write


def add_layer(groups, name, stored, dataset=None, **what):
    groups[f"{name}/what"] = groups[WHAT] | what
    groups[f"{name}/data"] = stored
    if dataset:
        groups[f"{name.partition('/')[0]}/what"] = groups["dataset1/what"] | dataset


def test_the_header_gives_the_time_the_values_and_the_corners(groups, written, hundredths, corners):
    radar = ol.open_radar(written())
    assert radar.time == [np.datetime64("2024-06-01T12:00")]
    np.testing.assert_allclose(radar.rain_rate[0], hundredths, rtol=1e-6)
    stated = [
        [groups["where"][f"{corner}_{axis}"] for axis in ("lon", "lat")]
        for corner in ("UL", "UR", "LL", "LR")
    ]
    np.testing.assert_allclose(corners(radar), stated, atol=1e-6)


def test_a_gzipped_file_with_python_strings_reads_alike(written, hundredths, read):
    path = written()
    with h5py.File(path, "a") as file:
        for name in "what", "where", WHAT:
            texts = {
                key: value.decode() for key, value in file[name].attrs.items() if isinstance(value, bytes)
            }
            file[name].attrs.update(texts)
    path.write_bytes(gzip.compress(path.read_bytes()))
    np.testing.assert_allclose(read(path), hundredths, rtol=1e-6)


def test_the_coding_is_inherited_from_the_dataset(groups, written, hundredths, read):
    groups["dataset1/what"] |= groups[WHAT] | {"quantity": "DBZH"}
    groups[WHAT] = {"quantity": "RATE"}
    np.testing.assert_allclose(read(written()), hundredths, rtol=1e-6)


@pytest.mark.parametrize(
    ("what", "expected"),
    [
        ({"quantity": "ACRR", "gain": 0.001, "offset": -0.001}, 0.119 * 12),
        ({"quantity": "RATE", "offset": 5.0}, 6.2),
        ({"quantity": "DBZH", "gain": 0.1, "offset": 27.0103}, 10),
    ],
)
def test_undetect_is_dry_whatever_the_quantity_and_offset(what, expected, groups, written, read):
    groups[WHAT] |= what
    groups[DATA][1:] = 120
    np.testing.assert_allclose(read(written())[0, :3], [0, np.nan, expected], rtol=1e-5)


def test_a_sum_lasts_as_long_as_the_header_says(groups, written, hundredths, read):
    groups[WHAT]["quantity"] = "ACRR"
    groups["dataset1/what"]["starttime"] = "110000"
    np.testing.assert_allclose(read(written()), hundredths, rtol=1e-6)


@pytest.mark.parametrize(("quantity", "time"), [("ACRR", "12:05"), ("RATE", "12:00")])
def test_a_sum_that_is_dated_by_its_start_takes_the_time_of_its_end(quantity, time, groups, written):
    groups[WHAT]["quantity"] = quantity
    groups["dataset1/what"] |= {"starttime": "120000", "endtime": "120500"}
    assert open_archive(written()).times == [np.datetime64(f"2024-06-01T{time}")]


def test_the_rate_is_taken_before_quality_and_reflectivity(groups, written, stored, hundredths, read):
    add_layer(groups, "dataset1/data3", stored)
    add_layer(groups, "dataset1/data2", stored * 0 + 1, quantity="DBZH", gain=39.0103)
    add_layer(groups, "dataset1/data3/quality1", stored * 0)
    groups[WHAT] = groups[WHAT] | {"quantity": "QIND"}
    np.testing.assert_allclose(read(written()), hundredths, rtol=1e-6)
    np.testing.assert_allclose(read(written(), variable="DBZH"), 10, rtol=1e-5)
    np.testing.assert_allclose(
        read(written(), importer="odim_hdf5", importer_options={"qty": "DBZH"}), 10, rtol=1e-5
    )


def test_of_several_heights_the_lowest_is_taken(groups, written, stored, read):
    add_layer(groups, "dataset2/data1", stored * 0 + 700, dataset={"product": "CAPPI", "prodpar": 1000.0})
    groups["dataset1/what"] |= {"product": "CAPPI", "prodpar": 8000.0}
    np.testing.assert_allclose(read(written()), 7)


@pytest.mark.parametrize(
    ("group", "change", "cause"),
    [
        (WHAT, {"quantity": "HGHT"}, "HGHT, which is not rain"),
        (WHAT, {"quantity": "VRADH"}, "VRADH, which is not rain"),
        (WHAT, {"quantity": "CLASS"}, "CLASS, which is not rain"),
        ("dataset1/what", {"product": "ETOP"}, "ETOP, which is not rain"),
        ("what", {"object": "PVOL"}, "polar data"),
        ("dataset1/how", {"simulated": "True"}, "is a forecast"),
        ("dataset1/what", {"starttime": "125500", "endtime": "130000"}, "is a forecast"),
    ],
)
def test_what_is_not_observed_rain_is_refused_by_name(group, change, cause, groups, written):
    groups[group] = groups.get(group, {}) | change
    with pytest.raises(ol.InputError, match=cause):
        ol.open_radar(written())


def test_dwds_forecasts_beside_their_observations_are_passed_over(stored, noon, tmp_path):
    for lead in 0, 5:
        groups = odim_groups(stored + np.uint16(lead), noon + timedelta(minutes=lead))
        groups["what"]["time"] = "120000"
        groups["dataset1/how"] = {"simulated": str(lead > 0)}
        write_hdf5(tmp_path / f"composite_rv_20240601_1200_{lead:03}-hd5", groups)
    radar = open_archive(tmp_path, strict=True)
    assert [path.name for path in radar.files] == ["composite_rv_20240601_1200_000-hd5"]


def test_mercator_at_60_north_is_half_its_size_on_the_ground(stored, noon, tmp_path):
    projection = "+proj=merc +R=6378137 +y_0=-8405738"  # puts 60 N at y = -6 km, the grid's middle
    write_hdf5(tmp_path / "a.h5", odim_groups(stored, noon, projection))
    assert open_archive(tmp_path).grid.sides == (1, 1)


def test_a_grid_in_degrees_has_its_coordinates_and_a_crs(groups, written):
    corners = {"LL_lon": -4.0, "LL_lat": 59.94, "UR_lon": -3.84, "UR_lat": 60.0}
    groups["where"] = {"projdef": "+proj=longlat +ellps=WGS84", "xscale": 0.02, "yscale": 0.01, **corners}
    grid = open_archive(written()).grid
    np.testing.assert_allclose(grid.transform, (0.02, 0, -4, 0, -0.01, 60), atol=1e-9)
    np.testing.assert_allclose(grid.sides, 1.112, rtol=2e-3)
    assert grid.crs.is_geographic


def test_corners_that_are_the_centres_of_pixels_are_known_by_the_scale(groups, written, stored, noon):
    groups["where"] = odim_groups(stored[1:, 1:], noon)["where"]
    np.testing.assert_allclose(
        open_archive(written()).grid.transform, (2000, 0, -1000, 0, -2000, 1000), atol=0.1
    )


@pytest.mark.parametrize("kept", [("LL",), ("UL", "UR")])
def test_corners_on_one_side_and_the_scale_place_the_grid(kept, groups, written):
    whole = open_archive(written()).grid.transform
    absent = tuple({"LL", "LR", "UL", "UR"} - set(kept))
    groups["where"] = {key: value for key, value in groups["where"].items() if not key.startswith(absent)}
    np.testing.assert_allclose(open_archive(written()).grid.transform, whole, atol=0.1)


def test_the_only_dataset_may_have_any_number(written, hundredths, read):
    path = written()
    with h5py.File(path, "a") as file:
        file.move("dataset1", "dataset3")
    np.testing.assert_allclose(read(path), hundredths, rtol=1e-6)
