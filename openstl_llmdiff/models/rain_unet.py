"""The network of the `rain` model: a small U-Net whose channels are modulated by the lead time."""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from openstl_llmdiff.core.checks import require_count
from openstl_llmdiff.core.errors import ConfigError


class Modulation(nn.Linear):
    """Scales and shifts each channel by an embedding of scalar inputs (FiLM). It starts as the identity."""

    def __init__(self, embedding: int, width: int) -> None:
        super().__init__(embedding, 2 * width)
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)

    def modulate(self, image: Tensor, embedded: Tensor) -> Tensor:
        """An image (N, C, H, W) under its embedding (N, E)."""
        scale, shift = self(embedded)[..., None, None].chunk(2, dim=1)
        return torch.addcmul(shift, image, 1 + scale)


class PixelNorm(nn.Module):
    """Limits the size of each pixel's channels. A norm over the image would tie a forecast to its grid.

    Args:
        floor: Added to the mean square, so that dry weather is not blown up to the size of rain.
    """

    def __init__(self, floor: float) -> None:
        super().__init__()
        self.floor = floor

    def forward(self, image: Tensor) -> Tensor:
        """(N, C, H, W) -> the same shape."""
        return image * (image.square().mean(1, keepdim=True) + self.floor).rsqrt()


class ResidualBlock(nn.Module):
    """Two 3 x 3 convolutions beside the identity, which is what the block starts as."""

    def __init__(self, width: int, embedding: int, norm: PixelNorm) -> None:
        super().__init__()
        self.norm = norm
        self.first = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.modulation = Modulation(embedding, width)
        self.second = nn.Conv2d(width, width, 3, padding=1, bias=False)
        nn.init.kaiming_normal_(self.first.weight, nonlinearity="linear")
        nn.init.zeros_(self.second.weight)

    def forward(self, image: Tensor, embedded: Tensor) -> Tensor:
        """An image (N, C, H, W) under its embedding (N, E) -> the same shape."""
        hidden = self.modulation.modulate(self.first(self.norm(image)), embedded)
        return image + self.second(F.silu(hidden))


class RainUNet(nn.Module):
    """Images (N, inputs, H, W) and scalars (N, scalars) -> (N, outputs, H, W), which start at 0.

    The finest level only mixes channels, as 3 x 3 convolutions there would take most of the time.

    Args:
        inputs: The channels of the images.
        scalars: How many scalars there are.
        outputs: The channels of the result.
        widths: The channels of each level, finest first.
        embedding: The width of the scalars' embedding.
        norm_floor: See `PixelNorm`.
        middle: A module that changes the tokens (N, 1, h, w, C) of the coarsest level.
    """

    def __init__(
        self,
        inputs: int,
        scalars: int,
        outputs: int,
        widths: Sequence[int],
        embedding: int,
        norm_floor: float,
        middle: nn.Module | None = None,
    ) -> None:
        super().__init__()
        if len(widths) < 2:
            raise ConfigError("network.widths needs a value for each of at least two levels.")
        for width in widths:
            require_count("Each of network.widths", width)
        self.stride = 2 ** (len(widths) - 1)
        """The height and the width of an image must be multiples of this."""
        self.norm = PixelNorm(norm_floor)
        self.embed = nn.Sequential(
            nn.Linear(scalars, embedding), nn.SiLU(), nn.Linear(embedding, embedding), nn.SiLU()
        )
        self.stem = nn.Conv2d(inputs, widths[0], 1)
        self.stem_shift = nn.Linear(embedding, widths[0])
        self.shrink = nn.ModuleList(nn.Conv2d(fine, coarse, 2, stride=2) for fine, coarse in pairwise(widths))
        self.down = nn.ModuleList(ResidualBlock(width, embedding, self.norm) for width in widths[1:])
        self.narrow = nn.ModuleList(nn.Conv2d(coarse, fine, 1) for fine, coarse in pairwise(widths))
        self.up = nn.ModuleList(ResidualBlock(width, embedding, self.norm) for width in widths[1:-1])
        self.mix = nn.Conv2d(widths[0], widths[0], 1)
        self.modulation = Modulation(embedding, widths[0])
        self.head = nn.Conv2d(widths[0], outputs, 1)

        for layer in self.stem, self.mix:
            nn.init.kaiming_normal_(layer.weight)
        for shrink in self.shrink:
            nn.init.kaiming_normal_(shrink.get_parameter("weight"), nonlinearity="linear")
        for weight in self.head.parameters():
            nn.init.zeros_(weight)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.middle = middle

    @property
    def reach(self) -> int:
        """No convolution carries an input further than this many pixels. It is a multiple of `stride`."""
        return 8 * self.stride

    def forward(self, images: Tensor, scalars: Tensor) -> Tensor:
        """See the class."""
        embedded = self.embed(scalars)
        image = self.stem(images.contiguous(memory_format=torch.channels_last))
        image = F.silu(image + self.stem_shift(embedded)[..., None, None])
        skips = []
        for shrink, block in zip(self.shrink, self.down, strict=True):
            skips.append(image)
            image = block(shrink(image), embedded)
        if self.middle is not None:
            tokens = image.movedim(1, -1)[:, None]
            image = self.middle(tokens)[:, 0].movedim(-1, 1)
        for level in reversed(range(len(skips))):
            narrowed = self.narrow[level](self.norm(image))
            image = skips.pop() + F.interpolate(narrowed, scale_factor=2, mode="bilinear")
            if level:
                image = self.up[level - 1](image, embedded)
        return self.head(F.silu(self.modulation.modulate(self.mix(image), embedded)))
