"""Ensemble copula coupling (Schefzik et al., 2013): members keep their ranks, and take even quantiles.

A few random members cover a pixel's distribution unevenly, and the CRPS and every product pay for that.
"""

from functools import cache

import torch
from torch import Tensor

from openstl_llmdiff.core.sorting import in_order
from openstl_llmdiff.methods.llmdiff_fast.perturbation import deviations
from openstl_llmdiff.motion.advection import pixel_coordinates, sample_at

MEMBERS = range(4, 25)  # Fewer would be smooth quantiles and no longer weather, and more need no help.
POINTS = 48
CPU_VALUES, GPU_VALUES = 2**18, 2**24  # Pixels times points at once.


@cache
def _points() -> Tensor:
    """Standard normal (x, y, intensity), spread evenly, (3, 1, POINTS): the lattice of least discrepancy."""
    shares = (torch.arange(POINTS) * torch.tensor([[1], [13], [19]]) % POINTS + 0.5) / POINTS
    return torch.special.ndtri(shares)[:, None]


def match_quantiles(members: Tensor, centre: Tensor, amplitudes: Tensor) -> None:
    """Move members (M, T, C, H, W), in place, to the quantiles of what `perturb` draws around `centre`."""
    count, leads, channels, height, width = members.shape
    offsets, intensity = _points().to(members.device).tensor_split([2])
    numbers = torch.arange(count, device=members.device)
    levels = (numbers + 0.5) * POINTS / count - 0.5
    # Each level lies between two of the sorted points.
    shares = (1 - (levels[:, None] - torch.arange(POINTS, device=members.device)).abs()).clamp(min=0)
    ties = 1e-30 * (numbers[:, None] - numbers)[..., None, None, None]
    # All lead times go together, since a CPU's threads share out the images and not the places.
    noise, shift = map(torch.stack, zip(*map(deviations, amplitudes), strict=True))
    images, shift = torch.cat([centre, noise], dim=1), shift.view(leads, 1, -1, 1)
    pixels = pixel_coordinates(centre).view(2, -1, 1)
    size = max(1, (CPU_VALUES if members.is_cpu else GPU_VALUES) // (POINTS * leads))
    for start in range(0, height * width, size):
        part = slice(start, start + size)
        places = torch.addcmul(pixels[:, part], shift[:, :, part], offsets)
        middle, spread = sample_at(images, places).split(channels, dim=1)
        quantiles = (in_order(middle.addcmul_(spread, intensity), -1) @ shares.T).movedim(-1, 0)
        ours = members.flatten(3)[..., part]
        # Comparing all pairs of so few members is several times quicker than sorting them.
        ranks = (ours[:, None] - ours).add_(ties).sign_().sum(1).add_(count - 1).div_(2)
        ours.copy_(quantiles.gather(0, ranks.long()))
