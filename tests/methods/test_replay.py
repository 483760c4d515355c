"""Without a GPU, a stand-in records the step: it too reads fixed inputs and overwrites one output."""

import copy
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from openstl_llmdiff.methods.llmdiff import replay
from openstl_llmdiff.methods.llmdiff.replay import Graph, Replayer

FRAMES = np.random.default_rng(0).integers(0, 255, (3, 16, 16))


@pytest.fixture
def recordings(monkeypatch):
    recorded = []

    def record(step, inputs):
        output = step(*inputs)
        recorded.append(Graph(lambda: output.copy_(step(*inputs)), inputs, output))
        return recorded[-1]

    monkeypatch.setattr(replay, "record", record)
    return recorded


def test_recurring_shapes_are_replayed_until_the_state_changes(recordings):
    replayer = Replayer()
    results = [replayer(torch.neg, [torch.tensor([float(value)])], "state") for value in range(6)]
    assert [result.item() for result in results] == [0, -1, -2, -3, -4, -5]
    assert [graph.inputs[0].item() for graph in recordings] == [5]
    assert copy.deepcopy(replayer)(torch.exp, [torch.zeros(1)], "state").item() == 1
    assert replayer(torch.exp, [torch.zeros(1)], "another").item() == 1


def test_only_two_graphs_keep_memory(recordings):
    replayer = Replayer()
    for size in [1, 2, 3] * 5:
        assert replayer(torch.neg, [torch.ones(size)], None).tolist() == [-1] * size
    assert len(recordings) == 2


def test_threads_that_share_a_graph_get_their_own_results(recordings):
    replayer = Replayer()

    def slow_negative(x):
        time.sleep(0.002)
        return -x

    def run(value):
        return replayer(slow_negative, [torch.tensor([value])], None).item()

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(run, range(24))) == [-value for value in range(24)]
    assert len(recordings) == 1


def stale(step, inputs):
    return Graph(lambda: None, inputs, step(*inputs))


def refused(_step, _inputs):
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize(("record", "cause"), [(stale, "off by 1"), (refused, "not permitted")])
def test_a_failed_graph_gives_one_warning_and_the_eager_result(monkeypatch, record, cause):
    warnings, replayer = [], Replayer()
    monkeypatch.setattr(replay, "record", record)
    monkeypatch.setattr(replay, "print_log", lambda message, *_: warnings.append(message))
    assert [replayer(torch.neg, [torch.ones(1)], None).item() for _ in range(8)] == [-1] * 8
    (warning,) = warnings
    assert cause in warning


def test_a_replayed_forecast_is_the_eager_one(make_model, recordings, monkeypatch):
    model = make_model(sampling__steps=5, sampling__members=1)
    eager = model.forecast(FRAMES)
    assert recordings == []
    monkeypatch.setattr("openstl_llmdiff.methods.llmdiff.method.is_real_gpu", lambda _device: True)
    make_model(sampling__steps=5, sampling__members=1, attention="torch").forecast(FRAMES)
    assert recordings == []
    np.testing.assert_allclose(model.forecast(FRAMES), eager, atol=1e-3)
    assert len(recordings) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_real_graph_follows_new_frames_and_new_weights(make_model, monkeypatch, precision):
    warnings, model = [], make_model(sampling__steps=6, precision=precision).cuda()
    monkeypatch.setattr(replay, "print_log", lambda message, *_: warnings.append(message))
    model.forecast(FRAMES[::-1])
    model.denoiser.leave.weight.data.mul_(2)
    with monkeypatch.context() as patch:
        patch.setattr(model.denoiser, "forward", None)  # only a graph can do without it
        replayed = model.forecast(FRAMES)
    monkeypatch.setattr("openstl_llmdiff.methods.llmdiff.method.is_real_gpu", lambda _device: False)
    assert np.abs(replayed - model.forecast(FRAMES)).mean() < 0.5
    assert warnings == []
