"""The U-Net baseline of the SEVIR paper (Veillette et al., 2020)."""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from openstl_llmdiff.core.checks import require_count
from openstl_llmdiff.core.errors import ConfigError
from openstl_llmdiff.core.shape import Shape
from openstl_llmdiff.models.frames import start_near_dry
from openstl_llmdiff.models.stacked import Stacking, activation, conv_pair


class UNet(nn.Module):
    """A U-Net that takes the frames as channels.

    It has the layers of `nowcast_unet.py` in MIT-AI-Accelerator/neurips-2020-sevir.

    Args:
        shape: The frames in and out.
        widths: The channels at each resolution, finest first.
    """

    def __init__(self, shape: Shape, widths: Sequence[int] = (32, 64, 128, 256, 1024)) -> None:
        super().__init__()
        if not widths:
            raise ConfigError("network.widths needs one value for each resolution.")
        for width in widths:
            require_count("Each of network.widths", width)
        self.stacking = Stacking(shape, stride=2 ** (len(widths) - 1))
        self.down = nn.ModuleList(conv_pair(*pair) for pair in pairwise([self.stacking.inputs, *widths]))
        self.enlarge = nn.ModuleList(
            nn.ConvTranspose2d(coarse, fine, 2, stride=2) for fine, coarse in pairwise(widths)
        )
        self.up = nn.ModuleList(
            nn.Sequential(*activation(2 * width), *conv_pair(2 * width, width)) for width in widths[:-1]
        )
        self.out = nn.Conv2d(widths[0], self.stacking.outputs, 1)
        start_near_dry(self.out)

    def forward(self, observed: Tensor) -> Tensor:
        """(B, observed, C, H, W) -> (B, predicted, C, H, W)."""
        image = self.stacking.enter(observed).contiguous(memory_format=torch.channels_last)
        skips = []
        for level, convs in enumerate(self.down):
            image = convs(F.max_pool2d(image, 2) if level else image)
            skips.append(image)
        for level in reversed(range(len(self.up))):
            enlarged = self.enlarge[level](image)
            image = self.up[level](torch.cat([skips[level], enlarged], dim=1))
        return self.stacking.leave(self.out(image))
