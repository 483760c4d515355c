"""The normalisation layers. Each also takes the steps around it, so that one kernel can do them all."""

from typing import NamedTuple

from torch import Tensor, nn

from llmdiff_kernels import add_layer_norm, group_norm_leaky_relu, resolve_backend
from llmdiff_kernels.dropout import drop

CHANNELS_PER_GROUP = 4


class HasKernel:
    """Marks a layer that calls `llmdiff_kernels`, with the `backend` that it asks for."""

    backend = "auto"


def set_backend(network: nn.Module, backend: str) -> None:
    """Make all layers of a network use one of `llmdiff_kernels.BACKENDS`."""
    for layer in network.modules():
        if isinstance(layer, HasKernel):
            layer.backend = backend


class Residual(NamedTuple):
    """The residual stream between two transformer layers: `tokens + dropout(change)`.

    The sum is left to the next layer's norm, which reads both terms anyway.

    Attributes:
        tokens: (B, T, H, W, C).
        change: The last layer's output, shaped like `tokens`, or None.
        dropout: The share of `change` to drop.
    """

    tokens: Tensor
    change: Tensor | None = None
    dropout: float = 0.0

    def total(self) -> Tensor:
        """The sum, for a reader that is no transformer layer."""
        return self.tokens if self.change is None else self.tokens + drop(self.change, self.dropout)


class ResidualNorm(nn.LayerNorm, HasKernel):
    """The LayerNorm at the start of a transformer layer."""

    def forward(self, stream: Residual) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        """The stream's total and its LayerNorm, each (B, T, H, W, C)."""
        tokens, change, dropout = stream
        return add_layer_norm(
            tokens, change, self.weight, self.bias, dropout=dropout, eps=self.eps, backend=self.backend
        )


class ConvNorm(nn.GroupNorm, HasKernel):
    """The GroupNorm and LeakyReLU that follow a convolution.

    Args:
        width: The convolution's output channels.
        leak: The LeakyReLU's slope below zero.
    """

    def __init__(self, width: int, leak: float) -> None:
        super().__init__(width // CHANNELS_PER_GROUP, width)
        self.leak = leak

    def split_bias(self, bias: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """The convolution's bias -> what the convolution adds, and what it leaves to this layer.

        One of the two is None. cuDNN would add a bias in a pass of its own, so the kernel takes it over.
        """
        fused = resolve_backend(self.backend, bias.device) == "triton"
        return (None, bias) if fused else (bias, None)

    def forward(
        self,
        input: Tensor,
        input_bias: Tensor | None = None,
        scale: Tensor | None = None,
        shift: Tensor | None = None,
    ) -> Tensor:
        """Images (N, C, H, W) -> the same shape. The arguments are those of `group_norm_leaky_relu`."""
        return group_norm_leaky_relu(
            input,
            self.num_groups,
            self.weight,
            self.bias,
            negative_slope=self.leak,
            input_bias=input_bias,
            scale=scale,
            shift=shift,
            eps=self.eps,
            backend=self.backend,
        )
