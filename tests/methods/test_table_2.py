"""The baselines' SEVIR configs, at a reduced size."""

import json
import sys
from pathlib import Path

import pytest
import torch

from openstl_llmdiff.cli import main

CONFIGS = Path(__file__).parents[2] / "configs" / "sevir"
LSTM = ["width=4", "layers=2", "patch=4"]
OURS = {"unet": ["widths=[4,8]"], "rainformer": ["width=8", "heads=2", "window=2"]}
THEIRS = {
    "convlstm": LSTM,
    "predrnn": LSTM,
    "e3dlstm": LSTM,
    "phydnet": [],
    "simvp": ["width=8", "hidden=16"],
}


def arguments(name, storms, folder):
    options = [f"model.network.{option}" for option in (OURS | THEIRS)[name]]
    options += [f"model.shape.{size}" for size in ("observed=3", "predicted=2", "height=16", "width=16")]
    options += ["train_cfg.total_batch=2", "train_cfg.max_iters=1"]
    for split in ("train", "val", "test"):
        loader = ("num_workers=0", "dataset.observed=3", "dataset.predicted=2")
        options += [f"{split}_dataloader.{option}" for option in loader]
    places = ["--data-root", str(storms), "--work-dir", str(folder)]
    return [str(CONFIGS / f"{name}.py"), *places, "--cfg-options", *options]


@pytest.mark.parametrize("name", OURS | THEIRS)
def test_a_config_trains_a_step_and_tests(name, storms, tmp_path):
    if name in THEIRS:
        pytest.importorskip("openstl", reason="needs OpenSTL")
    main(["train", *arguments(name, storms, tmp_path)])
    moments = torch.load(tmp_path / "last.pth", weights_only=True)["training"]["optimiser"].values()
    assert any(state["exp_avg"].any() for state in moments)
    main(["test", *arguments(name, storms, tmp_path), "--out", str(tmp_path / "scores.json")])
    result = json.loads((tmp_path / "scores.json").read_text())
    assert (result["samples"], result["members"]) == (5, 1)
    assert 0 < result["forecast"]["mse"] < 1


@pytest.mark.parametrize("name", THEIRS)
def test_without_openstl_a_config_says_how_to_get_it(name, storms, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "openstl.models", None)
    with pytest.raises(SystemExit):
        main(["train", *arguments(name, storms, tmp_path)])
    assert "git clone -b OpenSTL-Lightning https://github.com/chengtan9907/OpenSTL" in capsys.readouterr().err
