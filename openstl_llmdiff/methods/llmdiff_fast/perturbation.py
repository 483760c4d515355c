"""How a member departs from the denoiser's central forecast: noise at several scales, and a displacement."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from openstl_llmdiff.core.checks import require_count
from openstl_llmdiff.motion.advection import pixel_coordinates, sample_at
from openstl_llmdiff.motion.noise import (
    carry,
    filter_covariance,
    nearest_pixels,
    periodic_grid,
    to_fields,
    wavenumbers,
    white_spectrum,
    with_unit_variance,
)

Normal = Callable[..., Tensor]
"""A shape -> standard normal numbers of that shape for each row, (N, *shape)."""


class _Filters(NamedTuple):
    """Half spectra that make fields of a variance near 1, and the exact moments of those fields."""

    bands: Tensor
    shift: Tensor
    band_covariance: Tensor
    shift_variance: Tensor


@dataclass(frozen=True)
class Perturbation:
    """Draws members from a centre and from amplitudes: one for each band, and last the displacement's.

    Attributes:
        band_sigmas: The standard deviations, in pixels, of the Gaussians that part the noise into bands.
        shift_sigma: The standard deviation, in pixels, over which the displacement varies.
        noise_unit: The noise that an amplitude of 1 stands for, on the 0..1 scale.
        shift_unit: The displacement that it stands for, in pixels.
        margin: By how many pixels the periodic noise is larger than the grid; see `periodic_grid`.
        filter_floor: Waves that a filter passes less than this are left out.
    """

    band_sigmas: Sequence[float] = (0.6, 1.5, 4, 10)
    shift_sigma: float = 8
    noise_unit: float = 0.1
    shift_unit: float = 3
    margin: int = 32
    filter_floor: float = 1e-4

    def __post_init__(self) -> None:
        require_count("perturbation.margin", self.margin)

    @property
    def amplitude_count(self) -> int:
        """How many amplitudes there are for each channel."""
        return len(self.band_sigmas) + 1

    def draw(
        self,
        centre: Tensor,
        amplitudes: Tensor,
        departure_points: Tensor,
        normal: Normal,
        share: Callable[[Tensor], Tensor] = lambda drawn: drawn,
    ) -> Tensor:
        """Draw one member around each row of `centre`.

        The noise moves with the air, and is a random walk from frame to frame. A member keeps one pattern of
        displacement throughout.

        Args:
            centre: (N, T, C, H, W).
            amplitudes: (D, T, `amplitude_count` x C, H, W), for each of the D rows that draw noise.
            departure_points: (D, T, 2, H, W), where the air is in the latest observed frame.
            normal: Draws for those D rows.
            share: Hands their noise out to all N rows, if some members have theirs in common.

        Returns:
            The members (N, T, C, H, W), not clipped.
        """
        channels, height, width = centre.shape[2:]
        grid = periodic_grid(height, width, self.margin)
        filters = self._filters(grid, centre.device)

        def white_noise(count: int) -> Tensor:
            return white_spectrum(normal(count, 1, *filters.shift.shape, 2))

        shift_pattern = to_fields(white_noise(2) * filters.shift).flatten(1, 2)
        coordinates = pixel_coordinates(centre)
        walk: Tensor | int = 0
        members = []
        # Unbinding once gives the backward pass one gradient to fill, where indexing gives one a lead time.
        frames = zip(centre.unbind(1), amplitudes.unbind(1), departure_points.unbind(1), strict=True)
        for steps_taken, (frame, frame_amplitudes, points) in enumerate(frames, start=1):
            walk = walk + white_noise(channels)
            band_spectra = walk * (filters.bands / math.sqrt(steps_taken))
            pixels = nearest_pixels(points, grid)
            bands = carry(to_fields(band_spectra).flatten(1, 2), pixels)

            noise_scales, shift_scale = self._scales(frame_amplitudes)
            noise = (noise_scales * bands.unflatten(1, (channels, -1))).sum(2)
            shift = shift_scale * carry(shift_pattern, pixels)
            members.append(sample_at(frame + share(noise), coordinates + share(shift)))
        return torch.stack(members, dim=1)

    def standard_deviations(self, amplitudes: Tensor) -> tuple[Tensor, Tensor]:
        """One frame's amplitudes -> the standard deviations of its noise (C, H, W) and shift (H, W)."""
        height, width = amplitudes.shape[-2:]
        filters = self._filters(periodic_grid(height, width, self.margin), amplitudes.device)
        (noise_scales,), (shift_scale,) = self._scales(amplitudes[None])
        # The bands overlap, so their variances do not simply add up.
        correlated = torch.einsum("ab, cbhw -> cahw", filters.band_covariance, noise_scales)
        noise_variance = (noise_scales * correlated).sum(1)
        return noise_variance.clamp(min=0).sqrt(), shift_scale[0].abs() * filters.shift_variance.sqrt()

    def _scales(self, amplitudes: Tensor) -> tuple[Tensor, Tensor]:
        """One frame's amplitudes -> each band's scale (N, C, bands, H, W), and the shift's (N, 1, H, W)."""
        by_channel = amplitudes.unflatten(1, (-1, self.amplitude_count))
        of_bands, of_shift = by_channel.split([len(self.band_sigmas), 1], dim=2)
        return self.noise_unit * of_bands, self.shift_unit * of_shift.mean(1)

    def _filters(self, grid: tuple[int, int], device: torch.device) -> _Filters:
        return _make_filters(tuple(self.band_sigmas), self.shift_sigma, self.filter_floor, grid, device)


@lru_cache(maxsize=2)
def _make_filters(
    band_sigmas: tuple[float, ...],
    shift_sigma: float,
    floor: float,
    grid: tuple[int, int],
    device: torch.device,
) -> _Filters:
    with torch.inference_mode(False):  # the cached result must also serve training
        squared_wavenumbers = wavenumbers(grid, device).square()

        def low_pass(sigma: float) -> Tensor:
            return torch.exp(-squared_wavenumbers * sigma**2 / 2)

        low_passes = [low_pass(sigma) for sigma in band_sigmas]
        band_passes = [fine - coarse for fine, coarse in pairwise(low_passes)]
        filters = torch.stack([*band_passes, low_passes[-1], low_pass(shift_sigma)])
        filters = with_unit_variance(filters * (filters > floor))
        covariance = filter_covariance(filters)
        return _Filters(filters[:-1], filters[-1], covariance[:-1, :-1], covariance[-1, -1])
