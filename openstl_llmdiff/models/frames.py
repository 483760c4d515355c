"""Layers that treat each frame of (B, T, H, W, C) on its own: convolutions and changes of resolution."""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

LEAK = 0.1


def as_images(tokens: Tensor) -> Tensor:
    """(B, T, H, W, C) -> (B T, C, H, W), a channels-last view."""
    return tokens.flatten(0, 1).permute(0, 3, 1, 2)


def as_tokens(images: Tensor, batch: int) -> Tensor:
    """(B T, C, H, W) -> (B, T, H, W, C)."""
    return images.permute(0, 2, 3, 1).unflatten(0, (batch, -1))


def group_norm(width: int) -> nn.GroupNorm:
    return nn.GroupNorm(width // 4, width)


class ConvStack(nn.Sequential):
    """`depth` times a 3 x 3 convolution, GroupNorm and LeakyReLU."""

    def __init__(self, inputs: int, width: int, depth: int) -> None:
        super().__init__()
        for channels in [inputs] + [width] * (depth - 1):
            self.append(nn.Conv2d(channels, width, 3, padding=1))
            self.append(group_norm(width))
            self.append(nn.LeakyReLU(LEAK, inplace=True))

    def forward(self, tokens: Tensor) -> Tensor:
        return as_tokens(super().forward(as_images(tokens)), len(tokens))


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

    def forward(self, tokens: Tensor) -> Tensor:
        kernel = (self.taps @ self.conv.weight @ self.taps.T).transpose(0, 1)
        images = F.conv_transpose2d(as_images(tokens), kernel, self.conv.bias, self.scale, padding=1)
        return as_tokens(images, len(tokens))
