"""The denoising network of stage 2: an encoder that runs once, and a U-shaped decoder that runs each step."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from llmdiff_kernels import modulate
from llmdiff_kernels.arguments import autocast
from llmdiff_kernels.cuboids import Grid
from llmdiff_kernels.patches import add_patches
from openstl_llmdiff.core.shape import Shape
from openstl_llmdiff.models.blocks import CrossBlock, Levels, PositionEmbedding, SelfBlock
from openstl_llmdiff.models.encoder import Encoder, Stem
from openstl_llmdiff.models.frames import Conv3x3, PatchMerge, Upsample, as_images, as_tokens
from openstl_llmdiff.models.llama import LlamaLayer
from openstl_llmdiff.models.norm import ConvNorm, HasKernel

PAPER_STEM = Stem(widths=(16, 32, 64), scales=(3, 2, 2))
PAPER_LEVELS = Levels(widths=(256, 512), feed_forward=(1024, 1024))
LEAD_EMBEDDING_STD = 0.5  # about the size of the step's own embedding, to which it is added
STEP_FREQUENCY_EXPONENTS = (-1, -3)  # from 0.1 to 0.001 radians a step: the slowest turns once in 6,000 steps


class StepEmbedding(nn.Module):
    """Embeds the diffusion step together with the lead time of each of `frames` frames."""

    def __init__(self, frames: int, width: int) -> None:
        super().__init__()
        self.lead = nn.Parameter(LEAD_EMBEDDING_STD * torch.randn(frames, width))
        self.first = nn.Linear(width, width)
        self.second = nn.Linear(width, width)

    def forward(self, steps: Tensor) -> Tensor:
        """Diffusion steps (B,) -> (B, T, width)."""
        count = self.first.in_features // 2
        frequencies = torch.logspace(*STEP_FREQUENCY_EXPONENTS, count, device=steps.device)
        angles = steps[:, None] * frequencies
        waves = torch.cat([angles.sin(), angles.cos()], dim=-1).to(self.lead.dtype)
        hidden = F.silu(self.first(waves)[:, None] + self.lead)
        return F.silu(self.second(hidden))


class Modulation(nn.Module):
    """Turns the step's embedding into a scale and a shift for each of `width` channels."""

    def __init__(self, embedding_width: int, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(embedding_width, 2 * width)

    def forward(self, embedding: Tensor) -> tuple[Tensor, Tensor]:
        """(..., embedding_width) -> the scale, around 1, and the shift, each (..., width)."""
        gain, shift = self.linear(embedding).chunk(2, dim=-1)
        return 1 + gain, shift


class Features(NamedTuple):
    """A convolution's output `values` (B, T, H, W, C), and its `bias` (C,), which has not been added.

    cuDNN adds a bias in a pass of its own. A linear layer L that reads the features can do without:
    L(values + bias) is its product with `values`, with L(bias) in place of its own bias.
    """

    values: Tensor
    bias: Tensor

    def patch_bias(self, side: int) -> Tensor:
        """The bias of a folded patch of `side` x `side` pixels."""
        return torch.cat([self.bias] * side**2)


class ConvBlock(nn.Module):
    """A residual pair of convolutions. Being residual, it passes on amplitudes that GroupNorm removes."""

    def __init__(self, embedding_width: int, width: int, leak: float) -> None:
        super().__init__()
        self.first = Conv3x3(width, width)
        self.norm = ConvNorm(width, leak)
        self.modulation = Modulation(embedding_width, width)
        self.second = Conv3x3(width, width)

    def forward(self, tokens: Tensor, embedding: Tensor) -> Features:
        """(B, T, H, W, C) and the step's embedding (B, T, E) -> (B, T, H, W, C)."""
        scale, shift = self.modulation(embedding.flatten(0, 1))
        conv_bias, norm_bias = self.norm.split_bias(self.first.bias)
        hidden = self.first.convolve(as_images(tokens), conv_bias)
        hidden = self.norm(hidden, norm_bias, scale, shift)
        change = as_tokens(self.second.convolve(hidden, None), len(tokens))
        return Features(tokens + change, self.second.bias)


class AttentionBlock(nn.Module, HasKernel):
    """Self-attention among the noisy frames, then cross-attention to the observed ones."""

    def __init__(self, embedding_width: int, levels: Levels, level: int, grid: Grid) -> None:
        super().__init__()
        self.modulation = Modulation(embedding_width, levels.widths[level])
        self.block = SelfBlock(levels, level, grid)
        self.cross = CrossBlock(levels, level, grid)

    def forward(self, tokens: Tensor, embedding: Tensor, memory: Tensor) -> Tensor:
        """(B, T, H, W, C), the step's embedding (B, T, E) and this level's memory -> (B, T, H, W, C)."""
        scale, shift = self.modulation(embedding)
        stream, _ = self.block(modulate(tokens, scale, shift, backend=self.backend))
        return self.cross(stream, memory)


class Denoiser(nn.Module, HasKernel):
    """Estimates the noise, or the velocity, in noisy future frames. The defaults are the paper's widths.

    Args:
        shape: The observed and the future frames.
        stem: The stages between pixels and tokens.
        levels: The transformer's levels.
        llama: A frozen layer to put on the encoder's coarsest memory, or None.
        condition_fields: The fields that it reads beside the noisy one, for each channel of the frames.
        output_fields: The fields that it writes for each channel.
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
        embedding_width = 2 * levels.widths[0]
        self.step = StepEmbedding(shape.predicted, embedding_width)

        # The decoder's convolutions follow each merge, so little runs at full resolution.
        self.scales = tuple(stem.scales)
        self.leak = stem.leak
        widths = [*stem.widths, 2 * stem.widths[-1]]
        patch_widths = [width * scale**2 for width, scale in zip(stem.widths, stem.scales, strict=True)]
        self.enter = Conv3x3((1 + condition_fields) * shape.channels, widths[0])
        self.merges = nn.ModuleList(map(nn.Linear, patch_widths, widths[1:]))
        self.convs_down = nn.ModuleList(ConvBlock(embedding_width, width, stem.leak) for width in widths[1:])
        self.convs_up = nn.ModuleList(ConvBlock(embedding_width, width, stem.leak) for width in widths[1:])
        self.expands = nn.ModuleList(map(nn.Linear, widths[1:], patch_widths))
        self.modulation = Modulation(embedding_width, widths[0])
        self.leave = Conv3x3(widths[0], output_fields * shape.channels)
        if output_fields > 1:  # gains, which should start by changing nothing
            for weight in self.leave.parameters():
                nn.init.zeros_(weight)

        frames = max(shape.observed, shape.predicted)
        grids = [(frames, *grid) for grid in self.encoder.canvas.grids]
        self.to_tokens = nn.Linear(widths[-1], levels.widths[0])
        self.position = PositionEmbedding((shape.predicted, *grids[0][1:]), levels.widths[0])
        self.blocks_down = nn.ModuleList(
            AttentionBlock(embedding_width, levels, level, grid) for level, grid in enumerate(grids)
        )
        self.down = nn.ModuleList(PatchMerge(fine, coarse, 2) for fine, coarse in pairwise(levels.widths))
        self.up = nn.ModuleList(Upsample(coarse, fine, 2) for fine, coarse in pairwise(levels.widths))
        self.blocks_up = nn.ModuleList(
            AttentionBlock(embedding_width, levels, level, grid) for level, grid in enumerate(grids[:-1])
        )
        self.from_tokens = nn.Linear(levels.widths[0], widths[-1])

    def encode(self, observed: Tensor) -> list[Tensor]:
        """Observed frames (B, T, C, H, W) -> the memory that every step and member reads."""
        return self.encoder(observed)

    def forward(self, noisy: Tensor, condition: Tensor, steps: Tensor, memory: Sequence[Tensor]) -> Tensor:
        """Denoise one batch.

        Args:
            noisy: (B, T', C, H, W).
            condition: (B, T', condition_fields C, H, W), such as stage 1's forecast.
            steps: (B,): the diffusion step of each sample.
            memory: What `encode` gave for each sample.

        Returns:
            (B, T', output_fields C, H, W).
        """
        batch, canvas = len(noisy), self.encoder.canvas
        embedding = self.step(steps)
        fields = canvas.enter(torch.cat([autocast(noisy), autocast(condition)], dim=2))
        pixels = as_tokens(self.enter.convolve(as_images(fields), None), batch)
        patches = self._descend(0, Features(pixels, self.enter.bias), embedding, memory)
        scale, shift = self.modulation(embedding)
        pixels = modulate(
            pixels, scale, shift, patches=patches, negative_slope=self.leak, backend=self.backend
        )
        return canvas.leave(as_tokens(self.leave(as_images(pixels)), batch))

    def _descend(self, stage: int, skip: Features, embedding: Tensor, memory: Sequence[Tensor]) -> Tensor:
        """The U from one stage of the stem down and back.

        Returns:
            What to add to `skip.values`, as folded patches. It includes `skip.bias`.
        """
        side = self.scales[stage]
        merge, expand = cast(nn.Linear, self.merges[stage]), cast(nn.Linear, self.expands[stage])
        # The linear layer on each patch runs as a strided convolution, which needs no folded copy.
        kernel = merge.weight.unflatten(1, (side, side, -1)).permute(0, 3, 1, 2)
        skip_bias = skip.patch_bias(side)
        merged = F.conv2d(as_images(skip.values), kernel, merge(skip_bias), stride=side)
        down = self.convs_down[stage](as_tokens(merged, len(embedding)), embedding)

        if stage + 1 < len(self.scales):
            tokens = add_patches(down.values, self._descend(stage + 1, down, embedding, memory))
        else:
            tokens = down.values + autocast(down.bias)
            attended = self._attend(self.position(self.to_tokens(tokens)), embedding, memory)
            tokens = tokens + self.from_tokens(attended)

        up = self.convs_up[stage](tokens, embedding)
        return F.linear(up.values, expand.weight, expand(up.bias) + skip_bias)

    def _attend(self, tokens: Tensor, embedding: Tensor, memory: Sequence[Tensor]) -> Tensor:
        """The U of the transformer's levels."""
        skips = []
        for level, block in enumerate(self.blocks_down):
            if level:
                skips.append(tokens)
                tokens = self.down[level - 1](tokens)
            tokens = block(tokens, embedding, memory[level])
        for level in reversed(range(len(self.blocks_up))):
            tokens = skips.pop() + self.up[level](tokens)
            tokens = self.blocks_up[level](tokens, embedding, memory[level])
        return tokens
