"""The radially averaged power spectrum, which shows the scales that a forecast smooths away."""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from openstl_llmdiff.core.encoding import TOP_CODE
from openstl_llmdiff.evaluation.blocks import Block
from openstl_llmdiff.evaluation.totals import Arrays, LeadAccumulator, ratios


class Spectrum(LeadAccumulator):
    """The `spectrum` of the truth, of one member (the members' average power) and of the ensemble mean.

    Fields are on 0..1, and missing pixels are dry in all of them.
    """

    whole_frames = True
    by_event = False

    def measure(self, block: Block) -> dict[str, Tensor]:
        """Average each frame's power over rings of equal wavenumber."""
        frames, height, width = block.valid.shape
        rings = _rings(height, width, block.codes.device)
        coefficients = torch.fft.rfft2(block.codes).flatten(-2)
        powers = {
            "truth": _power(coefficients[0]),
            "member": _power(coefficients[1:]).mean(0),
            # The transform is linear, so the mean needs none of its own.
            "mean": _power(coefficients[1:].mean(0)),
        }
        totals = {"pixels": block.pixels, "wavenumber": block.pixels[:, None] * rings.wavenumbers}
        zeros = rings.weights.new_zeros(frames, len(rings.wavenumbers) + 1)
        for name, power in powers.items():
            totals[name] = zeros.index_add(1, rings.ring_of, power * rings.weights)[:, :-1]
        return totals

    def scores(self, totals: Arrays) -> Arrays:
        """Return nothing: this family is only a diagram."""
        return {}

    def diagrams(self, totals: Arrays) -> dict[str, Any]:
        """Return the wavenumbers, in cycles per pixel, and the three spectra."""
        pixels = totals["pixels"].sum(0)
        spectrum = {"wavenumber": ratios(totals["wavenumber"].sum(0), pixels).tolist()}
        for name in ("truth", "member", "mean"):
            spectrum[name] = ratios(totals[name].sum(0) / TOP_CODE**2, pixels).tolist()
        return {"spectrum": spectrum}


class _Rings(NamedTuple):
    """Each Fourier coefficient's ring and its weight in the ring's mean, and the rings' cycles per pixel.

    One more ring, without a wavenumber, takes the corners, where not every direction is resolved.
    """

    ring_of: Tensor
    weights: Tensor
    wavenumbers: Tensor


@lru_cache(maxsize=4)
def _rings(height: int, width: int, device: torch.device) -> _Rings:
    side = max(height, width)
    ring_count = (side + 1) // 2
    down = torch.fft.fftfreq(height, dtype=torch.float64)
    across = torch.fft.rfftfreq(width).double()
    radius = side * torch.hypot(down[:, None], across)
    ring_of = radius.round().long().clamp(max=ring_count).flatten()
    # A real transform leaves out the mirror image of every column but the first and an even width's last.
    columns = torch.arange(len(across))
    has_mirror_image = (columns > 0) & (2 * columns < width)
    copies = (1 + has_mirror_image.double()).repeat(height)
    weights = copies / ring_of.bincount(copies)[ring_of]
    wavenumbers = torch.arange(ring_count).double() / side
    return _Rings(ring_of.to(device), weights.to(device), wavenumbers.to(device))


def _power(coefficients: Tensor) -> Tensor:
    return coefficients.real.square() + coefficients.imag.square()
