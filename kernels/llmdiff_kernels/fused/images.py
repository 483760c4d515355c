"""How kernels work through channels-last images, which lie in memory as (images, pixels, channels).

A tile is some pixels with all their channels. A program takes one chunk of one image, a tile at each step.
"""

import functools
from dataclasses import dataclass

import triton
import triton.language as tl

from .launch import TILE_ELEMENTS

MIN_STEPS = 8  # so that the partial sums that a program writes are small beside what it reads
MAX_CHUNKS = 256  # so that one program can hold the partial sums of a whole image


@dataclass(frozen=True)
class Tiling:
    """What a kernel knows of the images at compile time. Their number is not part of it."""

    pixels: int
    channels: int
    rows: int  # pixels in a tile
    columns: int  # `channels` rounded up to a power of two
    steps: int  # tiles in a chunk
    chunks: int  # in an image


@functools.cache
def tiling_of(pixels: int, channels: int) -> Tiling:
    """The `Tiling` of images of this size."""
    columns = triton.next_power_of_2(channels)
    rows = TILE_ELEMENTS // columns
    tiles = triton.cdiv(pixels, rows)
    steps = min(tiles, max(MIN_STEPS, triton.cdiv(tiles, MAX_CHUNKS)))
    return Tiling(pixels, channels, rows, columns, steps, chunks=triton.cdiv(tiles, steps))


@triton.jit
def this_image(T: tl.constexpr) -> tl.tensor:
    """The number of this program's image."""
    return (tl.program_id(0) // T.chunks).to(tl.int64)


@triton.jit
def pixels_at(step: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """The pixels (rows,) of this program's tile at that step. The last ones may be past the image's end."""
    chunk = tl.program_id(0) % T.chunks
    return (chunk * T.steps + step) * T.rows + tl.arange(0, T.rows)


@triton.jit
def _tile_address(x: tl.tensor, pixel: tl.tensor, T: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    channel = tl.arange(0, T.columns)
    start = x + this_image(T) * (T.pixels * T.channels)
    present = (pixel < T.pixels)[:, None] & (channel < T.channels)[None, :]
    return start + (pixel[:, None] * T.channels + channel[None, :]), present


@triton.jit
def load_tile(x: tl.tensor, pixel: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """Those pixels of this program's image, as float32 (rows, columns), with zeros past the ends."""
    pointers, present = _tile_address(x, pixel, T)
    return tl.load(pointers, mask=present, other=0.0).to(tl.float32)


@triton.jit
def store_tile(x: tl.tensor, pixel: tl.tensor, values: tl.tensor, T: tl.constexpr) -> None:
    """The inverse of `load_tile`."""
    pointers, present = _tile_address(x, pixel, T)
    tl.store(pointers, values.to(x.dtype.element_ty), mask=present)


@triton.jit
def load_channels(table: tl.tensor, row: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """One row of a table (..., channels), as float32 (1, columns)."""
    channel = tl.arange(0, T.columns)
    values = tl.load(table + row * T.channels + channel, mask=channel < T.channels, other=0.0)
    return values.to(tl.float32)[None, :]


@triton.jit
def store_partial(table: tl.tensor, values: tl.tensor, T: tl.constexpr) -> None:
    """Write `values` (columns,) as this program's row of a table (images, chunks, channels)."""
    channel = tl.arange(0, T.columns)
    row = tl.program_id(0).to(tl.int64)
    tl.store(table + row * T.channels + channel, values, mask=channel < T.channels)


@triton.jit
def leaky(values: tl.tensor, pre_activation: tl.tensor, SLOPE: tl.constexpr) -> tl.tensor:
    """`values` times LeakyReLU's slope at `pre_activation`. It gives the activation and its gradient."""
    return tl.where(pre_activation > 0, values, values * SLOPE)
