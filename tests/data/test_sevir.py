import pickle
import shutil
import subprocess
import sys

import h5py
import numpy as np
import pytest
import torch
from mmengine.registry import DATASETS
from torch.utils.data import DataLoader

from openstl_llmdiff.core.errors import ConfigError, DataError
from openstl_llmdiff.data import SEVIRDataset

TWO_FILES = [{"id": "B"}, {"id": "A"}, {"id": "C", "file_name": "vil/2017/b.h5"}]
TEST_EVENT = {"id": "D", "file_name": "vil/2019/c.h5", "time_utc": "2019-08-01 12:00:00"}


def frames(sample):
    """A sample as the file stores it: (H, W, T)."""
    return torch.cat([sample["observed"], sample["target"]])[:, 0].permute(1, 2, 0).numpy()


def contents(samples):
    return [(sample["id"], frames(sample).tobytes()) for sample in samples]


def test_standard_windows_start_at_0_12_and_24_in_order_of_id(make_root):
    root, arrays = make_root([*TWO_FILES, TEST_EVENT])
    dataset = DATASETS.build({"type": "SEVIRDataset", "root": str(root), "split": "train"})
    windows = [(event, start) for event in "ABC" for start in (0, 12, 24)]
    assert contents(dataset) == [(f"{e}:{s}", arrays[e][..., s : s + 25].tobytes()) for e, s in windows]
    assert (dataset[0]["observed"].shape, dataset[0]["target"].shape) == ((13, 1, 6, 6), (12, 1, 6, 6))
    assert dataset[0]["observed"].dtype == dataset[0]["target"].dtype == torch.uint8
    assert not dataset.partial


def test_sevir_lr_is_every_second_frame_and_the_block_maximum(make_root):
    root, arrays = make_root([{"id": "A"}], shape=(384, 384, 49))
    dataset = SEVIRDataset(root, "train", observed=7, predicted=6, stride=6, frame_step=2, pool=3)
    low = arrays["A"][..., ::2].reshape(128, 3, 128, 3, 25).max((1, 3))
    assert contents(dataset) == [(f"A:{2 * s}", low[..., s : s + 13].tobytes()) for s in (0, 6, 12)]
    assert dataset[0]["observed"].shape == (7, 1, 128, 128)
    assert np.array_equal(frames(SEVIRDataset(root, "train")[2]), arrays["A"][..., 24:])


def test_all_256_codes_come_back_on_any_grid_and_event_length(make_root):
    event = np.arange(256, dtype=np.uint8).reshape(4, 16, 4)
    root, _ = make_root([{"id": "A", "array": event}])
    (sample,) = SEVIRDataset(root, "train", observed=3, predicted=1)
    assert np.array_equal(frames(sample), event)


@pytest.mark.parametrize(("shape", "turns"), [((4, 4, 25), range(4)), ((4, 6, 25), (0, 2))])
def test_augmentation_draws_every_symmetry_of_the_grid_from_the_global_seed(make_root, shape, turns):
    root, arrays = make_root([{"id": "A"}], shape=shape)
    dataset = SEVIRDataset(root, "train", augment=True)

    def draw(seed):
        torch.manual_seed(seed)
        return frames(dataset[0]).tobytes()

    draws = [draw(seed) for seed in range(50)]
    assert set(draws) == {np.rot90(x, k).tobytes() for x in (arrays["A"], arrays["A"][::-1]) for k in turns}
    assert draws == [draw(seed) for seed in range(50)]


def test_a_subset_is_a_fixed_choice_with_the_same_ids(make_root):
    root, _ = make_root([{"id": f"E{index}"} for index in range(10)])
    whole, part = contents(SEVIRDataset(root, "train")), contents(SEVIRDataset(root, "train", subset=7))
    assert len(set(part)) == 7
    assert set(part) < set(whole)
    assert part != whole[:7]
    assert part == contents(SEVIRDataset(root, "train", subset=7))
    assert contents(SEVIRDataset(root, "train", subset=1000)) == whole


def test_a_folder_split_ignores_dates_and_the_other_folders(make_root):
    root, _ = make_root([{"id": "A"}, TEST_EVENT], folder="mini/val")
    assert len(SEVIRDataset(root.parent, "val", split_by="folder")) == 6
    with pytest.raises(DataError, match='split_by="folder"'):
        SEVIRDataset(root.parent, "val")
    with pytest.raises(DataError, match="folder above train/"):
        SEVIRDataset(root, "val", split_by="folder")


def test_the_three_layouts_and_a_read_only_folder_give_the_same_bytes(make_root):
    root, _ = make_root(TWO_FILES)
    expected = contents(SEVIRDataset(root, "train"))
    shutil.move(root / "data/vil", root)
    assert contents(SEVIRDataset(root, "train")) == expected
    for year in list((root / "vil").iterdir()):
        shutil.move(year, root)
    before = {path: path.stat().st_mtime_ns for path in [root, *root.rglob("*")]}
    for path in before:
        path.chmod(0o555)
    assert contents(SEVIRDataset(root, "train")) == expected
    assert {path: path.stat().st_mtime_ns for path in [root, *root.rglob("*")]} == before


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(("context", "workers"), [("fork", 2), ("spawn", 1)])
def test_workers_give_the_same_bytes_after_the_parent_has_read(make_root, context, workers):
    dataset = SEVIRDataset(make_root(TWO_FILES, compression="gzip")[0], "train")
    expected = contents(dataset)
    loader = DataLoader(dataset, batch_size=None, num_workers=workers, multiprocessing_context=context)
    assert contents(loader) == contents(dataset) == expected


def test_a_relative_root_outlives_a_change_of_directory(make_root, monkeypatch):
    root, _ = make_root(TWO_FILES)
    monkeypatch.chdir(root.parent)
    dataset = SEVIRDataset(root.name, "train")
    monkeypatch.chdir(root)
    assert len(contents(pickle.loads(pickle.dumps(dataset)))) == 9


def test_absent_data_gets_the_download_command(tmp_path):
    with pytest.raises(DataError, match="aws s3 sync --no-sign-request s3://sevir/data/vil"):
        SEVIRDataset(tmp_path / "nothing", "train")


def test_a_partial_download_is_refused_unless_allowed(make_root):
    root, _ = make_root([*TWO_FILES, TEST_EVENT])
    (root / "data/vil/2017/b.h5").unlink()
    with pytest.raises(DataError, match=r"lacks 1 of the 2 .*vil/2017/b\.h5.*--allow-partial"):
        SEVIRDataset(root, "train")
    dataset = SEVIRDataset(root, "train", allow_partial=True)
    assert (len(dataset), dataset.partial) == (6, True)
    assert not SEVIRDataset(root, "test", allow_partial=True).partial
    assert len(SEVIRDataset(root, "test")) == 3


def test_an_empty_split_is_an_error(make_root):
    root, _ = make_root([{"id": "A"}, TEST_EVENT])
    with pytest.raises(DataError, match=r"no VIL event .* val split"):
        SEVIRDataset(root, "val")
    (root / "data/vil/2019/c.h5").unlink()
    with pytest.raises(DataError, match="aws s3 sync"):
        SEVIRDataset(root, "test", allow_partial=True)


@pytest.mark.parametrize("storage", [{}, {"compression": "gzip"}], ids=["plain", "gzip"])
@pytest.mark.parametrize("kept", [0, 0.5])
@pytest.mark.parametrize("filler", [b"", b"\0"], ids=["truncated", "zero-filled"])
def test_a_broken_download_is_refused_at_once(make_root, storage, kept, filler):
    root, _ = make_root([{"id": f"E{index}"} for index in range(20)], **storage)
    path = root / "data/vil/2018/a.h5"
    data = path.read_bytes()
    end = int(kept * len(data))
    path.write_bytes(data[:end] + filler * (len(data) - end))
    with pytest.raises(DataError, match=r"a\.h5 is incomplete or damaged"):
        SEVIRDataset(root, "train", allow_partial=True)


def test_a_hole_inside_a_file_is_an_error_but_dry_weather_is_not(make_root):
    dry = np.zeros((6, 6, 49), np.uint8)
    wet_below = dry.copy()
    wet_below[0], wet_below[4] = 20, 200
    events = [{"id": "A", "array": wet_below}, {"id": "B", "array": wet_below}, {"id": "C", "array": dry}]
    root, _ = make_root(events)
    assert len(contents(SEVIRDataset(root, "train"))) == 9
    with h5py.File(root / "data/vil/2018/a.h5", "r+") as file:
        file["vil"][0, 3:] = 0
    dataset = SEVIRDataset(root, "train")
    with pytest.raises(DataError, match=r"event 0 ends in zeros .* 200"):
        dataset[0]


@pytest.mark.parametrize(
    ("event", "message"),
    [
        ({"file_index": 5}, "holds 1 events, but the catalog lists one at index 5"),
        ({"array": np.ones((6, 6, 49), np.float32)}, "uint8"),
        ({"array": np.ones((9, 6, 49), np.uint8)}, "mixes grids"),
        ({"array": np.ones((6, 6, 8), np.uint8)}, "spans 25, but the events of .* have 8"),
    ],
)
def test_a_file_that_does_not_fit_is_refused(make_root, event, message):
    root, _ = make_root([{"id": "A"}, dict(id="B", file_name="vil/2017/b.h5", **event)])
    with pytest.raises(DataError, match=message):
        SEVIRDataset(root, "train")


@pytest.mark.parametrize(
    "option", [{"split": "dev"}, {"split_by": "id"}, {"stride": 0}, {"observed": 2.5}, {"subset": 0}]
)
def test_a_bad_option_is_refused_by_name(tmp_path, option):
    with pytest.raises(ConfigError, match=f"^{next(iter(option))} (is|must be) "):
        SEVIRDataset(tmp_path, **{"split": "train"} | option)


def test_a_pool_must_divide_the_grid(make_root):
    with pytest.raises(DataError, match="pool=4 does not divide the 6 x 6 grid"):
        SEVIRDataset(make_root(TWO_FILES)[0], "train", pool=4)


def test_pandas_and_matplotlib_load_only_when_used():
    code = (
        "import sys, openstl_llmdiff.data, openstl_llmdiff.evaluation;"
        "assert not {'pandas', 'matplotlib'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_real_rows_give_three_windows_an_event(test_data, tmp_path):
    shutil.copy(test_data / "sevir/CATALOG.csv", tmp_path)
    (tmp_path / "2019").mkdir()
    with h5py.File(tmp_path / "2019/SEVIR_VIL_STORMEVENTS_2019_0101_0630.h5", "w") as file:
        file["vil"] = np.ones((851, 2, 2, 49), np.uint8)
    assert [len(SEVIRDataset(tmp_path, split)) for split in ("val", "test")] == [3 * 424, 3 * 101]


@pytest.mark.parametrize(("split", "count"), [("train", 1966), ("val", 64), ("test", 133)])
def test_radar_mini_has_one_window_an_event(test_data, split, count):
    assert len(SEVIRDataset(test_data / "radar-mini", split, 4, 4, split_by="folder")) == count
