"""From noise to frames, with diffusers' samplers."""

from bisect import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from openstl_llmdiff.core.checks import require_choice, require_count
from openstl_llmdiff.core.errors import ConfigError
from openstl_llmdiff.core.seeds import derive_seed
from openstl_llmdiff.methods.llmdiff.diffusion import TRAIN_STEPS, Diffusion

SOLVERS = ("ddpm", "ddim", "dpm++")
FEW_STEP_SAMPLERS = ("matched", "paired", "independent")
"""For a denoiser that answers with a distribution.

Each second "paired" member has the opposite noise. "matched" then moves the members to even quantiles.
"""
MOST_FEW_STEPS = 4


@dataclass(frozen=True)
class Sampling:
    """How an ensemble is drawn. `chunk` members go through the denoiser at once."""

    sampler: str = "dpm++"
    steps: int = 20
    members: int = 10
    seed: int = 0
    chunk: int = 10

    def __post_init__(self) -> None:
        require_choice("sampling.sampler", self.sampler, SOLVERS + FEW_STEP_SAMPLERS)
        require_count("The number of sampling steps", self.steps)
        require_count("The number of members", self.members)
        require_count("The seed", self.seed, least=0)
        require_count("sampling.chunk", self.chunk)
        if self.steps > (most := TRAIN_STEPS if self.sampler in SOLVERS else MOST_FEW_STEPS):
            raise ConfigError(f"The {self.sampler} sampler takes at most {most} steps, not {self.steps}.")

    @property
    def group(self) -> int:
        """How many members share their random numbers."""
        return 2 if self.sampler in ("matched", "paired") else 1

    @property
    def timesteps(self) -> list[int]:
        """Evenly spaced from the noisiest step: diffusers' "trailing", which miscounts at some lengths."""
        return [round(TRAIN_STEPS * left / self.steps) - 1 for left in range(self.steps, 0, -1)]


class MemberNoise:
    """The random numbers of some members, each given as (sample id, number). None depend on the chunk."""

    def __init__(self, members: Sequence[tuple[str, int]], sampling: Sampling, device: torch.device) -> None:
        group = sampling.group
        self.leaders = [row for row, (_, number) in enumerate(members) if row == 0 or number % group == 0]
        """The members that draw. Each of the others has the opposite of the one before it."""
        seeds = [
            derive_seed(sampling.seed, members[row][0], members[row][1] // group) for row in self.leaders
        ]
        self.generators = [torch.Generator(device).manual_seed(seed) for seed in seeds]
        self._sources = [
            (bisect(self.leaders, row) - 1, number % group == 1) for row, (_, number) in enumerate(members)
        ]

    def draw(self, *shape: int) -> Tensor:
        """Standard normal numbers for each leader."""
        return torch.stack([torch.randn(shape, generator=g, device=g.device) for g in self.generators])

    def share(self, drawn: Tensor) -> Tensor:
        """From each leader's draws, or any linear function of them, to each member's."""
        return torch.stack(
            [-drawn[leader] if opposite else drawn[leader] for leader, opposite in self._sources]
        )

    def normal(self, *shape: int) -> Tensor:
        return self.share(self.draw(*shape))


def _scheduler(diffusion: Diffusion, sampling: Sampling) -> Any:
    from diffusers import DDPMScheduler, DPMSolverMultistepScheduler

    settings = {**diffusion.scheduler_settings, "prediction_type": "sample"}
    if sampling.sampler == "ddpm":
        scheduler = DDPMScheduler(**settings, clip_sample=False)
    else:
        # DDIM is DPM-Solver++ of order 1. DDIMScheduler is right only for step counts that divide 1,000.
        scheduler = DPMSolverMultistepScheduler(
            **settings, solver_order=1 if sampling.sampler == "ddim" else 2
        )
    scheduler.set_timesteps(timesteps=sampling.timesteps)
    return scheduler


def sample(
    denoise: Callable[[Tensor, Tensor], Tensor],
    condition: Tensor,
    noise: MemberNoise,
    diffusion: Diffusion,
    sampling: Sampling,
) -> Tensor:
    """Draw frames on 0..1 for each row of `condition` (N, T, C, H, W), from that row's own noise.

    `denoise` maps the noisy signal and the steps (N,) to the denoiser's answer.
    """
    noisy = noise.normal(*condition.shape[1:])
    scheduler = _scheduler(diffusion, sampling)
    for step in sampling.timesteps:
        steps = torch.full((len(noisy),), step, device=condition.device)
        # Each estimate is clipped as frames, so that no step heads for negative rain.
        frames = diffusion.to_frames(diffusion.clean(noisy, denoise(noisy, steps).float(), steps), condition)
        signal = diffusion.to_signal(frames, condition)
        noisy = scheduler.step(signal, step, noisy, generator=noise.generators).prev_sample
    return frames  # where every sampler's last step lands
