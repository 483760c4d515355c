"""The operator as a part of PyTorch: dropout, autocast, compilation, and what it refuses."""

import pytest
import torch

from llmdiff_kernels import Cuboids, attention_op, cuboid_attention, packed_cuboid_attention, plain_attention

from .oracle import Problem, assert_close, exact_results, results

SMALL = Problem((3, 2, 3), Cuboids((2, 1, 2), shift=(1, 0, 0)), global_keys=2)
both_backends = pytest.mark.parametrize("backend", ["torch", "triton"])


@pytest.mark.parametrize("backend", ["torch", pytest.param("triton", marks=pytest.mark.slow)])
def test_dropout_keeps_the_right_share_of_weights_independently(backend, kernel_device):
    problem = Problem((4, 1, 24), Cuboids((1, 1, None)), heads=2, batch=2, global_keys=8)
    masks = [problem.dropout_factor(0.25, backend, kernel_device, seed) > 0 for seed in (0, 1, 2)]
    kept = torch.stack(masks).double()[:, :, :, 0]  # seed, sample, cuboid, query, head, key
    error = (0.25 * 0.75 / kept.numel()) ** 0.5
    assert kept.mean().item() == pytest.approx(0.75, abs=4 * error)
    noise = (kept - 0.75) / (0.25 * 0.75) ** 0.5
    for axis, length in enumerate(kept.shape):
        products = noise.narrow(axis, 0, length - 1) * noise.narrow(axis, 1, length - 1)
        assert products.mean().abs() < 4 / products.numel() ** 0.5, f"neighbours along axis {axis} agree"
    # A mask that combined one bit for each row with one for each column would fail on squares of four.
    squares = noise[..., ::2, :, :] * noise[..., 1::2, :, :]
    squares = squares[..., ::2] * squares[..., 1::2]
    assert squares.mean().abs() < 4 / squares.numel() ** 0.5


@both_backends
def test_autocast_narrows_the_inputs_but_not_their_gradients(backend, kernel_device):
    inputs = SMALL.inputs(device=kernel_device)

    @torch.autocast(kernel_device, torch.float16)
    def narrowed(**x):
        return cuboid_attention(cuboids=SMALL.cuboids, backend=backend, **x)

    found = results(narrowed, inputs)
    assert {name for name, x in found.items() if x.dtype != torch.float32} == {"out"}
    assert_close(found, exact_results(SMALL, inputs), torch.float16)


@pytest.mark.slow
@both_backends
def test_operator_compiles_into_one_graph_for_any_batch(backend, kernel_device):
    torch.compiler.reset()
    compiled = torch.compile(
        lambda **x: cuboid_attention(cuboids=SMALL.cuboids, backend=backend, **x),
        fullgraph=True,
        backend="inductor" if kernel_device == "cuda" else "aot_eager",
    )
    for batch in 2, 3:  # the second size makes the batch symbolic
        problem = Problem(SMALL.grid, SMALL.cuboids, batch=batch, global_keys=2)
        inputs = problem.inputs(device=kernel_device)
        assert_close(results(compiled, inputs), exact_results(problem, inputs), torch.float32)


@pytest.mark.slow
def test_inductor_trains_through_the_kernel_with_dropout(kernel_device):
    def attend(**x):
        return cuboid_attention(cuboids=SMALL.cuboids, dropout=0.3, backend="triton", **x).sin()

    found = []
    for function in attend, torch.compile(attend, fullgraph=True, options={"fallback_random": True}):
        torch.manual_seed(0)
        found.append(results(function, SMALL.inputs(device=kernel_device)))
    assert_close(*found, torch.float32)


@pytest.mark.slow
def test_custom_operator_passes_pytorchs_own_checks(kernel_device):
    problem = Problem((2, 1, 3), Cuboids((None, 1, 1)), global_keys=2)
    q, k, v, *others = problem.inputs(device=kernel_device).values()
    tensors = [x.requires_grad_() for x in (q.unsqueeze(4), torch.stack([k, v], 4), *others)]
    seed = torch.tensor([7], device=kernel_device)
    arguments = (*tensors[:2], None, *tensors[2:], seed, [0, 1, 1, *[0] * 6], 0.1)
    outcomes = torch.library.opcheck(torch.ops.llmdiff.cuboid_attention.default, arguments)
    assert set(outcomes.values()) == {"SUCCESS"}


@both_backends
def test_an_empty_batch_gives_an_empty_output_and_no_bias_gradient(backend, kernel_device):
    inputs = Problem(SMALL.grid, SMALL.cuboids, batch=0, global_keys=2).inputs(device=kernel_device)
    found = results(lambda **x: cuboid_attention(cuboids=SMALL.cuboids, backend=backend, **x), inputs)
    assert found["out"].shape == inputs["q"].shape
    assert not found["bias"].any()


@pytest.mark.parametrize("axis", [0, 1], ids=["samples", "tokens"])
def test_kernel_reaches_elements_beyond_32_bit_offsets(axis, kernel_device):
    problem = Problem((3, 1, 1), Cuboids((None, 1, 1)), batch=3)
    inputs = problem.inputs(torch.float16, kernel_device)
    strides = [16, 16, 16, 16, 16, 1]
    strides[axis], strides[1 - axis] = 2**30 + 64, 16
    # On a CPU, the pages between the few rows that are written are never allocated.
    spread = torch.empty_strided(inputs["k"].shape, strides, dtype=torch.float16, device=kernel_device)
    inputs["k"] = spread.copy_(inputs["k"])
    found = results(lambda **x: cuboid_attention(cuboids=problem.cuboids, backend="triton", **x), inputs)
    assert_close(found, exact_results(problem, inputs), torch.float16)


def test_kernel_says_when_it_cannot_be_deterministic(kernel_device):
    problem = Problem((1, 1, 40), Cuboids((1, 1, None)))
    inputs = problem.inputs(device=kernel_device)
    torch.use_deterministic_algorithms(True)
    try:
        with pytest.raises(RuntimeError, match="not deterministic for cuboids of 40 tokens"):
            results(lambda **x: cuboid_attention(cuboids=problem.cuboids, backend="triton", **x), inputs)
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(("tokens", "unused"), [(32, plain_attention), (33, attention_op)])
def test_in_deterministic_mode_auto_leaves_only_large_cuboids_to_pytorch(tokens, unused, gpu, monkeypatch):
    qkv = torch.zeros(1, 1, 1, tokens, 3, 1, 16, device=gpu, requires_grad=True)
    monkeypatch.delattr(unused, "attend")
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    packed_cuboid_attention([qkv], Cuboids((1, 1, None))).sum().backward()
    assert qkv.grad.shape == qkv.shape


def test_kernel_refuses_a_second_derivative(kernel_device):
    q = SMALL.inputs(device=kernel_device)["q"].requires_grad_()
    out = cuboid_attention(q, q, q, SMALL.cuboids, backend="triton")
    (gradient,) = torch.autograd.grad(out.sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        gradient.sum().backward()


@pytest.mark.parametrize(
    ("problem", "dtype", "message"),
    [
        (SMALL, torch.float64, "not torch.float64"),
        (SMALL, torch.bfloat16, "interpreter multiplies bfloat16 wrongly"),
        (Problem(SMALL.grid, SMALL.cuboids, dim=136), torch.float32, "up to 128 channels in a head, not 136"),
        (Problem(SMALL.grid, SMALL.cuboids, global_keys=33), torch.float32, "up to 32 global keys, not 33"),
    ],
)
def test_kernel_refuses_what_it_does_not_support(problem, dtype, message, interpreter):
    with pytest.raises(ValueError, match=message):
        cuboid_attention(cuboids=problem.cuboids, backend="triton", **problem.inputs(dtype))


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("q", lambda x: x[0], "have 5, 6 and 6 axes"),
        ("q", lambda x: x[:, :2], r"size\[0\] must be None"),
        ("q", lambda x: x[:, :, :0], "Only the batch may be empty"),
        ("q", lambda x: x.long(), "floating-point"),
        ("k", lambda x: x[..., :8], "k must be"),
        ("k", lambda x: x.half(), "so k must be too"),
        ("v", lambda x: x[:, :2], "v must be"),
        ("v", lambda x: x.to("meta"), "v is on meta"),
        ("bias", lambda x: x[:, :3], r"bias must be \(1, 4, 4\), not \(1, 3, 4\)"),
        ("global_scores", lambda x: None, "pass both or neither"),
        ("global_values", lambda x: x[:, :1], "global_values must be"),
        ("dropout", lambda x: 1.0, "below 1"),
        ("backend", lambda x: "flash", "auto, triton, torch"),
    ],
)
def test_wrong_arguments_are_named(name, spoil, message):
    inputs = SMALL.inputs()
    with pytest.raises(ValueError, match=message):
        cuboid_attention(cuboids=SMALL.cuboids, **{**inputs, name: spoil(inputs.get(name))})


def test_projections_must_hold_three_parts():
    with pytest.raises(ValueError, match="adding up to 3"):
        packed_cuboid_attention([torch.zeros(1, 2, 2, 2, 2, 1, 8)], SMALL.cuboids)


@pytest.mark.parametrize(
    "arguments", [[(0, 1, 1)], [(2, 2)], [(2.5, 1, 1)], [(2, 2, 2), (2, 0, 0)], [(None, 2, 2), (-1, 0, 0)]]
)
def test_impossible_cuboids_are_refused(arguments):
    with pytest.raises(ValueError, match=r"size|shift"):
        Cuboids(*arguments)


def test_cuboids_are_clipped_to_the_grid():
    assert Cuboids((None, 8, 3)).extent((13, 5, 7)) == (13, 5, 3)
