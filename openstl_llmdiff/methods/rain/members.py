"""From each cell's distribution to members on the radar's own pixels."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from openstl_llmdiff.methods.rain.distribution import DETAIL_GAIN, MEDIAN, SLOPES, QuantileMap
from openstl_llmdiff.methods.rain.noise import TINY, EnsembleNoise, NoiseSettings, stratify
from openstl_llmdiff.motion.advection import pixel_coordinates, sample_at
from openstl_llmdiff.motion.scene import Scene, rescale_points
from openstl_llmdiff.motion.smoothing import enlarge, smooth

# Pixels are worked on in strips of this many values. On a CPU a strip then stays in the cache through all of
# its steps. A GPU wants few launches, and its strips only bound the memory.
CPU_STRIP, GPU_STRIP = 400_000, 50_000_000
# The most cells that a cubic interpolation reaches to either side.
REACH = 2
# A strip's interpolation costs the square of its rows, which outweighs the rest on a narrow grid.
MOST_CPU_ROWS = 64


class Upsampler:
    """Interpolates fields from cells to pixels: first along the rows, and then down one strip at a time.

    Args:
        cells: The rows and columns of the fields.
        pixels: Those of the result, over the same area.
        mode: "bilinear" or "bicubic".
        device: Where the fields are.
    """

    def __init__(self, cells: Sequence[int], pixels: Sequence[int], mode: str, device: torch.device) -> None:
        self.mode = mode
        self.width = pixels[1]
        self._weights = self._resized(torch.eye(cells[0], device=device)[None], pixels[0], cells[0])[0]

    def widen(self, fields: Tensor) -> Tensor:
        """Fields (C, h, w) -> (C, h, W)."""
        return self._resized(fields, fields.shape[1], self.width)

    def strip(self, widened: Tensor, rows: slice) -> Tensor:
        """Widened fields (C, h, W) -> these `rows` of the pixels, (C, rows, W)."""
        pixels, cells = self._weights.shape
        first = max(rows.start * cells // pixels - REACH, 0)
        last = math.ceil(rows.stop * cells / pixels) + REACH
        weights = self._weights[rows, first:last]
        return torch.bmm(weights.expand(len(widened), -1, -1), widened[:, first:last])

    def _resized(self, fields: Tensor, height: int, width: int) -> Tensor:
        # With antialias, PyTorch works one axis at a time and skips an axis that keeps its length.
        return F.interpolate(fields[None], (height, width), mode=self.mode, antialias=True)[0]


class MemberSampler:
    """Draws the members of one forecast, a lead time at a time.

    Args:
        scene: The issue time on the cells.
        newest: Its frame (H, W) in mm/h, with NaN for missing.
        pixel_km: The side of a pixel.
        distribution: The model's.
        settings: The model's.
        members: The size of the ensemble.
        seed: Fixes the noise.
    """

    def __init__(
        self,
        scene: Scene,
        newest: Tensor,
        pixel_km: float,
        distribution: QuantileMap,
        settings: NoiseSettings,
        members: int,
        seed: int,
    ) -> None:
        self.scene = scene
        self.distribution = distribution
        self.settings = settings
        self.members = members
        self.size = newest.shape
        # In one unit of encoded rain. Powers of 2 take half as long as those of e.
        self._powers_of_two = scene.settings.encoding.divisor / math.log(2)
        encoded = scene.settings.encoding.encode(newest)
        self._detail = (encoded - enlarge(scene.rain, self.size)[0, 0]).nan_to_num_()
        self._detail_size = self._local_size(self._detail, encoded.nan_to_num())
        spacings_km = scene.settings.cell_km, pixel_km
        self._noise = EnsembleNoise(settings, members, seed, scene.rain[0, 0], self._detail, spacings_km)
        self._texture_levels = torch.tensor([settings.texture_levels]).to(newest, non_blocking=True)
        self._pixels = pixel_coordinates(newest)
        self._cell_centres = rescale_points(pixel_coordinates(scene.rain), scene.size, self.size)
        # Linear interpolation would show the cells in the noise, and cubic could make a slope negative.
        self._linear = Upsampler(scene.size, self.size, "bilinear", newest.device)
        self._cubic = Upsampler(scene.size, self.size, "bicubic", newest.device)

    def draw(self, lead: float, maps: Tensor, seen: Tensor, departures: Tensor) -> tuple[Tensor, Tensor]:
        """The members of one lead time.

        Args:
            lead: In minutes.
            maps: Each cell's distribution, (C, h, w).
            seen: (1, h, w), 1 where the air comes from covered ground.
            departures: (2, 2, h, w), in cells: where the rain comes from, and where the noise does.

        Returns:
            The members (M, H, W) in mm/h, and where their air is unseen, (H, W).
        """
        gain = maps[DETAIL_GAIN] * seen
        texture = self._texture(lead, maps, gain, departures[1:])
        shifts = rescale_points(departures, self.scene.size, self.size) - self._cell_centres
        exponents = self._powers_of_two * torch.cat([gain, maps[MEDIAN], maps[SLOPES]])
        fields = self._linear.widen(torch.cat([*shifts, seen, texture, exponents]))
        coarse_noise = self._cubic.widen(self._noise.on_cells(lead, departures[1:]))
        tile = self._noise.on_tile(lead)

        height, width = self.size
        signs = 2 if self.settings.stratified else 1
        members = _empty((self._noise.fields, signs, height, width), maps.device)
        unseen = maps.new_empty(height, width, dtype=torch.bool)
        strip_values, most_rows = (CPU_STRIP, MOST_CPU_ROWS) if maps.is_cpu else (GPU_STRIP, height)
        strip_rows = min(math.ceil(strip_values / (self._noise.fields * width)), most_rows)
        for top in range(0, height, strip_rows):
            rows = slice(top, min(top + strip_rows, height))
            strip = self._linear.strip(fields, rows)
            shifts, (seen, texture, gain, median, *slopes) = strip[:4].unflatten(0, (2, 2)), strip[4:]
            rain_origins, noise_origins = shifts.add_(self._pixels[:, rows]).round_().int()
            torch.lt(seen, 0.5, out=unseen[rows])
            self._add_detail(gain.mul_(self._detail_at(rain_origins)), median, slopes)
            z = self._mixed(self._cubic.strip(coarse_noise, rows), tile, noise_origins, texture)
            self._write_rain(z, median, slopes, members[:, :, rows])
        return members.flatten(0, 1)[: self.members], unseen

    def _local_size(self, detail: Tensor, rain: Tensor) -> Tensor:
        """The root mean square of the detail around each cell over that of the rain, (1, 1, h, w)."""
        sums = torch.stack([detail, rain]).square_()[None]
        sums = F.interpolate(sums, self.scene.size, mode="bilinear", antialias=True)
        overall = sums.mean(3, keepdim=True).mean(2, keepdim=True)
        overall = overall / (overall[:, 1:] + TINY)
        local = smooth(sums, self.settings.texture_sigma) + self.settings.texture_fallback * overall
        return (local[:, :1] / (local[:, 1:] + TINY)).sqrt()

    def _texture(self, lead: float, maps: Tensor, gain: Tensor, departures: Tensor) -> Tensor:
        """The share of z, (1, h, w), that noise on the pixels needs to make up for the faded detail."""
        settings = self.settings
        faded = (1 - gain.square()).clamp(min=0).sqrt()
        lost_detail = sample_at(self._detail_size, departures)[0] * faded
        # Detail grows with the rain. At an even size it would scatter specks where rain is unlikely.
        quantiles = self.distribution.quantiles(maps.flatten(1)[None], self._texture_levels)
        lower, upper = quantiles.view(2, *gain.shape)
        slope = (upper - lower) / (settings.texture_levels[1] - settings.texture_levels[0])
        rain_in_z = ((lower + upper) / 2 / (slope + TINY)).clamp(min=settings.least_textured)
        early, late = settings.largest_texture
        largest = late + (early - late) * math.exp(-lead / settings.texture_minutes)
        return (settings.texture * lost_detail * rain_in_z).clamp(max=largest)

    def _detail_at(self, pixels: Tensor) -> Tensor:
        height, width = self.size
        x, y = pixels
        index = x.clamp(0, width - 1).add_(y.clamp(0, height - 1), alpha=width)
        return self._detail.flatten().index_select(0, index.flatten()).view_as(x)

    def _add_detail(self, detail: Tensor, median: Tensor, slopes: Sequence[Tensor]) -> None:
        """Shift the map of each pixel by its `detail`, and damp the upper slopes of those that stand out."""
        median += detail
        damping = detail.relu_().mul_(-self.settings.peak_damping / self._powers_of_two).exp_()
        for slope, (low, _) in zip(slopes, self.distribution.pieces, strict=True):
            if low >= 0:
                slope *= damping

    def _mixed(self, coarse: Tensor, tile: Tensor, origins: Tensor, texture: Tensor) -> Tensor:
        """The noise of the cells (N, rows, W) with that of the tile at `origins`, which gets `texture`."""
        side = tile.shape[-1]
        x, y = origins % side
        index = x.add_(y, alpha=side).flatten().long()
        fine = tile.flatten(1).gather(1, index.expand(len(tile), -1)).view_as(coarse)
        z = coarse.mul_((1 - texture.square()).sqrt_()).addcmul_(fine, texture)
        for group in self._noise.groups:
            stratify(z[group], self.settings.pixel_softness, self.settings.pixel_strength)
        return z

    def _write_rain(self, z: Tensor, median: Tensor, slopes: Sequence[Tensor], out: Tensor) -> None:
        """The quantile map and `LogRainEncoding.decode`, in place, as most of a forecast's time goes here.

        Args:
            z: The noise, (N, rows, W).
            median: Each pixel's, (rows, W), in powers of two.
            slopes: The same for each piece of the map.
            out: (N, 1 or 2, rows, W), for the rain at z and at -z. One is on each side of the median.
        """
        settings = self.scene.settings
        knee = settings.encoding.knee
        median = median + math.log2(knee)
        sizes = z.abs()
        drier, wetter = (self._side_of_map(sign, sizes, median, slopes) for sign in (-1, 1))
        is_wetter = torch.gt(z, 0, out=sizes)
        for rain_out, ends in zip(out.unbind(1), [(drier, wetter), (wetter, drier)], strict=False):
            rain = torch.lerp(*ends, is_wetter, out=z).exp2_().sub_(knee)
            F.threshold(rain, settings.least_rate, 0, inplace=True)
            torch.clamp(rain, max=self.distribution.largest_rate, out=rain_out)

    def _side_of_map(self, sign: int, sizes: Tensor, median: Tensor, slopes: Sequence[Tensor]) -> Tensor:
        """The map at `sign * sizes`, for which only the pieces on that side of 0 count."""
        pieces = []
        for slope, piece in zip(slopes, self.distribution.pieces, strict=True):
            near, far = sorted(sign * knot for knot in piece)
            if near >= 0:
                pieces.append((slope, near, far))
                median = median.sub(slope, alpha=sign * near)
        (slope, near, far), *others = pieces
        clamped = sizes.clamp(near, far)
        values = torch.addcmul(median, clamped, slope, value=sign)
        for slope, near, far in others:
            values.addcmul_(torch.clamp(sizes, near, far, out=clamped), slope, value=sign)
        return values


def _empty(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """NumPy asks Linux for huge pages and PyTorch does not, which costs a tenth of a forecast's time."""
    if device.type == "cpu":
        return torch.from_numpy(np.empty(shape, np.float32))
    return torch.empty(shape, device=device)
