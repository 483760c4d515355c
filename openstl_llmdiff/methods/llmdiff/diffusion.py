"""The Gaussian diffusion process: what it diffuses, how it adds noise and what the denoiser predicts."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from openstl_llmdiff.core.checks import require_choice
from openstl_llmdiff.core.errors import ConfigError

TRAIN_STEPS = 1000
_BETA_SCHEDULES = {"linear": "linear", "cosine": "squaredcos_cap_v2"}


@dataclass(frozen=True)
class Diffusion:
    """The diffused signal is `(frames - centre) / unit`.

    The centre is stage 1's forecast for the "residual", and 0.5 for the whole "field".
    """

    target: str
    unit: float
    prediction: str
    schedule: str

    def __post_init__(self) -> None:
        require_choice("diffusion.target", self.target, ("residual", "field"))
        require_choice("diffusion.prediction", self.prediction, ("v", "epsilon", "distribution"))
        require_choice("diffusion.schedule", self.schedule, _BETA_SCHEDULES)
        if not self.unit > 0:
            raise ConfigError(f"diffusion.unit must be positive, not {self.unit!r}.")

    @property
    def scheduler_settings(self) -> dict[str, Any]:
        return {"num_train_timesteps": TRAIN_STEPS, "beta_schedule": _BETA_SCHEDULES[self.schedule]}

    @cached_property
    def _alpha_bar(self) -> Tensor:
        from diffusers import DDPMScheduler

        return DDPMScheduler(**self.scheduler_settings).alphas_cumprod

    def amplitudes(self, steps: Tensor) -> tuple[Tensor, Tensor]:
        """Steps (B,) -> the signal's and the noise's share of noisy frames, each (B, 1, 1, 1, 1)."""
        alpha_bar = self._alpha_bar.to(steps.device, non_blocking=True)[steps].view(-1, 1, 1, 1, 1)
        return alpha_bar.sqrt(), (1 - alpha_bar).sqrt()

    def _centre(self, condition: Tensor) -> Tensor | float:
        return condition if self.target == "residual" else 0.5

    def to_signal(self, frames: Tensor, condition: Tensor) -> Tensor:
        return (frames - self._centre(condition)) / self.unit

    def to_frames(self, signal: Tensor, condition: Tensor) -> Tensor:
        """The inverse of `to_signal`, clipped to 0..1."""
        return (signal * self.unit + self._centre(condition)).clamp(0, 1)

    def corrupt(self, signal: Tensor, steps: Tensor) -> tuple[Tensor, Tensor]:
        """The noisy signal at `steps`, and what the denoiser should answer."""
        alpha, sigma = self.amplitudes(steps)
        noise = torch.randn_like(signal)
        answer = noise if self.prediction == "epsilon" else alpha * noise - sigma * signal
        return alpha * signal + sigma * noise, answer

    def clean(self, noisy: Tensor, answer: Tensor, steps: Tensor) -> Tensor:
        """The clean signal that the denoiser's answer implies."""
        alpha, sigma = self.amplitudes(steps)
        if self.prediction == "epsilon":
            return (noisy - sigma * answer) / alpha
        return alpha * noisy - sigma * answer
