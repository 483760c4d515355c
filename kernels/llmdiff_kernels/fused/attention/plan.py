"""Everything a kernel knows at compile time. None of it depends on the batch size."""

import functools
import math
from dataclasses import dataclass

import triton

from ...backends import MAX_TILE_TOKENS
from ...cuboids import Axis, Cuboids, Grid
from ..dropout import Rate, rate_of

MIN_TILE = 16  # the side of one tensor-core product
# These two were chosen from the compiler's register counts, and not from timings.
OPERAND_BYTES_PER_WARP = 2048
MAX_PREFETCHED_BYTES = 8192


@dataclass(frozen=True)
class Layout:
    """Where a (B, tokens, heads, width) operand lies in memory. Strides are in elements."""

    batch: int
    token: int
    head: int
    width: int
    columns: int  # `width` rounded up to a tile
    wide: bool  # whether offsets within one sample need 64 bits


@dataclass(frozen=True)
class Cut:
    """An `Axis` with its derived numbers as fields, since only fields reach Triton's cache key."""

    length: int
    size: int
    shift: int
    cuboids: int
    padded: int
    cuboid_step: int
    token_step: int


@dataclass(frozen=True)
class Side:
    """How the queries, or the keys, of each cuboid fill the rows of tiles."""

    t: Cut
    h: Cut
    w: Cut
    slots: int  # tokens in a cuboid
    rows: int  # rows in a tile
    blocks: int  # tiles that one cuboid spans


@dataclass(frozen=True)
class Schedule:
    """How the work is spread over the GPU. It has no effect on what is computed."""

    steps: int  # tiles that one program works through
    warps: int
    stages: int  # 2 fetches the next tile while this one is computed


@dataclass(frozen=True, eq=False)
class Plan:
    """One specialisation of a kernel. Plans are cached, and compared by identity to keep launches cheap."""

    queries: Side
    keys: Side
    heads: int
    cuboids: int  # in one sample
    pack: int  # cuboids that share a tile
    split: bool  # whether a cuboid spans several tiles
    steps: int
    chunks: int  # programs along the cuboids of one sample and head
    irregular: bool  # whether there is padding or a shift
    global_keys: int
    scale: float
    dropout: Rate
    warps: int
    stages: int


@functools.cache
def layout(batch: int, token: int, head: int, tokens: int, width: int) -> Layout:
    """The `Layout` with these three strides, for samples of `tokens` rows of `width` elements a head."""
    return Layout(batch, token, head, width, _tile(width), wide=tokens * token + width >= 2**31)


def choose_schedule(query_rows: int, key_rows: int, row_bytes: int, backward: bool) -> Schedule:
    """A fixed rule, so that nothing is tuned at run time. `tools/gpu_check.py schedules` times others."""
    # One warp owns 16 query rows, which keeps the softmax within a warp. Wide heads get more
    # warps, because the backward pass holds seven tiles in registers.
    operand_bytes = max(query_rows, key_rows) * row_bytes
    most_warps = 8 if backward else 4
    warps = max(query_rows // MIN_TILE, min(operand_bytes // OPERAND_BYTES_PER_WARP, most_warps))
    # A backward program writes one partial sum of the bias gradient, which more steps amortise.
    steps = 8 if backward else 4
    return Schedule(steps, warps, stages=2 if operand_bytes <= MAX_PREFETCHED_BYTES else 1)


@functools.cache
def make_plan(
    cuboids: Cuboids,
    query_grid: Grid,
    key_grid: Grid,
    heads: int,
    head_size: int,
    itemsize: int,
    global_keys: int,
    dropout: float,
    backward: bool,
) -> Plan:
    """The plan of the forward or backward kernel for one layer, whose elements have `itemsize` bytes."""
    query_axes = cuboids.axes(query_grid)
    limit = MAX_TILE_TOKENS[itemsize]
    queries = _side(query_axes, limit)
    keys = _side(cuboids.axes(key_grid), limit)
    count = math.prod(axis.cuboids for axis in query_axes)
    pack = max(1, min(queries.rows // queries.slots, keys.rows // keys.slots, count))
    tiles = triton.cdiv(count, pack)
    schedule = choose_schedule(queries.rows, keys.rows, _tile(head_size) * itemsize, backward)
    steps = min(schedule.steps, tiles) if keys.blocks == 1 else 1
    return Plan(
        queries=queries,
        keys=keys,
        heads=heads,
        cuboids=count,
        pack=pack,
        split=queries.blocks * keys.blocks > 1,
        steps=steps,
        chunks=triton.cdiv(tiles, steps),
        irregular=not all(axis.regular for axis in query_axes),
        global_keys=global_keys,
        scale=head_size**-0.5,
        dropout=rate_of(dropout),
        warps=schedule.warps,
        stages=schedule.stages,
    )


def _tile(n: int) -> int:
    return max(MIN_TILE, triton.next_power_of_2(n))


def _side(axes: tuple[Axis, ...], limit: int) -> Side:
    t, h, w = (Cut(a.length, a.size, a.shift, a.cuboids, a.padded, a.cuboid_step, a.token_step) for a in axes)
    slots = math.prod(axis.size for axis in axes)
    rows = min(_tile(slots), limit)
    return Side(t, h, w, slots, rows, triton.cdiv(slots, rows))
