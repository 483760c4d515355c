"""One network, one forecast, trained on the mean squared error."""

from collections.abc import Sequence

from mmengine.registry import MODELS
from torch import Tensor

from openstl_llmdiff.methods.base import Method, masked_mse
from openstl_llmdiff.methods.sampling import Sampling
from openstl_llmdiff.settings import Settings, build


@MODELS.register_module("DeterministicNowcast")
class Deterministic(Method):
    def __init__(
        self,
        shape: Settings,
        scale: Settings,
        network: Settings,
        attention: str = "auto",
        precision: str = "auto",
    ) -> None:
        super().__init__(shape, scale, attention, precision)
        self.network = self._adopt(build(MODELS, network, "network", shape=shape))

    def loss(self, observed: Tensor, target: Tensor, valid: Tensor) -> Tensor:
        with self.autocast():
            return masked_mse(self.network(observed), target, valid)

    def predict(self, observed: Tensor, ids: Sequence[str], sampling: Sampling) -> dict[str, Tensor]:
        with self.autocast():
            return {"forecast": self.network(observed).float().clamp(0, 1)[:, None]}
