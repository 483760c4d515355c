"""Missing radar for tiled methods, whose networks know no missing value and would take it for dry weather."""

from collections.abc import Iterator
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from openstl_llmdiff.core.encoding import MISSING
from openstl_llmdiff.core.scale import to_unit
from openstl_llmdiff.motion.advection import distance_outside, pixel_coordinates, sample_at
from openstl_llmdiff.motion.flow import optical_flow

MOTION_FRAMES = 4  # Older frames add little to the motion, at the same cost each.
# The second pass knows the motion inside the gaps. On MRMS it cut the error by a fifth; a third gains little.
FILLING_PASSES = 2


def motion_of(frames: Tensor) -> Tensor:
    """Frames (T, H, W) on 0..1, without gaps -> their motion (1, 2, H, W) in pixels a frame."""
    return optical_flow(frames[None, -MOTION_FRAMES:])


def speed_of_one_pixel(pixel_km: tuple[float, float], minutes: float) -> Tensor:
    """(2, 1, 1): the km/min towards the east and the south that a flow of one pixel a frame stands for."""
    height_km, width_km = pixel_km
    return torch.tensor([width_km, height_km]).view(2, 1, 1) / minutes


def fill_gaps(codes: Tensor) -> Tensor:
    """Observed codes (T, H, W), with 255 for missing -> frames on 0..1 without gaps.

    A gap shows the same air as another frame saw it. Air that no frame saw is like the air around it.
    """
    frames, missing = to_unit(codes), codes == MISSING
    if not missing.any():
        return frames
    # A radar that drops out would look like motion, so for a first estimate all frames get the same gaps.
    filled = _fill_from_around(frames.masked_fill(missing.any(dim=0), torch.nan))
    frames.masked_fill_(missing, torch.nan)
    for _ in range(FILLING_PASSES):
        filled = _fill_from_around(_fill_along(frames, motion_of(filled)))
    return filled


def _fill_along(frames: Tensor, flow: Tensor) -> Tensor:
    """Carry each frame (T, H, W) into the NaNs of the next, and then into those of the one before."""
    filled = frames.clone()
    forwards = range(len(frames))
    for order, displacement in (forwards, -flow), (forwards[::-1], flow):
        same_air = pixel_coordinates(flow) + displacement
        for source, target in pairwise(order):
            carried = sample_at(filled[None, None, source], same_air)[0, 0]
            filled[target] = torch.where(filled[target].isnan(), carried, filled[target])
    return filled


def _fill_from_around(frames: Tensor) -> Tensor:
    """Replace each NaN of (T, H, W) by the mean of the nearest values, found on ever coarser grids."""
    missing = frames.isnan()
    size = frames.shape[-2:]
    if not missing.any() or max(size) == 1:
        return frames.nan_to_num()
    sums = F.avg_pool2d(frames.nan_to_num(), 2, ceil_mode=True)
    counts = F.avg_pool2d((~missing).float(), 2, ceil_mode=True)
    coarse = _fill_from_around(sums / counts)
    surroundings = F.interpolate(coarse[None], size, mode="bilinear")[0]
    return torch.where(missing, surroundings, frames)


def unseen_air(covered: Tensor, flow: Tensor) -> Iterator[Tensor]:
    """For each time step without end, whether the air over a pixel (H, W) comes from where no radar looked.

    Args:
        covered: (H, W), the coverage of the newest frame.
        flow: (1, 2, H, W) in pixels a step.
    """
    coverage = covered.float()[None, None]
    departure_points = pixel_coordinates(flow) - flow
    while True:
        from_gap = sample_at(coverage, departure_points) < 0.5
        from_outside = distance_outside(departure_points) > 0.5
        yield (from_gap | from_outside)[0, 0]
        departure_points = departure_points - sample_at(flow, departure_points)
