"""What networks share that take a sequence as one image, with its frames as channels."""

import math

import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from openstl_llmdiff.core.shape import Shape


class Stacking:
    """Between sequences and images, which are padded with dry pixels until `stride` divides them."""

    def __init__(self, shape: Shape, stride: int) -> None:
        self.shape = shape
        self.inputs = shape.observed * shape.channels
        self.outputs = shape.predicted * shape.channels
        self.height = math.ceil(shape.height / stride) * stride
        self.width = math.ceil(shape.width / stride) * stride

    def enter(self, frames: Tensor) -> Tensor:
        """(B, T, C, H, W) -> padded (B, T C, H, W)."""
        padding = (0, self.width - self.shape.width, 0, self.height - self.shape.height)
        return F.pad(frames.flatten(1, 2), padding)

    def leave(self, image: Tensor) -> Tensor:
        """Padded (B, T C, H, W) -> (B, T, C, H, W)."""
        cropped = image[..., : self.shape.height, : self.shape.width]
        return rearrange(cropped, "b (t c) h w -> b t c h w", c=self.shape.channels)


def activation(width: int) -> list[nn.Module]:
    """BatchNorm and ReLU for `width` channels."""
    return [nn.BatchNorm2d(width), nn.ReLU(inplace=True)]


def conv_pair(inputs: int, width: int) -> nn.Sequential:
    """Twice a 3 x 3 convolution, BatchNorm and ReLU."""
    first = nn.Conv2d(inputs, width, 3, padding=1)
    second = nn.Conv2d(width, width, 3, padding=1)
    return nn.Sequential(first, *activation(width), second, *activation(width))
