import h5py
import numpy as np

from openstl_llmdiff.data import OpenSTLExportDataset


def test_storm_events_at_the_end_of_the_training_file_reach_both_splits(tmp_path):
    codes = np.zeros((100, 2, 2, 25), np.uint8)
    codes[80:] = 200
    with h5py.File(tmp_path / "vil_training.h5", "w") as file:
        file["IN"], file["OUT"] = codes[..., :13], codes[..., 13:]
    train, val = (list(OpenSTLExportDataset(tmp_path, split)) for split in ("train", "val"))
    assert [sum(bool(sample["target"].any()) for sample in split) for split in (train, val)] == [16, 4]
    assert len({sample["id"] for sample in train + val}) == len(train + val) == 100
