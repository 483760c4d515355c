"""What all datasets share: the splits, the form of a sample, its augmentation and fixed subsets."""

from typing import TypedDict

import numpy as np
import torch
from torch import Tensor

from openstl_llmdiff.core.checks import require_count

SPLITS = ("train", "val", "test")


class Sample(TypedDict):
    """uint8 codes of shape (T, 1, H, W), and a name of the form `<event>:<frame>`."""

    observed: Tensor
    target: Tensor
    id: str


def make_sample(frames: Tensor, observed: int, name: str, augment: bool) -> Sample:
    """A sample of the window `frames` (T, 1, H, W), whose first `observed` are the model's input."""
    if augment:
        frames = random_symmetry(frames)
    return Sample(observed=frames[:observed], target=frames[observed:], id=name)


def random_symmetry(frames: Tensor) -> Tensor:
    """One of the flips and rotations that keep the shape of (..., H, W), from torch's global generator."""
    is_square = frames.shape[-2] == frames.shape[-1]
    choice = random_index(8 if is_square else 4)
    mirror_columns, mirror_rows, transpose = choice & 1, choice & 2, choice & 4
    mirrored_axes = [axis for axis, mirror in ((-1, mirror_columns), (-2, mirror_rows)) if mirror]
    frames = frames.flip(mirrored_axes)
    return frames.mT.contiguous() if transpose else frames


def random_index(count: int) -> int:
    """A number from 0 to `count - 1`, from torch's global generator, which training seeds for each sample."""
    return int(torch.randint(count, ()))


def fixed_subset(count: int, subset: int | None) -> np.ndarray:
    """The indices, in order, of a fixed random choice of at most `subset` of `count` samples, or of all."""
    if subset is not None:
        require_count("subset", subset)
    # Unlike Generator, RandomState gives the same numbers in every NumPy version.
    return np.sort(np.random.RandomState(0).permutation(count)[:subset])
