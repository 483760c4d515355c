"""The backward kernel. It recomputes the softmax, which is cheaper than reading it or the output back.

With weights p, and dp the gradient of the loss in p, the logits' gradient is p * (dp - sum(p * dp)).
"""

import triton
import triton.language as tl

from ..dropout import kept, random_stream
from .tiles import (
    LOWEST_MAX,
    LOWEST_SUM,
    global_logits,
    load,
    load_bias,
    locate,
    logits,
    pairs,
    product,
    program,
    rows_of,
    store,
)


@triton.jit
def _weight_gradient(
    d_out: tl.tensor,
    values: tl.tensor,
    stream: tl.tensor,
    query: tl.tensor,
    key_slot: tl.tensor,
    P: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The weights' gradient dp, and the factor that dropout put on each weight."""
    factor = 1.0
    if P.dropout.drop_below > 0:
        factor = tl.where(kept(stream, query, key_slot, P.dropout.drop_below), P.dropout.keep_scale, 0.0)
    return product(d_out, tl.trans(values)) * factor, factor


@triton.jit
def _accumulate(
    row_max: tl.tensor, row_sum: tl.tensor, row_dot: tl.tensor, scores: tl.tensor, d_weights: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Adds keys to each row's running maximum, sum of p and sum of p * dp, the sums not yet normalised."""
    new_row_max = tl.maximum(row_max, tl.max(scores, 1))
    decay = tl.exp2(row_max - new_row_max)
    weights = tl.exp2(scores - new_row_max[:, None])
    row_sum = row_sum * decay + tl.sum(weights, 1)
    row_dot = row_dot * decay + tl.sum(weights * d_weights, 1)
    return new_row_max, row_sum, row_dot


@triton.jit
def _softmax_gradient(
    row_max: tl.tensor, row_sum: tl.tensor, row_dot: tl.tensor, scores: tl.tensor, d_weights: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The weights p, and the logits' gradient."""
    inverse = 1.0 / tl.maximum(row_sum, LOWEST_SUM)
    weights = tl.exp2(scores - row_max[:, None]) * inverse[:, None]
    return weights, weights * (d_weights - (row_dot * inverse)[:, None])


@triton.jit
def _add_bias_gradient(
    d_bias: tl.tensor,
    d_bias_tile: tl.tensor,
    d_scores: tl.tensor,
    head: tl.tensor,
    query_block: tl.tensor,
    key_block: tl.tensor,
    P: tl.constexpr,
) -> tl.tensor:
    """Add the logits' gradient to this program's sum, or to `d_bias` if a cuboid spans several tiles."""
    if d_bias is not None:
        if P.split:
            offset, together = pairs(head, query_block, key_block, P)
            tl.atomic_add(d_bias + offset, d_scores, mask=together, sem="relaxed")
        else:
            d_bias_tile += d_scores
    return d_bias_tile


@triton.jit
def _store_bias_gradient(
    d_bias: tl.tensor, d_bias_tile: tl.tensor, group: tl.tensor, head: tl.tensor, P: tl.constexpr
) -> None:
    """Write this program's sum, as one partial sum for each of the cuboids that share a tile."""
    QUERIES: tl.constexpr = P.queries
    if d_bias is not None and not P.split:
        offset, together = pairs(head, 0, 0, P)
        partial = group * P.pack + rows_of(0, QUERIES)[0][:, None]
        start = d_bias + partial * (P.heads * QUERIES.slots * P.keys.slots)
        tl.store(start + offset, d_bias_tile, mask=together)


@triton.jit
def cuboid_backward(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    global_scores: tl.tensor,
    global_values: tl.tensor,
    d_out: tl.tensor,
    d_q: tl.tensor,
    d_k: tl.tensor,
    d_v: tl.tensor,
    d_global_scores: tl.tensor,
    d_global_values: tl.tensor,
    bias: tl.tensor,
    d_bias: tl.tensor,
    seed: tl.tensor,
    Q: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    GS: tl.constexpr,
    GV: tl.constexpr,
    DO: tl.constexpr,
    DQ: tl.constexpr,
    DK: tl.constexpr,
    DV: tl.constexpr,
    DGS: tl.constexpr,
    DGV: tl.constexpr,
    P: tl.constexpr,
) -> None:
    """Write the gradients for one head of a chunk of tiles. Each capital is the `Layout` of its namesake.

    Each program writes its own partial sums of `d_bias` and `d_global_values`, so nothing races.
    Only where a cuboid spans several tiles do programs add to the same elements, of `d_bias`, `d_k` and
    `d_v`. They do so atomically, and those buffers are then float32 zeros.
    """
    QUERIES: tl.constexpr = P.queries
    KEYS: tl.constexpr = P.keys
    batch, chunk, query_block, head = program(P)
    group = (tl.program_id(0) // P.heads).to(tl.int64)
    if KEYS.blocks == 1:
        bias_tile = load_bias(bias, head, query_block, 0, P)
    d_bias_tile = tl.full([QUERIES.rows, KEYS.rows], 0.0, tl.float32)
    stream = random_stream(seed, batch * P.heads + head)
    if P.global_keys > 0:
        global_key = tl.arange(0, GS.columns)
        global_values_tile = load(global_values, GV, batch, head, global_key, global_key < P.global_keys)
        d_global_values_tile = tl.full([GS.columns, Q.columns], 0.0, tl.float32)

    for step in range(P.steps):
        tile = chunk * P.steps + step
        query, query_region = locate(tile, query_block, QUERIES, P)
        # Rows without a token load a zero `d_out`, and so add nothing to any gradient.
        q_tile = load(q, Q, batch, head, query, query_region >= 0)
        d_out_tile = load(d_out, DO, batch, head, query, query_region >= 0)
        row_max = tl.full([QUERIES.rows], LOWEST_MAX, tl.float32)
        row_sum = tl.full([QUERIES.rows], 0.0, tl.float32)
        row_dot = tl.full([QUERIES.rows], 0.0, tl.float32)
        if P.global_keys > 0:
            global_tile = global_logits(global_scores, GS, batch, head, query, query_region >= 0)
            d_global, global_factor = _weight_gradient(
                d_out_tile, global_values_tile, stream, query, KEYS.slots + global_key, P
            )
            row_max, row_sum, row_dot = _accumulate(row_max, row_sum, row_dot, global_tile, d_global)

        d_q_tile = tl.full([QUERIES.rows, Q.columns], 0.0, tl.float32)
        # Sweep 0 gathers the rows' sums and sweep 1 uses them. With one block of keys, sweep 1 does both.
        for sweep in tl.static_range(0 if KEYS.blocks > 1 else 1, 2):
            for key_block in range(KEYS.blocks):
                key, key_region = locate(tile, key_block, KEYS, P)
                k_tile = load(k, K, batch, head, key, key_region >= 0)
                v_tile = load(v, V, batch, head, key, key_region >= 0)
                if KEYS.blocks > 1:
                    bias_tile = load_bias(bias, head, query_block, key_block, P)
                scores = logits(q_tile, k_tile, bias_tile, query_region, key_region, P)
                key_slot = rows_of(key_block, KEYS)[1]
                d_weights, factor = _weight_gradient(d_out_tile, v_tile, stream, query, key_slot, P)
                if sweep == 0 or KEYS.blocks == 1:
                    row_max, row_sum, row_dot = _accumulate(row_max, row_sum, row_dot, scores, d_weights)
                if sweep == 1:
                    weights, d_scores = _softmax_gradient(row_max, row_sum, row_dot, scores, d_weights)
                    d_bias_tile = _add_bias_gradient(
                        d_bias, d_bias_tile, d_scores, head, query_block, key_block, P
                    )
                    dropped = (weights * factor).to(v_tile.dtype)
                    d_v_tile = product(tl.trans(dropped), d_out_tile)
                    store(d_v, DV, batch, head, key, key_region >= 0, d_v_tile, QUERIES.blocks > 1)
                    rounded = d_scores.to(q_tile.dtype)
                    d_k_tile = product(tl.trans(rounded), q_tile) * P.scale
                    store(d_k, DK, batch, head, key, key_region >= 0, d_k_tile, QUERIES.blocks > 1)
                    d_q_tile += product(rounded, k_tile)
        store(d_q, DQ, batch, head, query, query_region >= 0, d_q_tile * P.scale)

        if P.global_keys > 0:
            global_weights, d_global_tile = _softmax_gradient(
                row_max, row_sum, row_dot, global_tile, d_global
            )
            store(d_global_scores, DGS, batch, head, query, query_region >= 0, d_global_tile)
            global_dropped = (global_weights * global_factor).to(global_values_tile.dtype)
            d_global_values_tile += product(tl.trans(global_dropped), d_out_tile)

    if P.global_keys > 0:
        store(d_global_values, DGV, group, head, global_key, global_key < P.global_keys, d_global_values_tile)
    _store_bias_gradient(d_bias, d_bias_tile, group, head, P)
