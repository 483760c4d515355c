"""The pretended A100: its counts against hand calculations, and its refusals."""

import pytest
import torch
import torch.nn.functional as F

from openstl_llmdiff.benchmarks import count as count_benchmark
from openstl_llmdiff.benchmarks.a100 import count
from openstl_llmdiff.models import Shape

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a real GPU would share its caches")


def test_an_elementwise_launch_is_bound_by_memory_and_a_view_is_free(gpu):
    x = torch.empty(1000, 1000, device=gpu)
    cost = count(lambda: x.T + x[:1])
    assert (cost.launches, cost.bytes, cost.peak_bytes) == (1, 8_004_000, 4_000_000)
    assert cost.floor_ms == pytest.approx(8.004 / 1555)


def test_a_large_product_is_bound_by_arithmetic_in_the_type_that_autocast_picks(gpu):
    x = torch.empty(4096, 4096, device=gpu)
    assert count(lambda: x @ x).floor_ms == pytest.approx(2 * 4096**3 / 19.5e9)
    casts_ms = 2 * 6 * 4096**2 / 1555e6
    with torch.autocast("cuda", torch.bfloat16):
        assert count(lambda: x @ x).floor_ms == pytest.approx(2 * 4096**3 / 312e9 + casts_ms)


def test_a_float32_convolution_is_charged_at_tf32_only_while_cudnn_allows_it(gpu, monkeypatch):
    x, weight = torch.empty(8, 512, 64, 64, device=gpu), torch.empty(512, 512, 3, 3, device=gpu)
    for allowed, rate in (True, 156e9), (False, 19.5e9):
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", allowed)
        cost = count(lambda: F.conv2d(x, weight, padding=1))
        assert cost.floor_ms == pytest.approx(2 * 9 * 512 * x.numel() / rate)


def test_the_host_waits_for_values_and_for_copies(gpu):
    x = torch.empty(3, device=gpu)
    waiting = [
        x.sum().item,
        x.cpu,
        lambda: x[x > 0],
        lambda: x[torch.tensor([0, 2])],
        lambda: torch.tensor([1], device=gpu),
    ]
    assert [count(call).host_waits.total() for call in waiting] == [1] * len(waiting)
    assert not count(lambda: x + torch.ones(3).to(gpu, non_blocking=True)).host_waits


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x + torch.ones(2),
        lambda x: F.conv2d(x, torch.ones(1, 1, 1, 1)),
        lambda x: torch.cat([x, torch.ones(x.shape)]),
        lambda x: torch.randn(2, device=x.device, generator=torch.Generator()),
    ],
)
def test_a_tensor_or_generator_on_the_wrong_device_is_refused(gpu, call):
    with pytest.raises(RuntimeError, match="device"):
        call(torch.empty(1, 1, 2, 2, device=gpu))


@pytest.mark.slow
def test_the_benchmark_counts_less_for_our_earthformer_than_for_the_reference():
    costs = count_benchmark.earthformer_costs(Shape(3, 2, 96, 96))
    ours, reference = (
        [cost for (_, name), cost in costs.items() if name == key] for key in ("ours", "reference")
    )
    assert len(ours) == 2
    assert all(0 < mine.floor_ms < theirs.floor_ms for mine, theirs in zip(ours, reference, strict=True))
