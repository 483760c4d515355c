"""Weights say what they were trained on, wherever they go, and are not scored on it."""

import json
import shutil

import numpy as np
import pandas as pd
import pyproj
import pytest
import torch
import xarray as xr

from openstl_llmdiff.cli import main
from openstl_llmdiff.core.errors import InputError
from openstl_llmdiff.data import ArchiveDataset
from openstl_llmdiff.data.provenance import describe_dataset, overlap
from openstl_llmdiff.data.survey import survey_data
from openstl_llmdiff.engine import Test as Scoring
from openstl_llmdiff.engine import read_config, train

pytestmark = pytest.mark.usefixtures("on_cpu")

SHORT = {"train_cfg.max_iters": 1, **dict.fromkeys(["val_dataloader", "val_cfg", "val_evaluator"])}
ALLOWED = {**SHORT, "train_dataloader.dataset.allow_partial": True}


def test_results_say_that_training_files_were_absent_also_after_more_training(
    run_small, small_config, storms, tmp_path, capsys
):
    root = shutil.copytree(storms, tmp_path / "data")
    catalog = pd.read_csv(root / "CATALOG.csv")
    absent = catalog.sort_values("time_utc").head(1).assign(id="absent", file_name="vil/2017/absent.h5")
    pd.concat([catalog, absent]).to_csv(root / "CATALOG.csv", index=False)
    path = run_small({**ALLOWED, "train_dataloader.dataset.root": str(root)})
    out = tmp_path / "scores.json"
    main(list(map(str, ["test", small_config, path, "--work-dir", tmp_path / "test", "--out", out])))
    result = json.loads(out.read_text())
    assert (result["partial"], result["partial_training"]) == (False, True)
    assert "llmdiff protocol; trained on a partial download" in capsys.readouterr().out
    assert "was trained on a partial download" in next(tmp_path.glob("test/*/*.log")).read_text()

    # From here on, no file is absent.
    tuned = run_small({**SHORT, "load_from": str(path)}, folder=tmp_path / "tuned")
    for later in tuned, run_small(ALLOWED, resume=True):
        assert torch.load(later)["partial_training"] is True
    assert torch.load(run_small(ALLOWED, folder=tmp_path / "whole"))["partial_training"] is False


def test_a_supplied_stage_1_brings_its_history_and_the_terms_of_its_data(run, trained, tmp_path):
    first = torch.load(trained / "stage1.pth")
    first["partial_training"] = True
    first["trained_on"]["credit"] = "Another service"
    torch.save(first, tmp_path / "first.pth")
    terms = {"licence": "CC BY 4.0", "credit": "Our service"}
    stored = torch.load(run({**SHORT, "stage1.load_from": str(tmp_path / "first.pth"), "data_terms": terms}))
    assert stored["partial_training"] is True
    assert terms.items() <= stored["trained_on"].items()
    assert stored["trained_on"]["train"]["samples"] == 11
    assert [earlier["credit"] for earlier in stored["trained_on"]["earlier"]] == ["Another service"]


@pytest.fixture
def archive_config(small_config, tmp_path):
    """Makes a config for 30 frames from midnight, ten minutes apart, whose splits are cut at two hours."""

    def make(val_from, test_from, name="radar.nc", west=0):
        rain = np.random.default_rng(west).gamma(1, 2, (30, 16, 16))
        coordinates = {
            "time": pd.date_range("2024-06-01", periods=30, freq="10min"),
            "y": ("y", np.arange(16) * -2.0, {"units": "km"}),
            "x": ("x", west + np.arange(16) * 2.0, {"units": "km"}),
        }
        projection = pyproj.CRS("+proj=laea +lat_0=52 +lon_0=5 +units=km").to_cf()
        if not (tmp_path / name).exists():
            field = xr.DataArray(rain, coordinates, name="rain", attrs={"units": "mm/h"})
            field.assign_coords(crs=((), 0, projection)).assign_attrs(grid_mapping="crs").to_netcdf(
                tmp_path / name
            )
        config = read_config(small_config, {"model.scale.quantity": "rain_rate", "train_cfg.max_iters": 1})
        dataset = {"type": "ArchiveDataset", "root": str(tmp_path / name), "scale": config["model"]["scale"]}
        dataset |= {"observed": 3, "predicted": 2, "size": 16, "crops": 1}
        dataset |= {"val_from": f"2024-06-01 {val_from:02}:00", "test_from": f"2024-06-01 {test_from:02}:00"}
        for split in "train", "val", "test":
            config[f"{split}_dataloader"]["dataset"] = {**dataset, "split": split}
        return {**config, "work_dir": str(tmp_path / f"run_{val_from}")}

    return make


def test_frames_of_the_training_period_are_not_scored(archive_config, tmp_path):
    path = train(archive_config(val_from=3, test_from=4))
    assert len(Scoring(archive_config(3, 4), path, members=1).dataset) == 1
    assert len(Scoring(archive_config(1, 2, "elsewhere.nc", west=500), path, members=1).dataset) == 7
    shutil.copy(tmp_path / "radar.nc", tmp_path / "renamed.nc")
    # Fine-tuning on the first hour alone does not make the weights forget the next two.
    tuned = train({**archive_config(1, 2), "load_from": str(path)})
    for weights, split in (path, "test"), (path, "val"), (tuned, "test"):
        with pytest.raises(
            InputError, match=rf"radar\.nc up to 2024-06-01T02:50.* overlaps the {split} split"
        ):
            Scoring(archive_config(1, 2, "renamed.nc"), weights, members=1, split=split)


def test_frames_that_chose_the_weights_are_no_test(archive_config):
    config = archive_config(val_from=3, test_from=4)
    config["val_dataloader"]["dataset"] |= {"val_from": "2024-06-01 04:00", "test_from": "2024-06-02 00:00"}
    path = train(config)
    Scoring(config, path, members=1, split="val")
    with pytest.raises(InputError, match=r"was validated on radar\.nc up to 2024-06-01T04:40"):
        Scoring(config, path, members=1)


def test_checking_the_data_names_splits_that_share_frames(archive_config):
    config = archive_config(val_from=1, test_from=2)
    assert list(survey_data(config))
    config["train_dataloader"] = archive_config(val_from=3, test_from=4)["train_dataloader"]
    with pytest.raises(InputError, match=r"(?s)train and val splits share.*train and test splits share"):
        list(survey_data(config))


def test_an_archive_that_0_2_0_packed_is_known_as_the_radar_of_its_files(test_data):
    def record(root):
        scale = {"quantity": "rain_rate", "minutes": 5, "pixel_km": 2}
        cuts = "2010-08-26 04:10", "2010-08-26 04:50"
        dataset = ArchiveDataset(test_data / "archives" / root, "val", scale, *cuts, subset=1)
        return {**describe_dataset(dataset), "fingerprint": root}

    assert overlap(record("knmi_packed.nc"), record("knmi"))


def test_a_checkpoint_without_a_record_of_its_data_is_judged_by_its_cuts(archive_config, tmp_path):
    checkpoint = torch.load(train(archive_config(val_from=3, test_from=4)))
    torch.save({**checkpoint, "trained_on": {}}, tmp_path / "older.pth")
    Scoring(archive_config(3, 4), tmp_path / "older.pth", members=1, split="val")
    with pytest.raises(InputError, match="up to 2024-06-01 03:00, which overlaps the test split"):
        Scoring(archive_config(1, 2), tmp_path / "older.pth", members=1)
