"""How a member departs from the denoiser's central forecast: noise at several scales, and a displacement."""

import math
from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor

from openstl_llmdiff.motion.advection import pixel_coordinates, sample_at

SCALES = (0.6, 1.5, 4, 10)  # Deviations in pixels that part the noise into bands.
SHIFT_SCALE = 8  # The deviation in pixels over which the displacement varies.
MARGIN = 32  # The noise is periodic, over a grid so much larger that opposite edges have nothing in common.
NOISE_UNIT, SHIFT_UNIT = 0.1, 3  # What an amplitude of 1 stands for: on the 0..1 scale, and in pixels.
AMPLITUDES = len(SCALES) + 1
"""How many amplitudes `perturb` takes for each channel: one a band, then the displacement's."""

Normal = Callable[..., Tensor]
"""A shape -> standard normal numbers of that shape for each member, (N, *shape)."""


def _period(pixels: int) -> int:
    """Rounded up, since the FFT is slow at sizes with large prime factors."""
    return MARGIN * (math.ceil(pixels / MARGIN) + 1)


@lru_cache(maxsize=2)
def _filters(height: int, width: int, device: torch.device) -> Tensor:
    """Spectra that give each band, and last the displacement, a variance near 1."""
    with torch.inference_mode(False):  # the cached result must also serve training
        waves = torch.fft.fftfreq(height, device=device)[:, None], torch.fft.rfftfreq(width, device=device)
        squares = (2 * math.pi * torch.hypot(*waves)).square()
        low = torch.stack([torch.exp(-squares * scale**2 / 2) for scale in (*SCALES, SHIFT_SCALE)])
        low[: len(SCALES) - 1] -= low[1 : len(SCALES)].clone()
        low *= low > 1e-4
        return low / (2 * low.square().sum((1, 2), keepdim=True)).sqrt()


@lru_cache(maxsize=2)
def _covariance(height: int, width: int, device: torch.device) -> Tensor:
    """Between the fields that `_filters` make of the same noise, as the bands overlap."""
    filters = _filters(height, width, device)
    # A column of a half spectrum counts twice, but of the first only the real part does.
    return 2 * filters.flatten(1) @ filters.flatten(1).T - 1.5 * filters[..., 0] @ filters[..., 0].T


def _split(amplitudes: Tensor) -> tuple[Tensor, Tensor]:
    """(N, AMPLITUDES C, H, W) -> each band's (N, C, bands, H, W), and the displacement's (N, 1, H, W)."""
    strengths, reach = amplitudes.unflatten(1, (-1, AMPLITUDES)).split([len(SCALES), 1], dim=2)
    return NOISE_UNIT * strengths, SHIFT_UNIT * reach.mean(1)


def deviations(amplitudes: Tensor) -> tuple[Tensor, Tensor]:
    """One frame's amplitudes -> the deviation of its noise (C, H, W), and of its displacement (H, W)."""
    height, width = amplitudes.shape[-2:]
    covariance = _covariance(_period(height), _period(width), amplitudes.device)
    strengths, reach = (x[0] for x in _split(amplitudes[None]))
    variance = (strengths * torch.einsum("ab, cbhw -> cahw", covariance[:-1, :-1], strengths)).sum(1)
    return variance.clamp(min=0).sqrt(), reach[0].abs() * covariance[-1, -1].sqrt()


def perturb(
    centre: Tensor,
    amplitudes: Tensor,
    origins: Tensor,
    normal: Normal,
    share: Callable[[Tensor], Tensor] = lambda x: x,
) -> Tensor:
    """One member for each row of `centre` (N, T, C, H, W), not clipped.

    `amplitudes` is (N, T, AMPLITUDES C, H, W). The noise moves with the air, which comes from `origins`
    (N, T, 2, H, W), and wanders from frame to frame; a member keeps one pattern of displacement throughout.
    If members have their noise in common, all but `centre` have fewer rows, which `share` hands out.
    """
    rows, (channels, height, width) = len(origins), centre.shape[2:]
    grid = _period(height), _period(width)
    filters = _filters(*grid, centre.device)

    def spectra(count: int) -> Tensor:
        return torch.view_as_complex(normal(count, 1, *filters.shape[1:], 2) / math.sqrt(2))

    def fields(waves: Tensor) -> Tensor:
        # irfft2 in two halves: cuFFT's result is undefined unless each row's mean and shortest wave are real.
        waves = torch.fft.ifft(waves, dim=-2, norm="forward")
        waves.imag[..., :: grid[1] // 2] = 0
        return torch.fft.irfft(waves, grid[1], norm="forward").flatten(-2).flatten(1, 2)

    def carried(noise: Tensor, index: Tensor) -> Tensor:
        # The nearest pixel keeps the variance, which interpolation would not.
        return noise.gather(2, index.expand(-1, noise.shape[1], -1)).view(rows, -1, height, width)

    shifts, pixels = fields(spectra(2) * filters[-1]), pixel_coordinates(centre)
    walk: Tensor | int = 0
    frames = []
    for lead, (frame, sizes, places) in enumerate(
        zip(*(x.unbind(1) for x in (centre, amplitudes, origins)), strict=True)
    ):
        x, y = places.round().int().unbind(1)
        index = (y % grid[0] * grid[1] + x % grid[1]).long().view(rows, 1, -1)
        walk = walk + spectra(channels)
        bands = carried(fields(walk * (filters[:-1] / math.sqrt(lead + 1))), index)
        strengths, reach = _split(sizes)
        noise = (strengths * bands.unflatten(1, (channels, -1))).sum(2)
        shift = reach * carried(shifts, index)
        frames.append(sample_at(frame + share(noise), pixels + share(shift)))
    return torch.stack(frames, dim=1)
