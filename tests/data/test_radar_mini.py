import h5py
import numpy as np

from openstl_llmdiff.data import SEVIRDataset, radar_mini
from openstl_llmdiff.data.radar_mini import Cut


def test_tiles_from_knmis_files_are_the_benchmarks(test_data, llmdiff, tmp_path, monkeypatch):
    cuts = tuple(Cut(split, 32) for split in ("train", "val", "test"))
    monkeypatch.setattr(radar_mini, "RECIPE", {("knmi", "knmi", "2010-08-26T03:20"): cuts})
    llmdiff("radar-mini", test_data / "archives", "--out", tmp_path / "mini")
    name = "train/data/vil/radar_mini_train.h5"
    with h5py.File(tmp_path / "mini" / name) as ours, h5py.File(test_data / "radar-mini" / name) as published:
        np.testing.assert_array_equal(ours["vil"], published["vil"][1903:1915])  # issued at 03:50
    assert len(SEVIRDataset(tmp_path / "mini", "val", observed=4, predicted=4, split_by="folder")) == 12


def test_the_builder_replaces_nothing_and_names_what_it_lacks(refusal, tmp_path):
    assert "has no folder mrms/2019/06/10" in refusal("radar-mini", tmp_path, "--out", tmp_path / "mini")
    (tmp_path / "notes.txt").touch()
    assert "not an empty folder" in refusal("radar-mini", tmp_path, "--out", tmp_path)
