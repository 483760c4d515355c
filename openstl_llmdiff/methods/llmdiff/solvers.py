"""From noise to frames, with diffusers' solvers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from openstl_llmdiff.methods.llmdiff.diffusion import Diffusion
from openstl_llmdiff.methods.sampling import MemberNoise, Sampling


def sample(
    denoise: Callable[[Tensor, Tensor], Tensor],
    condition: Tensor,
    noise: MemberNoise,
    diffusion: Diffusion,
    sampling: Sampling,
) -> Tensor:
    """Draw one member for each row of `condition`.

    Args:
        denoise: Maps the noisy signal and the steps (N,) to the denoiser's prediction.
        condition: Stage 1's forecast, (N, T, C, H, W).
        noise: Each row's own random numbers.
        diffusion: The process that the denoiser was trained on.
        sampling: Names the solver and the number of steps.

    Returns:
        Frames (N, T, C, H, W) on 0..1.
    """
    timesteps = diffusion.timesteps(sampling.steps)
    scheduler = _scheduler(diffusion, sampling.sampler)
    scheduler.set_timesteps(timesteps=timesteps)
    noisy = noise.normal(*condition.shape[1:])
    for step in timesteps:
        steps = torch.full((len(noisy),), step, device=condition.device)
        estimate = diffusion.clean_signal(noisy, denoise(noisy, steps).float(), steps)
        # Each estimate is clipped as frames, so that no step heads for negative rain.
        frames = diffusion.to_frames(estimate, condition)
        clipped = diffusion.to_signal(frames, condition)
        noisy = scheduler.step(clipped, step, noisy, generator=noise.generators).prev_sample
    return frames  # where every solver's last step lands


def _scheduler(diffusion: Diffusion, solver: str) -> Any:
    from diffusers import DDPMScheduler, DPMSolverMultistepScheduler

    process = {
        "num_train_timesteps": diffusion.train_steps,
        "trained_betas": diffusion.betas().numpy(),
        "prediction_type": "sample",
    }
    if solver == "ddpm":
        return DDPMScheduler(**process, clip_sample=False)
    # DDIM is DPM-Solver++ of order 1. DDIMScheduler is right only for step counts that divide 1,000.
    order = 1 if solver == "ddim" else 2
    return DPMSolverMultistepScheduler(**process, solver_order=order)
