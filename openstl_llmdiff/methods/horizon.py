"""A forecast on a grid of any size and for any number of lead times, from a tiled method's fixed task."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from openstl_llmdiff.core.encoding import LAST_DRY_CODE, MISSING, VIL_CURVE
from openstl_llmdiff.core.errors import DataError
from openstl_llmdiff.core.scale import to_codes
from openstl_llmdiff.core.shape import Shape
from openstl_llmdiff.methods.sampling import Sampling

# A model that goes on from its own frames can run away: after the third hour, rain grew tenfold on a third
# of the tiles that we tried.
LONGEST_ROLL_OUT_MINUTES = 180

Predict = Callable[[Tensor, Sequence[str], Sampling], dict[str, Tensor]]


def as_frames(frames: ArrayLike) -> np.ma.MaskedArray:
    """Whatever holds numbers (T, H, W), such as a tensor or nested lists -> a float32 masked array.

    Raises:
        DataError: If it has another shape, or holds something else.
    """
    if isinstance(frames, Tensor):
        frames = frames.detach().float().cpu()
    try:
        array = np.ma.asarray(frames, dtype=np.float32)
    except (TypeError, ValueError) as error:
        raise DataError("Frames must be one array of numbers, with every frame of the same size.") from error
    if array.ndim != 3 or not array.size:
        raise DataError(f"Frames must have the axes (time, height, width), but their shape is {array.shape}.")
    return array


def as_codes(frames: ArrayLike) -> Tensor:
    """Frames (T, H, W) of codes on 0..255 -> a float32 tensor of its own. Masked pixels become missing.

    Raises:
        DataError: If the frames are not such an array.
    """
    codes = as_frames(frames).filled(MISSING)
    if not ((codes >= 0) & (codes <= MISSING)).all():
        raise DataError("Frames must be codes from 0 to 255, with 255 and not NaN for a missing pixel.")
    return torch.from_numpy(codes.copy())


def range_warnings(shape: Shape, leads: int) -> list[str]:
    """A sentence if `leads` go beyond what the model was trained for, or else none."""
    if leads <= shape.predicted:
        return []
    return [f"Lead times {shape.predicted + 1} to {leads} are past the model's trained range."]


def roll_out(
    predict: Predict, shape: Shape, observed: Tensor, sampling: Sampling, leads: int
) -> Iterator[Tensor]:
    """Forecast in rounds of the model's own length. Each member goes on from its own latest frames.

    Args:
        predict: The method's `predict`.
        shape: The method's task.
        observed: (T, H, W) on 0..1, without gaps.
        sampling: How the members are drawn.
        leads: The number of lead times in all.

    Yields:
        Each round's members (M, T', H, W) on 0..1. A deterministic method gives one member. The next
        round overwrites them.
    """
    height, width = observed.shape[-2:]
    replace(shape, height=height, width=width).check(observed[None, :, None])

    def advance(frames: Tensor, name: str, members: int) -> Tensor:
        """Frames (T, H, W) -> (M, T', H, W). `name` seeds the noise."""
        fields = predict(frames[None, :, None], [name], replace(sampling, members=members))
        return fields["forecast"][0, :, :, 0].mul_(_within_reach(frames, shape))

    padding = (0, max(0, shape.width - width), 0, max(0, shape.height - height))
    observed = F.pad(observed, padding)
    forecast = advance(observed, "forecast", sampling.members)
    histories = [observed] * len(forecast)
    for done in range(0, leads, shape.predicted):
        if done:
            for member, frames in enumerate(histories):
                forecast[member] = advance(frames, f"forecast:{member}:{done}", members=1)[0]
        if done + shape.predicted < leads:
            for member, frames in enumerate(histories):
                histories[member] = torch.cat([frames, forecast[member]])[-shape.observed :].clone()
        yield forecast[:, : leads - done, :height, :width]


def gather_codes(rounds: Iterator[Tensor], members: int, leads: int) -> NDArray[np.float32]:
    """The rounds of `roll_out` -> codes (members, leads, H, W)."""
    done = 0
    for forecast in rounds:
        if done == 0:
            size = (members, leads, *forecast.shape[-2:])
            # Where it can, the result takes the place of the only round, so that an ensemble is held once.
            codes = forecast if forecast.is_cpu and forecast.shape == size else torch.empty(size)
        steps = slice(done, done + forecast.shape[1])
        for member in range(members):
            codes[member, steps] = to_codes(forecast[member % len(forecast)])
        done = steps.stop
    return codes.contiguous().numpy()


def to_linear(forecast: Tensor, members: int) -> Tensor:
    """One lead time of `roll_out` (M, H, W) -> (members, H, W) in mm/h or kg/m², on the CPU."""
    linear = np.empty((members, *forecast.shape[-2:]), dtype=np.float32)
    for member, field in enumerate(forecast.cpu()):
        linear[member] = VIL_CURVE.decode(to_codes(field).numpy())
    linear[len(forecast) :] = linear[0]
    return torch.from_numpy(linear)


def _within_reach(frames: Tensor, shape: Shape) -> Tensor:
    """Whether a pixel (H, W) has observed rain within one tile. Beyond, a model has no ground for any."""
    wet = to_codes(frames.amax(dim=0)) > LAST_DRY_CODE
    # Along the rows and then, transposed, along the columns: a running count finds rain in each window.
    for reach in shape.width, shape.height:
        window = 2 * reach + 1
        counts = F.pad(wet, (reach + 1, reach)).cumsum(dim=1, dtype=torch.int32)
        wet = (counts[:, window:] > counts[:, :-window]).T
    return wet
