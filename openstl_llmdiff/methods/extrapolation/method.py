"""Forecasts that carry the latest frame along with its motion: as it is, or corrected by a network."""

from collections.abc import Sequence

from torch import Tensor

from openstl_llmdiff.core.settings import Settings, section
from openstl_llmdiff.methods.base import Method, Untrained
from openstl_llmdiff.methods.deterministic import build_network, run_network
from openstl_llmdiff.methods.extrapolation.objective import Objective
from openstl_llmdiff.methods.extrapolation.prior import PARTS, LeadGains, Prior, split_parts, weigh_parts
from openstl_llmdiff.methods.sampling import Sampling
from openstl_llmdiff.methods.tiles import Tiles


class Extrapolation(Untrained):
    def predict(self, observed: Tensor, ids: Sequence[str], sampling: Sampling) -> dict[str, Tensor]:
        return {"forecast": Prior.of(observed, self.shape.predicted).advected.clamp(0, 1)[:, None]}


class CorrectedExtrapolation(Method):
    """`network` sees the parts of the advected frames, and says how much of each to add at each pixel.

    It is any registered module from (B, predicted, K, H, W) to the same shape.
    """

    def __init__(
        self,
        shape: Settings,
        scale: Settings,
        network: Settings,
        objective: Settings,
        attention: str = "auto",
        precision: str = "auto",
    ) -> None:
        super().__init__(shape, scale, attention, precision)
        with section("objective"):
            self.objective = Objective(**objective)
        leads, parts = self.shape.predicted, PARTS * self.shape.channels
        self.network = self._adopt(build_network(network, {**shape, "observed": leads, "channels": parts}))
        self.gains = LeadGains(leads, parts)

    def _correct_tile(self, advected: Tensor, trend: Tensor, cues: Tensor) -> Tensor:
        parts = split_parts(advected, trend, cues)
        with self.autocast():
            gains = run_network(self.network, parts, self.shape.predicted)
        return advected + weigh_parts(parts, gains.float() + self.gains(), self.shape.channels)

    def correct(self, prior: Prior) -> Tensor:
        """Frames (B, T', C, H, W), not clipped."""
        tiles = Tiles(self.shape, prior.advected)
        return tiles.apply(self._correct_tile, prior.advected, prior.trend, prior.cues)

    def loss(self, observed: Tensor, target: Tensor, valid: Tensor) -> Tensor:
        observed, target = self.objective.vary(observed, target)
        return self.objective(self.correct(Prior.of(observed, self.shape.predicted))[None], target, valid)

    def predict(self, observed: Tensor, ids: Sequence[str], sampling: Sampling) -> dict[str, Tensor]:
        return {"forecast": self.correct(Prior.of(observed, self.shape.predicted)).clamp(0, 1)[:, None]}
