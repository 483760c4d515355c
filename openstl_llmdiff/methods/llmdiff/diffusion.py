"""The Gaussian diffusion process: what it diffuses, how it adds noise and what the denoiser predicts."""

import math
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

import torch
from torch import Tensor

from openstl_llmdiff.core.checks import require_choice, require_count, require_share
from openstl_llmdiff.core.errors import ConfigError


@dataclass(frozen=True)
class Diffusion:
    """The diffused signal is `(frames - centre) / unit`, and its noisy form `alpha signal + sigma noise`.

    Attributes:
        target: The centre is stage 1's forecast for the "residual", and `field_centre` for the whole "field".
        unit: What a signal of 1 stands for, on the 0..1 scale of frames.
        prediction: What the denoiser gives: the velocity "v", the noise "epsilon", or a "distribution".
        schedule: "linear" (Ho et al., 2020) or "cosine" (Nichol and Dhariwal, 2021).
        train_steps: The number of noise levels.
        field_centre: The middle of the frames' range.
        linear_start: The linear schedule's first beta.
        linear_end: Its last beta.
        cosine_offset: Keeps the cosine schedule's first betas away from 0.
        cosine_cap: Keeps its last beta away from 1.
        condition_dropout: The share of training samples that hide their conditioning, which guidance needs.
        null_condition: What the denoiser then sees for stage 1's forecast. No forecast has this value.
    """

    target: str
    unit: float
    prediction: str
    schedule: str
    train_steps: int = 1000
    field_centre: float = 0.5
    linear_start: float = 1e-4
    linear_end: float = 0.02
    cosine_offset: float = 0.008
    cosine_cap: float = 0.999
    condition_dropout: float = 0.0
    null_condition: float = -1.0

    def __post_init__(self) -> None:
        require_choice("diffusion.target", self.target, ("residual", "field"))
        require_choice("diffusion.prediction", self.prediction, ("v", "epsilon", "distribution"))
        require_choice("diffusion.schedule", self.schedule, ("linear", "cosine"))
        require_count("diffusion.train_steps", self.train_steps)
        require_share("diffusion.condition_dropout", self.condition_dropout)
        if not self.unit > 0:
            raise ConfigError(f"diffusion.unit must be positive, not {self.unit!r}.")

    def betas(self) -> Tensor:
        """The variance of the noise that each step adds, (`train_steps`,), on the CPU."""
        if self.schedule == "linear":
            return torch.linspace(self.linear_start, self.linear_end, self.train_steps)
        times = [step / self.train_steps for step in range(self.train_steps + 1)]
        angles = [(time + self.cosine_offset) / (1 + self.cosine_offset) * math.pi / 2 for time in times]
        signal_variances = [math.cos(angle) ** 2 for angle in angles]
        betas = [1 - after / before for before, after in pairwise(signal_variances)]
        return torch.tensor(betas).clamp(max=self.cosine_cap)

    def timesteps(self, count: int) -> list[int]:
        """The steps of a sampler, evenly spaced from the noisiest. diffusers' "trailing" miscounts at times.

        Raises:
            ConfigError: There are fewer noise levels than `count`.
        """
        if count > self.train_steps:
            raise ConfigError(f"This model takes at most {self.train_steps} sampling steps, not {count}.")
        return [round(self.train_steps * left / count) - 1 for left in range(count, 0, -1)]

    def alpha_and_sigma(self, steps: Tensor) -> tuple[Tensor, Tensor]:
        """Steps (B,) -> the factors of the signal and of the noise, each (B, 1, 1, 1, 1)."""
        alpha_bar = _alpha_bars(self, steps.device)[steps].view(-1, 1, 1, 1, 1)
        return alpha_bar.sqrt(), (1 - alpha_bar).sqrt()

    def to_signal(self, frames: Tensor, condition: Tensor) -> Tensor:
        """Frames on 0..1 -> the signal that is diffused, given stage 1's forecast `condition`."""
        return (frames - self._centre(condition)) / self.unit

    def to_frames(self, signal: Tensor, condition: Tensor) -> Tensor:
        """The inverse of `to_signal`, clipped to 0..1."""
        return (signal * self.unit + self._centre(condition)).clamp(0, 1)

    def _centre(self, condition: Tensor) -> Tensor | float:
        return condition if self.target == "residual" else self.field_centre

    def corrupt(self, signal: Tensor, steps: Tensor) -> tuple[Tensor, Tensor]:
        """A signal (B, T, C, H, W) -> its noisy form at `steps` (B,), and what the denoiser should give."""
        alpha, sigma = self.alpha_and_sigma(steps)
        noise = torch.randn_like(signal)
        noisy = alpha * signal + sigma * noise
        if self.prediction == "epsilon":
            return noisy, noise
        velocity = alpha * noise - sigma * signal
        return noisy, velocity

    def clean_signal(self, noisy: Tensor, prediction: Tensor, steps: Tensor) -> Tensor:
        """The clean signal that the denoiser's `prediction` for `noisy` at `steps` (B,) implies."""
        alpha, sigma = self.alpha_and_sigma(steps)
        if self.prediction == "epsilon":
            return (noisy - sigma * prediction) / alpha
        return alpha * noisy - sigma * prediction


@lru_cache(maxsize=16)
def _alpha_bars(diffusion: Diffusion, device: torch.device) -> Tensor:
    """The signal's share of the variance after each step."""
    with torch.inference_mode(False):  # the cached result must also serve training
        return torch.cumprod(1 - diffusion.betas(), dim=0).to(device, non_blocking=True)
