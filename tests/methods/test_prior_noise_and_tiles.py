import numpy as np
import pytest
import torch
from scipy import ndimage

from openstl_llmdiff.methods.extrapolation.prior import MotionPrior
from openstl_llmdiff.methods.llmdiff_fast.matching import QuantileMatching
from openstl_llmdiff.methods.llmdiff_fast.perturbation import Perturbation
from openstl_llmdiff.methods.tiles import Tiles
from openstl_llmdiff.models import Shape
from openstl_llmdiff.motion.advection import departure_points


def texture(frames, size, dx=0):
    """Smooth random cells that move east by `dx` pixels a frame, (1, frames, H, W)."""
    field = ndimage.gaussian_filter(np.random.RandomState(0).randn(400, 400), 4).clip(0) * 4
    moved = [
        np.roll(field, dx * frame, axis=1)[100 : 100 + size[0], 100 : 100 + size[1]]
        for frame in range(frames)
    ]
    return torch.tensor(np.stack(moved)).float()[None]


def test_a_lone_cell_is_carried_into_dry_air():
    y, x = torch.meshgrid(torch.arange(200.0), torch.arange(300.0), indexing="ij")
    frames = torch.stack([(0.6 - ((x - 60 - 5 * t) ** 2 + (y - 90) ** 2) / 60).relu() for t in range(12)])
    advected = MotionPrior().advect(frames[None, :4, None], leads=8)[0].advected[0, :, 0]
    assert (advected - frames[4:]).abs().sum() < 0.15 * frames[4:].sum()


@pytest.mark.parametrize("size", [(1, 1), (3, 70), (64, 64)])
@pytest.mark.parametrize("value", [0.0, 0.7])
@pytest.mark.parametrize("frames", [1, 5])
def test_frames_without_structure_stay_as_they_are(size, value, frames):
    prior, _ = MotionPrior().advect(torch.full((2, frames, 2, *size), value), leads=3)
    torch.testing.assert_close(prior.advected, torch.full((2, 3, 2, *size), value))
    assert prior.trend.abs().max() < 1e-6
    assert prior.inflow_and_speed.abs().max() < 1e-3


def test_the_trend_is_the_growth_of_the_moving_air():
    frames = texture(4, (64, 64), dx=3) + 0.02 * torch.arange(4).view(4, 1, 1)
    trend = MotionPrior().advect(frames[:, :, None], leads=1)[0].trend
    assert trend[..., 20:].mean().item() == pytest.approx(0.06 - 0.02, abs=0.004)


def test_noise_has_the_amplitudes_variance_and_moves_with_the_air():
    torch.manual_seed(0)
    origins = torch.stack(
        departure_points(torch.tensor([6.0, 0]).view(1, 2, 1, 1).expand(64, 2, 32, 32), 2), dim=1
    )
    amplitudes = torch.zeros(64, 2, Perturbation().amplitude_count, 32, 32)
    amplitudes[:, :, 0] = 2
    members = Perturbation().draw(
        torch.zeros(64, 2, 1, 32, 32), amplitudes, origins, lambda *s: torch.randn(64, *s)
    )
    assert members.std().item() == pytest.approx(0.2, rel=0.05)
    first, second = members.unbind(1)
    # The second step of a random walk shares half its variance with the first.
    assert (first[..., :-6] * second[..., 6:]).mean() / 0.04 == pytest.approx(0.5**0.5, abs=0.05)
    assert abs((first * second).mean() / 0.04) < 0.05


@pytest.mark.parametrize("size", [(16, 12), (17, 12), (40, 101)])
def test_tiles_put_every_pixel_back(size, monkeypatch):
    monkeypatch.setattr("openstl_llmdiff.methods.tiles.CPU_PIXELS", 3 * 16 * 12)
    fields = torch.rand(2, 3, 2, 1, *size)

    def network(first, second):
        assert first.shape[-2:] == (16, 12)
        return first + 2 * second

    result = Tiles(Shape(2, 2, 16, 12), fields, overlap=0.25).apply(network, *fields)
    torch.testing.assert_close(result, fields[0] + 2 * fields[1])


def test_matched_members_keep_their_ranks_and_have_the_quantiles_of_many_draws(monkeypatch):
    monkeypatch.setattr("openstl_llmdiff.methods.llmdiff_fast.matching.CPU_VALUES", 5000)
    torch.manual_seed(0)
    centre = texture(1, (16, 20))[:, :, None]
    amplitudes = torch.tensor([0.2, -0.1, 0.3, 0.5, 0.8]).view(1, 1, -1, 1, 1).expand(1, 1, -1, 16, 20)
    fields = (x.expand(1000, -1, -1, -1, -1) for x in (centre, amplitudes, torch.zeros(1, 1, 2, 16, 20)))
    draws = Perturbation().draw(*fields, lambda *shape: torch.randn(1000, *shape))
    wanted = draws.quantile((torch.arange(8) + 0.5) / 8, dim=0)
    members = draws[:8].clone()
    QuantileMatching().apply(members, centre[0], amplitudes[0], Perturbation())
    assert torch.equal(members.argsort(0), draws[:8].argsort(0))
    before, after = ((x.sort(0).values - wanted).abs().mean() for x in (draws[:8], members))
    assert after < before / 4
    assert members.std(0).mean() / wanted.std(0).mean() == pytest.approx(1, abs=0.05)
