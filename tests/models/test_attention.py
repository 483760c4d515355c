"""Our attention layers against the reference Earthformer's, on the same weights."""

import pytest
import torch

from llmdiff_kernels import Cuboids
from openstl_llmdiff.benchmarks.attention_cases import Case
from openstl_llmdiff.benchmarks.reference import reference_module
from openstl_llmdiff.models.patterns import cross_pattern, self_pattern
from openstl_llmdiff.models.published import from_reference

SELF_PATTERNS = ["axial", "divided_st", "video_swin_2x4", "spatial_lg_4", "spatial_lg_2"]
CROSS_PATTERNS = ["cross_1x1", "cross_2x2_lg", "cross_4x4_heter"]
WHOLE, PADDED = (4, 8, 12), (3, 7, 10)


def outputs_and_gradients(layer, inputs):
    inputs = [x.clone().requires_grad_() for x in inputs]
    outputs = layer(*inputs)
    outputs = [x for x in (outputs if isinstance(outputs, tuple) else [outputs]) if x is not None]
    sum(x.sin().sum() for x in outputs).backward()
    gradients = {name.removeprefix("layer."): weight.grad for name, weight in layer.named_parameters()}
    return outputs, [x.grad for x in inputs], from_reference(gradients)


def assert_layers_agree(case):
    torch.manual_seed(0)
    inputs = [x.double() for x in case.layer_inputs(2)]
    ours, theirs = case.layers()
    torch.testing.assert_close(
        outputs_and_gradients(ours.double(), inputs), outputs_and_gradients(theirs.double(), inputs)
    )
    with torch.no_grad():
        found, expected = ours(*inputs), theirs(*inputs)
    torch.testing.assert_close(found, expected)


# With padding the reference masks the wrong tokens for its global vectors, so there it is no oracle.
@pytest.mark.parametrize(("grid", "vectors"), [(WHOLE, 0), (WHOLE, 3), (PADDED, 0)])
@pytest.mark.parametrize("pattern", SELF_PATTERNS)
def test_self_attention_matches_the_reference(pattern, grid, vectors):
    for cuboids in self_pattern(pattern, *grid[1:]):
        assert_layers_agree(Case(grid, 16, 2, cuboids, global_vectors=vectors))


@pytest.mark.parametrize("grid", [WHOLE, PADDED])
@pytest.mark.parametrize("pattern", CROSS_PATTERNS)
@pytest.mark.parametrize("memory_frames", [2, 5])
def test_cross_attention_matches_the_reference(pattern, grid, memory_frames):
    for cuboids in cross_pattern(pattern, *grid[1:]):
        assert_layers_agree(Case(grid, 16, 2, cuboids, memory_frames=memory_frames))


def test_cuboids_that_mix_shift_and_dilation_match_the_reference():
    assert_layers_agree(Case(PADDED, 16, 2, Cuboids((2, 3, 4), (1, 2, 3), (False, True, False))))


def described(layers, grid):
    return [(c.extent(grid), c.shift, tuple("ld"[d] for d in c.dilated)) for c in layers]


@pytest.mark.parametrize("grid", [WHOLE, (3, 4, 3)])
def test_patterns_are_the_reference_patterns_of_the_same_name(grid):
    patterns = reference_module("cuboid_transformer.cuboid_transformer_patterns")
    for name in SELF_PATTERNS:
        sizes, strategies, shifts = patterns.CuboidSelfAttentionPatterns.get(name)((*grid, 16))
        expected = list(zip(sizes, shifts, strategies, strict=True))
        assert described(self_pattern(name, *grid[1:]), grid) == expected
    for name in CROSS_PATTERNS:
        sizes, shifts, strategies, _ = patterns.CuboidCrossAttentionPatterns.get(name)((*grid, 16))
        expected = [((grid[0], *n), (0, *s), d) for n, s, d in zip(sizes, shifts, strategies, strict=True)]
        assert described(cross_pattern(name, *grid[1:]), grid) == expected


def test_global_vectors_see_the_same_tokens_whatever_the_padding():
    torch.manual_seed(0)
    whole = Case(PADDED, 16, 2, Cuboids((1, 1, None)), global_vectors=3)
    padded, _ = Case(PADDED, 16, 2, Cuboids((2, 4, 4), (1, 2, 2)), global_vectors=3).layers()
    _, reference = whole.layers()
    weights = from_reference(reference.state_dict())
    padded.layer.load_state_dict({**weights, "bias.table": padded.layer.bias.table})
    inputs = whole.layer_inputs(2)
    torch.testing.assert_close(padded(*inputs)[1], reference(*inputs)[1])


@pytest.mark.parametrize("extra", [{}, {"global_vectors": 3}, {"memory_frames": 2}], ids=str)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_layers_under_autocast_stay_close_to_the_reference_in_float32(extra, device):
    torch.manual_seed(0)
    case = Case(WHOLE, 32, 2, Cuboids((None, 2, 2)), **extra)
    inputs = [x.to(device) for x in case.layer_inputs(2)]
    ours, theirs = (layer.to(device) for layer in case.layers())
    ours.forward = torch.autocast(device, torch.bfloat16)(ours.forward)
    (outputs, gradients, _), expected = (outputs_and_gradients(layer, inputs) for layer in (ours, theirs))
    for found, exact in zip([*outputs, *gradients], [*expected[0], *expected[1]], strict=True):
        assert (found - exact).norm() < 0.05 * exact.norm()


def test_dropout_acts_only_in_training():
    torch.manual_seed(0)
    case = Case(WHOLE, 16, 2, Cuboids((None, 1, 1)), memory_frames=5, dropout=0.5)
    (ours, theirs), inputs = case.layers(), case.layer_inputs(1)
    expected = theirs.eval()(*inputs)
    torch.testing.assert_close(ours.eval()(*inputs), expected)
    dropped = ours.train()(*inputs)
    kept = dropped != 0
    assert kept.float().mean().item() == pytest.approx(0.5, abs=0.03)
    # Had only the output been dropped, and no attention weight, what is kept would just be doubled.
    assert not torch.allclose(dropped[kept], 2 * expected[kept], atol=0.1)
