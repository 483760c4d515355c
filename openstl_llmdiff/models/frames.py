"""Layers that treat each frame of (B, T, H, W, C) on its own: convolutions and changes of resolution."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from llmdiff_kernels import patch_layer_norm
from llmdiff_kernels.arguments import autocast
from openstl_llmdiff.models.norm import ConvNorm, HasKernel

CPU_PIXELS = 2**17  # With more at once, a CPU's layers spend their time on fresh memory and cache misses.
RADAR_STD = 0.1  # on the 0..1 scale

Layer = Callable[[Tensor], Tensor]
Convolution = Callable[[Tensor, Tensor | None], Tensor]
"""Images (N, C, H, W), and the bias to add or None -> images."""


def frame_by_frame(layers: Layer, tokens: Tensor, pixels: int) -> Tensor:
    """`layers(tokens)`, on a CPU a few frames at a time. A frame has `pixels` where it is largest."""
    batch, frames = tokens.shape[:2]
    frames_at_once = max(1, CPU_PIXELS // pixels)
    if not tokens.is_cpu or frames_at_once >= batch * frames:
        return layers(tokens)
    chunks = tokens.flatten(0, 1).split(frames_at_once)
    results = [layers(chunk[None])[0] for chunk in chunks]
    return torch.cat(results).unflatten(0, (batch, frames))


def as_images(tokens: Tensor) -> Tensor:
    """(B, T, H, W, C) -> (B T, C, H, W), a channels-last view."""
    return tokens.flatten(0, 1).permute(0, 3, 1, 2)


def as_tokens(images: Tensor, batch: int) -> Tensor:
    """(B T, C, H, W) -> (B, T, H, W, C)."""
    return images.permute(0, 2, 3, 1).unflatten(0, (batch, -1))


def start_near_dry(layer: nn.Linear | nn.Conv2d) -> None:
    """Initialise a network's last layer, whose inputs vary by about 1, to the size of radar's variations."""
    nn.init.normal_(layer.weight, std=RADAR_STD / layer.weight.shape[1] ** 0.5)
    nn.init.zeros_(layer.get_parameter("bias"))


class Conv3x3(nn.Conv2d):
    """A 3 x 3 convolution that keeps an image's size."""

    bias: Tensor

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__(inputs, width, 3, padding=1)

    def convolve(self, images: Tensor, bias: Tensor | None) -> Tensor:
        """`forward` with another bias, or none."""
        return F.conv2d(images, self.weight, bias, padding=1)


class _Step(NamedTuple):
    convolve: Convolution
    bias: Tensor
    norm: ConvNorm


class ConvStack(nn.Module):
    """`depth` times a 3 x 3 convolution, GroupNorm and LeakyReLU, from `inputs` channels to `width`."""

    def __init__(self, inputs: int, width: int, depth: int, leak: float) -> None:
        super().__init__()
        for index in range(depth):
            # The weights are numbered as in the reference, where each third layer is the activation.
            self.add_module(str(3 * index), Conv3x3(width if index else inputs, width))
            self.add_module(str(3 * index + 1), ConvNorm(width, leak))

    def forward(self, tokens: Tensor) -> Tensor:
        """(B, T, H, W, inputs) -> (B, T, H, W, width)."""
        return self._run(self._steps(), tokens)

    def after(self, upsample: "Upsample") -> Layer:
        """`self(upsample(tokens))` as one layer, with the first convolution folded into the upsampling."""
        first, *others = self._steps()
        convolve, bias = upsample.fold(self._layers()[0])
        return partial(self._run, [_Step(convolve, bias, first.norm), *others])

    def _layers(self) -> list[Any]:
        return list(self.children())

    def _steps(self) -> list[_Step]:
        layers = self._layers()
        pairs = zip(layers[::2], layers[1::2], strict=True)
        return [_Step(conv.convolve, conv.bias, norm) for conv, norm in pairs]

    @staticmethod
    def _run(steps: list[_Step], tokens: Tensor) -> Tensor:
        images = as_images(tokens)
        for convolve, bias, norm in steps:
            conv_bias, norm_bias = norm.split_bias(bias)
            images = convolve(images, conv_bias)
            images = norm(images, norm_bias)
        return as_tokens(images, len(tokens))


class PatchMerge(nn.Module, HasKernel):
    """Turns each `scale` x `scale` patch of `inputs` channels into one token of `width`."""

    def __init__(self, inputs: int, width: int, scale: int) -> None:
        super().__init__()
        self.scale = scale
        self.norm = nn.LayerNorm(inputs * scale**2)
        self.reduction = nn.Linear(inputs * scale**2, width, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        """(B, T, H, W, inputs) -> (B, T, H / scale, W / scale, width)."""
        if not (tokens.is_cpu and torch.is_grad_enabled()):
            return self._merge(tokens)
        # Folding and normalising again in the backward pass costs little, and spares two copies of the input.
        return checkpoint(self._merge, tokens, use_reentrant=False, preserve_rng_state=False)

    def _merge(self, tokens: Tensor) -> Tensor:
        norm = self.norm
        patches = patch_layer_norm(
            tokens, self.scale, norm.weight, norm.bias, eps=norm.eps, backend=self.backend
        )
        return self.reduction(patches)


class Upsample(nn.Module):
    """Nearest-neighbour upsampling by `scale`, then a 3 x 3 convolution from `inputs` channels to `width`.

    The pair is exactly one transposed convolution, whose kernel sums the taps that fall on copies of the
    same pixel. That takes 4/9 of the arithmetic at scale 2, and no enlarged input.
    """

    taps: Tensor
    """(scale + 2, 3): 1 where a tap of the convolution belongs to a tap of the transposed one."""

    def __init__(self, inputs: int, width: int, scale: int) -> None:
        super().__init__()
        self.scale = scale
        self.conv = Conv3x3(inputs, width)
        copy = torch.arange(scale + 2)[:, None] + torch.arange(3) - 2
        self.register_buffer("taps", ((copy >= 0) & (copy < scale)).float(), persistent=False)

    def _kernel(self) -> Tensor:
        return (self.taps @ self.conv.weight @ self.taps.T).transpose(0, 1)

    def forward(self, tokens: Tensor) -> Tensor:
        """(B, T, H, W, inputs) -> (B, T, scale H, scale W, width)."""
        images = F.conv_transpose2d(as_images(tokens), self._kernel(), self.conv.bias, self.scale, padding=1)
        return as_tokens(images, len(tokens))

    def fold(self, following: Conv3x3) -> tuple[Convolution, Tensor]:
        """This layer and the convolution after it as one transposed convolution, and the bias of that.

        The wide, enlarged images between the two are never made. The weights and gradients stay as they are.
        """
        scale = self.scale
        kernel = self._kernel()
        # Each is read several times, and autocast would cast it each time.
        weight = autocast(following.weight)
        inner_bias = autocast(self.conv.bias)
        folded_kernel = F.conv2d(kernel, weight, padding=2).contiguous(memory_format=torch.channels_last)
        folded_bias = following.bias + following.weight.sum((2, 3)) @ inner_bias

        def convolve(images: Tensor, bias: Tensor | None) -> Tensor:
            # `following` pads with zeros, where the folded kernel reads one more ring of pixels.
            # So that ring is computed, and its share in the result's edges is taken out.
            outer_rows = images[:, :, :: max(1, images.shape[2] - 1)]
            outer_columns = images[..., :: max(1, images.shape[3] - 1)]
            excess = []
            for end in _ENDS:
                row = F.conv_transpose2d(outer_rows[:, :, end], kernel[:, :, end], inner_bias, (1, scale))
                excess.append(F.conv2d(row, weight[:, :, end]))
            for end in _ENDS:
                column = F.conv_transpose2d(
                    outer_columns[..., end], kernel[..., end], inner_bias, (scale, 1), padding=(1, 0)
                )
                excess.append(F.conv2d(column, weight[..., end], padding=(1, 0)))
            result = F.conv_transpose2d(images, folded_kernel, bias, scale, padding=2)
            if not result.requires_grad:  # torch.compile cannot trace `mark_dirty` without a gradient
                return _subtract_at_edges(result, excess)
            return _SubtractAtEdges.apply(result, *excess)

        return convolve, folded_bias


_ENDS = (slice(None, 1), slice(-1, None))


def _edges(images: Tensor) -> list[Tensor]:
    """Views of the top, bottom, left and right edges of (N, C, H, W)."""
    return [images[:, :, end] for end in _ENDS] + [images[..., end] for end in _ENDS]


def _subtract_at_edges(images: Tensor, excess: Sequence[Tensor]) -> Tensor:
    for edge, amount in zip(_edges(images), excess, strict=True):
        edge.sub_(amount)
    return images


class _SubtractAtEdges(torch.autograd.Function):
    """`_subtract_at_edges`, where autograd would copy the whole gradient for each edge."""

    @staticmethod
    def forward(ctx: Any, images: Tensor, *excess: Tensor) -> Tensor:
        _subtract_at_edges(images, excess)
        ctx.mark_dirty(images)
        return images

    @staticmethod
    def backward(ctx: Any, d_images: Tensor) -> tuple[Tensor, ...]:
        return d_images, *[-edge for edge in _edges(d_images)]
