"""One forecast on a grid of any size and for any number of lead times, from a method's fixed task."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from mmengine.logging import print_log
from numpy.typing import NDArray
from torch import Tensor

from openstl_llmdiff.core.checks import require_count
from openstl_llmdiff.core.errors import ConfigError
from openstl_llmdiff.core.scale import to_codes
from openstl_llmdiff.core.shape import Shape
from openstl_llmdiff.methods.sampling import Sampling

MOST_ROUNDS = 50
MOST_VALUES = 2**33  # 32 GiB of float32

Predict = Callable[[Tensor, Sequence[str], Sampling], dict[str, Tensor]]


def roll_out(
    predict: Predict, shape: Shape, observed: Tensor, sampling: Sampling, leads: int | None
) -> NDArray[np.float32]:
    """Frames (T, 1, H, W) on 0..1 -> codes (members, leads, H, W). A member goes on from its own frames."""
    leads = shape.predicted if leads is None else leads
    height, width = observed.shape[-2:]
    replace(shape, height=height, width=width).check(observed[None])
    _check_size(shape, sampling.members, leads, height * width)
    if leads > shape.predicted:
        message = f"Lead times {shape.predicted + 1} to {leads} are past the model's trained range."
        print_log(message, "current", logging.WARNING)

    def advance(frames: Tensor, name: str, members: int) -> Tensor:
        forecast = predict(frames[None], [name], replace(sampling, members=members))["forecast"][0]
        return forecast.mul_(_within_reach(frames, shape))

    observed = F.pad(observed, (0, max(0, shape.width - width), 0, max(0, shape.height - height)))
    first = advance(observed, "forecast", sampling.members)
    # Where it can, the result takes the place of the first round, so that an ensemble is held only once.
    size = sampling.members, leads, height, width
    codes = first[:, :, 0] if first.is_cpu and first[:, :, 0].shape == size else torch.empty(size)
    for number, frames in enumerate(first):
        while len(frames) < leads:
            latest = torch.cat([observed, frames[-shape.observed :]])[-shape.observed :]
            frames = torch.cat([frames, advance(latest, f"forecast:{number}:{len(frames)}", 1)[0]])
        codes[number] = to_codes(frames[:leads, 0, :height, :width])
    codes[len(first) :] = codes[0]
    return codes.contiguous().numpy()


def _check_size(shape: Shape, members: int, leads: int, pixels: int) -> None:
    require_count("The number of lead times", leads)
    if leads > MOST_ROUNDS * shape.predicted:
        raise ConfigError(
            f"This model goes to {MOST_ROUNDS * shape.predicted} lead times at most, not {leads}."
        )
    if members * leads * pixels > MOST_VALUES:
        raise ConfigError(
            f"{members} members of {leads} frames of {pixels:,} pixels would take over 32 GiB: "
            "ask for fewer at a time."
        )


def _within_reach(frames: Tensor, shape: Shape) -> Tensor:
    """Whether a pixel (H, W) has observed rain within one tile. Beyond, a model has no ground for any."""
    wet = to_codes(frames.amax((0, 1))) > 5  # lower codes stand for no rain
    for side in shape.width, shape.height:
        counts = F.pad(wet, (side + 1, side)).cumsum(1, dtype=torch.int32)
        wet = (counts[:, 2 * side + 1 :] > counts[:, : -2 * side - 1]).T
    return wet
