"""The nowcast benchmark runs and reports, at a size that takes seconds. No time is asserted."""

import pytest
import torch

from openstl_llmdiff.benchmarks import nowcast
from openstl_llmdiff.benchmarks.report import Options


@pytest.fixture
def measure(monkeypatch):
    monkeypatch.delenv("LLMDIFF_TEST_DATA", raising=False)
    tiny = {"WHOLE": (64, 72), "GRIDS": {"tiny": (64, 64)}, "MEMBERS": 2, "HORIZON": 10}
    tiny |= {"MEMORY_GRID": (80, 80), "MEMORY_HORIZONS": (10,)}
    tiny |= {"SCALING": {"smallest": ((32, 32), 2), "larger": ((64, 64), 2)}}
    for name, value in tiny.items():
        monkeypatch.setattr(nowcast, name, value)
    return lambda *only: list(nowcast.run(Options(torch.device("cpu"), only=only)))


def test_the_forecast_is_timed_beside_steps_and_by_size(measure, grid_free_doubling, monkeypatch):
    pytest.importorskip("pysteps")
    monkeypatch.setattr(nowcast, "load", lambda *_: grid_free_doubling)
    (ours, steps), (smallest, larger) = measure("tiny", "scaling")
    assert (ours.implementation, steps.implementation) == ("ours", "STEPS")
    assert ours.figures["ms"] > 0 and steps.figures["ms"] > 0
    assert larger.figures["ratio"] == larger.figures["ms"] / smallest.figures["ms"]
