"""What every method gives to training and to forecasting. Import these names from `methods.base`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from llmdiff_kernels import BACKENDS, resolve_backend
from openstl_llmdiff.core.checks import require_choice
from openstl_llmdiff.core.needs import InputNeeds
from openstl_llmdiff.core.settings import section
from openstl_llmdiff.models.norm import HasKernel, set_backend

if TYPE_CHECKING:
    from mmengine.optim import OptimWrapper

PRECISIONS = ("auto", "bf16", "fp32")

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
            For the mode "loss", a dict with the scalar `loss`. For "predict", each sample's fields for the
            metrics.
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
        """One of `PRECISIONS`, which also holds for any method within this one."""
        return self._precision

    @precision.setter
    def precision(self, precision: str) -> None:
        require_choice("model.precision", precision, PRECISIONS)
        for method in self.modules():
            if isinstance(method, BaseMethod):
                method._precision = precision

    @property
    def in_bf16(self) -> bool:
        """Whether the networks run in bf16."""
        if self.precision != "auto":
            return self.precision == "bf16"
        if self.device.type == "cuda":
            return torch.cuda.is_bf16_supported(including_emulation=False)
        if self.device.type != "cpu" or not self.gains_from_cpu_bf16:
            return False
        return torch.cpu.get_capabilities().get("avx512_bf16", False)

    @property
    def gains_from_cpu_bf16(self) -> bool:
        """Whether the networks are faster in bf16 on a CPU that has instructions for it."""
        return False

    @property
    def _forbids_tf32(self) -> bool:
        return self.precision == "fp32" and self.device.type == "cuda"

    def autocast(self) -> torch.autocast:
        """The context in which to run the networks.

        On a GPU, "fp32" turns off cuDNN's TF32, which rounds a convolution's operands to 10 bits. That
        outlasts the context, as the backward pass runs outside it. `evaluating` turns it on again.
        """
        if self._forbids_tf32 and _convolutions_use_tf32():
            torch.backends.cudnn.allow_tf32 = False
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.in_bf16)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """The context in which to forecast: without dropout or gradients."""
        was_training = self.training
        restores_tf32 = self._forbids_tf32 and _convolutions_use_tf32()
        if was_training:  # on a small grid, switching every layer would take a tenth of the time
            self.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            if restores_tf32:
                torch.backends.cudnn.allow_tf32 = True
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
        trained = sum(weight.numel() for weight in self.parameters() if weight.requires_grad)
        summary = (
            f"{type(self).__name__} with {trained:,} trainable parameters, on {self.device} "
            f"in {'bf16' if self.in_bf16 else 'fp32'}"
        )
        # On a GPU, naming the backend compiles every kernel for the self-check.
        if not any(isinstance(layer, HasKernel) for layer in self.modules()):
            return summary
        with section("model.attention"):
            return f"{summary}; cuboid attention: {resolve_backend(self.attention, self.device)}"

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


def _convolutions_use_tf32() -> bool:
    # Reading `allow_tf32` raises an error in a program that has set this newer switch.
    cudnn: Any = torch.backends.cudnn
    return cudnn.conv.fp32_precision == "tf32"
