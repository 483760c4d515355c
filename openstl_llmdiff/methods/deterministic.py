"""One network and one forecast, trained on the mean squared error unless the network has its own loss."""

import inspect
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from openstl_llmdiff.core.errors import ConfigError
from openstl_llmdiff.core.settings import Settings, build, section
from openstl_llmdiff.methods.base import Method, masked_mse
from openstl_llmdiff.methods.sampling import Sampling
from openstl_llmdiff.methods.tiles import Tiles
from openstl_llmdiff.registry import MODELS


class Deterministic(Method):
    """`network` is any registered module from (B, observed, C, H, W) to (B, predicted, C, H, W).

    It is given `shape` if its constructor has a parameter of that name, and is trained on its
    `training_loss(observed, target, valid)` if it has one.
    """

    def __init__(
        self,
        shape: Settings,
        scale: Settings,
        network: Settings,
        attention: str = "auto",
        precision: str = "auto",
    ) -> None:
        super().__init__(shape, scale, attention, precision)
        self.network = self._adopt(build_network(network, shape))

    def _run(self, observed: Tensor) -> Tensor:
        return run_network(self.network, observed, self.shape.predicted).float()

    def loss(self, observed: Tensor, target: Tensor, valid: Tensor) -> Tensor:
        with self.autocast():
            if hasattr(self.network, "training_loss"):
                return self.network.training_loss(observed, target, valid)
            return masked_mse(self._run(observed), target, valid)

    def predict(self, observed: Tensor, ids: Sequence[str], sampling: Sampling) -> dict[str, Tensor]:
        with self.autocast():
            return {"forecast": Tiles(self.shape, observed).apply(self._run, observed).clamp(0, 1)[:, None]}


def build_network(settings: Settings, shape: Settings) -> nn.Module:
    given: dict[str, Any] = {}
    with section("network"):
        make = MODELS.find(dict(settings).get("type"))
        if make is not None and _takes_shape(make):
            given["shape"] = shape
    network = build(MODELS, settings, "network", **given)
    if not isinstance(network, nn.Module):
        raise ConfigError(f"network.type is {settings['type']!r}, which is not a torch.nn.Module.")
    return network


def _takes_shape(make: Any) -> bool:
    """Whether the constructor names `shape`, or hands its keywords on to a base class that does."""
    for constructor in inspect.getmro(make) if inspect.isclass(make) else [make]:
        parameters = inspect.signature(constructor).parameters
        if "shape" in parameters or all(p.kind != p.VAR_KEYWORD for p in parameters.values()):
            return "shape" in parameters
    return False


def run_network(network: nn.Module, inputs: Tensor, leads: int) -> Tensor:
    frames = network(inputs)
    wanted = (len(inputs), leads, *inputs.shape[2:])
    if not isinstance(frames, Tensor) or frames.shape != wanted:
        found = f"the shape {tuple(frames.shape)}" if isinstance(frames, Tensor) else "no tensor"
        raise ConfigError(
            f"{type(network).__name__} returns {found}, where model.shape calls for {wanted}: "
            "make the network and model.shape agree."
        )
    return frames
