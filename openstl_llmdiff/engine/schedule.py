"""The paper's learning-rate schedule."""

import math
from typing import Any

from mmengine.optim import _ParamScheduler
from mmengine.registry import PARAM_SCHEDULERS

from openstl_llmdiff.errors import ConfigError


@PARAM_SCHEDULERS.register_module()
class WarmupCosineLR(_ParamScheduler):
    """Rises linearly over the share `warmup` of all updates, then falls along a cosine towards zero."""

    def __init__(self, optimizer: Any, end: int, warmup: float = 0.2, by_epoch: bool = False) -> None:
        if not 0 <= warmup < 1:
            raise ConfigError(f"param_scheduler.warmup is a share of the run from 0 up to 1, not {warmup!r}.")
        self.rise = int(warmup * end)
        super().__init__(optimizer, "lr", end=end, by_epoch=by_epoch)

    def _get_value(self) -> list[float]:
        if self.last_step < self.rise:
            factor = (self.last_step + 1) / self.rise
        else:
            factor = (1 + math.cos(math.pi * (self.last_step - self.rise) / (self.end - self.rise))) / 2
        return [peak * factor for peak in self.base_values]
