"""What only a GPU can show: real sizes, bfloat16, CUDA graphs, and the absence of races."""

import pytest
import torch

from llmdiff_kernels import Cuboids, cuboid_attention, packed_cuboid_attention
from openstl_llmdiff.benchmarks import norms
from openstl_llmdiff.benchmarks.attention_cases import Case, config_cases
from openstl_llmdiff.benchmarks.attention_peers import operator
from openstl_llmdiff.benchmarks.trials import FORWARD, TRAINING

from .oracle import Problem, assert_close, check, exact_results, output_gradient, results

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda")
ENCODER = Case((13, 32, 32), 128, 4, Cuboids((None, 1, 1)), global_vectors=8)


def run(name, case, inputs, dropout=0.0):
    torch.manual_seed(0)
    return results(lambda **x: operator(name, case, GPU)(x, dropout), inputs)


def test_bfloat16_error_is_at_most_twice_sdpas_on_every_sevir_shape():
    worse = []
    for case in config_cases("sevir/llmdiff.py"):
        torch.manual_seed(0)
        inputs = case.operator_inputs(2, torch.bfloat16, GPU)
        exact = run("torch", case, {name: x.double() for name, x in inputs.items()})
        ours, theirs = run("triton", case, inputs), run("sdpa", case, inputs)
        for name, x in exact.items():
            if not (ours[name] - x).norm() <= 2 * (theirs[name] - x).norm():
                worse.append(f"{case.name}: {name}")
    assert worse == []


@pytest.mark.parametrize("side", [8, 32], ids=["64 tokens", "1024 tokens"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_largest_tiles_match_the_oracle(side, dtype):
    problem = Problem((1, 32, 36), Cuboids((1, side, side), (0, 4, 4)), dim=128, global_keys=32)
    check(problem, "triton", "cuda", dtype)


def test_gradients_are_the_same_bit_for_bit_on_every_run():
    inputs = ENCODER.operator_inputs(16, torch.bfloat16, GPU)
    first = run("triton", ENCODER, inputs, dropout=0.1)
    for _ in range(5):
        torch.testing.assert_close(run("triton", ENCODER, inputs, dropout=0.1), first, rtol=0, atol=0)


def test_more_than_65535_cuboids_in_one_sample():
    case = Case((9, 300, 301), 32, 2, Cuboids((None, 1, 1)))
    inputs = case.operator_inputs(1, torch.bfloat16, GPU)
    exact = run("torch", case, {name: x.double() for name, x in inputs.items()})
    assert_close(run("triton", case, inputs), exact, torch.bfloat16)


def test_a_batch_of_more_than_2_to_the_31_elements():
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 14e9:
        pytest.skip("needs 14 GB of GPU memory")
    qkv = torch.randn(432, 13, 32, 32, 3, 4, 32, dtype=torch.bfloat16, device=GPU, requires_grad=True)
    assert qkv.numel() > 2**31
    found = []
    for x, backend in (qkv, "triton"), (qkv[-1:].detach().double().requires_grad_(), "torch"):
        out = packed_cuboid_attention([x], ENCODER.cuboids, backend=backend)
        found.append({"out": out[-1].detach(), "qkv": torch.autograd.grad(out, x, out.detach())[0][-1]})
    assert_close(*found, torch.bfloat16)


def captured(step):
    """A CUDA graph of `step`, and the tensors that each replay overwrites."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        return graph, step()


def test_a_cuda_graph_replays_forward_and_backward_on_new_inputs():
    problem = Problem((5, 4, 6), Cuboids((2, 2, 4), (1, 1, 2)), global_keys=3)
    inputs = problem.inputs(device="cuda")
    d_out = torch.zeros_like(inputs["q"])

    def step():
        leaves = {name: x.detach().requires_grad_() for name, x in inputs.items()}
        out = cuboid_attention(cuboids=problem.cuboids, **leaves)
        gradients = torch.autograd.grad(out, list(leaves.values()), d_out)
        return {"out": out.detach(), **dict(zip(leaves, gradients, strict=True))}

    graph, found = captured(step)
    inputs["q"].neg_()
    d_out.copy_(output_gradient(d_out))
    graph.replay()
    assert_close(found, exact_results(problem, inputs), torch.float32)


def test_each_replay_of_a_cuda_graph_drops_other_weights():
    x = torch.ones(1, 16, 8, 8, 1, 16, device=GPU)
    graph, out = captured(lambda: cuboid_attention(x, x, x, ENCODER.cuboids, dropout=0.5))
    graph.replay()
    first = out.clone()
    graph.replay()
    assert (out != first).float().mean() > 0.5
    assert out.mean().item() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("name", norms.CASES)
def test_the_norms_match_float64_in_bfloat16_at_sevir_size_and_repeat_bit_for_bit(name):
    exact, ours, *_ = norms.contenders(norms.CASES[name], 1, GPU)
    for step in FORWARD, TRAINING:
        found = ours.results(step)
        for tensor, expected in zip(found, exact.results(step), strict=True):
            assert (tensor - expected).norm() < 2e-2 * expected.norm()
        torch.testing.assert_close(ours.results(step), found, rtol=0, atol=0)
