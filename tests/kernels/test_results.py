"""Outputs and gradients of both backends against the float64 oracle."""

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from llmdiff_kernels import Cuboids, cuboid_attention, packed_cuboid_attention

from .oracle import Problem, assert_close, check, exact_results, results

ALL = (True, True, True)
PROBLEMS = {
    "time axis with global keys": Problem((13, 3, 3), Cuboids((None, 1, 1)), dim=32, heads=2, global_keys=8),
    "height axis": Problem((1, 32, 2), Cuboids((1, None, 1)), dim=64, batch=2),
    "width axis": Problem((2, 1, 16), Cuboids((1, 1, None)), dim=128),
    "cross 12 to 13": Problem((12, 1, 2), Cuboids((None, 1, 1)), key_frames=13, heads=2),
    "shifted and padded": Problem((3, 5, 6), Cuboids((2, 4, 4), shift=(1, 2, 2)), global_keys=3),
    "dilated and padded": Problem((2, 5, 7), Cuboids((1, 2, 3), dilated=ALL), dim=8, heads=3),
    "shifted cross": Problem((2, 3, 4), Cuboids((None, 2, 2), shift=(0, 1, 1)), key_frames=5, global_keys=17),
    "one token": Problem((2, 3, 3), Cuboids((1, 1, 1)), dim=8, global_keys=1),
    "packed into many tiles": Problem((3, 7, 7), Cuboids((None, 1, 1)), dim=24, batch=2, global_keys=2),
    "64 tokens without bias": Problem((1, 8, 9), Cuboids((1, 8, 8)), bias=False),
    "several tiles": Problem((1, 10, 9), Cuboids((1, 9, 9), shift=(0, 8, 0)), dim=20, global_keys=2),
    "few queries for many keys": Problem((1, 3, 3), Cuboids((None, 3, 3)), key_frames=9, batch=2),
    "many queries for few keys": Problem((9, 3, 3), Cuboids((None, 3, 3)), key_frames=1, heads=2),
}
QUICK = ("cross 12 to 13", "shifted cross", "one token")  # in the interpreter
each_problem = pytest.mark.parametrize("problem", PROBLEMS.values(), ids=PROBLEMS)


@st.composite
def problems(draw):
    grid = draw(st.tuples(st.integers(1, 4), st.integers(1, 5), st.integers(1, 6)))
    key_frames = draw(st.none() | st.integers(1, 5))
    size = [draw(st.sampled_from([2, 3, 1, 4, None])) for _ in grid]
    if key_frames:
        size[0] = None
    shift = tuple(draw(st.integers(0, (n or 1) - 1)) for n in size)
    return Problem(
        grid,
        Cuboids(tuple(size), shift, draw(st.tuples(*[st.booleans()] * 3))),
        dim=draw(st.sampled_from([8, 12, 16, 40])),
        heads=draw(st.integers(1, 2)),
        batch=draw(st.integers(1, 2)),
        key_frames=key_frames,
        global_keys=draw(st.sampled_from([0, 3])),
        bias=draw(st.booleans()),
    )


def seeded(examples):
    unaffected = [HealthCheck.function_scoped_fixture, HealthCheck.too_slow]
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],  # shrinking a failure would compile kernels for minutes
        suppress_health_check=unaffected,
    )


random_problems = given(problem=problems(), dropout=st.sampled_from([0.0, 0.3]))


@each_problem
def test_torch_backend_matches_the_oracle(problem):
    check(problem, "torch", "cpu")


@seeded(25)
@random_problems
def test_torch_backend_matches_the_oracle_on_random_problems(problem, dropout):
    check(problem, "torch", "cpu", dropout=dropout)


@seeded(15)
@given(problem=problems(), dtype=st.sampled_from([torch.float32, torch.bfloat16]))
def test_torch_backend_matches_the_oracle_without_gradients(problem, dtype):
    inputs = problem.inputs(dtype)
    out = cuboid_attention(cuboids=problem.cuboids, backend="torch", **inputs)
    assert out.is_contiguous()
    assert_close({"out": out}, {"out": exact_results(problem, inputs)["out"]}, dtype)


@pytest.mark.parametrize(
    "problem",
    [
        pytest.param(problem, id=name, marks=() if name in QUICK else pytest.mark.slow)
        for name, problem in PROBLEMS.items()
    ],
)
def test_kernel_matches_the_oracle_in_half_precision(problem, kernel_device):
    check(problem, "triton", kernel_device, torch.float16)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@each_problem
def test_kernel_matches_the_oracle_in_other_types(problem, dtype):
    check(problem, "triton", "cuda", dtype)


@pytest.mark.slow
@seeded(8)
@random_problems
def test_kernel_matches_the_oracle_on_random_problems(kernel_device, problem, dropout):
    check(problem, "triton", kernel_device, dropout=dropout)


@pytest.mark.slow
@seeded(40)
@random_problems
def test_interpreted_kernel_matches_the_oracle_on_many_random_problems(interpreter, problem, dropout):
    check(problem, "triton", "cpu", dropout=dropout)


@pytest.mark.parametrize(
    "problem",
    [
        Problem((2, 3, 2), Cuboids((2, 1, 2), dilated=ALL), global_keys=2),
        Problem((1, 1, 33), Cuboids((1, 1, None)), dim=8),
        pytest.param(PROBLEMS["packed into many tiles"], marks=pytest.mark.slow),
        pytest.param(PROBLEMS["several tiles"], marks=pytest.mark.slow),
    ],
    ids=["packed", "split", "packed into many tiles", "several tiles"],
)
def test_backward_pass_uses_the_forward_dropout_mask(problem, kernel_device):
    check(problem, "triton", kernel_device, dropout=0.4)


@pytest.mark.slow
def test_kernel_handles_a_cuboid_of_1024_tokens(kernel_device):
    check(Problem((1, 32, 32), Cuboids((1, None, None)), dim=8), "triton", kernel_device, torch.float16)


def test_kernel_survives_logits_that_overflow_an_exponential(kernel_device):
    problem = Problem((3, 2, 3), Cuboids((2, 2, 2), shift=(1, 0, 1)), global_keys=2)
    inputs = problem.inputs(device=kernel_device)
    inputs["bias"][:, ::2] += 120
    inputs["bias"][:, 1::2] -= 120
    inputs["bias"][:, :, 1] = -torch.inf
    inputs["global_scores"][:, :, 0] += 120
    found = results(lambda **x: cuboid_attention(cuboids=problem.cuboids, backend="triton", **x), inputs)
    # Logits near 120 have fewer bits left for their fractions.
    assert_close(found, exact_results(problem, inputs), torch.float16)


def swapped(x, first, second):
    """The same values, with two axes exchanged in memory."""
    return x.transpose(first, second).contiguous().transpose(first, second)


LAYOUTS = {
    "heads outermost": lambda x: swapped(x, 1, 4),
    "channels strided": lambda x: swapped(x, 4, 5),
    "time outermost": lambda x: swapped(x, 0, 1),
    "cropped": lambda x: torch.cat([x, x], 3)[:, :, :, : x.shape[3]],
    "unaligned heads": lambda x: torch.cat([x[..., :1], x], 5)[..., 1:],
    "one sample expanded": lambda x: x[:1].expand_as(x),
}


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param(
            layout, id=name, marks=() if name in ("cropped", "unaligned heads") else pytest.mark.slow
        )
        for name, layout in LAYOUTS.items()
    ],
)
def test_kernel_reads_any_strides(layout, kernel_device):
    problem = Problem((2, 2, 2), Cuboids((None, 1, 2)), heads=2, batch=2)
    inputs = problem.inputs(device=kernel_device)
    inputs |= {"k": layout(inputs["k"]), "v": layout(inputs["v"]), "bias": swapped(inputs["bias"], 0, 2)}
    found = results(lambda **x: cuboid_attention(cuboids=problem.cuboids, backend="triton", **x), inputs)
    assert_close(found, exact_results(problem, inputs), torch.float32)


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("parts", [[3], [1, 2], pytest.param([2, 1], marks=pytest.mark.slow)], ids=str)
def test_packed_projections_give_the_same_results(parts, backend, kernel_device):
    problem = Problem((2, 2, 2), Cuboids((None, 1, 2)), heads=2, batch=2)
    inputs = problem.inputs(device=kernel_device)

    def packed(q, k, v, bias):
        projections = [x.contiguous() for x in torch.stack([q, k, v], 4).split(parts, 4)]
        return packed_cuboid_attention(projections, problem.cuboids, bias=bias, backend=backend)

    exact = exact_results(problem, inputs)
    assert_close(results(packed, inputs), exact, torch.float32)
    assert_close({"out": packed(**inputs)}, {"out": exact["out"]}, torch.float32)
