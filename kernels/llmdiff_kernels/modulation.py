"""A scale and shift for each image and channel, with the skip connection before it and LeakyReLU after it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .arguments import require_tensors
from .backends import Limits, fuses
from .patches import add_patches

MAX_CHANNELS = 2048  # a tile holds all channels of a pixel
MAX_IMAGE_ELEMENTS = 2**30  # offsets within an image, and in the tiles past its end, have 32 bits


def modulate(
    pixels: Tensor,
    scale: Tensor,
    shift: Tensor,
    *,
    patches: Tensor | None = None,
    negative_slope: float = 1.0,
    backend: str = "auto",
) -> Tensor:
    """`leaky_relu((pixels + unfolded patches) * scale + shift)`.

    Args:
        pixels: (..., H, W, C).
        scale: (..., C): a factor for each image and channel.
        shift: Like `scale`.
        patches: (..., H / side, W / side, side * side * C), as `fold_patches` lays them out.
        negative_slope: The activation's slope below 0. At 1 there is no activation.
        backend: See `resolve_backend`.

    Returns:
        A tensor like `pixels`.
    """
    *images, height, width, channels = pixels.shape
    side = 1 if patches is None else max(1, width // patches.shape[-2])
    if height % side or width % side:
        raise ValueError(f"Patches of side {side} do not divide {height} x {width} pixels.")
    require_tensors(
        pixels,
        scale=(scale, (*images, channels)),
        shift=(shift, (*images, channels)),
        patches=(patches, (*images, height // side, width // side, side * side * channels)),
    )
    if fuses(backend, [pixels, scale, shift, patches], image_limits(height * width, channels)):
        from .fused.modulation import Modulate

        return Modulate.apply(pixels, patches, scale, shift, negative_slope)
    total = pixels if patches is None else add_patches(pixels, patches)
    result = torch.addcmul(shift[..., None, None, :], total, scale[..., None, None, :])
    if negative_slope != 1:
        result = F.leaky_relu(result, negative_slope, inplace=negative_slope >= 0)
    return result.to(pixels.dtype)


def image_limits(pixels: int, channels: int) -> Limits:
    """The limits of the kernels that work through channels-last images."""
    return {
        "channels": (channels, MAX_CHANNELS),
        "elements in an image": (pixels * channels, MAX_IMAGE_ELEMENTS),
    }
