"""The denoising network of stage 2: an encoder that runs once, and a U-shaped decoder that runs each step."""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from llmdiff_kernels.cuboids import Grid
from openstl_llmdiff.core.shape import Shape
from openstl_llmdiff.models.blocks import CrossBlock, Levels, PositionEmbedding, SelfBlock
from openstl_llmdiff.models.encoder import Encoder, Stem
from openstl_llmdiff.models.frames import (
    PatchMerge,
    Upsample,
    as_images,
    as_tokens,
    fold_patches,
    unfold_patches,
)
from openstl_llmdiff.models.llama import LlamaLayer
from openstl_llmdiff.models.norm import GroupNorm

PAPER_STEM = Stem(widths=(16, 32, 64), scales=(3, 2, 2))
PAPER_LEVELS = Levels(widths=(256, 512), feed_forward=(1024, 1024))


class StepEmbedding(nn.Module):
    """Diffusion steps (B,) -> a vector for each step and lead time (B, T, width)."""

    def __init__(self, frames: int, width: int) -> None:
        super().__init__()
        self.lead = nn.Parameter(0.5 * torch.randn(frames, width))
        self.first = nn.Linear(width, width)
        self.second = nn.Linear(width, width)

    def forward(self, steps: Tensor) -> Tensor:
        frequencies = torch.logspace(-1, -3, self.first.in_features // 2, device=steps.device)
        angles = steps[:, None] * frequencies
        waves = torch.cat([angles.sin(), angles.cos()], dim=-1).to(self.lead.dtype)
        return F.silu(self.second(F.silu(self.first(waves)[:, None] + self.lead)))


class Modulation(nn.Module):
    """Scales and shifts each channel of each frame by the step's embedding."""

    def __init__(self, embedding: int, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(embedding, 2 * width)

    def forward(self, tokens: Tensor, step: Tensor) -> Tensor:
        scale, shift = self.linear(step)[:, :, None, None].chunk(2, dim=-1)
        return torch.addcmul(shift, tokens, 1 + scale)


class ConvBlock(nn.Module):
    """A residual pair of convolutions. Being residual, it passes on amplitudes that GroupNorm removes."""

    def __init__(self, embedding: int, width: int, leak: float) -> None:
        super().__init__()
        self.leak = leak
        self.first = nn.Conv2d(width, width, 3, padding=1)
        self.norm = GroupNorm(width)
        self.modulation = Modulation(embedding, width)
        self.second = nn.Conv2d(width, width, 3, padding=1)

    def forward(self, tokens: Tensor, step: Tensor) -> Tensor:
        hidden = as_tokens(self.norm(self.first(as_images(tokens))), len(tokens))
        hidden = F.leaky_relu(self.modulation(hidden, step), self.leak)
        return tokens + as_tokens(self.second(as_images(hidden)), len(tokens))


class AttentionBlock(nn.Module):
    """Self-attention among the noisy frames, then cross-attention to the observed ones."""

    def __init__(self, embedding: int, levels: Levels, level: int, grid: Grid) -> None:
        super().__init__()
        self.modulation = Modulation(embedding, levels.widths[level])
        self.block = SelfBlock(levels, level, grid)
        self.cross = CrossBlock(levels, level, grid)

    def forward(self, tokens: Tensor, step: Tensor, memory: Tensor) -> Tensor:
        tokens, _ = self.block(self.modulation(tokens, step))
        return self.cross(tokens, memory)


class Denoiser(nn.Module):
    """Estimates the noise, or the velocity, in noisy future frames. The defaults are the paper's widths.

    For each channel of the frames, it reads `condition_fields` beside the noisy one, and writes
    `output_fields`.
    """

    def __init__(
        self,
        shape: Shape,
        stem: Stem = PAPER_STEM,
        levels: Levels = PAPER_LEVELS,
        llama: LlamaLayer | None = None,
        condition_fields: int = 1,
        output_fields: int = 1,
    ) -> None:
        super().__init__()
        self.encoder = Encoder(shape, stem, levels, global_vectors=0, llama=llama)
        embedding = 2 * levels.widths[0]
        self.step = StepEmbedding(shape.predicted, embedding)

        # The decoder's convolutions follow each merge, so little runs at full resolution.
        self.scales = tuple(stem.scales)
        self.leak = stem.leak
        widths = [*stem.widths, 2 * stem.widths[-1]]
        patches = [width * scale**2 for width, scale in zip(stem.widths, stem.scales, strict=True)]
        self.enter = nn.Conv2d((1 + condition_fields) * shape.channels, widths[0], 3, padding=1)
        self.merges = nn.ModuleList(map(nn.Linear, patches, widths[1:]))
        self.convs_down = nn.ModuleList(ConvBlock(embedding, width, stem.leak) for width in widths[1:])
        self.convs_up = nn.ModuleList(ConvBlock(embedding, width, stem.leak) for width in widths[1:])
        self.expands = nn.ModuleList(map(nn.Linear, widths[1:], patches))
        self.modulation = Modulation(embedding, widths[0])
        self.leave = nn.Conv2d(widths[0], output_fields * shape.channels, 3, padding=1)
        if output_fields > 1:  # gains, which should start by changing nothing
            for weight in self.leave.parameters():
                nn.init.zeros_(weight)

        frames = max(shape.observed, shape.predicted)
        grids = [(frames, *grid) for grid in self.encoder.canvas.grids]
        self.to_tokens = nn.Linear(widths[-1], levels.widths[0])
        self.position = PositionEmbedding((shape.predicted, *grids[0][1:]), levels.widths[0])
        self.blocks_down = nn.ModuleList(
            AttentionBlock(embedding, levels, level, grid) for level, grid in enumerate(grids)
        )
        self.down = nn.ModuleList(PatchMerge(fine, coarse, 2) for fine, coarse in pairwise(levels.widths))
        self.up = nn.ModuleList(Upsample(coarse, fine, 2) for fine, coarse in pairwise(levels.widths))
        self.blocks_up = nn.ModuleList(
            AttentionBlock(embedding, levels, level, grid) for level, grid in enumerate(grids[:-1])
        )
        self.from_tokens = nn.Linear(levels.widths[0], widths[-1])

    def encode(self, observed: Tensor) -> list[Tensor]:
        """Observed frames (B, T, C, H, W) -> the memory that every step and member reads."""
        return self.encoder(observed)

    def forward(self, noisy: Tensor, condition: Tensor, steps: Tensor, memory: Sequence[Tensor]) -> Tensor:
        """Noisy frames (B, T', C, H, W) at `steps` (B,), and their conditioning -> the output fields."""
        step, batch = self.step(steps), len(noisy)
        tokens = self.encoder.canvas.enter(torch.cat([noisy, condition], dim=2))
        tokens = as_tokens(self.enter(as_images(tokens)), batch)
        skips = []
        for scale, merge, convs in zip(self.scales, self.merges, self.convs_down, strict=True):
            skips.append(tokens)
            tokens = convs(merge(fold_patches(tokens, scale)), step)
        tokens = tokens + self.from_tokens(self._attend(self.position(self.to_tokens(tokens)), step, memory))
        for stage in reversed(range(len(self.scales))):
            patches = self.expands[stage](self.convs_up[stage](tokens, step))
            tokens = skips.pop() + unfold_patches(patches, self.scales[stage])
        tokens = F.leaky_relu(self.modulation(tokens, step), self.leak)
        return self.encoder.canvas.leave(as_tokens(self.leave(as_images(tokens)), batch))

    def _attend(self, tokens: Tensor, step: Tensor, memory: Sequence[Tensor]) -> Tensor:
        skips = []
        for level, block in enumerate(self.blocks_down):
            if level:
                skips.append(tokens)
                tokens = self.down[level - 1](tokens)
            tokens = block(tokens, step, memory[level])
        for level in reversed(range(len(self.blocks_up))):
            tokens = self.blocks_up[level](skips.pop() + self.up[level](tokens), step, memory[level])
        return tokens
