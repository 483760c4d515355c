"""The classes that a method builds on: above all the tiled kind, which most methods are."""

import logging
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch
from mmengine.logging import print_log
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from openstl_llmdiff.core.checks import require_count
from openstl_llmdiff.core.encoding import MISSING
from openstl_llmdiff.core.errors import ConfigError
from openstl_llmdiff.core.needs import InputNeeds
from openstl_llmdiff.core.scale import Scale, to_unit
from openstl_llmdiff.core.settings import Settings, section
from openstl_llmdiff.core.shape import Shape
from openstl_llmdiff.methods.gaps import fill_gaps, motion_of, speed_of_one_pixel, unseen_air
from openstl_llmdiff.methods.horizon import (
    LONGEST_ROLL_OUT_MINUTES,
    as_codes,
    gather_codes,
    range_warnings,
    roll_out,
    to_linear,
)
from openstl_llmdiff.methods.interface import BaseMethod, Batch, Lead
from openstl_llmdiff.methods.sampling import Sampling
from openstl_llmdiff.radar.conversion import observed_codes

__all__ = ["BaseMethod", "Lead", "Method", "Untrained", "masked_mse"]

# The networks of smaller tiles are too narrow for a CPU's bf16 products to outweigh the casts.
LEAST_BF16_PIXELS = 128 * 128


class Method(BaseMethod):
    """A method for one pixel size and time step, which covers larger grids with tiles.

    Subclasses give `loss` and `predict`, on frames (B, T, C, H, W) in 0..1.

    Args:
        shape: The frames in and out, and the size of a tile: the fields of `Shape`.
        scale: What the codes stand for: the fields of `Scale`.
        attention: The backend of cuboid attention and the other kernels.
        precision: "bf16", "fp32" or "auto".
    """

    def __init__(self, shape: Settings, scale: Settings, attention: str, precision: str) -> None:
        super().__init__(attention, precision)
        with section("model.shape"):
            self.shape = Shape(**shape)
        with section("model.scale"):
            self.scale = Scale(**scale)
        self.sampling = self.validation = Sampling(members=1)

    @abstractmethod
    def loss(self, observed: Tensor, target: Tensor, valid: Tensor) -> Tensor:
        """The training loss over the `valid` pixels of `target`."""

    @abstractmethod
    def predict(self, observed: Tensor, ids: Sequence[str], sampling: Sampling) -> dict[str, Tensor]:
        """The "forecast", and any intermediate result worth scoring, each float32 (B, M, T, C, H, W).

        The grid is the model's or larger.
        """

    @property
    def needs(self) -> InputNeeds:
        """The frames of `shape`, at the step and pixel size of `scale`."""
        horizon = self.shape.predicted * self.scale.minutes
        longest = self.most_leads * self.scale.minutes
        return InputNeeds.fixed(self.scale, self.shape.observed, horizon, longest)

    def constants(self) -> dict[str, Any]:
        """The task, to which a subclass adds its own settings."""
        return {"shape": asdict(self.shape), "scale": asdict(self.scale)}

    @property
    def members(self) -> int:
        """The config's ensemble size."""
        return self.sampling.members

    @property
    def gains_from_cpu_bf16(self) -> bool:
        """Only the networks of large tiles do."""
        return self.shape.height * self.shape.width >= LEAST_BF16_PIXELS

    def check_dataset(self, dataset: object) -> None:
        """Refuse a dataset that knows its scale to be another than the model's."""
        self.scale.check(dataset)

    def data_preprocessor(self, batch: Batch, training: bool = False) -> dict[str, Any]:
        """Take the codes and ids of a batch, and leave whatever else a dataset gives."""
        return super().data_preprocessor({name: batch[name] for name in ("observed", "target", "id")})

    def forward(
        self,
        observed: Tensor,
        target: Tensor,
        ids: Sequence[str],
        mode: str = "predict",
        sampling: Sampling | None = None,
    ) -> dict[str, Tensor] | list[dict[str, Tensor]]:
        """A batch of codes (B, T, C, H, W) -> the loss, or for each sample the fields that metrics score."""
        self.shape.check(observed, target)
        observed = to_unit(observed)
        if mode == "loss":
            return {"loss": self.loss(observed, to_unit(target), target != MISSING)}
        fields = self.predict(observed, ids, sampling or self.sampling)
        fields["persistence"] = observed[:, None, -1:].expand(-1, -1, *target.shape[1:])
        fields["truth"] = target
        return [{name: field[row] for name, field in fields.items()} for row in range(len(observed))]

    def val_step(self, batch: Batch) -> list[dict[str, Tensor]]:
        """Like `test_step`, with the cheaper sampling of validation."""
        return self(**self.data_preprocessor(batch), sampling=self.validation)

    @property
    def most_leads(self) -> int:
        """The longest forecast, in time steps."""
        return max(self.shape.predicted, int(LONGEST_ROLL_OUT_MINUTES / self.scale.minutes))

    def _rounds(self, observed: Tensor, leads: int, members: int, seed: int) -> Iterator[Tensor]:
        require_count("The number of lead times", leads)
        if leads > self.most_leads:
            raise ConfigError(f"This model goes to {self.most_leads} lead times at most, not {leads}.")
        sampling = replace(self.sampling, members=members, seed=seed)
        return roll_out(self.predict, self.shape, observed, sampling, leads)

    def forecast(
        self, frames: ArrayLike, members: int | None = None, seed: int = 0, leads: int | None = None
    ) -> NDArray[np.float32]:
        """Forecast from codes to codes, on a grid of any size.

        Args:
            frames: (T, H, W) on 0..255, with 255 for missing.
            members: The size of the ensemble, by default the config's. A deterministic method's are equal.
            seed: Fixes all noise.
            leads: The number of time steps, by default the model's own.

        Returns:
            (members, leads, H, W) on 0..255.
        """
        members = self.members if members is None else members
        leads = self.shape.predicted if leads is None else leads
        observed = fill_gaps(as_codes(frames)).to(self.device, non_blocking=True)
        rounds = self._rounds(observed, leads, members, seed)
        for warning in range_warnings(self.shape, leads):
            print_log(warning, "current", logging.WARNING)
        with self.evaluating():
            return gather_codes(rounds, members, leads)

    def stream(
        self,
        frames: Tensor,
        ages: Sequence[float],
        pixel_km: tuple[float, float],
        lead_minutes: Sequence[float],
        members: int,
        seed: int,
    ) -> Iterator[Lead]:
        """Forecast from frames at the model's own time step, for each step up to the last lead time."""
        codes = observed_codes(frames.cpu().numpy())
        return self.stream_from_codes(torch.from_numpy(codes), pixel_km, len(lead_minutes), members, seed)

    def stream_from_codes(
        self, codes: Tensor, pixel_km: tuple[float, float], leads: int, members: int, seed: int
    ) -> Iterator[Lead]:
        """`stream` for frames (T, H, W) that are codes: linear units cannot tell the dry codes apart."""
        observed = fill_gaps(codes).to(self.device, non_blocking=True)
        covered = (codes[-1] != MISSING).to(self.device, non_blocking=True)
        flow = motion_of(observed)
        speed = speed_of_one_pixel(pixel_km, self.scale.minutes).to(self.device, non_blocking=True)
        # These copies from a GPU are complete once the next one of the members is.
        motion = (flow[0] * speed).to("cpu", non_blocking=True)
        unseen_at_each_step = unseen_air(covered, flow)
        for forecast in self._rounds(observed, leads, members, seed):
            for at_lead in forecast.unbind(dim=1):
                unseen = next(unseen_at_each_step).to("cpu", non_blocking=True)
                yield Lead(to_linear(at_lead, members), unseen, motion)


class Untrained(Method):
    """A method without weights."""

    def __init__(
        self, shape: Settings, scale: Settings, attention: str = "auto", precision: str = "auto"
    ) -> None:
        super().__init__(shape, scale, attention, precision)

    def loss(self, observed: Tensor, target: Tensor, valid: Tensor) -> Tensor:
        """Refuse to be trained."""
        raise ConfigError(f"{type(self).__name__} has no weights to train.")


def masked_mse(estimate: Tensor, wanted: Tensor, valid: Tensor) -> Tensor:
    """The mean over samples of each one's error on its valid pixels, so a batch can be split at will."""
    errors = torch.where(valid, estimate.float() - wanted, 0).square()
    return (errors.flatten(1).sum(1) / valid.flatten(1).sum(1).clamp(min=1)).mean()
