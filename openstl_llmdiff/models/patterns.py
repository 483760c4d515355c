"""Earthformer's attention patterns: the cuboids of each layer in a block, by the reference's names."""

import re

from llmdiff_kernels import Cuboids
from openstl_llmdiff.core.errors import ConfigError

_TIME = Cuboids((None, 1, 1))
_SPACE = Cuboids((1, None, None))


def self_pattern(name: str, height: int, width: int) -> list[Cuboids]:
    """The layers of a self-attention block on a grid of `height` x `width` tokens."""
    if name == "axial":
        return [_TIME, Cuboids((1, None, 1)), Cuboids((1, 1, None))]
    if name == "divided_st":
        return [_TIME, _SPACE]
    if match := re.fullmatch(r"video_swin_([1-9]\d*)x([1-9]\d*)", name):
        frames = int(match[1])
        side = min(int(match[2]), height, width)
        size = (frames, side, side)
        return [Cuboids(size), Cuboids(size, shift=(frames // 2, side // 2, side // 2))]
    if match := re.fullmatch(r"spatial_lg_([1-9]\d*)", name):
        side = int(match[1])
        if max(height, width) <= side:
            return [_TIME, _SPACE]
        return [_TIME, Cuboids((1, side, side)), Cuboids((1, side, side), dilated=(True, True, True))]
    raise ConfigError(
        f"'{name}' is not a self-attention pattern: use axial, divided_st, video_swin_PxM or spatial_lg_M."
    )


def cross_pattern(name: str, height: int, width: int) -> list[Cuboids]:
    """The layers of a cross-attention block. Each cuboid spans all frames of both sequences."""
    match = re.fullmatch(r"cross_([1-9]\d*)x\1(_lg|_heter)?", name)
    if not match:
        raise ConfigError(
            f"'{name}' is not a cross-attention pattern: use cross_KxK, cross_KxK_lg or cross_KxK_heter."
        )
    side = min(int(match[1]), height, width)
    size = (None, side, side)
    local = Cuboids(size)
    dilated = Cuboids(size, dilated=(True, True, True))
    shifted = Cuboids(size, shift=(0, side // 2, side // 2))
    return {None: [local], "_lg": [local, dilated], "_heter": [local, dilated, shifted]}[match[2]]
