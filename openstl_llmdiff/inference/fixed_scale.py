"""Serving any radar with a tiled method, which knows one pixel size and one time step."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from openstl_llmdiff.core.encoding import MISSING, VIL_CURVE
from openstl_llmdiff.core.text import counted
from openstl_llmdiff.methods.base import Lead, Method
from openstl_llmdiff.methods.gaps import speed_of_one_pixel
from openstl_llmdiff.methods.horizon import range_warnings
from openstl_llmdiff.motion.advection import pixel_coordinates, sample_at
from openstl_llmdiff.radar.conversion import averaging_factor, block_means
from openstl_llmdiff.radar.observation import Observation

HIGHEST_FORECAST, HIGHEST_INPUT = VIL_CURVE.decode(np.array([MISSING, MISSING - 1.0])).tolist()


def steps_to(minutes: float, step: float) -> int:
    """How many time steps reach `minutes`. The rounding keeps 0.3 / 0.1 from counting as 4."""
    return math.ceil(round(minutes / step, 6))


def on_model_grid(observation: Observation, method: Method, horizon: float) -> Observation:
    """Average the pixels to the method's size, and add a warning for what lies beyond the method's range."""
    factor = averaging_factor(observation.grid, method.scale.pixel_km, observation.sources[-1])
    if factor > 1:
        frames = block_means(observation.frames, factor)
        observation = replace(observation, frames=frames, grid=observation.grid.coarsened(factor), codes=None)
    warnings = [*observation.warnings, *range_warnings(method.shape, steps_to(horizon, method.scale.minutes))]
    if observation.codes is None and (capped := int((observation.frames > HIGHEST_INPUT).sum())):
        warnings.append(f"The input has {counted(capped, 'value')} held at the top of the model's scale.")
    return replace(observation, warnings=tuple(warnings))


def stream_tiled(
    method: Method, observation: Observation, lead_minutes: Sequence[float], members: int, seed: int
) -> Iterator[Lead]:
    """`method.stream` for any lead times: those between its steps are interpolated along the motion."""
    step, pixel_km = method.scale.minutes, observation.grid.sides
    count = steps_to(lead_minutes[-1], step)
    frames = torch.from_numpy(observation.frames)
    if observation.codes is None:
        own_minutes = [step * number for number in range(1, count + 1)]
        leads = method.stream(frames, observation.ages.tolist(), pixel_km, own_minutes, members, seed)
    else:
        leads = method.stream_from_codes(torch.from_numpy(observation.codes), pixel_km, count, members, seed)
    steps = np.round(np.divide(lead_minutes, step), 6).tolist()
    if steps == list(range(1, count + 1)):
        return leads
    return _interpolated(leads, frames[-1].nan_to_num(), steps, speed_of_one_pixel(pixel_km, step))


def _interpolated(
    leads: Iterator[Lead], newest: Tensor, steps: Sequence[float], unit_speed: Tensor
) -> Iterator[Lead]:
    """The forecast after each of the ascending `steps`, which need not be whole.

    Args:
        leads: The forecast after 1, 2 ... steps.
        newest: (H, W), the frame at step 0.
        steps: In units of the method's time step, all above 0.
        unit_speed: (2, 1, 1), the km/min of one pixel a step.
    """
    earlier, later, reached = newest[None], next(leads), 1
    for step in steps:
        while reached < step:
            earlier, later, reached = later.members, next(leads), reached + 1
        assert later.motion is not None
        flow = later.motion[None] / unit_speed
        remaining = reached - step
        # Both neighbours are moved to where the air is at this time. A plain blend would halve each peak.
        forwards = _moved(earlier, (1 - remaining) * flow)
        backwards = _moved(later.members, -remaining * flow)
        yield later._replace(members=torch.lerp(backwards, forwards, remaining))


def _moved(fields: Tensor, displacement: Tensor) -> Tensor:
    """Fields (M, H, W), displaced by (1, 2, H, W) pixels."""
    return sample_at(fields[None], pixel_coordinates(displacement) - displacement)[0]
