"""The benchmark of the kernels around attention, on cases small enough for any machine."""

from dataclasses import replace

import torch

from openstl_llmdiff.benchmarks import norms
from openstl_llmdiff.benchmarks.report import Options


def test_each_operator_is_checked_and_timed_beside_its_definition(monkeypatch):
    shrunk = {384: 6, 128: 2, 64: 2, 32: 1, 16: 1}
    cases = {
        name: replace(
            case, activations=[(*(shrunk[n] for n in shape[:-1]), shape[-1]) for shape in case.activations]
        )
        for name, case in norms.CASES.items()
    }
    monkeypatch.setattr(norms, "CASES", cases)
    monkeypatch.setattr(norms, "FRAMES", 1)
    by_case = list(norms.run(Options(torch.device("cpu"), repeats=1)))
    assert len(by_case) == len(cases)
    for results in by_case:
        assert [(result.implementation, result.failure) for result in results] == [("ours", None)] * 2 + [
            ("eager", None)
        ] * 2
        assert all(result.figures["ms"] > 0 and "error" in result.figures for result in results)
