"""Layers that treat each frame of (B, T, H, W, C) on its own: convolutions and changes of resolution."""

from collections.abc import Callable
from typing import cast

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from openstl_llmdiff.models.norm import GroupNorm

CPU_PIXELS = 2**17  # With more at once, a CPU's layers spend their time on fresh memory and cache misses.

Layer = Callable[[Tensor], Tensor]


def frame_by_frame(layers: Layer, tokens: Tensor, pixels: int) -> Tensor:
    """`layers(tokens)`, on a CPU a few frames at a time. A frame has `pixels` where it is largest."""
    count = max(1, CPU_PIXELS // pixels)
    if not tokens.is_cpu or count >= tokens.shape[0] * tokens.shape[1]:
        return layers(tokens)
    parts = [layers(frames[None])[0] for frames in tokens.flatten(0, 1).split(count)]
    return torch.cat(parts).unflatten(0, tokens.shape[:2])


def as_images(tokens: Tensor) -> Tensor:
    """(B, T, H, W, C) -> (B T, C, H, W), a channels-last view."""
    return tokens.flatten(0, 1).permute(0, 3, 1, 2)


def as_tokens(images: Tensor, batch: int) -> Tensor:
    """(B T, C, H, W) -> (B, T, H, W, C)."""
    return images.permute(0, 2, 3, 1).unflatten(0, (batch, -1))


class ConvStack(nn.Sequential):
    """`depth` times a 3 x 3 convolution, GroupNorm and LeakyReLU."""

    def __init__(self, inputs: int, width: int, depth: int, leak: float) -> None:
        super().__init__()
        for channels in [inputs] + [width] * (depth - 1):
            self.append(nn.Conv2d(channels, width, 3, padding=1))
            self.append(GroupNorm(width))
            self.append(nn.LeakyReLU(leak, inplace=True))

    def forward(self, tokens: Tensor) -> Tensor:
        return as_tokens(super().forward(as_images(tokens)), len(tokens))

    def after(self, upsample: "Upsample") -> Layer:
        """`self(upsample(tokens))`, with the first convolution folded into the upsampling."""
        first, *others = self
        enlarge = upsample.then(first)

        def layers(tokens: Tensor) -> Tensor:
            images = enlarge(as_images(tokens))
            for layer in others:
                images = layer(images)
            return as_tokens(images, len(tokens))

        return layers


def fold_patches(tokens: Tensor, scale: int) -> Tensor:
    return rearrange(tokens, "b t (h y) (w x) c -> b t h w (y x c)", y=scale, x=scale)


def unfold_patches(tokens: Tensor, scale: int) -> Tensor:
    return rearrange(tokens, "b t h w (y x c) -> b t (h y) (w x) c", y=scale, x=scale)


class PatchMerge(nn.Module):
    """Turns each `scale` x `scale` patch into one token."""

    def __init__(self, inputs: int, width: int, scale: int) -> None:
        super().__init__()
        self.scale = scale
        self.norm = nn.LayerNorm(inputs * scale**2)
        self.reduction = nn.Linear(inputs * scale**2, width, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return self._merge(tokens)
        # Folding and normalising again in the backward pass costs little, and spares two copies of the input.
        return checkpoint(self._merge, tokens, use_reentrant=False, preserve_rng_state=False)

    def _merge(self, tokens: Tensor) -> Tensor:
        return self.reduction(self.norm(fold_patches(tokens, self.scale)))


class Upsample(nn.Module):
    """Nearest-neighbour upsampling followed by a 3 x 3 convolution."""

    taps: Tensor

    def __init__(self, inputs: int, width: int, scale: int) -> None:
        super().__init__()
        self.scale = scale
        self.conv = nn.Conv2d(inputs, width, 3, padding=1)
        # The pair is exactly one transposed convolution, whose kernel sums the taps that fall on copies
        # of the same pixel. That takes 4/9 of the arithmetic at scale 2, and no enlarged input.
        copy = torch.arange(scale + 2)[:, None] + torch.arange(3) - 2
        self.register_buffer("taps", ((copy >= 0) & (copy < scale)).float(), persistent=False)

    def _kernel(self) -> Tensor:
        return (self.taps @ self.conv.weight @ self.taps.T).transpose(0, 1)

    def forward(self, tokens: Tensor) -> Tensor:
        images = F.conv_transpose2d(as_images(tokens), self._kernel(), self.conv.bias, self.scale, padding=1)
        return as_tokens(images, len(tokens))

    def then(self, conv: nn.Module) -> Layer:
        """This layer and the 3 x 3 convolution after it as one transposed convolution of images.

        The wide, enlarged images between the two are never made. The weights and gradients stay as they are.
        """
        kernel, scale = self._kernel(), self.scale
        weight, bias, inner_bias = (cast(Tensor, x) for x in (conv.weight, conv.bias, self.conv.bias))
        folded = F.conv2d(kernel, weight, padding=2).contiguous(memory_format=torch.channels_last)
        bias = bias + weight.sum((2, 3)) @ inner_bias

        def layer(images: Tensor) -> Tensor:
            result = F.conv_transpose2d(images, folded, bias, scale, padding=2)
            # `conv` pads with zeros, where the folded kernel reads one more ring of pixels. Take that out.
            for edge in slice(None, 1), slice(-1, None):
                ring = F.conv_transpose2d(images[:, :, edge], kernel[:, :, edge], inner_bias, (1, scale))
                result[:, :, edge] -= F.conv2d(ring, weight[:, :, edge])
                ring = F.conv_transpose2d(
                    images[..., edge], kernel[..., edge], inner_bias, (scale, 1), (1, 0)
                )
                result[..., edge] -= F.conv2d(ring, weight[..., edge], padding=(1, 0))
            return result

        return layer
