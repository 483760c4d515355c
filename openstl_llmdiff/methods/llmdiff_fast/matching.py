"""Ensemble copula coupling (Schefzik et al., 2013): members keep their ranks, and take even quantiles.

A few random members cover a pixel's distribution unevenly, and the CRPS and every product pay for that.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from openstl_llmdiff.core.checks import require_count
from openstl_llmdiff.core.sorting import in_order
from openstl_llmdiff.methods.llmdiff_fast.perturbation import Perturbation
from openstl_llmdiff.motion.advection import pixel_coordinates, sample_at

# Pixels times points at once. These change no result.
CPU_VALUES = 2**18
GPU_VALUES = 2**24


@dataclass(frozen=True)
class QuantileMatching:
    """Finds each pixel's quantiles from a lattice of displacements and intensities.

    Attributes:
        least_members: Fewer members would be smooth quantiles, and no longer weather.
        most_members: More members need no help.
        points: The size of the lattice.
        lattice: Its generating vector, for x, y and intensity. The default has the least discrepancy.
    """

    least_members: int = 4
    most_members: int = 24
    points: int = 48
    lattice: Sequence[int] = (1, 13, 19)

    def __post_init__(self) -> None:
        require_count("matching.points", self.points, least=self.most_members)

    def serves(self, members: int) -> bool:
        """Whether an ensemble of this size is matched."""
        return self.least_members <= members <= self.most_members

    def apply(self, members: Tensor, centre: Tensor, amplitudes: Tensor, perturbation: Perturbation) -> None:
        """Move members, in place, to the quantiles of what `perturbation` draws.

        Args:
            members: (M, T, C, H, W), not clipped.
            centre: (T, C, H, W).
            amplitudes: (T, amplitudes x C, H, W).
            perturbation: What gives the amplitudes their meaning.
        """
        count, leads, channels, height, width = members.shape
        lattice = self._normal_points().to(members.device, non_blocking=True)
        lattice_shifts, lattice_intensities = lattice.tensor_split([2])
        quantile_weights = self._quantile_weights(count, members.device)

        by_lead = [perturbation.standard_deviations(frame) for frame in amplitudes]
        noise_std = torch.stack([of_noise for of_noise, _ in by_lead])
        shift_std = torch.stack([of_shift for _, of_shift in by_lead]).view(leads, 1, -1, 1)
        centre_and_std = torch.cat([centre, noise_std], dim=1)
        coordinates = pixel_coordinates(centre).view(2, -1, 1)

        # All lead times go together, since a CPU's threads share out the images and not the points.
        values_at_once = CPU_VALUES if members.is_cpu else GPU_VALUES
        pixels_at_once = max(1, values_at_once // (self.points * leads))
        for start in range(0, height * width, pixels_at_once):
            pixels = slice(start, start + pixels_at_once)
            displaced = torch.addcmul(coordinates[:, pixels], shift_std[:, :, pixels], lattice_shifts)
            mean, std = sample_at(centre_and_std, displaced).split(channels, dim=1)
            outcomes = mean.addcmul_(std, lattice_intensities)
            quantiles = (in_order(outcomes, -1) @ quantile_weights.T).movedim(-1, 0)
            values = members.flatten(3)[..., pixels]
            values.copy_(quantiles.gather(0, _ranks(values)))

    def _normal_points(self) -> Tensor:
        """Standard normal (x, y, intensity), spread evenly: (3, 1, points)."""
        cells = torch.arange(self.points) * torch.tensor(self.lattice)[:, None] % self.points
        return torch.special.ndtri((cells + 0.5) / self.points)[:, None]

    def _quantile_weights(self, count: int, device: torch.device) -> Tensor:
        """(count, points): interpolates each of `count` even quantiles between two of the sorted points."""
        positions = (torch.arange(count, device=device) + 0.5) * self.points / count - 0.5
        distances = (positions[:, None] - torch.arange(self.points, device=device)).abs()
        return (1 - distances).clamp(min=0)


def _ranks(values: Tensor) -> Tensor:
    """The rank, from 0, of each member of (M, T, C, pixels). Equal members rank by their number."""
    count = len(values)
    numbers = torch.arange(count, device=values.device)
    # So small that it decides only between equal values.
    tie_breaks = 1e-30 * (numbers[:, None] - numbers)[..., None, None, None]
    # Comparing all pairs of so few members is several times quicker than sorting them.
    signs = (values[:, None] - values).add_(tie_breaks).sign_()
    below_minus_above = signs.sum(1)
    return below_minus_above.add_(count - 1).div_(2).long()
