"""What every method gives to training and to forecasting, and the tiled kind that most methods are."""

from __future__ import annotations

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from mmengine.logging import print_log
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn

from llmdiff_kernels import BACKENDS, resolve_backend
from openstl_llmdiff.core.checks import require_choice, require_count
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
from openstl_llmdiff.methods.sampling import Sampling
from openstl_llmdiff.models import set_backend
from openstl_llmdiff.radar.conversion import observed_codes

if TYPE_CHECKING:
    from mmengine.optim import OptimWrapper

PRECISIONS = ("auto", "bf16", "fp32")
# The networks of smaller tiles are too narrow for a CPU's bf16 products to outweigh the casts.
LEAST_BF16_PIXELS = 128 * 128

Batch = Mapping[str, Any]


class Lead(NamedTuple):
    """The forecast for one lead time, on the grid of the observed frames.

    Attributes:
        members: (M, H, W) float32 in mm/h, or kg/m² for VIL. The receiver may overwrite it.
        unseen: (H, W), true where the air comes from ground that the newest frame did not cover.
        motion: (2, h, w) in km/min towards the east and the south, on any grid of the same area.
    """

    members: Tensor
    unseen: Tensor
    motion: Tensor | None = None


class BaseMethod(nn.Module, ABC):
    """A way to forecast: mmengine's loops train it through `forward`, and a `Nowcaster` runs its `stream`.

    It has the steps of mmengine's `BaseModel` without being one, as importing that loads transformers.

    Args:
        attention: The backend of cuboid attention and the other kernels.
        precision: "bf16", "fp32", or "auto" for the faster of them on the device.
    """

    stochastic = False
    """Whether members differ, so that an ensemble is worth drawing."""
    fields: tuple[str, ...] = ("forecast",)
    """The forecasts that `forward` returns for metrics to score."""
    _on_device: Tensor
    _precision: str

    def __init__(self, attention: str = "auto", precision: str = "auto") -> None:
        super().__init__()
        require_choice("model.attention", attention, BACKENDS)
        self.attention = attention
        self.precision = precision
        # It moves with the module, so that a method without weights knows its device too.
        self.register_buffer("_on_device", torch.zeros(()), persistent=False)

    @abstractmethod
    def forward(self, *inputs: Any, **named: Any) -> Any:
        """Take what `data_preprocessor` gives, and a `mode`.

        Returns:
            For the mode "loss", `{"loss": scalar}`. For "predict", each sample's fields for the metrics.
        """

    @abstractmethod
    def stream(
        self,
        frames: Tensor,
        ages: Sequence[float],
        pixel_km: tuple[float, float],
        lead_minutes: Sequence[float],
        members: int,
        seed: int,
    ) -> Iterator[Lead]:
        """Forecast one lead time after another.

        Args:
            frames: (T, H, W) float32 on this method's device, in mm/h or kg/m², with north up and NaN for
                missing. They meet the method's `needs`.
            ages: The minutes from each frame to the issue time, oldest first.
            pixel_km: The height and the width of a pixel.
            lead_minutes: The lead times, ascending.
            members: The size of the ensemble.
            seed: Fixes all noise.
        """

    @property
    @abstractmethod
    def needs(self) -> InputNeeds:
        """Which radar the method takes, and how far it forecasts."""

    @property
    def members(self) -> int:
        """The size of the ensemble, unless the user asks for another."""
        return 20 if self.stochastic else 1

    def constants(self) -> dict[str, Any]:
        """The constructor's arguments with all defaults written out, which a checkpoint stores."""
        return {}

    def check_dataset(self, dataset: object) -> None:
        """Raise `ConfigError` for a dataset that this method must not be trained or scored on."""

    @property
    def device(self) -> torch.device:
        """Where the method computes."""
        return self._on_device.device

    @property
    def precision(self) -> str:
        """One of `PRECISIONS`, which also holds for any method within this one.

        Setting "fp32" turns off cuDNN's TF32, which rounds a convolution's operands to 10 bits. That holds
        for the whole process, as the backward pass runs outside any context that a method could open.
        """
        return self._precision

    @precision.setter
    def precision(self, precision: str) -> None:
        require_choice("model.precision", precision, PRECISIONS)
        for method in self.modules():
            if isinstance(method, BaseMethod):
                method._precision = precision
        if precision == "fp32":
            torch.backends.cudnn.allow_tf32 = False

    @property
    def in_bf16(self) -> bool:
        """Whether the networks run in bf16."""
        if self.precision != "auto":
            return self.precision == "bf16"
        if self.device.type == "cuda":
            return torch.cuda.is_bf16_supported(including_emulation=False)
        has_instructions = self.device.type == "cpu" and torch.cpu.get_capabilities().get(
            "avx512_bf16", False
        )
        return has_instructions and self.gains_from_cpu_bf16

    @property
    def gains_from_cpu_bf16(self) -> bool:
        """Whether the networks are faster in bf16 on a CPU that has instructions for it."""
        return False

    def autocast(self) -> torch.autocast:
        """The context in which to run the networks."""
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.in_bf16)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """The context in which to forecast: without dropout or gradients."""
        was_training = self.training
        if was_training:  # on a small grid, switching every layer would take a tenth of the time
            self.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            if was_training:
                self.train()

    def _adopt(self, network: nn.Module) -> Any:
        """Make a network's layers use this method's backend."""
        set_backend(network, self.attention)
        return network

    def compile_networks(self) -> None:
        """`torch.compile` each network in place, which leaves the names of its weights as they are."""
        for name, module in self.named_modules():
            if name.rpartition(".")[2] in ("network", "denoiser") or name == "denoiser.encoder":
                module.compile()

    def describe(self) -> str:
        """One line for the log: the method, its size, and how it computes."""
        with section("model.attention"):
            backend = resolve_backend(self.attention, self.device)
        trained = sum(weight.numel() for weight in self.parameters() if weight.requires_grad)
        return (
            f"{type(self).__name__} with {trained:,} trainable parameters, on {self.device} "
            f"in {'bf16' if self.in_bf16 else 'fp32'}; cuboid attention: {backend}"
        )

    def data_preprocessor(self, batch: Batch, training: bool = False) -> dict[str, Any]:
        """A loader's batch -> the arguments of `forward`: its tensors on the device, and `id` as `ids`."""
        arguments = {}
        for name, value in batch.items():
            # mmengine's default collation leaves the samples' tensors in a list.
            if isinstance(value, list | tuple) and isinstance(value[0], Tensor):
                value = torch.stack(value)
            if isinstance(value, Tensor):
                value = value.to(self.device, non_blocking=True)
            arguments["ids" if name == "id" else name] = value
        return arguments

    def parse_losses(self, losses: dict[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss to minimise, and the values to log. mmengine's distributed wrapper calls this."""
        return losses["loss"], losses

    def train_step(self, batch: Batch, optim_wrapper: OptimWrapper) -> dict[str, Tensor]:
        """Update the weights on one batch, and return the values to log."""
        with optim_wrapper.optim_context(self):
            losses = self(**self.data_preprocessor(batch, training=True), mode="loss")
        optim_wrapper.update_params(losses["loss"])
        return losses

    def val_step(self, batch: Batch) -> list[dict[str, Tensor]]:
        """Each sample's fields for the validation metrics."""
        return self.test_step(batch)

    def test_step(self, batch: Batch) -> list[dict[str, Tensor]]:
        """Each sample's fields for the test metrics."""
        return self(**self.data_preprocessor(batch), mode="predict")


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
        observed = fill_gaps(as_codes(frames).to(self.device))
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
        codes = codes.to(self.device)
        observed = fill_gaps(codes)
        flow = motion_of(observed)
        motion = flow[0] * speed_of_one_pixel(pixel_km, self.scale.minutes).to(flow)
        unseen = unseen_air(codes[-1] != MISSING, flow)
        for forecast in self._rounds(observed, leads, members, seed):
            for at_lead in forecast.unbind(dim=1):
                yield Lead(to_linear(at_lead, members), next(unseen), motion)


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
