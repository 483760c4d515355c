"""Results of 0.2.0 open whole, and neither a result nor a report replaces somebody else's file.

That release's `llmdiff test --ensemble 2 --thresholds 1` wrote `released/lagged.*`, for `frames()` and a
method whose members are the two observed frames.
"""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from openstl_llmdiff.core.errors import ConfigError
from openstl_llmdiff.evaluation import score, verify
from openstl_llmdiff.evaluation.results import Result
from openstl_llmdiff.reporting import format_result, read_run, write_report
from openstl_llmdiff.reporting.older_results import with_common_thresholds

RELEASED = Path(__file__).parent / "released" / "lagged.json"


def frames():
    """The truth stays below code 150. Persistence has one false alarm at 160 and 181."""
    codes = torch.randint(150, (3, 4, 16, 16), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    codes[0, 1, 0, 0] = 200
    return codes


def ensemble_and_truth(lags):
    return frames()[:, 2 - lags : 2, None].expand(-1, -1, 2, -1, -1), frames()[:, 2:]


def rows_of(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_released_result_opens_whole_and_its_scores_are_todays():
    run = read_run(RELEASED)
    assert run.summary == json.loads(RELEASED.read_text())
    assert run.events == ["fmi-a", "fmi-b", "mrms-a"]
    np.testing.assert_array_equal(run.result.details["example/truth"], frames()[0, 2:])
    assert "CSI at 1 mm/h" in format_result(run.summary)
    today = {key: x for key, x in verify(*ensemble_and_truth(2)).compute().items() if not key.endswith("_m")}
    assert {key: run.scores[key] for key in today} == pytest.approx(today, rel=1e-6, nan_ok=True)


def test_a_report_averages_a_released_result_over_the_thresholds_that_the_truth_reaches():
    stored = read_run(RELEASED)
    assert stored.persistence().scores["csi_m"] == pytest.approx((0.8250 + 0.3703 + 0.0705) / 5, abs=1e-4)
    (forecast,) = with_common_thresholds([stored])
    for run, lags in (forecast, 2), (forecast.persistence(), 1):
        totals = verify(*ensemble_and_truth(lags))
        today = totals.compute()
        assert {key: run.scores[key] for key in today} == pytest.approx(today, rel=1e-6, nan_ok=True)
        assert run.curves["by_lead"]["csi_m"] == pytest.approx(totals.curves()["by_lead"]["csi_m"])
        first_event = score(*(x[:1] for x in ensemble_and_truth(lags)))
        assert run.rescore(np.eye(3))["csi_m"][0] == pytest.approx(first_event["csi_m"])


@pytest.mark.usefixtures("no_drawing")
def test_a_released_result_is_reported(tmp_path):
    write_report(tmp_path, [read_run(RELEASED)])
    persistence, lagged = rows_of(tmp_path / "table2.csv")
    assert (lagged["CSI-M"], lagged["MSE (1e-3)"], lagged["CRPS"]) == ("0.4220", "41.749", "0.1444")
    assert (persistence["CSI-M"], persistence["CSI-160"]) == ("0.4219", "0.0000")


@pytest.mark.usefixtures("no_drawing")
@pytest.mark.parametrize("after_a_report", [False, True])
@pytest.mark.parametrize("name", ["report.md", "table2.tex", "runs.csv", "leads.png"])
def test_a_report_refuses_to_replace_a_file_that_it_did_not_write(tmp_path, name, after_a_report):
    runs = [read_run(RELEASED)]
    if after_a_report:
        write_report(tmp_path, runs)
    (tmp_path / name).write_text("# Test report\n\nMine.")
    before = contents(tmp_path)
    with pytest.raises(ConfigError, match="is not an earlier output"):
        write_report(tmp_path, runs)
    assert contents(tmp_path) == before


@pytest.mark.usefixtures("no_drawing")
def test_a_report_replaces_one_of_the_last_release(tmp_path):
    page = write_report(tmp_path, [read_run(RELEASED)])
    wanted = contents(tmp_path)
    # That release listed no files, and had one table less.
    page.write_text(page.read_text().partition("<!--")[0])
    for path in tmp_path.glob("other_scores.*"):
        path.unlink()
    write_report(tmp_path, [read_run(RELEASED)])
    assert contents(tmp_path) == wanted


@pytest.mark.parametrize("name", ["a.json", "a.details.npz"])
def test_a_result_replaces_an_earlier_one_and_nothing_else(tmp_path, name):
    for suffix in ".json", ".details.npz":
        shutil.copy(RELEASED.with_suffix(suffix), tmp_path / f"a{suffix}")
    result = Result.read(RELEASED)
    result.summary["seed"] = 7
    result.write(tmp_path / "a.json")
    assert Result.read(tmp_path / "a.json").summary["seed"] == 7

    (tmp_path / name).write_text('{"forecast": "sunny"}')
    before = contents(tmp_path)
    with pytest.raises(ConfigError, match=f"{name} exists"):
        result.write(tmp_path / "a.json")
    assert contents(tmp_path) == before
