"""What `llmdiff test` writes for a report, and what it refuses to replace."""

import hashlib
import io
import json
import re

import pytest
from mmengine.registry import DATASETS, MODELS

from openstl_llmdiff.reporting import read_run

from .lagged import CONFIG, FRAMES, IDS, Lagged, Noise, by_hand, llmdiff

pytestmark = pytest.mark.usefixtures("on_cpu")


def test_a_result_records_what_was_scored(results):
    two, one, val, flowcast, cheap = (
        json.loads((results / f"{name}.json").read_text())
        for name in ("two", "one", "val", "flowcast", "cheap")
    )
    keys = ("samples", "members", "split", "partial", "checkpoint", "seed")
    assert [two[key] for key in keys] == [6, 2, "test", False, None, 0]
    assert two["samples_sha256"] == hashlib.sha256("\n".join(IDS).encode()).hexdigest()
    assert (one["members"], one["example"], one["forecast"]) == (1, "mrms-a:0", one["persistence"])
    assert (val["samples"], val["split"], val["partial"]) == (2, "val", True)
    assert flowcast["forecast"]["crps"] == pytest.approx(by_hand(slice(6), 2, protocol="flowcast")["crps"])
    assert cheap["forecast"]["csi_m"] == two["forecast"]["csi_m"]
    assert {type(value) for value in two["forecast"].values()} <= {float, type(None)}


def test_a_result_never_replaces_the_checkpoint(tiny_config, tmp_path, capsys):
    weights = tmp_path / "a.details.npz"
    weights.touch()
    with pytest.raises(SystemExit):
        llmdiff("test", tiny_config, weights, "--out", tmp_path / "a.json")
    assert "is an input of this command" in capsys.readouterr().err


def test_thresholds_in_units_come_from_the_config_or_the_command(results, tmp_path, monkeypatch):
    # A runner's logger outlives the test, and would go on writing to the closed stream of `capsys`.
    monkeypatch.setattr("sys.stdout", printed := io.StringIO())
    monkeypatch.setitem(MODELS.module_dict, "Lagged", Lagged)
    monkeypatch.setitem(DATASETS.module_dict, "Noise", Noise)
    config, out = tmp_path / "own.py", tmp_path / "own.json"
    config.write_text(CONFIG + 'test_evaluator += [dict(type="ThresholdMetric", thresholds=[0.5])]')
    llmdiff("test", config, "--work-dir", tmp_path)
    assert "Brier at 0.5 mm/h" in printed.getvalue()
    llmdiff("test", config, "--work-dir", tmp_path, "--out", out, "--thresholds", 10, 1)
    last, truth = FRAMES[:, 1:2] >= 173, FRAMES[:, 2:] >= 173  # 83.9 + 38.9 ln 10, as it is stored
    csi = int((last & truth).sum()) / int((last | truth).sum())
    assert re.search(rf"CSI at 10 mm/h +\S+ +{csi:.4f}\n", printed.getvalue())
    summary, plain = read_run(out).summary, read_run(results / "two.json").summary
    assert (summary["thresholds"], summary["threshold_units"]) == ([1, 10], "mm/h")
    assert summary["persistence"]["csi_at_10"] == csi
    assert summary["forecast"].items() > plain["forecast"].items()


@pytest.mark.parametrize(("option", "name"), [("--out", "notes.json"), ("--figure", "photo.png")])
def test_a_test_refuses_to_replace_a_users_file_before_it_starts(results, tmp_path, capsys, option, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(SystemExit):
        llmdiff("test", results / "lagged.py", option, tmp_path / name)  # whose model is not registered now
    assert f"{name} exists" in capsys.readouterr().err
    assert (tmp_path / name).read_text() == "mine"
