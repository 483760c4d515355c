"""OpenSTL's SimVP, whose loss is the mean squared error."""

import torch
from torch import Tensor, nn

from openstl_llmdiff.core.checks import require_count
from openstl_llmdiff.core.settings import Settings
from openstl_llmdiff.core.shape import Shape
from openstl_llmdiff.methods.openstl.package import import_openstl, require_divisible


class SimVP(nn.Module):
    """(B, observed, C, H, W) -> (B, predicted, C, H, W), with the first SimVP's Inception translator.

    Frames are halved `halvings` times at `width` channels, and translated by `layers` of `hidden` channels.
    """

    def __init__(
        self, shape: Settings, width: int = 64, halvings: int = 1, hidden: int = 256, layers: int = 4
    ) -> None:
        super().__init__()
        self.shape = size = Shape(**shape)
        for name, value in ("width", width), ("halvings", halvings), ("hidden", hidden):
            require_count(f"network.{name}", value)
        require_count("network.layers", layers, least=2)
        require_divisible(size, 2**halvings)
        self.model = import_openstl("models").SimVP_Model(
            (size.observed, size.channels, size.height, size.width),
            hid_S=width,
            N_S=2 * halvings,
            hid_T=hidden,
            N_T=layers,
            model_type="IncepU",
        )

    def forward(self, observed: Tensor) -> Tensor:
        """Forecast the next frames."""
        # It returns as many frames as it takes, so a longer forecast goes on from its own output.
        pieces = [observed]
        for _ in range(0, self.shape.predicted, self.shape.observed):
            pieces.append(self.model(pieces[-1].contiguous()))
        return torch.cat(pieces[1:], dim=1)[:, : self.shape.predicted]
