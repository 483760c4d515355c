import pytest
import torch
import torch.nn.functional as F

from openstl_llmdiff.benchmarks.reference import reference_model, run_reference
from openstl_llmdiff.core.errors import ConfigError
from openstl_llmdiff.models import Earthformer, Levels, Shape, Stem
from openstl_llmdiff.models.frames import ConvStack, Upsample
from openstl_llmdiff.models.published import PUBLISHED_SHAPE, from_reference


def relative_error(ours, theirs):
    return ((ours - theirs).norm() / theirs.norm()).item()


def test_published_shape_has_the_published_parameter_count():
    assert sum(weight.numel() for weight in Earthformer(PUBLISHED_SHAPE).parameters()) == 8_659_677


@pytest.mark.slow
def test_reference_weights_give_the_reference_forecast_at_full_size(tmp_path):
    from openstl_llmdiff import load_earthformer

    reference = reference_model(PUBLISHED_SHAPE, Stem((16, 64, 128), (3, 2, 2)), (128, 256))
    torch.save(reference.state_dict(), tmp_path / "earthformer_sevir.pt")
    frames = torch.rand(1, 13, 1, 384, 384)
    with torch.no_grad():
        ours = load_earthformer(tmp_path / "earthformer_sevir.pt")(frames)
        assert relative_error(ours, run_reference(reference, frames)) < 1e-4


@pytest.mark.parametrize(
    ("pattern", "cross", "vectors"),
    [
        ("axial", "cross_1x1", 8),
        ("divided_st", "cross_1x1", 8),
        ("video_swin_2x4", "cross_4x4_heter", 0),
        ("spatial_lg_4", "cross_2x2_lg", 0),
    ],
)
def test_other_patterns_give_the_reference_forecast_and_gradients(pattern, cross, vectors):
    shape, stem = Shape(5, 4, 60, 72, channels=2), Stem((8, 16), (3, 2))
    reference = reference_model(shape, stem, (16, 32), pattern, cross, vectors)
    levels = Levels((16, 32), (64, 128), pattern=pattern, cross_pattern=cross)
    model = Earthformer(shape, stem, levels, vectors).eval()
    model.load_state_dict(from_reference(reference.state_dict()))
    frames = torch.rand(2, 5, 2, 60, 72)
    ours, theirs = model(frames), run_reference(reference, frames)
    assert relative_error(ours, theirs) < 1e-4

    ours.square().mean().backward()
    theirs.square().mean().backward()
    wanted = from_reference({name: w.grad for name, w in reference.named_parameters() if w.grad is not None})
    gradients = torch.cat([model.get_parameter(name).grad.flatten() for name in wanted])
    assert relative_error(gradients, torch.cat([grad.flatten() for grad in wanted.values()])) < 1e-3


@pytest.mark.parametrize("scale", [1, 2, 3, 4])
def test_upsampling_is_nearest_then_a_convolution(scale):
    torch.manual_seed(0)
    layer, images = Upsample(3, 5, scale), torch.randn(2, 3, 4, 6)
    wanted = layer.conv(F.interpolate(images, scale_factor=scale))
    torch.testing.assert_close(layer(images.movedim(1, -1)[None])[0].movedim(-1, 1), wanted)


@pytest.mark.parametrize("scale", [1, 2, 3])
@pytest.mark.parametrize("size", [(1, 1), (2, 5)])
def test_a_convolution_folded_into_the_upsampling_changes_no_pixel(scale, size):
    torch.manual_seed(0)
    up, convs, tokens = Upsample(3, 5, scale), ConvStack(5, 8, 2, 0.1), torch.randn(2, 2, *size, 3)
    torch.testing.assert_close(convs.after(up)(tokens), convs(up(tokens)), atol=1e-4, rtol=1e-4)


def test_a_grid_that_the_stem_does_not_divide_is_padded_with_dry_pixels():
    stem, levels = Stem((4, 8), (2, 2)), Levels((8, 16), (8, 16))
    odd, even = (Earthformer(Shape(2, 3, *size), stem, levels).eval() for size in [(13, 21), (16, 24)])
    even.load_state_dict(odd.state_dict())
    frames = torch.rand(1, 2, 1, 13, 21)
    torch.testing.assert_close(odd(frames), even(F.pad(frames, (0, 3, 0, 3)))[..., :13, :21])


def test_an_unknown_pattern_is_named():
    with pytest.raises(ConfigError, match="'radial' is not a self-attention pattern"):
        Earthformer(PUBLISHED_SHAPE, levels=Levels((8,), (8,), pattern="radial"))
