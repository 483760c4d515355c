"""Synthetic storms: random fields that drift with the wind while their waves slip out of phase."""

import math

import torch
from torch import Tensor

from openstl_llmdiff.core.encoding import MISSING

MARGIN = 16
"""The fields are periodic; what leaves the grid crosses this many unseen pixels before it returns."""

# Each event draws its own value from each of these ranges. All were chosen by eye, beside real radar.
SPEED = (1, 3)  # pixels a frame
HEADING = (-math.pi / 3, math.pi / 3)  # from due east
BAND_STRETCH = (1, 1.5)
WETNESS = (-0.5, 0.4)  # added to a field of unit variance, which is rain where it is positive
WETNESS_TREND = (-0.6, 0.6)  # its change from the first frame to the last
STRATIFORM_CODES = (55, 85)
CONVECTIVE_CODES = (20, 110)

# Wavenumbers are in radians a pixel, on a grid of up to `BASE_SIDE` pixels.
BASE_SIDE = 64
ZOOM_EXPONENT = 0.7  # below 1, so a larger grid gets larger storms and also more of them
AREA_WAVENUMBER, AREA_SLOPE = 0.12, -1.1  # where the rain areas' spectrum starts to fall, and how steeply
CELL_WAVENUMBER, CELL_GRAIN = 0.4, 0.02  # where the cells' spectrum ends, and the white noise beyond
CELL_THRESHOLD = 0.4  # in standard deviations of the cells' field
PHASE_SLIP, PHASE_SLIP_BY_WAVENUMBER = 0.06, 0.3  # radians a frame
SATURATION_CODE = 300  # the heaviest rain bends towards this, so that few pixels need clipping


def simulate_storms(events: int, frames: int, size: tuple[int, int], generator: torch.Generator) -> Tensor:
    """Rain areas with convective cells in them.

    Args:
        events: How many independent storms to draw.
        frames: The length of each.
        size: The height and width of a frame, in pixels.
        generator: The source of all random numbers.

    Returns:
        uint8 codes below 255, (events, frames, H, W).
    """
    height, width = size
    domain = height + MARGIN, width + MARGIN

    def uniform(low: float, high: float) -> Tensor:
        return torch.empty(events, 1, 1).uniform_(low, high, generator=generator)

    ky = 2 * math.pi * torch.fft.fftfreq(domain[0])[:, None]
    kx = 2 * math.pi * torch.fft.rfftfreq(domain[1])
    speed, heading = uniform(*SPEED), uniform(*HEADING)
    drift = speed * (kx * heading.cos() + ky * heading.sin())

    # Rain is drawn out into bands, at any angle.
    stretch, angle = uniform(*BAND_STRETCH), uniform(0, math.pi)
    along_band = kx * angle.cos() + ky * angle.sin()
    across_band = ky * angle.cos() - kx * angle.sin()
    zoom = max(1, math.sqrt(height * width) / BASE_SIDE) ** ZOOM_EXPONENT
    wavenumber = zoom * torch.hypot(along_band * stretch, across_band / stretch)

    def evolving_field(amplitude: Tensor) -> Tensor:
        """(events, frames, H, W) with this spectrum, mean 0 and variance near 1."""
        amplitude = amplitude * (wavenumber > 0)
        variance = 2 * amplitude.square().sum((1, 2), keepdim=True)
        white_noise = torch.randn(wavenumber.shape, dtype=torch.complex64, generator=generator)
        waves = amplitude / variance.sqrt() * white_noise
        # Each wave turns at a rate of its own, short ones faster: that is the growth and decay.
        slip = (PHASE_SLIP + PHASE_SLIP_BY_WAVENUMBER * wavenumber) / zoom
        phase_change = slip * torch.randn(wavenumber.shape, generator=generator) - drift
        rotation = torch.complex(phase_change.cos(), phase_change.sin())
        field = torch.empty(events, frames, height, width)
        for frame in range(frames):
            field[:, frame] = torch.fft.irfft2(waves, domain, norm="forward")[:, :height, :width]
            waves *= rotation
        return field

    areas = evolving_field((wavenumber.square() + AREA_WAVENUMBER**2) ** AREA_SLOPE)
    cells = evolving_field(torch.exp(-(wavenumber / CELL_WAVENUMBER).square()) + CELL_GRAIN / zoom)

    progress = torch.linspace(-0.5, 0.5, frames)[:, None, None]
    trend = progress * uniform(*WETNESS_TREND)[:, None]
    depth = areas.add_(uniform(*WETNESS)[:, None] + trend).clamp_(min=0)
    # Cells fade out towards the edge of their rain area.
    inside_rain = depth.mul(2).clamp_(max=1)
    convective = cells.sub_(CELL_THRESHOLD).clamp_(min=0).mul_(inside_rain)
    convective *= uniform(*CONVECTIVE_CODES)[:, None]
    # The root makes rain begin with a step, as it does at a radar's detection limit.
    stratiform = depth.sqrt_().mul_(uniform(*STRATIFORM_CODES)[:, None])
    codes = stratiform.add_(convective)
    saturated = codes.div_(SATURATION_CODE).tanh_().mul_(SATURATION_CODE)
    return saturated.clamp_(max=MISSING - 1).to(torch.uint8)
