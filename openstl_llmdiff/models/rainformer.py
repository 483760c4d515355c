"""Rainformer (Bai et al., 2022): a U shape whose stages blend window attention with convolutions.

Images are (B, C, H, W), and tokens (B, H, W, C).
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from llmdiff_kernels import Cuboids, packed_cuboid_attention
from openstl_llmdiff.core.checks import require_count
from openstl_llmdiff.core.errors import ConfigError
from openstl_llmdiff.core.shape import Shape
from openstl_llmdiff.models.attention import RelativeBias
from openstl_llmdiff.models.blocks import FeedForward
from openstl_llmdiff.models.norm import Residual
from openstl_llmdiff.models.stacked import Stacking, conv_pair

SCALES = (4, 2, 2, 2)  # by how much each level shrinks the one before
FEED_FORWARD_RATIO = 4
GATE_REDUCTION = 16
# The published model has two forms of the channel gate. Each narrows its MLP only if this much is left.
MIN_SHARED_GATE_WIDTH = 1
MIN_SEPARATE_GATE_WIDTH = 10


class ChannelGate(nn.Module):
    """Scales each channel by what all channels' means and maxima say, in one `shared` MLP or two."""

    def __init__(self, width: int, shared: bool) -> None:
        super().__init__()
        narrowed = width // GATE_REDUCTION
        narrowest = MIN_SHARED_GATE_WIDTH if shared else MIN_SEPARATE_GATE_WIDTH
        hidden = narrowed if narrowed >= narrowest else width
        self.mlps = nn.ModuleList(
            nn.Sequential(nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, width))
            for _ in range(1 if shared else 2)
        )

    def forward(self, image: Tensor) -> Tensor:
        """(B, C, H, W) -> the same shape."""
        logits = self.mlps[0](image.mean((2, 3))) + self.mlps[-1](image.amax((2, 3)))
        return image * logits.sigmoid()[..., None, None]


class PixelGate(nn.Module):
    """Scales each pixel of an image by the mean and maximum over channels around it."""

    def __init__(self) -> None:
        super().__init__()
        self.logits = nn.Sequential(nn.Conv2d(2, 1, 3, padding=1, bias=False), nn.BatchNorm2d(1))

    def forward(self, image: Tensor) -> Tensor:
        """(B, C, H, W) -> the same shape."""
        summary = torch.stack([image.mean(1), image.amax(1)], dim=1)
        return image * self.logits(summary).sigmoid()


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
        """(B, H, W, C) -> the same shape."""
        qkv = self.qkv(self.norm(tokens))[:, None].unflatten(-1, (3, self.heads, -1))
        extent = self.windows.extent((1, tokens.shape[1], tokens.shape[2]))
        bias = self.bias(extent, extent).expand(self.heads, -1, -1)
        # The kernel is made for cuboids of a few dozen tokens, and a window on SEVIR has 144.
        attended = packed_cuboid_attention([qkv], self.windows, bias=bias, backend="torch")
        change = self.out(attended[:, 0].flatten(-2))
        gated = self.gate(change.movedim(-1, 1)).movedim(1, -1)
        return self.feed_forward(Residual(tokens, gated)).total()


class Stage(nn.Module):
    """Window attention beside gated convolutions on images of `size` (C, H, W), blended by two gates."""

    def __init__(
        self, size: tuple[int, int, int], hidden: int, heads: int, head_width: int, window: int
    ) -> None:
        super().__init__()
        width = size[0]
        shifts = [(0, 0, 0), (0, window // 2, window // 2)]
        windows = [Cuboids((1, window, window), shift) for shift in shifts]
        self.windows = nn.Sequential(
            *(WindowBlock(width, hidden, heads, head_width, cuboids, window) for cuboids in windows)
        )
        self.local = nn.Sequential(conv_pair(width, width), ChannelGate(width, shared=True), PixelGate())
        self.blend = nn.Sequential(
            nn.Conv2d(2 * width, 2 * width, 3, padding=1), nn.LayerNorm([2 * width, *size[1:]])
        )

    def forward(self, image: Tensor) -> Tensor:
        """(B, C, H, W) -> the same shape."""
        attended = self.windows(image.movedim(1, -1)).movedim(-1, 1)
        convolved = self.local(image)
        gates = self.blend(torch.cat([attended, convolved], dim=1)).sigmoid()
        attended_gate, convolved_gate = gates.chunk(2, dim=1)
        return attended_gate * attended + convolved_gate * convolved


class Rainformer(nn.Module):
    """Four levels down and four up. The defaults are the published model's.

    It follows Zjut-MultimediaPlus/Rainformer at c4e04e9. With 9 frames of 288 x 288 in and out, each stage
    has the published parameter count, 131,810,873 in all. That leaves out the published code's attention
    masks and the 55,746,141 weights that it never uses.

    Here the output can have another length than the input, and a window that spans its level is not shifted.
    It is trained on the MSE, as the published loss weights the MAE by rain rates, which VIL does not give.

    Args:
        shape: The frames in and out.
        width: The channels of the finest level. They double from each level to the next.
        heads: The attention heads of the finest level, which double likewise.
        window: The side of an attention window, in tokens.
    """

    def __init__(self, shape: Shape, width: int = 96, heads: int = 3, window: int = 9) -> None:
        super().__init__()
        for name, value in ("width", width), ("heads", heads), ("window", window):
            require_count(f"network.{name}", value)
        if width % 8 or width % heads:
            raise ConfigError(f"network.width must be a multiple of 8 and of {heads} heads, not {width}.")
        self.stacking = frame = Stacking(shape, stride=math.prod(SCALES))

        def stage(channels: int, stride: int, hidden_base: int, level: int) -> Stage:
            size = (channels, frame.height // stride, frame.width // stride)
            return Stage(size, FEED_FORWARD_RATIO * hidden_base, heads * 2**level, width // heads, window)

        widths = [width * 2**level for level in range(len(SCALES))]
        self.merges, self.down, self.expands, self.up = (nn.ModuleList() for _ in range(4))
        for level, (scale, level_width) in enumerate(zip(SCALES, widths, strict=True)):
            stride = math.prod(SCALES[: level + 1])
            entering = widths[level - 1] if level else frame.inputs
            self.merges.append(nn.Conv2d(entering * scale**2, level_width, 1))
            self.down.append(stage(level_width, stride, level_width, level))
            # On the way up a level has twice its width, half of it from the skip. The coarsest has no skip.
            arriving = level_width if level_width == widths[-1] else 2 * level_width
            leaving = widths[level - 1] if level else frame.outputs
            self.expands.append(nn.Conv2d(arriving // scale**2, leaving, 1))
            self.up.append(stage(level_width if level else leaving, stride // scale, leaving, level))

    def forward(self, observed: Tensor) -> Tensor:
        """(B, observed, C, H, W) -> (B, predicted, C, H, W)."""
        image = self.stacking.enter(observed)
        skips = []
        for scale, merge, stage in zip(SCALES, self.merges, self.down, strict=True):
            image = stage(merge(F.pixel_unshuffle(image, scale)))
            skips.append(image)
        for level in reversed(range(len(SCALES))):
            image = self.expands[level](F.pixel_shuffle(image, SCALES[level]))
            image = self.up[level](torch.cat([image, skips[level - 1]], dim=1) if level else image)
        return self.stacking.leave(image)
