"""Each benchmark runs, checks its peer and reports, at a size that takes seconds. No time is asserted."""

import json
from dataclasses import replace

import pytest
import torch

from openstl_llmdiff.benchmarks import contest, data, forecast, model, reading, scores
from openstl_llmdiff.benchmarks.report import Options
from openstl_llmdiff.benchmarks.timing import peak_megabytes
from openstl_llmdiff.cli import main
from openstl_llmdiff.models import Shape


@pytest.fixture
def benchmark(monkeypatch, tmp_path):
    monkeypatch.setitem(contest.SHAPES, "tiny", Shape(3, 2, 32, 48))
    monkeypatch.setitem(model.SCALES, "tiny", (2, 2, 2))
    monkeypatch.setitem(data.STORED, "tiny", (9, 2))
    monkeypatch.setitem(forecast.FAST_CASES, "tiny", ("radar_mini", Shape(4, 4, 64, 64)))
    monkeypatch.setattr("openstl_llmdiff.benchmarks.suite.plot", lambda *_: None)

    def run(*arguments):
        main(["benchmark", *arguments, "--only", "tiny", "--repeats", "1", "--out", str(tmp_path / "b.json")])
        results = json.loads((tmp_path / "b.json").read_text())["results"]
        assert all(result["figures"]["ms"] > 0 for result in results)
        return [result["implementation"] for result in results]

    return run


@pytest.mark.parametrize(
    ("name", "contenders"),
    [
        ("model", ["ours", "reference"] * 2),
        ("data", ["ours", "reference"]),
        pytest.param(
            "scores",
            ["ours", "numba qd", "numba nrg", "numpy qd", "torch qd", "ours"],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_ours_is_timed_beside_its_peers(benchmark, name, contenders):
    assert benchmark(name) == contenders


@pytest.mark.slow
@pytest.mark.parametrize("case", reading.PRODUCTS)
def test_each_format_is_read_beside_pysteps_and_gives_its_rain(case, benchmark, monkeypatch):
    pytest.importorskip("pysteps")
    product = reading.PRODUCTS[case]
    has_fixed_grid = case in ("RADOLAN", "MeteoSwiss-GIF", "FMI-PGM")
    small = product if has_fixed_grid else replace(product, shape=(256, 256))
    monkeypatch.setitem(reading.PRODUCTS, "tiny", small)
    monkeypatch.setattr(data, "SHAPES", {})
    assert benchmark("data") == ["ours", "pysteps"]


def test_forecasts_are_timed_beside_steps(benchmark):
    pytest.importorskip("pysteps")
    assert benchmark("forecast", "--peers", "STEPS spectral x1") == ["ours", "STEPS spectral x1"]


@pytest.mark.slow
def test_the_scores_peers_take_tensors_on_a_gpu(monkeypatch, gpu):
    monkeypatch.setitem(contest.SHAPES, "tiny", Shape(3, 1, 32, 32))
    # A pretended GPU has no values, times or memory to compare.
    monkeypatch.setattr(
        scores, "contest", lambda task, case, calls, *_: [calls.get("torch qd", calls["ours"])()]
    )
    ((peer, _),) = scores.run(Options(gpu, only=["tiny"]))
    assert len(peer) == 2


def test_a_wrong_result_is_not_timed(benchmark, monkeypatch):
    monkeypatch.setattr(data, "to_unit", lambda codes: codes / 256)
    with pytest.raises(AssertionError, match="differs from the peer's"):
        benchmark("data")


def test_a_case_that_does_not_exist_is_named(capsys):
    with pytest.raises(SystemExit):
        main(["benchmark", "data", "--only", "MRMS"])
    assert "No case matches --only MRMS" in capsys.readouterr().err


def test_peak_memory_counts_tensors_that_live_at_once():
    def call():
        torch.empty(3_000_000, dtype=torch.uint8)
        return [torch.empty(2_000_000, dtype=torch.uint8) for _ in range(2)]

    assert peak_megabytes(call) == pytest.approx(4, abs=0.01)
