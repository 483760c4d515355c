"""The operators around attention, on both backends, against PyTorch's own functions in float64."""

import pytest
import torch
import torch.nn.functional as F
from einops import rearrange

from llmdiff_kernels import add_layer_norm, group_norm_leaky_relu, linear_gelu, modulate, patch_layer_norm

from .oracle import assert_close, results

both_backends = pytest.mark.parametrize("backend", ["torch", "triton"])
FLOAT32_UNDER_AUTOCAST = ("weight", "bias", "input_bias")


def random_inputs(**shapes):
    generator = torch.Generator().manual_seed(0)
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}


def check(operator, oracle, inputs, device, dtype=torch.float32):
    """Compares the output and all gradients. The weights stay in float32."""
    inputs = {name: x if name in FLOAT32_UNDER_AUTOCAST else x.to(dtype) for name, x in inputs.items()}
    narrowed = torch.autocast(device, dtype, enabled=dtype != torch.float32)(operator)
    found = results(narrowed, {name: x.to(device) for name, x in inputs.items()})
    assert found["out"].dtype == dtype
    assert_close(found, results(oracle, {name: x.double() for name, x in inputs.items()}), dtype)


def exact_group_norm(groups, images, weight, bias, input_bias=None, scale=None, shift=None):
    if input_bias is not None:
        images = images + input_bias.view(-1, 1, 1)
    result = F.group_norm(images.contiguous(), groups, weight, bias)
    if scale is not None:
        result = result * scale[:, :, None, None] + shift[:, :, None, None]
    return F.leaky_relu(result, 0.1)


def check_group_norm(inputs, groups, backend, device, dtype=torch.float32):
    check(
        lambda **x: group_norm_leaky_relu(groups=groups, negative_slope=0.1, backend=backend, **x),
        lambda **x: exact_group_norm(groups, **x),
        inputs,
        device,
        dtype,
    )


@both_backends
@pytest.mark.parametrize(
    ("shape", "groups", "extras", "layout"),
    [
        ((2, 12, 5, 7), 3, ["input_bias", "scale", "shift"], torch.channels_last),
        ((2, 6, 1, 1), 2, [], torch.contiguous_format),
        ((1, 66, 13, 21), 3, ["input_bias"], torch.contiguous_format),
    ],
    ids=["modulated", "one pixel", "three chunks with a ragged end"],
)
def test_group_norm_matches_the_oracle(shape, groups, extras, layout, backend, kernel_device):
    shapes = {name: shape[:2] if name in ("scale", "shift") else shape[1:2] for name in extras}
    inputs = random_inputs(images=shape, weight=shape[1:2], bias=shape[1:2], **shapes)
    inputs["images"] = inputs["images"].contiguous(memory_format=layout)
    check_group_norm(inputs, groups, backend, kernel_device)


def test_group_norm_kernel_takes_half_precision_beside_float32_weights(kernel_device):
    inputs = random_inputs(images=(1, 8, 5, 7), weight=(8,), bias=(8,), input_bias=(8,))
    check_group_norm(inputs, 2, "triton", kernel_device, torch.float16)


def mostly_dry(side, offset):
    """What a convolution makes of a frame with one shower: a constant for each channel, but for a corner."""
    inputs = random_inputs(images=(1, 4, 1, 1), weight=(4,), bias=(4,), shower=(1, 4, 9, 9))
    images = (offset + 0.1 * inputs["images"]).repeat(1, 1, side, side)
    images[..., :9, :9] += inputs.pop("shower")
    return inputs | {"images": images.contiguous(memory_format=torch.channels_last)}


@pytest.mark.parametrize(
    ("backend", "side", "offset", "tolerance"),
    [
        ("torch", 384, 0, 2e-6),
        ("triton", 96, 30, 5e-5),  # a mean 300 times the spread, where float32's mean square is 1% off
        pytest.param("triton", 384, 0, 2e-6, marks=pytest.mark.slow),
        pytest.param("triton", 384, 30, 5e-5, marks=pytest.mark.slow),
    ],
)
def test_group_norm_is_exact_on_a_large_and_mostly_dry_frame(backend, side, offset, tolerance, kernel_device):
    inputs = mostly_dry(side, offset)
    found = results(
        lambda **x: group_norm_leaky_relu(groups=1, negative_slope=0.1, backend=backend, **x),
        {name: x.to(kernel_device) for name, x in inputs.items()},
    )
    exact = results(lambda **x: exact_group_norm(1, **x), {name: x.double() for name, x in inputs.items()})
    errors = {name: ((found[name].cpu() - x).norm() / x.norm()).item() for name, x in exact.items()}
    assert errors.pop("out") < tolerance
    assert max(errors.values()) < 1e-4


def test_group_norm_on_a_cpu_is_close_in_bfloat16_on_a_mostly_dry_frame():
    check_group_norm(mostly_dry(384, 0), 1, "torch", "cpu", torch.bfloat16)


def exact_add_norm(tokens, weight, bias, change=0):
    total = tokens + change
    return torch.stack([total, F.layer_norm(total, weight.shape, weight, bias)])


@both_backends
@pytest.mark.parametrize(
    ("shape", "with_change", "dtype"),
    [
        ((3, 7, 24), True, torch.float16),
        ((37, 260), True, torch.float32),
        ((1, 4096), False, torch.float32),
        ((0, 8), True, torch.float32),
    ],
    ids=["half precision", "several programs", "widest", "no tokens"],
)
def test_add_layer_norm_matches_the_oracle(shape, with_change, dtype, backend, kernel_device):
    inputs = random_inputs(tokens=shape, change=shape, weight=shape[-1:], bias=shape[-1:])
    if not with_change:
        del inputs["change"]

    def operator(change=None, **x):
        return torch.stack(add_layer_norm(change=change, backend=backend, **x))

    check(operator, exact_add_norm, inputs, kernel_device, dtype)


@both_backends
def test_under_autocast_a_wide_stream_stays_wide_and_its_norm_is_narrow(backend, kernel_device):
    inputs = random_inputs(tokens=(3, 8), change=(3, 8), weight=(8,), bias=(8,))
    tokens, change, weight, bias = (x.to(kernel_device).requires_grad_() for x in inputs.values())
    with torch.autocast(kernel_device, torch.float16):
        total, normalised = add_layer_norm(tokens, change.half(), weight, bias, backend=backend)
    assert (total.dtype, normalised.dtype) == (torch.float32, torch.float16)
    total.sum().backward()  # the norm itself goes unused
    assert (tokens.grad == 1).all() and (change.grad == 1).all()


def assert_drops_independently(kept, share):
    noise = (kept.double() - (1 - share)) / (share * (1 - share)) ** 0.5
    for products in noise, noise[1:] * noise[:-1], noise[:, 1:] * noise[:, :-1]:
        assert products.mean().abs() < 4 / products.numel() ** 0.5


@both_backends
def test_add_layer_norm_drops_the_change_with_one_mask_in_both_directions(backend, kernel_device):
    inputs = random_inputs(tokens=(40, 96), change=(40, 96), weight=(96,), bias=(96,))

    def operator(seed=0, **x):
        torch.manual_seed(seed)
        return torch.stack(add_layer_norm(dropout=0.25, backend=backend, **x))

    on_device = {name: x.to(kernel_device) for name, x in inputs.items()}
    kept, other = (operator(seed, **on_device)[0].cpu() != inputs["tokens"] for seed in (0, 1))
    assert_drops_independently(kept, 0.25)
    assert (kept != other).any()
    check(
        operator, lambda change, **x: exact_add_norm(change=change * kept / 0.75, **x), inputs, kernel_device
    )


@both_backends
@pytest.mark.parametrize(
    ("shape", "side"), [((2, 1, 6, 15, 5), 3), ((4, 22, 70), 2), ((3, 2, 8), 1)], ids=str
)
def test_patch_layer_norm_matches_the_oracle(shape, side, backend, kernel_device):
    width = side * side * shape[-1]

    def oracle(pixels, weight, bias):
        patches = rearrange(pixels, "... (h y) (w x) c -> ... h w (y x c)", y=side, x=side)
        return F.layer_norm(patches, [width], weight, bias)

    inputs = random_inputs(pixels=shape, weight=(width,), bias=(width,))
    check(lambda **x: patch_layer_norm(side=side, backend=backend, **x), oracle, inputs, kernel_device)


@both_backends
@pytest.mark.parametrize(
    ("shape", "side", "slope"),
    [((2, 1, 6, 9, 5), 3, 0.1), ((1, 10, 14, 70), 2, 0.1), ((2, 3, 5, 8), None, 1)],
    ids=str,
)
def test_modulate_matches_the_oracle(shape, side, slope, backend, kernel_device):
    *images, height, width, channels = shape
    shapes = {"pixels": shape, "scale": (*images, channels), "shift": (*images, channels)}
    if side:
        shapes["patches"] = (*images, height // side, width // side, side * side * channels)

    def oracle(pixels, scale, shift, patches=None):
        if side:
            pixels = pixels + rearrange(patches, "... h w (y x c) -> ... (h y) (w x) c", y=side, x=side)
        return F.leaky_relu(pixels * scale[..., None, None, :] + shift[..., None, None, :], slope)

    inputs = random_inputs(**shapes)
    check(lambda **x: modulate(negative_slope=slope, backend=backend, **x), oracle, inputs, kernel_device)


@both_backends
def test_linear_gelu_drops_with_one_mask_in_both_directions(backend, kernel_device):
    inputs = random_inputs(tokens=(37, 5), weight=(70, 5), bias=(70,))
    inputs["weight"] /= 4  # so that no GELU rounds to 0

    def operator(**x):
        torch.manual_seed(0)
        return linear_gelu(dropout=0.25, backend=backend, **x)

    kept = operator(**{name: x.to(kernel_device) for name, x in inputs.items()}).cpu() != 0
    assert_drops_independently(kept, 0.25)
    check(operator, lambda tokens, **x: F.gelu(F.linear(tokens, **x)) * kept / 0.75, inputs, kernel_device)


@pytest.mark.parametrize(("tokens", "hidden"), [((2, 65, 40), 130), ((1, 3), 1)], ids=str)
def test_linear_gelu_without_gradients_is_one_kernel(tokens, hidden, kernel_device, monkeypatch):
    inputs = random_inputs(tokens=tokens, weight=(hidden, tokens[-1]), bias=(hidden,))
    exact = F.gelu(inputs["tokens"].half().double() @ inputs["weight"].half().double().T + inputs["bias"])
    monkeypatch.delattr(F, "linear")
    with torch.autocast(kernel_device, torch.float16):
        found = linear_gelu(*(x.to(kernel_device) for x in inputs.values()), backend="triton")
    assert_close({"out": found}, {"out": exact}, torch.float16)


ONES = torch.ones(4)
PIXELS = torch.ones(1, 4, 4, 4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: group_norm_leaky_relu(PIXELS, 3, ONES, ONES, negative_slope=0), "into 3 groups"),
        (
            lambda: group_norm_leaky_relu(PIXELS, 1, ONES, ONES, negative_slope=0, scale=ONES),
            "both or neither",
        ),
        (lambda: add_layer_norm(PIXELS, PIXELS[0], ONES, ONES), r"change must be \(1, 4, 4, 4\)"),
        (lambda: add_layer_norm(PIXELS, None, ONES.to("meta"), ONES), "weight is on meta"),
        (lambda: add_layer_norm(PIXELS.double(), None, ONES, ONES, backend="triton"), "not torch.float64"),
        (lambda: patch_layer_norm(PIXELS, 3, ONES, ONES), "side 3 do not divide 4 x 4"),
        (lambda: modulate(PIXELS, ONES[None], ONES[None], patches=PIXELS[:, :2, :2]), "patches must be"),
        (lambda: linear_gelu(PIXELS, PIXELS[0, 0], ONES, dropout=1), "below 1"),
    ],
)
def test_wrong_arguments_are_named(call, message, interpreter):
    with pytest.raises(ValueError, match=message):
        call()
