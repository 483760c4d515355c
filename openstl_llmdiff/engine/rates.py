"""Learning rates: over time, and for each weight."""

import math
from typing import Any

from mmengine.optim import DefaultOptimWrapperConstructor, _ParamScheduler
from torch import nn

from openstl_llmdiff.core.checks import require_share
from openstl_llmdiff.core.errors import ConfigError


class WarmupCosineLR(_ParamScheduler):
    """Rises linearly over the share `warmup` of all updates, then falls along a cosine towards zero."""

    def __init__(self, optimizer: Any, end: int, warmup: float = 0.2, by_epoch: bool = False) -> None:
        require_share("param_scheduler.warmup", warmup)
        self.rise = int(warmup * end)
        super().__init__(optimizer, "lr", end=end, by_epoch=by_epoch)

    def _get_value(self) -> list[float]:
        if self.last_step < self.rise:
            factor = (self.last_step + 1) / self.rise
        else:
            factor = (1 + math.cos(math.pi * (self.last_step - self.rise) / (self.end - self.rise))) / 2
        return [peak * factor for peak in self.base_values]


class PositionRateConstructor(DefaultOptimWrapperConstructor):
    """Trains position biases and frame embeddings at `paramwise_cfg["position_lr_mult"]` times the rate.

    Adam moves a weight by about its rate each update, and these have to travel several units before
    attention can single out a frame. mmengine's `custom_keys` would give every weight a group of its own.
    """

    def add_params(self, params: list[dict[str, Any]], module: nn.Module) -> None:
        if list(self.paramwise_cfg) != ["position_lr_mult"]:
            raise ConfigError(
                "PositionRateConstructor's paramwise_cfg takes position_lr_mult and nothing else."
            )
        positions: list[nn.Parameter] = []
        others: list[nn.Parameter] = []
        for name, weight in module.named_parameters():
            (positions if name.endswith((".bias.table", ".position.frames")) else others).append(weight)
        rate = self.base_lr * self.paramwise_cfg["position_lr_mult"]
        params += [{"params": others}, {"params": positions, "lr": rate}]
