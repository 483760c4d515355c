"""Synthetic storms: random fields that drift with the wind while their waves slip out of phase."""

import math

import torch
from torch import Tensor

MARGIN = (
    16  # The fields are periodic; what leaves the grid crosses this many unseen pixels before it returns.
)


def simulate_storms(events: int, frames: int, size: tuple[int, int], generator: torch.Generator) -> Tensor:
    """Rain areas with convective cells in them: uint8 codes below 255, (events, frames, H, W)."""
    height, width = size
    domain = height + MARGIN, width + MARGIN

    def uniform(low: float, high: float) -> Tensor:
        return torch.empty(events, 1, 1).uniform_(low, high, generator=generator)

    # Wavenumbers in radians a pixel. The wind is westerly within 60 degrees, at 1 to 3 pixels a frame.
    ky = 2 * math.pi * torch.fft.fftfreq(domain[0])[:, None]
    kx = 2 * math.pi * torch.fft.rfftfreq(domain[1])
    speed, heading = uniform(1, 3), uniform(-math.pi / 3, math.pi / 3)
    drift = speed * (kx * heading.cos() + ky * heading.sin())
    # Rain is drawn out into bands, at any angle.
    stretch, angle = uniform(1, 1.5), uniform(0, math.pi)
    along, across = kx * angle.cos() + ky * angle.sin(), ky * angle.cos() - kx * angle.sin()
    # A larger grid gets larger storms, and more of them.
    zoom = max(1, math.sqrt(height * width) / 64) ** 0.7
    k = zoom * torch.hypot(along * stretch, across / stretch)

    def field(amplitude: Tensor) -> Tensor:
        """(events, frames, H, W) with this spectrum, mean 0 and variance near 1."""
        amplitude = amplitude * (k > 0)
        amplitude = amplitude / (2 * amplitude.square().sum((1, 2), keepdim=True)).sqrt()
        waves = amplitude * torch.randn(k.shape, dtype=torch.complex64, generator=generator)
        # Each wave turns at a rate of its own, short ones faster: that is the growth and decay.
        turn = (0.06 + 0.3 * k) / zoom * torch.randn(k.shape, generator=generator) - drift
        step = torch.complex(turn.cos(), turn.sin())
        result = torch.empty(events, frames, height, width)
        for frame in range(frames):
            result[:, frame] = torch.fft.irfft2(waves, domain, norm="forward")[:, :height, :width]
            waves *= step
        return result

    areas = field((k.square() + 0.12**2) ** -1.1)
    cells = field(torch.exp(-(k / 0.4).square()) + 0.02 / zoom)
    # Each event has its own share of rain, which rises or falls over its length.
    trend = torch.linspace(-0.5, 0.5, frames)[:, None, None] * uniform(-0.6, 0.6)[:, None]
    depth = areas.add_(uniform(-0.5, 0.4)[:, None] + trend).clamp_(min=0)
    cores = cells.sub_(0.4).clamp_(min=0).mul_(depth.mul(2).clamp_(max=1)).mul_(uniform(20, 110)[:, None])
    # The root makes rain begin with a step, as it does at a radar's detection limit.
    codes = depth.sqrt_().mul_(uniform(55, 85)[:, None]).add_(cores)
    return codes.div_(300).tanh_().mul_(300).clamp_(max=254).to(torch.uint8)
