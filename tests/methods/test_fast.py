from dataclasses import replace

import numpy as np
import pytest
import scoringrules
import torch

from openstl_llmdiff import load
from openstl_llmdiff.core.errors import ConfigError
from openstl_llmdiff.data.storms import simulate_storms
from openstl_llmdiff.engine import Test as Scoring
from openstl_llmdiff.engine import read_config, train
from openstl_llmdiff.methods.extrapolation.objective import Objective


def weather(samples, frames=3, size=(16, 16)):
    return simulate_storms(samples, frames, size, torch.Generator().manual_seed(1))[:, :, None]


def test_the_loss_is_the_fair_crps_of_the_stretched_values():
    torch.manual_seed(0)
    members, truth = torch.rand(4, 2, 3, 1, 5, 5) - 0.2, torch.rand(2, 3, 1, 5, 5)
    valid = torch.ones_like(truth, dtype=torch.bool)
    valid[..., 0] = False
    wanted = scoringrules.twcrps_ensemble(
        truth[valid].numpy(),
        members.clamp(min=0)[:, valid].T.numpy(),
        v_func=lambda x: x + 3 * np.maximum(x - 0.4, 0),
        estimator="fair",
        backend="numpy",
    )
    assert Objective(heavy=[(102, 3)])(members, truth, valid).item() == pytest.approx(wanted.mean(), rel=1e-5)


def test_pooled_terms_prefer_members_that_are_coherent_like_the_truth():
    torch.manual_seed(0)
    coherent = torch.rand(5, 200, 1, 1, 1, 1).expand(-1, -1, -1, -1, 8, 8)
    truth, valid, speckled = coherent[0], coherent[0] >= 0, torch.rand(4, 200, 1, 1, 8, 8)
    plain, pooled = (
        objective(speckled, truth, valid) / objective(coherent[1:], truth, valid)
        for objective in (Objective(), Objective(pools=[8]))
    )
    assert plain.item() == pytest.approx(1, abs=0.1)
    assert pooled > 1.4


@pytest.mark.parametrize(("forecast", "truth", "cost"), [(0, 1, 2), (1, 0, 0.5), (1, 1, 0), (0, 0, 0)])
def test_a_miss_costs_four_false_alarms(forecast, truth, cost):
    members, truth = torch.full((1, 1, 1, 1, 2, 2), forecast * 1.0), torch.full((1, 1, 1, 2, 2), truth * 1.0)
    loss = Objective(misses=[(128, 2)])(members, truth, truth >= 0)
    assert loss.item() == pytest.approx((members - truth).abs().mean().item() + cost, abs=1e-5)


def test_a_model_that_went_dry_is_pulled_back_and_missing_pixels_pull_nothing():
    members = torch.full((2, 1, 1, 1, 1, 3), -1.0, requires_grad=True)
    truth, valid = torch.tensor([[0.5, 0, 0.5], [1, 1, 0]]).view(2, 1, 1, 1, 1, 3)
    Objective(pools=[1], misses=[(74, 1)])(members, truth, valid.bool()).backward()
    assert members.grad.sum(0).flatten().sign().tolist() == [-1, 0, 0]


@pytest.mark.parametrize("steps", [1, 3])
@torch.no_grad()
def test_a_member_depends_on_seed_sample_and_number_alone(make_fast, steps):
    model, observed = make_fast(), weather(3) / 255

    def draw(rows, **changes):
        sampling = replace(model.sampling, steps=steps, **changes)
        return model.predict(observed[rows], ["abc"[row] for row in rows], sampling)["forecast"]

    together = draw([0, 1, 2], members=4, chunk=12)
    torch.testing.assert_close(draw([2, 1], members=3, chunk=1), together[[2, 1], :3], rtol=0, atol=1e-4)
    torch.testing.assert_close(draw([2, 1], members=3, chunk=4), together[[2, 1], :3], rtol=0, atol=1e-4)
    for other in together[0, 1], together[0, 2], draw([0], seed=1)[0, 0]:
        assert (other - together[0, 0]).abs().mean() > 0.003


@pytest.mark.parametrize(("sampler", "low", "high"), [("paired", -1, -0.6), ("independent", -0.3, 0.3)])
def test_paired_members_depart_in_opposite_directions(make_fast, sampler, low, high):
    model = make_fast()
    model.sampling = replace(model.sampling, sampler=sampler)
    members = model.forecast(np.full((3, 16, 16), 128), members=40)
    departures = members - members.mean(0)
    assert low <= np.corrcoef(departures[::2].ravel(), departures[1::2].ravel())[0, 1] < high


def test_all_members_share_the_first_pass_through_the_denoiser(make_fast):
    model, calls = make_fast(), []
    model.denoiser.register_forward_hook(lambda _module, args, _out: calls.append(len(args[0])))
    model.forecast(weather(1)[0, :, 0], members=25)
    assert calls == [1]


@pytest.mark.parametrize("changes", [{"precision": "bf16"}, {"shape__channels": 2}])
def test_gradients_reach_all_of_the_denoiser_and_nothing_frozen(make_fast, changes):
    model = make_fast(**changes).train()
    frames = weather(4, 5).expand(-1, -1, model.shape.channels, -1, -1)
    model(frames[:, :3], frames[:, 3:], "abcd", mode="loss")["loss"].backward()
    assert model.denoiser.encoder.llama.before.weight.grad.abs().sum() > 0
    for name, weight in model.named_parameters():
        assert (weight.grad is None) == (name.startswith("stage1.") or ".frozen." in name), name


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("sampling.steps", 5, "at most 4 steps"),
        ("sampling.sampler", "ddim", "choose from matched, paired, independent"),
        ("draws", 1, "at least 2"),
        ("objective.heavy", [[300, 1]], "pairs of a code and a weight"),
    ],
)
def test_settings_of_another_recipe_are_refused(tiny_config, fast_overrides, tmp_path, key, value, message):
    with pytest.raises(ConfigError, match=message):
        train(read_config(tiny_config, {**fast_overrides, f"model.{key}": value, "work_dir": str(tmp_path)}))


def test_both_stages_train_and_the_checkpoint_beats_persistence(tiny_config, fast_overrides, tmp_path):
    config = read_config(tiny_config, {**fast_overrides, "work_dir": str(tmp_path)})
    model = load(train(config)).method
    assert model.gains().abs().sum() > 0 < model.stage1.gains().abs().sum()
    config["model"]["objective"]["intensity"] = 0  # another loss does not make another model
    scores = Scoring(config, None, members=4).score().summary
    assert scores["forecast"]["crps"] < scores["persistence"]["crps"]


@pytest.mark.slow
def test_compiled_networks_give_the_same_forecast(make_fast, monkeypatch):
    model, frames, graphs = make_fast(), weather(1)[0, :, 0], []
    wanted, compile_ = model.forecast(frames), torch.compile

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda call: compile_(call, backend=backend, fullgraph=True))
    model.compile_networks()
    np.testing.assert_allclose(model.forecast(frames), wanted, atol=1e-2)
    assert len(graphs) == 3


def test_a_sample_with_one_valid_pixel_weighs_as_much_as_a_whole_one():
    members, truth = torch.full((1, 1, 1, 1, 32, 32), 0.3), torch.full((1, 1, 1, 32, 32), 0.2)
    one = torch.zeros_like(truth, dtype=torch.bool)
    one[..., 5, 5] = True
    objective = Objective(pools=[4, 16], misses=[(74, 1)])
    torch.testing.assert_close(objective(members, truth, one), objective(members, truth, truth > 0))


@pytest.mark.gpu
def test_a_gpu_draws_the_same_tiled_members_as_a_cpu_from_the_same_noise(make_fast, monkeypatch):
    def normal(noise, *shape):
        draws = torch.randn(len(noise.generators), *shape, generator=torch.Generator().manual_seed(0))
        return draws.to(noise.generators[0].device)

    monkeypatch.setattr("openstl_llmdiff.methods.sampling.MemberNoise.draw", normal)
    monkeypatch.setattr("openstl_llmdiff.methods.tiles.CPU_PIXELS", 2**21)
    model, frames = make_fast(precision="fp32", sampling__chunk=100), weather(1, size=(40, 32))[0, :, 0]
    assert np.abs(model.forecast(frames) - model.cuda().forecast(frames)).mean() < 0.2
    batch = weather(2, 5).cuda()
    loss = make_fast().cuda().train()(batch[:, :3], batch[:, 3:], "ab", mode="loss")["loss"]
    loss.backward()
    assert loss.isfinite()


def test_matched_ensembles_differ_by_seed_in_their_members_and_not_in_their_quantiles(make_fast):
    model, frames = make_fast(), weather(1, size=(20, 30))[0, :, 0]
    lone = model.forecast(frames, members=1)
    model.sampling = replace(model.sampling, sampler="matched")
    first, second = (model.forecast(frames, members=6, seed=seed) for seed in (0, 1))
    assert np.abs(first - second).mean() > 1
    np.testing.assert_array_equal(np.sort(first, 0), np.sort(second, 0))
    np.testing.assert_array_equal(model.forecast(frames, members=1), lone)
