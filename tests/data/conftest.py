import csv

import h5py
import numpy as np
import pytest

COLUMNS = ["id", "file_name", "file_index", "img_type", "time_utc", "data_max", "pct_missing"]


@pytest.fixture
def make_root(tmp_path):
    """Writes a SEVIR root of random events and returns it with the (H, W, T) array of each id.

    Each event is a dict of the catalog's columns; all but `id` have defaults.
    """

    def make(events, shape=(6, 6, 49), folder="sevir", **storage):
        root = tmp_path / folder
        random = np.random.default_rng(0)
        files, arrays, rows = {}, {}, []
        for event in events:
            row = {"file_name": "vil/2018/a.h5", "img_type": "vil", "time_utc": "2018-05-01 12:00:00"} | event
            array = row.pop("array", random.integers(1, 255, shape, dtype=np.uint8))
            stored = files.setdefault(row["file_name"], [])
            rows.append({"file_index": len(stored), "data_max": array.max(), "pct_missing": 0} | row)
            stored.append(array)
            arrays[row["id"]] = array
        for name, stored in files.items():
            path = root / "data" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            with h5py.File(path, "w") as file:
                file.create_dataset("vil", data=np.stack(stored), **storage)
        with (root / "CATALOG.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, COLUMNS)
            writer.writeheader()
            writer.writerows(rows)
        return root, arrays

    return make
