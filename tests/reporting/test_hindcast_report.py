import csv
import json
import re
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from matplotlib.figure import Figure
from matplotlib.text import Text
from scipy import stats

from openstl_llmdiff.cli import main
from openstl_llmdiff.core.errors import InputError
from openstl_llmdiff.hindcast import hindcast
from openstl_llmdiff.reporting import read_run, write_report

# How much the rain grows in the last step of each day. The model doubles it, and persistence keeps it.
GROWTH = np.array([2.0, 1.9, 1.7, 1.6, 1.5, 1.4, 1.3, 1.1])
ISSUED = 1.6  # mm/h
HOSTILE = r"_$\x^$ <b>"


def archive(gain=1):
    """A day has one case of one lead time. Its rain is the same everywhere."""
    rates = np.concatenate([ISSUED * np.array([1 / 8, 1 / 4, 1 / 2, 1, growth]) for growth in GROWTH])
    minutes = (24 * 60 * np.arange(len(GROWTH))[:, None] + 10 * np.arange(5)).ravel()
    coords = {
        "time": np.datetime64("2024-06-01", "ns") + minutes * np.timedelta64(1, "m"),
        "y": ("y", -2.0 * np.arange(16), {"units": "km"}),
        "x": ("x", 2.0 * np.arange(16), {"units": "km"}),
    }
    frames = gain * rates[:, None, None] * np.ones((16, 16))
    return xr.Dataset({"rain": (("time", "y", "x"), frames, {"units": "mm/h"})}, coords)


@pytest.fixture
def result(grid_free_doubling, tmp_path):
    hindcast(grid_free_doubling, archive(), tmp_path / "ours.json", horizon=10, members=2, thresholds=[2])
    return tmp_path / "ours.json"


def rows_of(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_the_report_shows_the_verdict_scores_intervals_and_the_extreme_cases(result, tmp_path, monkeypatch):
    texts = []

    def note_texts(figure, path, **options):
        texts.append([text.get_text() for text in figure.findobj(Text)])
        path.write_text("a figure")

    monkeypatch.setattr(Figure, "savefig", note_texts)
    main(["report", f"{HOSTILE}={result}", "--out", str(tmp_path)])
    page = (tmp_path / "report.md").read_text()
    assert "8 cases issued from 2024-06-01 00:30 UTC to 2024-06-08 00:30 UTC" in page
    assert "95% interval over 8 days" in page
    assert HOSTILE not in page
    figures = dict(zip(re.findall(r"\]\((\w+)\.png\)", page), texts, strict=True))
    assert list(figures) == ["leads", "events", "amounts", "reliability", "best", "worst"]
    assert all(any(HOSTILE in text for text in figure) for figure in texts)
    days = {name: re.findall(r"2024-06-0(\d)", " ".join(figures[name])) for name in ("best", "worst")}
    assert days == {"best": ["1", "2", "3"], "worst": ["8", "7", "6"]}

    ours, persistence = ISSUED * (2 - GROWTH), ISSUED * (GROWTH - 1)
    scores = {row["Score"]: row for row in rows_of(tmp_path / "scores.csv")}["CRPS (mm/h)"]
    assert (scores[HOSTILE], scores["Persistence"]) == (f"{ours.mean():.4f}", f"{persistence.mean():.4f}")
    row = {row["Score"]: row for row in rows_of(tmp_path / "differences.csv")}["CRPS (mm/h)"]
    ratio = ours.sum() / persistence.sum()
    ends = stats.ttest_1samp((ours - ratio * persistence) / persistence.mean(), 0).confidence_interval()
    wanted = 100 * ((ratio + np.array([0, *ends])).clip(0) - 1)  # no loss is negative
    assert [float(row[key]) for key in ("Change (%)", "Low", "High")] == pytest.approx(wanted, abs=0.1)


@pytest.mark.usefixtures("no_drawing")
def test_a_lone_hindcast_is_named_for_its_model(result, tmp_path):
    main(["report", str(result), "--out", str(tmp_path)])
    assert list(rows_of(tmp_path / "scores.csv")[0]) == ["Score", "Persistence", "GridFreeDoubling"]


def test_the_result_file_has_pictures_only_of_the_cases_that_are_shown(result):
    cases = json.loads(result.read_text())["by_case"]
    assert ["picture" in case["forecast"] for case in cases] == [True] * 3 + [False] * 2 + [True] * 3
    assert set(cases[3]["persistence"]) == {"scores"}


@pytest.mark.usefixtures("no_drawing")
def test_two_hindcasts_are_compared_only_on_the_same_cases(result, grid_free_doubling, tmp_path):
    run = read_run(result)
    write_report(tmp_path, [run, read_run(result, "again")], baseline="ours")
    rows = rows_of(tmp_path / "differences.csv")
    assert {row["Change (%)"] for row in rows if row["Model"] == "again"} == {"+0.0"}

    hindcast(grid_free_doubling, archive(gain=2), tmp_path / "wetter.json", horizon=10, members=2)
    test = read_run(Path(__file__).parent / "released" / "lagged.json")
    for runs in [run, read_run(tmp_path / "wetter.json")], [run, test], [test, run]:
        with pytest.raises(InputError, match="not hindcasts of the same cases"):
            write_report(tmp_path, runs)
