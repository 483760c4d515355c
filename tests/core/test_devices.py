import subprocess

import pytest
import torch

from openstl_llmdiff.core.devices import unusable_gpu


@pytest.mark.parametrize(("visible", "cause"), [("1", "needs a driver"), ("2,0", "name a GPU below 2")])
def test_a_gpu_number_that_does_not_exist_is_not_blamed_on_the_driver(monkeypatch, visible, cause):
    two_gpus = subprocess.CompletedProcess([], 0, "NVIDIA A100, 580.65\n" * 2, "")
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: two_gpus)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert cause in unusable_gpu()
