"""Device functions that the forward and backward kernels share: addressing, products and logits.

Arguments in capitals are the compile-time records of `plan.py`.
"""

import triton
import triton.language as tl

LOG2E = tl.constexpr(1.4426950408889634)  # logits are kept in base 2, whose exponential is one instruction
HIDDEN = tl.constexpr(float("-inf"))
# A row that sees no key has this maximum and this sum, so that it gives zeros and not NaN.
LOWEST_MAX = tl.constexpr(-1e30)
LOWEST_SUM = tl.constexpr(1e-30)


@triton.jit
def program(P: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's sample, chunk of tiles, block of query rows and head.

    The grid has one axis, since the other two stop at 65,535. Heads vary fastest, so programs that
    run together read neighbouring memory.
    """
    group = tl.program_id(0) // P.heads
    batch = group // (P.queries.blocks * P.chunks)
    chunk = group // P.queries.blocks % P.chunks
    return batch.to(tl.int64), chunk, group % P.queries.blocks, tl.program_id(0) % P.heads


@triton.jit
def rows_of(block: tl.tensor, SIDE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """For each row of a tile: which of the cuboids packed in it the row belongs to, and its slot there."""
    row = block * SIDE.rows + tl.arange(0, SIDE.rows)
    return row // SIDE.slots, row % SIDE.slots


@triton.jit
def _along(cuboid: tl.tensor, slot: tl.tensor, CUT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Along one axis: a slot's position, and 1 if it wrapped around the edge."""
    position = cuboid % CUT.cuboids * CUT.cuboid_step + slot % CUT.size * CUT.token_step + CUT.shift
    position = position.to(tl.int32)
    wrapped = 0
    if CUT.shift > 0:
        wrapped = (position >= CUT.padded).to(tl.int32)
        position -= wrapped * CUT.padded
    return position, wrapped


@triton.jit
def locate(
    tile: tl.tensor, block: tl.tensor, SIDE: tl.constexpr, P: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """For each row of a tile: its token in the flattened grid, and its region.

    The region is -1 where there is no token. Otherwise it says which edges the token wrapped around.
    """
    T: tl.constexpr = SIDE.t
    H: tl.constexpr = SIDE.h
    W: tl.constexpr = SIDE.w
    member, slot = rows_of(block, SIDE)
    # Unsigned, because dividing by a constant then takes half the instructions.
    cuboid = (tile * P.pack).to(tl.uint32)
    slot = slot.to(tl.uint32)
    if P.pack > 1:
        cuboid = cuboid + member.to(tl.uint32)
    t, wrapped_t = _along(cuboid // (H.cuboids * W.cuboids), slot // (H.size * W.size), T)
    h, wrapped_h = _along(cuboid // W.cuboids, slot // W.size, H)
    w, wrapped_w = _along(cuboid, slot, W)
    present = (member < P.pack) & (cuboid < P.cuboids)
    if P.irregular:
        present = present & (t < T.length) & (h < H.length) & (w < W.length)
    token = (t * H.length + h) * W.length + w
    region = 4 * wrapped_t + 2 * wrapped_h + wrapped_w
    return token, tl.where(present, region, -1)


@triton.jit
def address(
    x: tl.tensor, X: tl.constexpr, batch: tl.tensor, head: tl.tensor, token: tl.tensor, present: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to a tile of `x`, and which of them exist."""
    if X.wide:
        token = token.to(tl.int64)
    column = tl.arange(0, X.columns)
    start = x + (batch * X.batch + head.to(tl.int64) * X.head)
    offset = token[:, None] * X.token + column[None, :]
    return start + offset, present[:, None] & (column < X.width)[None, :]


@triton.jit
def load(
    x: tl.tensor, X: tl.constexpr, batch: tl.tensor, head: tl.tensor, token: tl.tensor, present: tl.tensor
) -> tl.tensor:
    """A tile (rows, columns) of `x`, with zeros where it has no element."""
    pointers, mask = address(x, X, batch, head, token, present)
    return tl.load(pointers, mask=mask, other=0.0)


@triton.jit
def store(
    x: tl.tensor,
    X: tl.constexpr,
    batch: tl.tensor,
    head: tl.tensor,
    token: tl.tensor,
    present: tl.tensor,
    value: tl.tensor,
    ADD: tl.constexpr = False,
) -> None:
    """Write a tile of `x`, or add to it atomically."""
    pointers, mask = address(x, X, batch, head, token, present)
    if ADD:
        tl.atomic_add(pointers, value, mask=mask, sem="relaxed")
    else:
        tl.store(pointers, value.to(x.dtype.element_ty), mask=mask)


@triton.jit
def product(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """`a @ b` in float32. Plain TF32, the default, would round float32 operands to 10 bits."""
    return tl.dot(a, b, input_precision="tf32x3") if a.dtype == tl.float32 else tl.dot(a, b)


@triton.jit
def pairs(
    head: tl.tensor, query_block: tl.tensor, key_block: tl.tensor, P: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """For each query row and key row of a tile: its offset in the bias, and whether they share a cuboid."""
    QUERIES: tl.constexpr = P.queries
    KEYS: tl.constexpr = P.keys
    query_member, query_slot = rows_of(query_block, QUERIES)
    key_member, key_slot = rows_of(key_block, KEYS)
    offset = (head * QUERIES.slots + query_slot[:, None]) * KEYS.slots + key_slot[None, :]
    return offset, (query_member[:, None] == key_member[None, :]) & (query_member < P.pack)[:, None]


@triton.jit
def load_bias(
    bias: tl.tensor, head: tl.tensor, query_block: tl.tensor, key_block: tl.tensor, P: tl.constexpr
) -> tl.tensor:
    """What every tile adds to its logits: the bias, and -inf between different cuboids."""
    offset, together = pairs(head, query_block, key_block, P)
    value = 0.0
    if bias is not None:
        value = tl.load(bias + offset, mask=together, other=0.0).to(tl.float32) * LOG2E
    return tl.where(together, value, HIDDEN)


@triton.jit
def logits(
    q: tl.tensor,
    k: tl.tensor,
    bias: tl.tensor,
    query_region: tl.tensor,
    key_region: tl.tensor,
    P: tl.constexpr,
) -> tl.tensor:
    """A tile (query rows, key rows) of logits in base 2, with -inf where a query does not see a key."""
    scores = product(q, tl.trans(k)) * (LOG2E * P.scale) + bias
    if P.irregular:
        scores = tl.where(query_region[:, None] == key_region[None, :], scores, HIDDEN)
    return scores


@triton.jit
def global_logits(
    scores: tl.tensor,
    GS: tl.constexpr,
    batch: tl.tensor,
    head: tl.tensor,
    token: tl.tensor,
    present: tl.tensor,
) -> tl.tensor:
    """The global keys' logits in base 2, with -inf in the columns past the last key."""
    value = load(scores, GS, batch, head, token, present).to(tl.float32) * LOG2E
    return tl.where((tl.arange(0, GS.columns) < GS.width)[None, :], value, HIDDEN)
