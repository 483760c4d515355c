import csv
import shutil

import h5py
import numpy as np
import pytest

from openstl_llmdiff.core.errors import ConfigError, DataError
from openstl_llmdiff.data import SEVIRDataset, write_storms


def read(root, split):
    (path,) = root.glob(f"data/vil/*/*{split.upper()}.h5")
    with h5py.File(path) as file:
        return file["vil"][:]


def snapshot(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def storms(tmp_path_factory):
    root = tmp_path_factory.mktemp("storms")
    write_storms(root, {"train": 64})
    return read(root, "train").astype(float)


def test_the_standard_split_separates_the_storms(tmp_path):
    counts = {"train": 2200, "val": 2200, "test": 3}
    write_storms(tmp_path, counts, frames=2, size=(4, 6), minutes=5)
    for split, count in counts.items():
        dataset = SEVIRDataset(tmp_path, split, observed=1, predicted=1)
        assert len(dataset) == count
        assert dataset[-1]["target"].shape == (1, 1, 4, 6)
    with (tmp_path / "CATALOG.csv").open() as file:
        rows = list(csv.DictReader(file))[-3:]
    assert [int(row["data_max"]) for row in rows] == read(tmp_path, "test").max((1, 2, 3)).tolist()
    assert rows[0]["minute_offsets"] == "-5:0"


def test_storms_of_sevirs_size_give_its_three_windows(tmp_path):
    write_storms(tmp_path, {"test": 1}, frames=49, size=384, minutes=5)
    assert [sample["observed"].shape for sample in SEVIRDataset(tmp_path, "test")] == 3 * [(13, 1, 384, 384)]


def test_storms_have_dry_ground_sharp_edges_and_cores_but_nothing_missing(storms):
    assert 0.3 < (storms == 0).mean() < 0.8
    assert ((storms > 0) & (storms < 16)).mean() < 0.05
    assert 219 <= storms.max() < 255


def test_past_motion_predicts_much_of_the_next_frame_but_not_all(storms):
    shifts = [(y, x) for y in range(-3, 4) for x in range(-3, 4)]

    def errors(frame):
        now, then = storms[..., frame], storms[:, 3:-3, 3:-3, frame + 1]
        return np.array([((np.roll(now, s, (1, 2))[:, 3:-3, 3:-3] - then) ** 2).mean((1, 2)) for s in shifts])

    later = errors(5)
    advection, persistence = (
        later[errors(0).argmin(0), np.arange(64)].mean(),
        later[shifts.index((0, 0))].mean(),
    )
    assert 0.1 * persistence < advection < 0.6 * persistence


def test_a_seed_fixes_each_split_whatever_the_others_hold(tmp_path):
    write_storms(tmp_path / "a", {"train": 2, "test": 2}, size=16)
    write_storms(tmp_path / "b", {"train": 5, "test": 2}, size=16)
    write_storms(tmp_path / "c", {"test": 2}, size=16, seed=1)
    expected = read(tmp_path / "a", "test")
    assert np.array_equal(read(tmp_path / "b", "test"), expected)
    assert not np.array_equal(read(tmp_path / "c", "test"), expected)
    assert not np.array_equal(read(tmp_path / "a", "train"), expected)


def test_earlier_storms_are_replaced_even_while_open(tmp_path):
    write_storms(tmp_path, {"train": 2, "val": 1}, size=8)
    earlier = SEVIRDataset(tmp_path, "train", 4, 4)
    earlier[0]
    write_storms(tmp_path, {"train": 3}, size=16)
    assert SEVIRDataset(tmp_path, "train", 4, 4)[2]["target"].shape == (4, 1, 16, 16)
    assert len(snapshot(tmp_path)) == 2


@pytest.mark.parametrize("foreign", ["catalog", "added row", "data"])
def test_nothing_else_is_overwritten(tmp_path, make_root, foreign):
    real, _ = make_root([{"id": "A"}])
    root = tmp_path / "storms"
    write_storms(root, {"train": 1}, size=8)
    if foreign == "catalog":
        shutil.copy(real / "CATALOG.csv", root)
    elif foreign == "added row":
        with (root / "CATALOG.csv").open("a") as file:
            file.write("A,vil/2018/a.h5,0,vil,2018-05-01 12:00:00,0,Hail,6,6,0,254,0\n")
    else:
        shutil.copy(real / "data/vil/2018/a.h5", next(root.rglob("*.h5")))
    before = snapshot(root)
    with pytest.raises(DataError, match="not from write_storms"):
        write_storms(root, {"train": 2}, size=8)
    assert snapshot(root) == before


def test_a_root_that_is_a_file_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(DataError, match="cannot be written"):
        write_storms(tmp_path / "file", {"train": 1}, size=8)


@pytest.mark.parametrize(
    "option",
    [
        {"events": {"dev": 1}},
        {"events": {}},
        {"events": {"val": -1}},
        {"size": 0},
        {"size": (8, 8, 8)},
        {"frames": 0},
        {"minutes": 0},
    ],
)
def test_a_bad_option_is_refused_before_anything_is_written(tmp_path, option):
    with pytest.raises(ConfigError):
        write_storms(tmp_path, **{"events": {"train": 1}} | option)
    assert not snapshot(tmp_path)
