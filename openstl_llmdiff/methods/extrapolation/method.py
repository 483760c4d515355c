"""Extrapolation: as it is, or corrected by a network."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from torch import Tensor

from openstl_llmdiff.core.checks import require_share
from openstl_llmdiff.core.settings import Settings, section
from openstl_llmdiff.methods.base import Method, Untrained
from openstl_llmdiff.methods.extrapolation.objective import Objective
from openstl_llmdiff.methods.extrapolation.prior import LeadGains, MotionPrior, PriorFields
from openstl_llmdiff.methods.networks.builders import build_network, network_constants, run_network
from openstl_llmdiff.methods.sampling import Sampling
from openstl_llmdiff.methods.tiles import DEFAULT_OVERLAP, Tiles


class Extrapolation(Untrained):
    """The latest frame, advected. The arguments that it shares with `Method` are described there.

    Args:
        prior: The fields of `MotionPrior`.
    """

    def __init__(
        self,
        shape: Settings,
        scale: Settings,
        attention: str = "auto",
        precision: str = "auto",
        prior: Settings | None = None,
    ) -> None:
        super().__init__(shape, scale, attention, precision)
        self.prior = MotionPrior.from_settings(prior)

    def constants(self) -> dict[str, Any]:
        """The task and the prior."""
        return super().constants() | {"prior": asdict(self.prior)}

    def predict(self, observed: Tensor, ids: Sequence[str], sampling: Sampling) -> dict[str, Tensor]:
        """The advected frames, as one member."""
        fields, _ = self.prior.advect(observed, self.shape.predicted)
        return {"forecast": fields.advected.clamp(0, 1)[:, None]}


class CorrectedExtrapolation(Method):
    """The advected frames plus the prior's features, each times a gain that a network gives for each pixel.

    The arguments that it shares with `Method` are described there.

    Args:
        network: Any registered module from features (B, predicted, K, H, W) to gains of the same shape.
        objective: The fields of `Objective`.
        prior: The fields of `MotionPrior`.
        tile_overlap: On a grid larger than `shape`, the least share of a tile that its neighbour covers.
    """

    def __init__(
        self,
        shape: Settings,
        scale: Settings,
        network: Settings,
        objective: Settings,
        attention: str = "auto",
        precision: str = "auto",
        prior: Settings | None = None,
        tile_overlap: float = DEFAULT_OVERLAP,
    ) -> None:
        super().__init__(shape, scale, attention, precision)
        require_share("model.tile_overlap", tile_overlap)
        self.tile_overlap = tile_overlap
        self.prior = MotionPrior.from_settings(prior)
        with section("objective"):
            self.objective = Objective(**objective)

        leads = self.shape.predicted
        features = self.prior.feature_count * self.shape.channels
        feature_shape = {**shape, "observed": leads, "channels": features}
        self.network = self._adopt(build_network(network, feature_shape))
        self._network_constants = network_constants(network)
        self.gains = LeadGains((leads, features), self.prior.lead_gain_scale)

    def constants(self) -> dict[str, Any]:
        """The task, the network's settings, the prior and the tiles' overlap."""
        return super().constants() | {
            "network": self._network_constants,
            "prior": asdict(self.prior),
            "tile_overlap": self.tile_overlap,
        }

    def loss(self, observed: Tensor, target: Tensor, valid: Tensor) -> Tensor:
        """The objective of the one forecast."""
        observed, target = self.objective.vary_intensity(observed, target)
        fields, _ = self.prior.advect(observed, self.shape.predicted)
        return self.objective(self.correct(fields)[None], target, valid)

    def predict(self, observed: Tensor, ids: Sequence[str], sampling: Sampling) -> dict[str, Tensor]:
        """The corrected frames, as one member."""
        fields, _ = self.prior.advect(observed, self.shape.predicted)
        return {"forecast": self.correct(fields).clamp(0, 1)[:, None]}

    def correct(self, fields: PriorFields) -> Tensor:
        """The prior's fields on any grid -> corrected frames (B, T', C, H, W), not clipped."""
        tiles = Tiles(self.shape, fields.advected, self.tile_overlap)
        return tiles.apply(self._correct_tile, *fields)

    def _correct_tile(self, *prior_fields: Tensor) -> Tensor:
        fields = PriorFields(*prior_fields)
        features = self.prior.features(fields)
        with self.autocast():
            local_gains = run_network(self.network, features, self.shape.predicted)
        gains = local_gains.float() + self.gains()
        return fields.advected + self.prior.correction(features, gains, self.shape.channels)
