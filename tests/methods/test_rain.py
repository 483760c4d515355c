"""The `rain` method with untrained weights, which advect the rain and add a growing spread."""

import json
import math
from contextlib import nullcontext

import pytest
import torch
from scipy import stats

from openstl_llmdiff.core.errors import ConfigError
from openstl_llmdiff.methods.rain import members as members_module
from openstl_llmdiff.methods.rain import method as method_module
from openstl_llmdiff.methods.rain.distribution import Pinball, QuantileMap
from openstl_llmdiff.methods.rain.method import RainNowcast
from openstl_llmdiff.methods.rain.noise import EnsembleNoise, NoiseSettings, stratify
from openstl_llmdiff.motion.advection import pixel_coordinates

SMALL = {"network": {"widths": [8, 8]}, "noise": {"tile": 32}}
AGES = [30, 20, 10, 0]
MINUTES = [-age for age in AGES]


def build(**changes):
    torch.manual_seed(0)
    return RainNowcast(**{**SMALL, **changes})


def forecast(frames, leads=(30,), members=8, seed=0, pixel_km=(2, 2), method=None):
    method = method or build()
    with method.evaluating():
        return list(method.stream(frames, AGES, pixel_km, leads, members, seed))


def correlation(first, second):
    return torch.corrcoef(torch.stack([first.flatten(), second.flatten()]))[0, 1].item()


@pytest.mark.parametrize(
    ("size", "pixel_km"), [((150, 170), (0.7, 0.7)), ((61, 120), (2.2, 1.2)), ((45, 50), (4, 4))]
)
def test_members_move_with_the_rain_on_any_grid(drifting_rain, size, pixel_km):
    *frames, truth = drifting_rain([*MINUTES, 20], size, pixel_km)
    (lead,) = forecast(torch.stack(frames), [20], pixel_km=pixel_km)
    assert lead.members.shape == (8, *size)
    assert correlation(lead.members.log1p().mean(0)[~lead.unseen], truth.log1p()[~lead.unseen]) > 0.95
    assert lead.motion.mean((1, 2)).tolist() == pytest.approx([0.6, -0.3], abs=0.04)


@pytest.mark.parametrize("size", [(1, 1), (3, 50)])
@pytest.mark.parametrize("members", [1, 3, 23])
def test_any_ensemble_on_any_small_grid_is_finite(size, members):
    (lead,) = forecast(torch.full((4, *size), 2.0), members=members, pixel_km=(1, 1))
    assert lead.members.shape == (members, *size)
    assert lead.members.isfinite().all()


@pytest.mark.parametrize("stratified", [True, False])
def test_members_follow_the_distribution_of_the_network(stratified):
    method = build(noise={"tile": 32, "stratified": stratified})
    (lead,) = forecast(torch.full((4, 96, 96), 20.0), members=20, pixel_km=(4, 4), method=method)
    uncertainty = math.sqrt(30 / (30 + 30))
    median = math.log(41) / 3 - 0.1 * uncertainty
    z = (method.scene.encoding.encode(lead.members) - median) / (0.3 * math.log(2) * uncertainty)
    assert stats.kstest(z.flatten()[::7], "norm").statistic < 0.04
    assert (z.mean(0).std() < 0.01) == stratified


def test_stratified_noise_has_a_value_in_each_stratum_and_keeps_its_order():
    torch.manual_seed(0)
    noise = torch.randn(10, 500)
    result = stratify(noise.clone(), softness=1e-4)
    levels = stats.norm.cdf(torch.cat([result, -result]).sort(0).values)
    assert (range(20) == (levels * 20).astype(int).T).mean() > 0.99
    assert (result.argsort(0) == noise.argsort(0)).float().mean() > 0.99


@pytest.mark.parametrize("offset", [0, 0.3, 0.5])
def test_independent_noise_keeps_its_variance_between_the_cells(offset):
    flat = torch.zeros(64, 64)
    noise = EnsembleNoise(NoiseSettings(stratified=False, tile=2), 20, 0, flat, flat, (4, 4))
    assert noise.on_cells(10, pixel_coordinates(flat)[None] + offset).std() == pytest.approx(1, abs=0.03)


def test_a_lead_time_is_the_same_at_any_time_step_and_only_for_the_same_seed(drifting_rain):
    frames = drifting_rain(MINUTES)
    early, just_before, stepped = (lead.members for lead in forecast(frames, [5, 28, 30]))
    direct, other = (forecast(frames, seed=seed)[0].members for seed in (0, 1))
    assert (stepped - direct).abs().mean() < 0.01 * direct.mean()
    assert (other - direct).abs().mean() > 0.2 * direct.mean()
    anomalies = [members.log1p() - members.log1p().mean(0) for members in (early, just_before, stepped)]
    assert correlation(*anomalies[1:]) > 0.9 > correlation(*anomalies[::2])


def test_strips_bands_and_batches_leave_no_seams(drifting_rain, monkeypatch):
    method = build()
    for weight in method.parameters():
        torch.nn.init.normal_(weight, std=0.15)
    frames = drifting_rain(MINUTES, (150, 60))
    whole = forecast(frames, [10, 30], method=method)
    monkeypatch.setattr(members_module, "CPU_STRIP", 1500)
    monkeypatch.setattr(method_module, "BAND_CELLS", 1)
    monkeypatch.setattr(method_module, "BATCH_CELLS", 1)
    for cut, lead in zip(forecast(frames, [10, 30], method=method), whole, strict=True):
        torch.testing.assert_close(cut.members, lead.members, rtol=2e-3, atol=2e-3)


def test_air_from_a_lost_radar_is_flagged_and_may_be_wet(drifting_rain):
    frames = drifting_rain(MINUTES, east=1, south=0)
    frames[:, :, 40:60] = torch.nan
    (lead,) = forecast(frames, [40])
    # 40 km are 20 pixels.
    assert lead.unseen[:, 62:78].all()
    assert not lead.unseen[2:-2, 83:].any()
    assert lead.members.isfinite().all()
    assert (lead.members[:, :, 62:78] > 0).any(0).float().mean() > 0.9


def test_rain_over_a_radar_that_has_just_been_lost_still_arrives(drifting_rain):
    frames = drifting_rain(MINUTES, east=1, south=0)
    (whole,) = forecast(frames, [40])
    frames[-1, :, 30:60] = torch.nan
    (cut,) = forecast(frames, [40])
    downwind = (slice(None), slice(62, 78))
    assert cut.unseen[downwind].all()
    assert correlation(*(lead.members.log1p().mean(0)[downwind] for lead in (whole, cut))) > 0.95


def test_scattered_missing_pixels_and_an_old_gap_flag_nothing(drifting_rain):
    frames = drifting_rain(MINUTES, east=0, south=0)
    frames[:, ::3, ::3] = torch.nan
    frames[:-1, 20:50, 30:70] = torch.nan
    assert not forecast(frames)[0].unseen.any()


def test_dry_frames_give_a_dry_forecast():
    frames = torch.full((4, 40, 40), 0.03)
    frames[:, :10] = torch.nan
    assert forecast(frames, [180])[0].members.max() == 0


def test_rain_reaches_500_mm_an_hour_and_stays_finite():
    (lead,) = forecast(torch.full((4, 20, 20), 520.0), [2])
    assert lead.members.median() > 450
    assert 500 < lead.members.max() <= QuantileMap().largest_rate


def test_the_loss_is_the_crps():
    distribution, objective = QuantileMap(), Pinball(stretch=0)
    mean, sigma, truth = 2.0, 0.3, 2.2
    maps = torch.tensor([mean, *[sigma] * 5, 0]).view(1, -1, 1).expand(1, -1, 2)
    z, weights = objective.draw(torch.tensor([[0.5]]), 200)
    quantiles = distribution.quantiles(maps, z)
    loss = objective.loss(quantiles, torch.tensor([[truth, torch.nan]]), z, weights)
    # Gneiting and Raftery (2007), for a normal distribution. The missing pixel counts as 0.
    u = (truth - mean) / sigma
    expected = sigma * (u * (2 * stats.norm.cdf(u) - 1) + 2 * stats.norm.pdf(u) - 1 / math.sqrt(math.pi))
    assert loss.item() == pytest.approx(expected / 2, rel=0.01)


def test_a_network_that_forecasts_no_rain_still_learns_from_rain():
    quantiles = torch.full((1, 1, 2), -1.0, requires_grad=True)
    Pinball().loss(quantiles, torch.tensor([[0.5, 0]]), torch.zeros(1, 1), torch.ones(1, 1)).backward()
    assert quantiles.grad.sign().flatten().tolist() == [-1, 0]


def test_the_constants_build_the_same_method(drifting_rain):
    method = build(scene={"cell_km": 5, "flow": {"outlier": 0.1}}, network={"widths": [8, 16], "heads": 1})
    rebuilt = build(**json.loads(json.dumps(method.constants())))
    frames = drifting_rain(MINUTES, (40, 50))
    assert torch.equal(
        forecast(frames, method=rebuilt)[0].members, forecast(frames, method=method)[0].members
    )
    assert rebuilt.scene.matches(method.scene)


def test_a_dataset_with_other_inputs_is_refused():
    other = build(scene={"cell_km": 5})
    with pytest.raises(ConfigError, match="scene differs"):
        build().check_dataset(other)
    with pytest.raises(ConfigError, match="CompositeDataset"):
        build().check_dataset([])


@pytest.mark.slow
def test_a_forecast_never_waits_for_its_device():
    # Tensors on the meta device have no values, so reading one on the host would raise.
    frames = torch.empty(4, 40, 50, device="meta")
    method = build().to("meta")
    method.autocast = nullcontext
    (lead,) = forecast(frames, method=method)
    assert lead.members.shape == (8, 40, 50)


def test_the_frozen_block_sees_each_window_by_itself(tiny_llama):
    llama = {"source": str(tiny_llama), "layer": 1}
    mixer = build(network={"widths": [8, 8], "llama": llama, "window": 4}).network.middle
    torch.nn.init.normal_(mixer.llama.after.weight)
    tokens = torch.randn(2, 1, 7, 9, 8)
    mixed = mixer(tokens)
    assert not torch.allclose(mixed, tokens)
    torch.testing.assert_close(mixed[1:, :, :4, 4:8], mixer(tokens[1:, :, :4, 4:8]), rtol=1e-4, atol=1e-4)
