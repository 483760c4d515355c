"""The Gaussian noise that sets members apart. It moves with the air, and small features change fastest."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import torch
import torch.nn.functional as F
from einops import reduce
from torch import Tensor

from openstl_llmdiff.core.checks import require_count
from openstl_llmdiff.motion.advection import sample_at
from openstl_llmdiff.motion.flow import with_gradients
from openstl_llmdiff.motion.noise import periodic_grid, to_fields, wavenumbers, white_spectrum

# Keeps a field without any variance at 0.
TINY = 1e-20
# The taper, in km, at the edges of the frame whose spectrum the noise takes. Hard edges would hatch it.
TAPER_KM = 8.0
# a, b and c of the fit a u + b u / (c - u²) to the half-normal quantile of a share u up to 0.95.
HALF_NORMAL_FIT = (0.9226, 0.4492, 1.3025)


@dataclass(frozen=True)
class NoiseSettings:
    """The numbers that shape members, given each pixel's distribution.

    Attributes:
        slope: The power of the noise on the cells falls with the wavenumber to this exponent.
        outer_km: The wavelength beyond which the power stays level, at the issue time.
        outer_km_per_minute: How fast that grows, as errors reach larger scales.
        banding: The noise forms bands as the newest frame does, times this.
        most_banding: The largest difference of its squared gradients across and along them, over their sum.
        lifetime: A wavelength in km, and the minutes in which such a wave turns by one radian.
        lifetime_exponent: Longer waves live longer, by their length to this exponent.
        longest_km: Waves longer than this live no longer.
        margin: Cells of noise beyond the grid, so that opposite edges have nothing in common.
        steering_sigma: The noise moves with the broad flow smoothed over this many cells, since shear would
            draw it out into streaks.
        texture: The size of the noise on the pixels, against that of the observed detail.
        texture_sigma: The observed detail's size is measured over this many cells.
        texture_fallback: The mean square of encoded rain at which that is half replaced by the whole frame's.
        texture_levels: The rain between these two z decides on the size of the noise on the pixels.
        least_textured: That rain counts as at least this many times its standard deviation.
        reddening: A wavelength in km, and an exponent by which the amplitudes of shorter waves are damped.
            The observed ones come from a few sharp edges, and would look like grain if spread evenly.
        largest_texture: The most of the noise's standard deviation that lies on the pixels: at the issue
            time, when errors are mostly small in scale, and at long lead times.
        texture_minutes: The time constant from the one to the other.
        tile: The side after which the noise on the pixels repeats, in pixels or in km, whichever is more.
        peak_damping: Where a pixel's advected detail is d above its cell, the spread above the median
            shrinks by exp(-peak_damping d). A cell's whole spread would triple the peak of a small storm.
        stratified: Spread the members evenly over each pixel's distribution, in pairs of opposite noise.
            Otherwise they are independent.
        groups: The fewest and the most pairs that are stratified together. Fewer would have no tails, and
            more take time by their square.
        softness: Noise values on the cells that are closer than this share their ranks; see `stratify`.
        pixel_softness: The same on the pixels, where the noise is stratified again once it has its texture.
        pixel_strength: How far it is moved there. At 1 the wettest member would be flat, and have no tail.
    """

    slope: float = 2.7
    outer_km: float = 10.0
    outer_km_per_minute: float = 2.0
    banding: float = 2.0
    most_banding: float = 0.6
    lifetime: Sequence[float] = (16, 25)
    lifetime_exponent: float = 0.7
    longest_km: float = 800.0
    margin: int = 32
    steering_sigma: float = 20.0
    texture: float = 0.95
    texture_sigma: float = 10.0
    texture_fallback: float = 0.001
    texture_levels: Sequence[float] = (0.5, 2.0)
    least_textured: float = 0.5
    reddening: Sequence[float] = (8, 0.2)
    largest_texture: Sequence[float] = (0.85, 0.33)
    texture_minutes: float = 25.0
    tile: int = 128
    peak_damping: float = 2.0
    stratified: bool = True
    groups: Sequence[int] = (4, 10)
    softness: float = 0.25
    pixel_softness: float = 0.07
    pixel_strength: float = 0.8

    def __post_init__(self) -> None:
        require_count("model.noise.margin", self.margin, least=2)
        require_count("model.noise.tile", self.tile, least=2)


class Waves:
    """Periodic Gaussian fields whose waves each turn at a random rate.

    So a field is a function of the lead time alone: any time step gives the same weather.

    Args:
        count: How many fields.
        grid: Their rows and columns.
        spacing_km: The distance between their points.
        settings: The lifetimes.
        generator: On the CPU, so that a seed means the same on any device.
        device: Where the fields are wanted.

    Attributes:
        frequencies: Of each wave of the half spectrum, in cycles a km.
    """

    def __init__(
        self,
        count: int,
        grid: Sequence[int],
        spacing_km: float,
        settings: NoiseSettings,
        generator: torch.Generator,
        device: torch.device,
    ) -> None:
        self.grid = grid
        self.frequencies = wavenumbers(grid, device) / (2 * math.pi * spacing_km)
        normal = torch.randn(3, count, *self.frequencies.shape, generator=generator)
        normal = normal.to(device, non_blocking=True)
        self._start = white_spectrum(normal[:2].movedim(0, -1).contiguous())
        wavelength_km, minutes = settings.lifetime
        relative = self.frequencies.clamp(min=1 / settings.longest_km) * wavelength_km
        self._rates = normal[2] * relative**settings.lifetime_exponent / minutes

    def at(self, lead: float, amplitudes: Tensor) -> Tensor:
        """The fields (count, rows, columns) of variance 1, with a half spectrum of these `amplitudes`."""
        scaled = amplitudes * (2 * amplitudes.square().sum(1).sum() + TINY).rsqrt()
        angles = self._rates * lead
        return to_fields(self._start * torch.complex(angles.cos() * scaled, angles.sin() * scaled))


class EnsembleNoise:
    """The noise of one forecast: a power law on the cells, and the observed detail's spectrum on the pixels.

    Args:
        settings: The model's.
        members: The size of the ensemble.
        seed: Fixes the noise.
        rain: (h, w), the newest frame's encoded rain on the cells.
        detail: (H, W), by how much each pixel of the newest frame stands out from the cells.
        spacings_km: The side of a cell, and of a pixel.

    Attributes:
        fields: How many fields of noise there are. If they are stratified, each serves two members.
        groups: The fields that are stratified together.
    """

    def __init__(
        self,
        settings: NoiseSettings,
        members: int,
        seed: int,
        rain: Tensor,
        detail: Tensor,
        spacings_km: Sequence[float],
    ) -> None:
        self.settings = settings
        self.fields = math.ceil(members / 2) if settings.stratified else members
        self.groups = []
        fewest, most = settings.groups
        if settings.stratified and self.fields >= fewest:
            count = math.ceil(self.fields / most)
            self.groups = [
                slice(self.fields * index // count, self.fields * (index + 1) // count)
                for index in range(count)
            ]

        generator = torch.Generator().manual_seed(seed)
        cell_km, pixel_km = spacings_km
        grid = periodic_grid(rain.shape[0], rain.shape[1], settings.margin)
        tile = settings.tile * max(1, min(round(1 / pixel_km), math.ceil(max(detail.shape) / settings.tile)))
        self._coarse = Waves(self.fields, grid, cell_km, settings, generator, detail.device)
        self._fine = Waves(self.fields, (tile, tile), pixel_km, settings, generator, detail.device)
        self._squared_frequencies = self._coarse.frequencies.square() * _banding(rain, grid, settings)

        # The sum of a frame's tiles has the frame's spectrum, at the wavenumbers of a tile.
        height, width = detail.shape
        along_y, along_x = (_taper(side, TAPER_KM / pixel_km, detail.device) for side in detail.shape)
        padded = F.pad(detail * along_y[:, None] * along_x, (0, -width % tile, 0, -height % tile))
        folded = reduce(padded, "(i y) (j x) -> y x", "sum", y=tile, x=tile)
        wavelength_km, exponent = settings.reddening
        damping = (1 + (self._fine.frequencies * wavelength_km).square()) ** (-exponent / 2)
        self._fine_amplitudes = torch.fft.rfft2(folded).abs() * damping

    def on_cells(self, lead: float, departures: Tensor) -> Tensor:
        """The noise (fields, h, w) of the air that was at `departures` (1, 2, h, w) at the issue time."""
        settings = self.settings
        outer_km = settings.outer_km + settings.outer_km_per_minute * lead
        amplitudes = (self._squared_frequencies + outer_km**-2) ** (-settings.slope / 4)
        fields = F.pad(self._coarse.at(lead, amplitudes)[None], (0, 1, 0, 1), mode="circular")
        rows, columns = self._coarse.grid
        wrapped = torch.stack([departures[:, 0] % columns, departures[:, 1] % rows], dim=1)
        noise = sample_at(fields, wrapped)[0] * _interpolated_variance(amplitudes, wrapped[0]).rsqrt()
        for group in self.groups:
            stratify(noise[group], settings.softness)
        return noise

    def on_tile(self, lead: float) -> Tensor:
        """The noise of the pixels, (fields, tile, tile), where the air was at the issue time."""
        return self._fine.at(lead, self._fine_amplitudes)


def _taper(length: int, edge: float, device: torch.device) -> Tensor:
    """A window of this length that rises from 0 to 1 over `edge` points at each end."""
    centres = torch.arange(length, device=device) + 0.5
    share = (torch.minimum(centres, length - centres) / edge).clamp(max=1)
    return torch.sin(share * math.pi / 2).square()


def _interpolated_variance(amplitudes: Tensor, points: Tensor) -> Tensor:
    """The variance (h, w) that bilinear reading at `points` (2, h, w) leaves of noise with this spectrum."""
    covariances = torch.fft.irfft2(amplitudes.square())
    with_neighbour = torch.stack([covariances[0, 1], covariances[1, 0]]) / covariances[0, 0]
    offsets = points.frac()
    return (1 - 2 * offsets * (1 - offsets) * (1 - with_neighbour[:, None, None])).prod(0)


def _banding(rain: Tensor, grid: Sequence[int], settings: NoiseSettings) -> Tensor:
    """A factor on each squared frequency of `grid`, under 1 for waves that run across the rain's bands."""
    gradients = with_gradients(rain[None, None])[0, 0]
    slopes = torch.complex(gradients[1], gradients[2])
    # Squaring a complex number doubles its angle, so that the two flanks of a band add up.
    across = settings.banding * slopes.square().sum(1).sum() / (slopes.abs().square().sum(1).sum() + TINY)
    across = across / (across.abs() / settings.most_banding).clamp(min=1)
    along_y = torch.fft.fftfreq(grid[0], device=rain.device)[:, None]
    along_x = torch.fft.rfftfreq(grid[1], device=rain.device)
    return 1 - across.abs() * torch.cos(2 * torch.atan2(along_y, along_x) - across.angle())


def stratify(noise: Tensor, softness: float, strength: float = 1.0) -> Tensor:
    """Move fields (N, ...) towards the normal quantiles of their ranks among them and their negatives.

    Independent members leave gaps in a pixel's distribution and crowd elsewhere, which costs 4% of CRPS.

    Args:
        noise: It is changed in place, to a variance of about 1 at each point.
        softness: Values closer than this share their ranks, which keeps the fields continuous.
        strength: How far they move, from 0 to 1.
    """
    count = len(noise)
    sizes = noise.abs().mul_(0.5 / softness)
    # Ranks count from the middle of all 2 N values, and a field's own negative is the first that it passes.
    ranks = (2 * sizes).clamp_(max=0.5).add_((count - 1) / 2)
    for apart in range(1, count):
        ahead = (sizes[apart:] - sizes[:-apart]).clamp_(-0.5, 0.5)
        ranks[apart:].add_(ahead)
        ranks[:-apart].sub_(ahead)
    quantiles = _half_normal_quantiles(ranks, count).copysign_(noise)
    return noise.mul_(1 - strength).add_(quantiles, alpha=strength * _quantile_scale(count))


def _half_normal_quantiles(ranks: Tensor, count: int) -> Tensor:
    """In place, √2 erfinv(ranks / count) to within 0.02 for up to ten fields, in a third of its time."""
    linear, curved, pole = HALF_NORMAL_FIT
    denominator = torch.addcmul(ranks.new_full((), pole * count), ranks, ranks, value=-1 / count)
    return torch.addcdiv(ranks * (linear / count), ranks, denominator, value=curved, out=ranks)


@cache
def _quantile_scale(count: int) -> float:
    """The factor that gives a variance of 1 to the quantiles of `count` evenly spread ranks."""
    ranks = torch.arange(count, device="cpu") + 0.5
    return _half_normal_quantiles(ranks, count).square().mean().rsqrt().item()
