"""The forward kernel. It reads each operand once and keeps nothing for the backward pass."""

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
    product,
    program,
    rows_of,
    store,
)


@triton.jit
def cuboid_forward(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    global_scores: tl.tensor,
    global_values: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    seed: tl.tensor,
    Q: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    GS: tl.constexpr,
    GV: tl.constexpr,
    OUT: tl.constexpr,
    P: tl.constexpr,
) -> None:
    """Write `out` for one head of a chunk of tiles. Each capital is the `Layout` of its namesake."""
    QUERIES: tl.constexpr = P.queries
    KEYS: tl.constexpr = P.keys
    batch, chunk, query_block, head = program(P)
    if KEYS.blocks == 1:
        bias_tile = load_bias(bias, head, query_block, 0, P)
    stream = random_stream(seed, batch * P.heads + head)
    if P.global_keys > 0:
        global_key = tl.arange(0, GS.columns)
        global_values_tile = load(global_values, GV, batch, head, global_key, global_key < P.global_keys)

    for step in range(P.steps):
        tile = chunk * P.steps + step
        query, query_region = locate(tile, query_block, QUERIES, P)
        q_tile = load(q, Q, batch, head, query, query_region >= 0)
        row_max = tl.full([QUERIES.rows], LOWEST_MAX, tl.float32)
        if P.global_keys > 0:
            global_tile = global_logits(global_scores, GS, batch, head, query, query_region >= 0)
            row_max = tl.maximum(row_max, tl.max(global_tile, 1))
        row_sum = tl.full([QUERIES.rows], 0.0, tl.float32)
        result = tl.full([QUERIES.rows, Q.columns], 0.0, tl.float32)

        # A running softmax. Most cuboids are one block, and then the loop and the rescaling compile away.
        for key_block in range(KEYS.blocks):
            key, key_region = locate(tile, key_block, KEYS, P)
            k_tile = load(k, K, batch, head, key, key_region >= 0)
            v_tile = load(v, V, batch, head, key, key_region >= 0)
            if KEYS.blocks > 1:
                bias_tile = load_bias(bias, head, query_block, key_block, P)
            scores = logits(q_tile, k_tile, bias_tile, query_region, key_region, P)
            new_row_max = tl.maximum(row_max, tl.max(scores, 1))
            if KEYS.blocks > 1:
                decay = tl.exp2(row_max - new_row_max)
                row_sum *= decay
                result *= decay[:, None]
            row_max = new_row_max
            weights = tl.exp2(scores - row_max[:, None])
            row_sum += tl.sum(weights, 1)
            if seed is not None:
                key_slot = rows_of(key_block, KEYS)[1]
                weights = tl.where(kept(stream, query, key_slot, P.dropout.drop_below), weights, 0.0)
            result += product(weights.to(v_tile.dtype), v_tile)

        if P.global_keys > 0:
            global_weights = tl.exp2(global_tile - row_max[:, None])
            row_sum += tl.sum(global_weights, 1)
            if seed is not None:
                global_kept = kept(stream, query, KEYS.slots + global_key, P.dropout.drop_below)
                global_weights = tl.where(global_kept, global_weights, 0.0)
            result += product(global_weights.to(global_values_tile.dtype), global_values_tile)
        result *= (P.dropout.keep_scale / tl.maximum(row_sum, LOWEST_SUM))[:, None]
        store(out, OUT, batch, head, query, query_region >= 0, result)
