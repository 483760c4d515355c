"""Learning rates, over time and for each weight, and gradient clipping."""

import math
from typing import Any

# Despite its underscore, `_ParamScheduler` is the exported and documented base of mmengine's schedulers.
from mmengine.optim import DefaultOptimWrapperConstructor, OptimWrapper, _ParamScheduler
from torch import nn

from openstl_llmdiff.core.checks import require_share
from openstl_llmdiff.core.errors import ConfigError

_POSITION_WEIGHTS = (".bias.table", ".position.frames")


class WarmupCosineLR(_ParamScheduler):
    """Rises linearly, and then falls along a cosine towards zero.

    Args:
        optimizer: Its rates are the peaks.
        end: The number of steps, which the runner fills in.
        warmup: The share of the steps in which the rate rises.
        by_epoch: Whether a step is an epoch, and not an update.
    """

    def __init__(self, optimizer: Any, end: int, warmup: float = 0.2, by_epoch: bool = False) -> None:
        require_share("param_scheduler.warmup", warmup)
        self.warmup_steps = int(warmup * end)
        super().__init__(optimizer, "lr", end=end, by_epoch=by_epoch)

    def _get_value(self) -> list[float]:
        if self.last_step < self.warmup_steps:
            factor = (self.last_step + 1) / self.warmup_steps
        else:
            angle = math.pi * (self.last_step - self.warmup_steps) / (self.end - self.warmup_steps)
            factor = (1 + math.cos(angle)) / 2
        return [peak * factor for peak in self.base_values]


class PositionRateConstructor(DefaultOptimWrapperConstructor):
    """Trains position biases and frame embeddings at `paramwise_cfg["position_lr_mult"]` times the rate.

    Adam moves a weight by about its rate each update, and these have to travel several units before
    attention can single out a frame. mmengine's `custom_keys` would give every weight a group of its own.
    """

    def add_params(self, params: list[dict[str, Any]], module: nn.Module) -> None:
        """Append two groups of `module`'s weights to `params`: the others, and then those for positions."""
        if list(self.paramwise_cfg) != ["position_lr_mult"]:
            raise ConfigError(
                "PositionRateConstructor's paramwise_cfg takes position_lr_mult and nothing else."
            )
        weights = dict(module.named_parameters())
        positions = [weight for name, weight in weights.items() if name.endswith(_POSITION_WEIGHTS)]
        others = [weight for name, weight in weights.items() if not name.endswith(_POSITION_WEIGHTS)]
        position_rate = self.base_lr * self.paramwise_cfg["position_lr_mult"]
        params += [{"params": others}, {"params": positions, "lr": position_rate}]


class NonBlockingOptimWrapper(OptimWrapper):
    """Clips gradients as `OptimWrapper` does, but does not wait for the GPU in order to log their norm."""

    def step(self, **options: Any) -> None:
        """Clip the gradients, and update the weights."""
        if self.clip_grad_kwargs:
            weights = [weight for group in self.optimizer.param_groups for weight in group["params"]]
            self.clip_func(weights, **self.clip_grad_kwargs)
        self.optimizer.step(**options)
