"""One network and one forecast, trained on the mean squared error unless the network has its own loss."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from openstl_llmdiff.core.checks import require_share
from openstl_llmdiff.core.settings import Settings
from openstl_llmdiff.methods.base import Method, masked_mse
from openstl_llmdiff.methods.networks.builders import build_network, network_constants, run_network
from openstl_llmdiff.methods.sampling import Sampling
from openstl_llmdiff.methods.tiles import DEFAULT_OVERLAP, Tiles


class Deterministic(Method):
    """A method around one network. The arguments that it shares with `Method` are described there.

    Args:
        network: Any registered module from (B, observed, C, H, W) to (B, predicted, C, H, W). It is given
            `shape` if its constructor has a parameter of that name, and is trained on its
            `training_loss(observed, target, valid)` if it has one.
        tile_overlap: On a grid larger than `shape`, the least share of a tile that its neighbour covers.
    """

    def __init__(
        self,
        shape: Settings,
        scale: Settings,
        network: Settings,
        attention: str = "auto",
        precision: str = "auto",
        tile_overlap: float = DEFAULT_OVERLAP,
    ) -> None:
        super().__init__(shape, scale, attention, precision)
        require_share("model.tile_overlap", tile_overlap)
        self.tile_overlap = tile_overlap
        self.network = self._adopt(build_network(network, shape))
        self._network_constants = network_constants(network)

    def constants(self) -> dict[str, Any]:
        """The task, the network's settings and the tiles' overlap."""
        return super().constants() | {"network": self._network_constants, "tile_overlap": self.tile_overlap}

    def loss(self, observed: Tensor, target: Tensor, valid: Tensor) -> Tensor:
        """The network's own loss, or the mean squared error."""
        with self.autocast():
            if hasattr(self.network, "training_loss"):
                return self.network.training_loss(observed, target, valid)
            return masked_mse(self._forecast_tile(observed), target, valid)

    def predict(self, observed: Tensor, ids: Sequence[str], sampling: Sampling) -> dict[str, Tensor]:
        """The network's forecast, as one member."""
        tiles = Tiles(self.shape, observed, self.tile_overlap)
        with self.autocast():
            frames = tiles.apply(self._forecast_tile, observed)
        return {"forecast": frames.clamp(0, 1)[:, None]}

    def _forecast_tile(self, observed: Tensor) -> Tensor:
        return run_network(self.network, observed, self.shape.predicted).float()
