"""Drawing the members of a batch of samples, a chunk at a time."""

from collections.abc import Callable, Sequence
from itertools import product

import torch
from torch import Tensor

from openstl_llmdiff.methods.sampling import MemberNoise, Sampling
from openstl_llmdiff.methods.tiles import Tiles

Memory = list[Tensor]
"""What the denoiser's encoder makes of the observed frames: the tokens of each level."""


def draw_in_chunks(
    draw: Callable[[Tensor, MemberNoise], Tensor],
    like: Tensor,
    ids: Sequence[str],
    sampling: Sampling,
    tiles: Tiles,
) -> Tensor:
    """Draw every member of every sample, so few at a time that their tiles fill one batch.

    Args:
        draw: Makes a chunk of members (N, T, C, H, W) from the index (N,) of each one's sample, and their
            noise.
        like: One forecast for each sample, (B, T, C, H, W).
        ids: The samples' ids, which seed their noise.
        sampling: Gives the number of members, and the largest chunk.
        tiles: The tiles of the grid.

    Returns:
        The members, (B, M, T, C, H, W).
    """
    members_per_batch = min(sampling.chunk, tiles.batch_size) // len(tiles)
    chunk_size = min(sampling.chunk, max(sampling.members_per_draw, members_per_batch))
    names = list(product(ids, range(sampling.members)))
    sample_index = torch.arange(len(ids), device=like.device).repeat_interleave(sampling.members)
    members = like.new_empty(len(names), *like.shape[1:])
    for start in range(0, len(names), chunk_size):
        chunk = slice(start, start + chunk_size)
        noise = MemberNoise(names[chunk], sampling, like.device)
        members[chunk] = draw(sample_index[chunk], noise)
    return members.unflatten(0, (len(ids), -1))


def per_member(field: Tensor, sample_index: Tensor) -> Tensor:
    """`field[sample_index]`, without a copy if there is one sample."""
    if len(field) == 1:
        return field.expand(len(sample_index), *field.shape[1:])
    return field[sample_index]


def memory_per_member(memory: Memory, sample_index: Tensor, samples: int) -> Memory:
    """The memory of some tiles of each sample, (tiles x `samples`, ...) -> that of each member."""
    by_tile = [level.unflatten(0, (-1, samples)) for level in memory]
    return [level[:, sample_index].flatten(0, 1) for level in by_tile]
