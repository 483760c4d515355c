"""The `rain` network from its config section, with the paper's two ideas as options."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from llmdiff_kernels import Cuboids
from openstl_llmdiff.core.settings import Settings
from openstl_llmdiff.methods.networks.llama_layers import read_llama_layer
from openstl_llmdiff.models.attention import SelfAttention
from openstl_llmdiff.models.llama import LlamaBlock
from openstl_llmdiff.models.norm import Residual
from openstl_llmdiff.models.rain_unet import RainUNet
from openstl_llmdiff.motion.scene import INPUTS, TIMINGS


@dataclass(frozen=True)
class NetworkSettings:
    """The arguments of `RainUNet`, and what works on the tokens of its coarsest level.

    Attributes:
        widths: The channels of each level, finest first.
        embedding: The width of the embedding of the lead time and the frames' ages.
        norm_floor: See `PixelNorm`.
        heads: The heads of a layer of cuboid attention, or 0 for none.
        llama: The `source` and `layer` of a frozen LLaMA block, or None.
        window: The tokens a side that attend to each other. A training crop should be one window.
    """

    widths: Sequence[int] = (32, 48, 64, 96)
    embedding: int = 32
    norm_floor: float = 0.3
    heads: int = 0
    llama: Settings | None = None
    window: int = 8

    def build(self, outputs: int) -> RainUNet:
        """The network, with random weights."""
        middle = TokenMixer(self) if self.heads or self.llama else None
        return RainUNet(INPUTS, TIMINGS, outputs, self.widths, self.embedding, self.norm_floor, middle)


class TokenMixer(nn.Module):
    """Cuboid attention, a frozen LLaMA block or both, within windows. Their changes start at 0."""

    def __init__(self, settings: NetworkSettings) -> None:
        super().__init__()
        width = settings.widths[-1]
        self.window = settings.window
        self.attention = self.llama = None
        if settings.heads:
            size = (1, settings.window, settings.window)
            self.attention = SelfAttention(width, settings.heads, Cuboids(size), size, dropout=0.0)
            nn.init.zeros_(self.attention.out.weight)
        if settings.llama:
            self.llama = LlamaBlock(
                width, read_llama_layer(settings.llama["source"], settings.llama["layer"])
            )
            nn.init.zeros_(self.llama.after.weight)

    def forward(self, tokens: Tensor) -> Tensor:
        """Tokens (N, 1, h, w, C) -> the tokens with their changes."""
        if self.attention is not None:
            stream, _ = self.attention(Residual(tokens))
            tokens = stream.total()
        if self.llama is not None:
            tokens = tokens + self._in_windows(self.llama, tokens)
        return tokens

    def _in_windows(self, block: nn.Module, tokens: Tensor) -> Tensor:
        samples, _, height, width, _ = tokens.shape
        padded = F.pad(tokens, (0, 0, 0, -width % self.window, 0, -height % self.window))
        windows = rearrange(padded, "n t (i y) (j x) c -> (n i j) t y x c", y=self.window, x=self.window)
        rows = padded.shape[2] // self.window
        joined = rearrange(block(windows), "(n i j) t y x c -> n t (i y) (j x) c", n=samples, i=rows)
        return joined[:, :, :height, :width]
