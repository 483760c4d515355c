from dataclasses import replace

import numpy as np
import pytest
import torch

from openstl_llmdiff.core.errors import InputError
from openstl_llmdiff.methods.base import masked_mse


def codes(*shape, seed=0):
    return torch.randint(255, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))


def loss_of(model, target, seed=0):
    torch.manual_seed(seed)
    return model(codes(2, 3, 1, 16, 16), target, ["a", "b"], mode="loss")["loss"]


@pytest.mark.parametrize("sampler", ["ddpm", "ddim", "dpm++"])
@torch.no_grad()
def test_a_member_depends_on_seed_sample_and_number_alone(make_model, sampler):
    model, observed = make_model(sampling__sampler=sampler), codes(3, 3, 1, 16, 16) / 255

    def draw(rows, **changes):
        ids = ["abc"[row] for row in rows]
        return model.predict(observed[rows], ids, replace(model.sampling, **changes))["forecast"]

    together = draw([0, 1, 2], members=4, chunk=12)
    torch.testing.assert_close(draw([2, 1], members=3, chunk=2), together[[2, 1], :3], rtol=0, atol=1e-5)
    torch.testing.assert_close(draw([1], members=1), together[1:2, :1], rtol=0, atol=1e-5)
    observed[1] = observed[0]
    twins = draw([0, 1], members=2)
    for other in twins[0, 1], twins[1, 0], draw([0], seed=1)[0, 0]:
        assert (other - twins[0, 0]).abs().mean() > 0.01


def test_the_encoder_runs_once_a_forecast(make_model):
    model, calls = make_model(sampling__chunk=2), []
    model.denoiser.encoder.llama.register_forward_hook(lambda _module, args, _out: calls.append(len(args[0])))
    model.forecast(codes(3, 16, 16), members=5)
    assert calls == [1]


def test_gradients_reach_the_layer_before_the_block_and_nothing_frozen(make_model):
    model = make_model().train()
    loss_of(model, codes(2, 2, 1, 16, 16)).backward()
    assert model.denoiser.encoder.llama.before.weight.grad.abs().sum() > 0
    for name, weight in model.named_parameters():
        assert (weight.grad is None) == (name.startswith("stage1.") or ".frozen." in name), name
    assert not any(module.training for module in model.stage1.modules())


def test_other_block_weights_give_another_forecast(make_model):
    ours, other = make_model(), make_model(denoiser__llama__layer=2)
    other.load_state_dict(ours.state_dict())
    frames = codes(3, 16, 16)
    assert np.array_equal(ours.forecast(frames), make_model().forecast(frames))
    assert np.abs(ours.forecast(frames) - other.forecast(frames)).max() > 0.01


def test_the_error_leaves_out_missing_pixels():
    estimate = torch.tensor([[1.0, 2.0, 9.0], [9.0, 9.0, 9.0]])
    valid = torch.tensor([[True, True, False], [False, False, False]])
    assert masked_mse(estimate, torch.zeros(2, 3), valid) == (1 + 4) / 2 / 2


@pytest.mark.parametrize("stage", ["stage1", "denoiser"])
def test_no_gradient_comes_from_missing_pixels(make_model, stage):
    model = make_model()
    method, network = (model.stage1, model.stage1.network) if stage == "stage1" else (model, model.denoiser)
    outputs = []
    network.requires_grad_().register_forward_hook(lambda _module, _args, out: outputs.append(out))
    target = codes(2, 2, 1, 16, 16)
    target[..., :5] = 255
    (gradient,) = torch.autograd.grad(loss_of(method, target), outputs)
    assert (gradient[..., :5] == 0).all()
    assert (gradient[..., 5:] != 0).all()


def test_the_scored_path_feeds_missing_input_as_dry(make_model):
    model, dry = make_model(), codes(1, 3, 1, 16, 16)
    dry[..., :4, :] = 0
    batch = {"target": codes(1, 2, 1, 16, 16), "id": ["storm:0"]}
    (wanted,) = model.test_step({**batch, "observed": dry})
    (found,) = model.test_step({**batch, "observed": dry.masked_fill(dry == 0, 255)})
    assert torch.equal(found["forecast"], wanted["forecast"])


def test_masked_pixels_are_missing(make_model):
    model, frames = make_model(), codes(3, 16, 16).numpy()
    frames[:, :4] = 255
    assert np.array_equal(model.forecast(np.ma.masked_equal(frames, 255)), model.forecast(frames))


def test_a_forecast_is_float32_codes_for_each_member(make_model):
    model, frames = make_model(), codes(3, 16, 16).numpy()[:, ::-1]
    forecast = model.forecast(frames, members=4, seed=3)
    assert (forecast.shape, forecast.dtype) == ((4, 2, 16, 16), np.float32)
    assert 0 <= forecast.min() < 2 < forecast.max() <= 255
    assert model.stage1.forecast(frames, members=2).shape == (2, 2, 16, 16)


@pytest.mark.parametrize(
    ("frames", "options", "message"),
    [
        (np.zeros((4, 16, 16)), {}, "takes 3 frames of 16 x 16 pixels, but the data has 4 frames of 16 x 16"),
        (np.zeros((3, 0, 16)), {}, r"axes \(time, height, width\)"),
        (np.zeros((3, 16, 16)), {"leads": 19}, "18 lead times at most"),
        (np.zeros((1, 3, 16, 16)), {}, r"axes \(time, height, width\)"),
        (np.full((3, 16, 16), np.nan), {}, "not NaN"),
        ([np.zeros((16, 16)), np.zeros((16, 8))], {}, "every frame of the same size"),
        (np.full((3, 16, 16), 300), {}, "from 0 to 255"),
        (np.zeros((3, 16, 16)), {"members": 0}, "members must be a whole number of at least 1"),
    ],
)
def test_frames_that_do_not_fit_are_refused(make_model, frames, options, message):
    with pytest.raises(InputError, match=message):
        make_model().forecast(frames, **options)


def test_bf16_trains_and_forecasts_close_to_fp32(make_model):
    exact, rounded = make_model(precision="fp32"), make_model(precision="bf16")
    target = codes(2, 2, 1, 16, 16)
    loss = loss_of(rounded, target)
    loss.backward()
    assert loss.item() == pytest.approx(loss_of(exact, target).item(), rel=0.02)
    assert 0 < np.abs(rounded.forecast(codes(3, 16, 16)) - exact.forecast(codes(3, 16, 16))).mean() < 2


def seen_by_the_denoiser(model):
    calls = []
    model.denoiser.register_forward_hook(lambda _module, args, output: calls.append((*args, output)))
    return calls


def test_condition_dropout_hides_stage_1_and_the_memory_together(make_model):
    model = make_model(diffusion__condition_dropout=0.25, draws=100)
    calls = seen_by_the_denoiser(model)
    with torch.no_grad():
        loss_of(model, codes(2, 2, 1, 16, 16))
    ((_, condition, _, memory, _),) = calls
    dropped = (condition == -1).flatten(1).all(1)
    assert dropped.float().mean().item() == pytest.approx(0.25, abs=0.08)
    assert condition[~dropped].min() >= 0
    for level in memory:
        assert torch.equal((level == 0).flatten(1).all(1), dropped)


@torch.no_grad()
def test_guidance_extrapolates_from_the_unconditional_prediction(make_model):
    model = make_model(diffusion__condition_dropout=0.1, sampling__guidance=3, sampling__steps=1)
    calls = seen_by_the_denoiser(model)
    fields = model.predict(codes(1, 3, 1, 16, 16) / 255, ["a"], model.sampling)
    (*_, conditional), (_, no_condition, _, no_memory, unconditional) = calls
    assert (no_condition == -1).all()
    assert not any(level.any() for level in no_memory)
    # At pure noise, the clean residual is minus the velocity, in units of 0.25.
    wanted = fields["stage1"][0] - 0.25 * (3 * conditional - 2 * unconditional)
    torch.testing.assert_close(fields["forecast"][0], wanted.clamp(0, 1), rtol=0, atol=1e-3)


def test_guidance_is_refused_for_a_model_that_has_always_seen_its_condition(make_model):
    with pytest.raises(InputError, match=r"needs a model trained with diffusion\.condition_dropout"):
        make_model(sampling__guidance=2)
    model = make_model()
    model.sampling = replace(model.sampling, guidance=2)
    with pytest.raises(InputError, match="needs a model trained with"):
        model.forecast(codes(3, 16, 16))
