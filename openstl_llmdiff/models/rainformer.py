"""Rainformer (Bai et al., 2022): a U shape whose stages blend window attention with convolutions.

Images are (B, C, H, W), and tokens (B, H, W, C).
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from llmdiff_kernels import Cuboids, packed_cuboid_attention
from openstl_llmdiff.core.checks import require_count
from openstl_llmdiff.core.errors import ConfigError
from openstl_llmdiff.core.shape import Shape
from openstl_llmdiff.models.attention import RelativeBias
from openstl_llmdiff.models.blocks import FeedForward
from openstl_llmdiff.models.stacked import Stacking, conv_pair

SCALES = (4, 2, 2, 2)


class ChannelGate(nn.Module):
    """Scales each channel of an image by what all channels' means and maxima say."""

    def __init__(self, width: int, shared: bool) -> None:
        super().__init__()
        # The published model has two forms of this gate, which differ in when they narrow the MLP.
        hidden = width // 16 if width // 16 >= (1 if shared else 10) else width
        self.mlps = nn.ModuleList(
            nn.Sequential(nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, width))
            for _ in range(1 if shared else 2)
        )

    def forward(self, image: Tensor) -> Tensor:
        logits = self.mlps[0](image.mean((2, 3))) + self.mlps[-1](image.amax((2, 3)))
        return image * logits.sigmoid()[..., None, None]


class PixelGate(nn.Module):
    """Scales each pixel of an image by the mean and maximum over channels around it."""

    def __init__(self) -> None:
        super().__init__()
        self.logits = nn.Sequential(nn.Conv2d(2, 1, 3, padding=1, bias=False), nn.BatchNorm2d(1))

    def forward(self, image: Tensor) -> Tensor:
        return image * self.logits(torch.stack([image.mean(1), image.amax(1)], dim=1)).sigmoid()


class WindowBlock(nn.Module):
    """A Swin block on tokens, with a channel gate on its attention and one bias table for all heads."""

    def __init__(
        self, width: int, hidden: int, heads: int, head_width: int, windows: Cuboids, side: int
    ) -> None:
        super().__init__()
        self.heads = heads
        self.windows = windows
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * heads * head_width, bias=False)
        self.bias = RelativeBias((1, side, side), heads=1)
        self.out = nn.Linear(heads * head_width, width)
        self.gate = ChannelGate(width, shared=False)
        self.feed_forward = FeedForward(width, hidden, dropout=0.0)

    def forward(self, tokens: Tensor) -> Tensor:
        qkv = self.qkv(self.norm(tokens))[:, None].unflatten(-1, (3, self.heads, -1))
        extent = self.windows.extent((1, tokens.shape[1], tokens.shape[2]))
        bias = self.bias(extent, extent).expand(self.heads, -1, -1)
        # The kernel is made for cuboids of a few dozen tokens, and a window on SEVIR has 144.
        attended = packed_cuboid_attention([qkv], self.windows, bias=bias, backend="torch")
        change = self.out(attended[:, 0].flatten(-2))
        return self.feed_forward(tokens + self.gate(change.movedim(-1, 1)).movedim(1, -1))


class Stage(nn.Module):
    """Window attention and gated convolutions side by side, blended by a gate for each."""

    def __init__(
        self, size: tuple[int, int, int], hidden: int, heads: int, head_width: int, window: int
    ) -> None:
        super().__init__()
        width = size[0]
        cuts = [Cuboids((1, window, window), shift=(0, shift, shift)) for shift in (0, window // 2)]
        self.windows = nn.Sequential(
            *(WindowBlock(width, hidden, heads, head_width, c, window) for c in cuts)
        )
        self.local = nn.Sequential(conv_pair(width, width), ChannelGate(width, shared=True), PixelGate())
        self.blend = nn.Sequential(
            nn.Conv2d(2 * width, 2 * width, 3, padding=1), nn.LayerNorm([2 * width, *size[1:]])
        )

    def forward(self, image: Tensor) -> Tensor:
        wide, local = self.windows(image.movedim(1, -1)).movedim(-1, 1), self.local(image)
        of_wide, of_local = self.blend(torch.cat([wide, local], dim=1)).sigmoid().chunk(2, dim=1)
        return of_wide * wide + of_local * local


class Rainformer(nn.Module):
    """(B, observed, C, H, W) -> (B, predicted, C, H, W). The defaults are the published model's.

    `width` and `heads` are those of the finest of four levels, and double from each to the next.
    """

    def __init__(self, shape: Shape, width: int = 96, heads: int = 3, window: int = 9) -> None:
        super().__init__()
        for name, value in ("width", width), ("heads", heads), ("window", window):
            require_count(f"network.{name}", value)
        if width % 8 or width % heads:
            raise ConfigError(f"network.width must be a multiple of 8 and of {heads} heads, not {width}.")
        self.stacking = frame = Stacking(shape, stride=32)

        def stage(channels: int, stride: int, hidden: int, level: int) -> Stage:
            size = (channels, frame.height // stride, frame.width // stride)
            return Stage(size, hidden, heads * 2**level, width // heads, window)

        widths = [width * 2**level for level in range(len(SCALES))]
        self.merges, self.down, self.expands, self.up = (nn.ModuleList() for _ in range(4))
        for level, (scale, ours) in enumerate(zip(SCALES, widths, strict=True)):
            stride = 4 * 2**level
            self.merges.append(nn.Conv2d((ours // 2 if level else frame.inputs) * scale**2, ours, 1))
            self.down.append(stage(ours, stride, 4 * ours, level))
            # On the way up a level has twice its width, half of it from the skip. The coarsest has no skip.
            arriving = ours if ours == widths[-1] else 2 * ours
            leaving = ours // 2 if level else frame.outputs
            self.expands.append(nn.Conv2d(arriving // scale**2, leaving, 1))
            self.up.append(stage(ours if level else leaving, stride // scale, 4 * leaving, level))

    def forward(self, observed: Tensor) -> Tensor:
        image = self.stacking.enter(observed)
        skips = []
        for scale, merge, stage in zip(SCALES, self.merges, self.down, strict=True):
            image = stage(merge(F.pixel_unshuffle(image, scale)))
            skips.append(image)
        for level in reversed(range(len(SCALES))):
            image = self.expands[level](F.pixel_shuffle(image, SCALES[level]))
            image = self.up[level](torch.cat([image, skips[level - 1]], dim=1) if level else image)
        return self.stacking.leave(image)
