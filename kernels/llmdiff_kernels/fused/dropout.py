"""Dropout masks as a hash of a seed and a position, so that the backward pass needs no stored mask."""

import functools
from dataclasses import dataclass

import triton
import triton.language as tl

# The multipliers of MurmurHash3's last step.
_FIRST_MULTIPLIER = tl.constexpr(0x85EBCA6B)
_SECOND_MULTIPLIER = tl.constexpr(0xC2B2AE35)


@dataclass(frozen=True)
class Rate:
    """A dropout rate as a kernel knows it at compile time."""

    drop_below: int  # an element is dropped if its 32 random bits are below this
    keep_scale: float  # the factor on the others


@functools.cache
def rate_of(share: float) -> Rate:
    """The `Rate` that drops this share of elements."""
    return Rate(drop_below=int(share * 2**32), keep_scale=1 / (1 - share))


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    """MurmurHash3's last step: a bijection of 32-bit words in which each bit affects all others."""
    x = tl.mul(x ^ (x >> 16), _FIRST_MULTIPLIER, sanitize_overflow=False)
    x = tl.mul(x ^ (x >> 13), _SECOND_MULTIPLIER, sanitize_overflow=False)
    return x ^ (x >> 16)


@triton.jit
def random_stream(seed: tl.tensor, matrix: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Two words that key the mask of the matrix with this number. Without a seed they are never read."""
    row_key = 0
    column_key = 0
    if seed is not None:
        bits = tl.load(seed)
        row_key = _mix(bits.to(tl.uint32) ^ _mix(matrix.to(tl.uint32)))
        column_key = _mix((bits >> 32).to(tl.uint32) ^ row_key)
    return row_key, column_key


@triton.jit
def kept(stream: tl.tensor, row: tl.tensor, column: tl.tensor, DROP_BELOW: tl.constexpr) -> tl.tensor:
    """The mask (rows, columns) for these rows and columns of a matrix, whatever the tiling.

    Philox would take about 60 instructions an element, more than the rest of a kernel. So rows and columns
    are hashed once each, and only two multiplications are left for each element.
    """
    row_bits = _mix(row.to(tl.uint32) ^ stream[0])
    column_bits = _mix(column.to(tl.uint32) ^ stream[1])
    bits = tl.mul(row_bits[:, None] ^ column_bits[None, :], _FIRST_MULTIPLIER, sanitize_overflow=False)
    bits = tl.mul(bits ^ (bits >> 16), _SECOND_MULTIPLIER, sanitize_overflow=False)
    return bits >= DROP_BELOW


@triton.jit
def drop(
    values: tl.tensor, seed: tl.tensor, row: tl.tensor, column: tl.tensor, RATE: tl.constexpr
) -> tl.tensor:
    """Dropout on a tile (rows, columns) of a kernel's only matrix. Without a seed, nothing is dropped."""
    if seed is not None:
        stream = random_stream(seed, tl.full([], 0, tl.uint32))
        values = tl.where(kept(stream, row, column, RATE.drop_below), values * RATE.keep_scale, 0.0)
    return values
