"""Between a grid of pixels and a coarser grid of square patches, in plain PyTorch."""

from torch import Tensor


def fold_patches(pixels: Tensor, side: int) -> Tensor:
    """(..., H, W, C) -> (..., H / side, W / side, side * side * C), with a patch's pixels row by row."""
    return _by_patch(pixels, side).transpose(-4, -3).flatten(-3)


def unfold_patches(patches: Tensor, side: int) -> Tensor:
    """The inverse of `fold_patches`."""
    return _by_pixel_row(patches, side).flatten(-5, -4).flatten(-3, -2)


def add_patches(pixels: Tensor, patches: Tensor) -> Tensor:
    """`pixels + unfold_patches(patches, side)`, without the copy that unfolding makes."""
    side = pixels.shape[-2] // patches.shape[-2]
    total = _by_patch(pixels, side) + _by_pixel_row(patches, side)
    return total.reshape(pixels.shape)


def _by_patch(pixels: Tensor, side: int) -> Tensor:
    """(..., H, W, C) -> a view (..., H / side, side, W / side, side, C)."""
    return pixels.unflatten(-2, (-1, side)).unflatten(-4, (-1, side))


def _by_pixel_row(patches: Tensor, side: int) -> Tensor:
    """(..., h, w, side * side * C) -> a view (..., h, side, w, side, C)."""
    return patches.unflatten(-1, (side, side, -1)).transpose(-4, -3)
