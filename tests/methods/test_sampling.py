import pytest
import torch
from diffusers import DDIMScheduler, DDPMScheduler

from openstl_llmdiff.core.errors import ConfigError
from openstl_llmdiff.methods.llmdiff.diffusion import Diffusion
from openstl_llmdiff.methods.llmdiff.solvers import sample
from openstl_llmdiff.methods.sampling import MemberNoise, Sampling

SCHEDULES = {"linear": "linear", "cosine": "squaredcos_cap_v2"}


def noise(members):
    return MemberNoise([("sample", number) for number in range(members)], Sampling(), torch.device("cpu"))


def amplitudes(schedule, steps):
    alpha_bar = DDPMScheduler(beta_schedule=SCHEDULES[schedule]).alphas_cumprod.double()[steps]
    return alpha_bar.sqrt().view(-1, 1, 1, 1, 1), (1 - alpha_bar).sqrt().view(-1, 1, 1, 1, 1)


def denoiser_from(estimate, prediction, schedule):
    """Answers in the terms of `prediction`, given an estimate of the clean signal."""

    def denoise(noisy, steps):
        alpha, sigma = amplitudes(schedule, steps)
        signal = estimate(noisy.double(), alpha, sigma)
        noise = (noisy - alpha * signal) / sigma
        return (noise if prediction == "epsilon" else alpha * noise - sigma * signal).float()

    return denoise


@pytest.mark.parametrize("sampler", ["ddpm", "ddim", "dpm++"])
@pytest.mark.parametrize("prediction", ["v", "epsilon"])
@pytest.mark.parametrize(("target", "schedule"), [("residual", "cosine"), ("field", "linear")])
@pytest.mark.parametrize("steps", [1, 7, 20])
def test_an_exact_denoiser_returns_its_target(sampler, prediction, target, schedule, steps):
    truth, condition = torch.rand(2, 3, 2, 1, 8, 8, generator=torch.Generator().manual_seed(0))
    signal = (truth - (condition if target == "residual" else 0.5)) / 0.1  # far outside -1..1
    denoise = denoiser_from(lambda *_: signal, prediction, schedule)
    frames = sample(
        denoise, condition, noise(3), Diffusion(target, 0.1, prediction, schedule), Sampling(sampler, steps)
    )
    # One step divides a float32 epsilon by the signal's share at t = 999, which is 5e-5 under the cosine.
    torch.testing.assert_close(frames, truth, rtol=0, atol=2e-3 if steps == 1 else 1e-5)


def draw_gaussian(sampling):
    """Samples of a unit normal signal under its exact denoiser. The unit keeps clear of the clipping."""
    denoise = denoiser_from(lambda noisy, alpha, _sigma: alpha * noisy, "v", "cosine")
    condition = torch.full((1, 1, 1, 128, 128), 0.5)
    return (
        sample(denoise, condition, noise(1), Diffusion("residual", 0.05, "v", "cosine"), sampling) - 0.5
    ) / 0.05


@pytest.mark.parametrize(("sampler", "steps"), [("ddpm", 300), ("ddim", 130), ("dpm++", 20)])
def test_samplers_reach_the_spread_of_the_data(sampler, steps):
    assert draw_gaussian(Sampling(sampler, steps)).std() == pytest.approx(1, abs=0.03)


def test_ddim_agrees_with_the_ddim_scheduler():
    scheduler = DDIMScheduler(
        beta_schedule="squaredcos_cap_v2",
        prediction_type="sample",
        clip_sample=False,
        timestep_spacing="trailing",
    )
    scheduler.set_timesteps(10)
    noisy = noise(1).normal(1, 1, 128, 128)
    for step in scheduler.timesteps:
        noisy = scheduler.step(scheduler.alphas_cumprod[step].sqrt() * noisy, step, noisy).prev_sample
    torch.testing.assert_close(draw_gaussian(Sampling("ddim", 10)), noisy, rtol=0, atol=1e-4)


def test_every_number_of_steps_starts_at_pure_noise_and_repeats_no_step():
    for steps in range(1, 1001):
        timesteps = Diffusion("field", 1, "v", "linear").timesteps(steps)
        assert (timesteps[0], len(set(timesteps))) == (999, steps)
        assert timesteps[-1] >= 0
    with pytest.raises(ConfigError, match="at most 1000"):
        Sampling(steps=1001)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_training_pairs_are_those_of_diffusers(schedule):
    signal, steps = torch.randn(3, 2, 1, 4, 4), torch.tensor([0, 500, 999])
    scheduler = DDPMScheduler(beta_schedule=SCHEDULES[schedule])
    torch.manual_seed(0)
    noisy, noise = Diffusion("field", 1, "epsilon", schedule).corrupt(signal, steps)
    torch.manual_seed(0)
    _, velocity = Diffusion("field", 1, "v", schedule).corrupt(signal, steps)
    torch.testing.assert_close(noisy, scheduler.add_noise(signal, noise, steps))
    torch.testing.assert_close(velocity, scheduler.get_velocity(signal, noise, steps))
