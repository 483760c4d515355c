"""The hindcast benchmark runs and reports, at a size that takes seconds. No time is asserted."""

import pytest
import torch

from openstl_llmdiff.benchmarks import hindcast
from openstl_llmdiff.benchmarks.report import Options


@pytest.fixture
def measure(monkeypatch):
    monkeypatch.delenv("LLMDIFF_TEST_DATA", raising=False)
    tiny = {
        "SCORING_GRID": (64, 64),
        "MEMORY_GRID": (64, 64),
        "MEMORY_CASES": (3,),
        "MEMBERS": 2,
        "HORIZON": 20,
    }
    for name, value in tiny.items():
        monkeypatch.setattr(hindcast, name, value)
    return lambda only: next(hindcast.run(Options(torch.device("cpu"), only=[only], repeats=1)))


def test_scoring_is_timed_beside_the_forecast(measure):
    scoring, forecast = measure("scoring")
    assert forecast.case == "the forecast" and scoring.figures["ms"] > 0 and forecast.figures["ms"] > 0


@pytest.mark.slow
def test_memory_is_measured_on_as_many_cases_as_are_asked_for(measure):
    (result,) = measure("cases")
    assert result.case == "3 cases" and result.figures["peak_mb"] > 100
