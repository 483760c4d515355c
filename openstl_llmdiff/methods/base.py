"""What every method shares: its task, its place in mmengine's loops, and forecasts from arrays."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from mmengine.model import BaseDataPreprocessor, BaseModel
from numpy.typing import ArrayLike
from torch import Tensor

from llmdiff_kernels import BACKENDS, resolve_backend
from openstl_llmdiff.core.checks import require_choice
from openstl_llmdiff.core.encoding import MISSING
from openstl_llmdiff.core.errors import ConfigError, DataError
from openstl_llmdiff.core.scale import Scale, to_unit
from openstl_llmdiff.core.settings import Settings, section
from openstl_llmdiff.core.shape import Shape
from openstl_llmdiff.methods.horizon import roll_out
from openstl_llmdiff.methods.sampling import Sampling
from openstl_llmdiff.models import CuboidAttention
from openstl_llmdiff.products.dataset import forecast_xarray, is_xarray


class StackingPreprocessor(BaseDataPreprocessor):
    """Moves codes to the device. mmengine's default collation leaves them in lists, which are stacked."""

    def forward(self, data: dict[str, Any], training: bool = False) -> dict[str, Any]:
        frames = {name: data[name] for name in ("observed", "target")}
        frames = {name: x if isinstance(x, Tensor) else torch.stack(x) for name, x in frames.items()}
        return {**self.cast_data(frames), "ids": data["id"]}


class Method(BaseModel):
    """A way to forecast. Subclasses work on (B, T, C, H, W) in 0..1 and give `loss` and `predict`."""

    stochastic = False
    """Whether members differ, so that an ensemble is worth drawing."""
    fields: tuple[str, ...] = ("forecast",)
    """The keys of what `predict` returns."""

    def __init__(self, shape: Settings, scale: Settings, attention: str, precision: str) -> None:
        super().__init__(data_preprocessor=StackingPreprocessor(non_blocking=True))
        require_choice("model.attention", attention, BACKENDS)
        require_choice("model.precision", precision, ("auto", "bf16", "fp32"))
        with section("model.shape"):
            self.shape = Shape(**shape)
        with section("model.scale"):
            self.scale = Scale(**scale)
        self.attention = attention
        self.precision = precision
        self.sampling = self.validation = Sampling(members=1)

    @abstractmethod
    def loss(self, observed: Tensor, target: Tensor, valid: Tensor) -> Tensor:
        """The training loss over the `valid` pixels of `target`."""

    @abstractmethod
    def predict(self, observed: Tensor, ids: Sequence[str], sampling: Sampling) -> dict[str, Tensor]:
        """The "forecast", and any intermediate result worth scoring, each float32 (B, M, T, C, H, W).

        The grid is the model's or larger.
        """

    def init_weights(self) -> None:
        """The networks initialise themselves. mmengine's pass would only log and copy every weight."""

    def _adopt(self, network: torch.nn.Module) -> Any:
        """Make a network's attention layers use this method's backend."""
        for layer in network.modules():
            if isinstance(layer, CuboidAttention):
                layer.backend = self.attention
        return network

    @property
    def device(self) -> torch.device:
        return self.data_preprocessor.device

    @property
    def in_bf16(self) -> bool:
        if self.precision != "auto":
            return self.precision == "bf16"
        if self.device.type == "cuda":
            return torch.cuda.is_bf16_supported(including_emulation=False)
        # The networks of smaller grids are too narrow for their products to outweigh the casts.
        large = self.shape.height * self.shape.width >= 128**2
        return large and self.device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()

    def compile_networks(self) -> None:
        """`torch.compile` each network in place, which leaves the names of its weights as they are."""
        for name, module in self.named_modules():
            if name.rpartition(".")[2] in ("network", "denoiser") or name == "denoiser.encoder":
                module.compile()

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.in_bf16)

    def describe(self) -> str:
        with section("model.attention"):
            backend = resolve_backend(self.attention, self.device)
        trained = sum(weight.numel() for weight in self.parameters() if weight.requires_grad)
        return (
            f"{type(self).__name__} with {trained:,} trainable parameters, on {self.device} "
            f"in {'bf16' if self.in_bf16 else 'fp32'}; cuboid attention: {backend}"
        )

    def forward(
        self,
        observed: Tensor,
        target: Tensor,
        ids: Sequence[str],
        mode: str = "predict",
        sampling: Sampling | None = None,
    ) -> dict[str, Tensor] | list[dict[str, Tensor]]:
        """A batch of codes -> the loss, or for each sample the fields that metrics score."""
        self.shape.check(observed, target)
        observed = to_unit(observed)
        if mode == "loss":
            return {"loss": self.loss(observed, to_unit(target), target != MISSING)}
        fields = self.predict(observed, ids, sampling or self.sampling)
        fields["persistence"] = observed[:, None, -1:].expand(-1, -1, *target.shape[1:])
        fields["truth"] = target
        return [{name: field[row] for name, field in fields.items()} for row in range(len(observed))]

    def val_step(self, data: dict[str, Any]) -> list[dict[str, Tensor]]:
        return self(**self.data_preprocessor(data), sampling=self.validation)

    @torch.no_grad()
    def forecast(
        self, frames: ArrayLike, members: int | None = None, seed: int = 0, leads: int | None = None
    ) -> Any:
        """Observed codes (T, H, W) on 0..255, with 255 for missing -> forecast codes (members, leads, H, W).

        The grid may have any size. `members` and `leads` default to the config's; a deterministic method's
        members are equal. An xarray of physical values gives an xarray.
        """
        if is_xarray(frames):
            plain = partial(self.forecast, members=members, seed=seed, leads=leads)
            return forecast_xarray(frames, self.scale, self.shape.observed, plain)
        sampling = replace(
            self.sampling, members=self.sampling.members if members is None else members, seed=seed
        )
        observed = to_unit(_as_codes(frames).to(self.device))[:, None]
        if not self.training:  # on a small grid, switching every layer would take a tenth of the time
            return roll_out(self.predict, self.shape, observed, sampling, leads)
        try:
            return roll_out(self.eval().predict, self.shape, observed, sampling, leads)
        finally:
            self.train()


class Untrained(Method):
    """A method without weights."""

    def __init__(
        self, shape: Settings, scale: Settings, attention: str = "auto", precision: str = "auto"
    ) -> None:
        super().__init__(shape, scale, attention, precision)

    def loss(self, observed: Tensor, target: Tensor, valid: Tensor) -> Tensor:
        raise ConfigError(f"{type(self).__name__} has no weights to train.")


def _as_codes(frames: ArrayLike) -> Tensor:
    if isinstance(frames, Tensor):
        frames = frames.detach().float().cpu()
    try:
        codes = np.ma.asarray(frames, dtype=np.float32).filled(MISSING)
    except (TypeError, ValueError) as error:
        raise DataError("Frames must be one array of numbers, with every frame of the same size.") from error
    if codes.ndim != 3 or not codes.size:
        raise DataError(f"Frames must have the axes (time, height, width), but their shape is {codes.shape}.")
    if not ((codes >= 0) & (codes <= MISSING)).all():
        raise DataError("Frames must be codes from 0 to 255, with 255 and not NaN for a missing pixel.")
    return torch.from_numpy(codes.copy())


def masked_mse(estimate: Tensor, wanted: Tensor, valid: Tensor) -> Tensor:
    """The mean over samples of each one's error on its valid pixels, so a batch can be split at will."""
    errors = torch.where(valid, estimate.float() - wanted, 0).square()
    return (errors.flatten(1).sum(1) / valid.flatten(1).sum(1).clamp(min=1)).mean()
