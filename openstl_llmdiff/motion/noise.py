"""Gaussian noise that is correlated in space, made in Fourier space and carried along with the air.

The noise is periodic, on a grid that is larger than the radar's. A half spectrum is the `rfft2` of a field
on that grid: (..., rows, columns // 2 + 1).
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def periodic_grid(height: int, width: int, margin: int) -> tuple[int, int]:
    """The rows and columns of the noise for a radar's grid.

    Args:
        height: The radar's rows.
        width: The radar's columns.
        margin: The least number of pixels to add, so that opposite edges have nothing in common. Each side
            is also a multiple of it, since the FFT is slow at sizes with large prime factors.
    """
    rows = margin * (math.ceil(height / margin) + 1)
    columns = margin * (math.ceil(width / margin) + 1)
    return rows, columns


def wavenumbers(grid: Sequence[int], device: torch.device) -> Tensor:
    """The angular wavenumber of each wave of a half spectrum on `grid`, in radians a pixel."""
    rows, columns = grid
    along_y = torch.fft.fftfreq(rows, device=device)
    along_x = torch.fft.rfftfreq(columns, device=device)
    return 2 * math.pi * torch.hypot(along_y[:, None], along_x)


def with_unit_variance(filters: Tensor) -> Tensor:
    """Scale filters (K, half spectrum) so that each makes fields of a variance near 1 from white noise."""
    variance = 2 * filters.square().sum((1, 2), keepdim=True)
    return filters / variance.sqrt()


def filter_covariance(filters: Tensor) -> Tensor:
    """The covariance (K, K) at one pixel of the fields that filters (K, half spectrum) make of one noise."""
    waves = filters.flatten(1)
    first_column = filters[..., 0]
    # A column of a half spectrum counts twice, but of the first only the real part does.
    return 2 * waves @ waves.T - 1.5 * first_column @ first_column.T


def white_spectrum(normal: Tensor) -> Tensor:
    """Standard normal numbers (..., half spectrum, 2) -> complex waves of variance 1."""
    return torch.view_as_complex(normal / math.sqrt(2))


def to_fields(spectra: Tensor) -> Tensor:
    """Half spectra -> real fields (..., rows, columns) with an even number of columns, as sums of waves."""
    columns = 2 * (spectra.shape[-1] - 1)
    # irfft2 in two halves: cuFFT's result is undefined unless each row's mean and shortest wave are real.
    rows = torch.fft.ifft(spectra, dim=-2, norm="forward")
    rows.imag[..., :: columns // 2] = 0
    return torch.fft.irfft(rows, columns, norm="forward")


def nearest_pixels(points: Tensor, grid: Sequence[int]) -> Tensor:
    """Points (N, 2, H, W) -> the flat index (N, H, W) of the nearest pixel of a periodic `grid`."""
    rows, columns = grid
    x, y = points.round().int().unbind(1)
    return (y % rows * columns + x % columns).long()


def carry(fields: Tensor, pixels: Tensor) -> Tensor:
    """Advect noise by the nearest pixel, which keeps its variance as interpolation would not.

    Args:
        fields: Periodic noise, (N, K, rows, columns).
        pixels: `nearest_pixels` of the departure points, (N, H, W).

    Returns:
        The noise at the departure points, (N, K, H, W).
    """
    index = pixels.flatten(1)[:, None].expand(-1, fields.shape[1], -1)
    return fields.flatten(2).gather(2, index).unflatten(2, pixels.shape[1:])
