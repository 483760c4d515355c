"""Networks that forecast one frame at a time, and the schedule that weans them off true frames."""

from abc import abstractmethod
from typing import Any

import torch
from mmengine.hooks import Hook
from mmengine.runner import Runner
from torch import Tensor, nn

from openstl_llmdiff.core.checks import require_count
from openstl_llmdiff.core.settings import Settings
from openstl_llmdiff.core.shape import Shape


class Recurrent(nn.Module):
    """(B, observed, C, H, W) -> (B, predicted, C, H, W). Only `training_loss` is ever given the future."""

    teacher_forcing = 0.0
    """In training, the chance that the network is fed a true future frame in place of its own."""

    def __init__(self, shape: Settings) -> None:
        super().__init__()
        self.shape = Shape(**shape)

    @abstractmethod
    def next_frames(self, frames: Tensor, teacher_forcing: float) -> Tensor:
        """Observed and future frames (B, T, C, H, W) -> an estimate of each but the first."""

    @abstractmethod
    def error(self, estimate: Tensor, wanted: Tensor, valid: Tensor) -> Tensor:
        """The loss of the result of `next_frames`."""

    def forward(self, observed: Tensor) -> Tensor:
        """Forecast from the observed frames alone."""
        blank = observed.new_zeros(len(observed), self.shape.predicted, *observed.shape[2:])
        return self.next_frames(torch.cat([observed, blank], dim=1), 0.0)[:, -self.shape.predicted :]

    def training_loss(self, observed: Tensor, target: Tensor, valid: Tensor) -> Tensor:
        """The error of each next frame, the observed ones included, as OpenSTL trains these networks."""
        frames = torch.cat([observed, target], dim=1)
        valid = torch.cat([torch.ones_like(observed, dtype=torch.bool), valid], dim=1)
        return self.error(self.next_frames(frames, self.teacher_forcing), frames[:, 1:], valid[:, 1:])


class TeacherForcingHook(Hook):
    """Lowers the teacher forcing of recurrent networks linearly from 1 to 0 over `updates` updates.

    Without this hook, a network is never fed true frames. For a first stage, put it in `stage1.custom_hooks`.
    """

    def __init__(self, updates: int) -> None:
        require_count("TeacherForcingHook's updates", updates)
        self.updates = updates

    def before_train_iter(self, runner: Runner, *_: Any, **__: Any) -> None:
        """Set the chance for this update."""
        for module in runner.model.modules():
            if isinstance(module, Recurrent):
                module.teacher_forcing = max(0.0, 1 - runner.iter / self.updates)
