"""Which implementation runs, and the self-check that decides it on a GPU."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from llmdiff_kernels import backends, resolve_backend

GPU = torch.device("cuda", 0)


@pytest.fixture
def self_check():
    return pytest.importorskip("llmdiff_kernels.self_check")


@pytest.fixture
def card(monkeypatch, self_check):
    """A GPU that only answers questions. Its `checks` are the states in which the self-check was started."""
    card = SimpleNamespace(major=8, error=None, checks=[])

    def check_kernels(device, dtype):
        card.checks.append((device, torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")))
        if card.error:
            raise card.error

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    monkeypatch.setattr(self_check, "check_kernels", check_kernels)
    monkeypatch.setattr(backends, "_self_check_failures", {})
    backends._warn_once.cache_clear()
    return card


def test_auto_picks_the_kernels_on_cuda_only(card, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    chosen = [resolve_backend("auto", torch.device(name)) for name in ("cuda:0", "cpu", "mps")]
    assert chosen == ["triton", "torch", "torch"]
    with pytest.raises(ValueError, match="needs a CUDA device, not cpu"):
        resolve_backend("triton", torch.device("cpu"))


def test_each_gpu_is_checked_once_and_outside_the_callers_modes(card):
    second = torch.device("cuda", 1)
    with torch.inference_mode(), torch.autocast("cpu"):
        for device in GPU, GPU, second:
            resolve_backend("auto", device)
    assert card.checks == [(GPU, True, False), (second, True, False)]


def test_a_failed_self_check_gives_one_warning_and_the_plain_path(card):
    card.error = RuntimeError("Failed to find C compiler.\nA long log")
    with pytest.warns(
        RuntimeWarning, match=r"on cuda:0 \(RuntimeError: Failed to find C compiler.\)"
    ) as caught:
        assert [resolve_backend("auto", GPU) for _ in range(3)] == ["torch"] * 3
    assert len(caught) == 1
    with pytest.raises(ValueError, match="Failed to find C compiler"):
        resolve_backend("triton", GPU)


def test_auto_takes_the_plain_path_below_sm_80_and_on_rocm(card, monkeypatch):
    card.major = 7
    assert resolve_backend("auto", GPU) == "torch"
    card.major = 9
    monkeypatch.setattr(torch.version, "hip", "6.4")
    assert resolve_backend("auto", GPU) == "torch"
    assert card.checks == []


def test_auto_takes_the_plain_path_past_a_kernels_limits(monkeypatch):
    monkeypatch.setattr(backends, "resolve_backend", lambda backend, device: "triton")
    x = torch.ones(1, device="meta")
    assert backends.runs_kernel("auto", [x, None], {"channels": (8, 8)})
    assert not backends.runs_kernel("auto", [x], {"channels": (9, 8)})
    assert not backends.runs_kernel("auto", [x.double()], {})


def test_the_self_check_passes_and_leaves_the_random_numbers_alone(self_check, kernel_device):
    before = torch.get_rng_state()
    dtype = torch.bfloat16 if kernel_device == "cuda" else torch.float16
    self_check.check_kernels(torch.device(kernel_device), dtype)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("factor", [1.1, torch.nan])
def test_the_self_check_names_a_kernel_that_is_wrong(self_check, monkeypatch, factor):
    right = self_check.plain_attention.attend
    monkeypatch.setattr(self_check.attention_op, "attend", lambda *arguments: factor * right(*arguments))
    with pytest.raises(ArithmeticError, match="cuboid_attention differs from plain PyTorch"):
        self_check.check_kernels(torch.device("cpu"), torch.float32)


def test_the_package_works_alone_and_the_networks_load_no_heavy_library():
    program = """
import sys
sys.modules.update(triton=None, openstl_llmdiff=None, einops=None)
import torch
from llmdiff_kernels import Cuboids, cuboid_attention, resolve_backend
x = torch.ones(1, 2, 2, 2, 1, 8)
print(cuboid_attention(x, x, x, Cuboids((2, 1, 1))).mean().item())
print(resolve_backend("auto", torch.device("cuda")))

del sys.modules["triton"], sys.modules["openstl_llmdiff"], sys.modules["einops"]
import openstl_llmdiff.models
print(*sys.modules.keys() & {"triton", "transformers", "torch._dynamo"})
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["1.0", "torch"]
