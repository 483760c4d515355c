"""Other ways to compute the attention operator, each with the reordering of tokens that it needs."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import flex_attention

from llmdiff_kernels import packed_cuboid_attention
from llmdiff_kernels.plain_attention import Reordering, append_global_values, visible
from openstl_llmdiff.benchmarks.attention_cases import Case

Operator = Callable[[dict[str, Tensor], float], Tensor]
"""`Case.operator_inputs` and the dropout -> (B, T, H, W, heads, D)."""

COMPILED = ("sdpa-compiled", "flex")
OPERATOR_PEERS = ("sdpa", *COMPILED)
SCHEDULES: dict[str, Callable[[Any], Any]] = {
    "more-warps": lambda usual: replace(usual, warps=2 * usual.warps),
    "fewer-steps": lambda usual: replace(usual, steps=usual.steps // 2),
    "more-steps": lambda usual: replace(usual, steps=2 * usual.steps),
    "no-prefetch": lambda usual: replace(usual, stages=1),
    "more-prefetch": lambda usual: replace(usual, stages=usual.stages + 1),
}
"""Our own kernel, with its work spread over the GPU in another way."""


@contextmanager
def scheduled(name: str) -> Iterator[None]:
    """Within this, the kernel follows that one of `SCHEDULES`. Any other name changes nothing."""
    if name not in SCHEDULES:
        yield
        return
    from llmdiff_kernels.fused.attention import plan

    usual = plan.choose_schedule
    try:
        with mock.patch.object(plan, "choose_schedule", lambda *tile: SCHEDULES[name](usual(*tile))):
            plan.make_plan.cache_clear()
            yield
    finally:
        plan.make_plan.cache_clear()


def operator(name: str, case: Case, device: torch.device) -> Operator:
    """One of `OPERATOR_PEERS` or `SCHEDULES`, or our operator with the backend of that name."""
    if name not in OPERATOR_PEERS:
        return partial(_ours, case, "triton" if name in SCHEDULES else name)
    peer = Reordered(case, device)
    call = peer.flex if name == "flex" else peer.sdpa
    return torch.compile(call, fullgraph=True, dynamic=False) if name in COMPILED else call


def _projections(inputs: dict[str, Tensor]) -> list[Tensor]:
    return [inputs["qkv"]] if "qkv" in inputs else [inputs["q"], inputs["kv"]]


def _ours(case: Case, backend: str, inputs: dict[str, Tensor], dropout: float) -> Tensor:
    return packed_cuboid_attention(
        _projections(inputs),
        case.cuboids,
        bias=inputs["bias"],
        global_scores=inputs.get("global_scores"),
        global_values=inputs.get("global_values"),
        dropout=dropout,
        backend=backend,
    )


class Reordered:
    """PyTorch's fused attention on a batch of cuboids. The mask is made once, outside the timing."""

    def __init__(self, case: Case, device: torch.device) -> None:
        self.queries = Reordering(case.cuboids, case.grid)
        self.keys = Reordering(case.cuboids, case.key_grid)
        self.visible = visible(self.queries, self.keys, device)

    def _gather(self, inputs: dict[str, Tensor]) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """The queries, keys, values and global logits, each (B * cuboids, heads, slots, ...).

        Neither peer takes ready logits for further keys, so those keys are zeros and their logits a bias.
        """
        q, k, v = (x for packed in _projections(inputs) for x in packed.unbind(4))
        q = self.queries.to_cuboids(q)
        k = self.keys.to_cuboids(k)
        v = self.keys.to_cuboids(v)
        scores = None
        if "global_scores" in inputs:
            v = append_global_values(v, inputs["global_values"])
            k = F.pad(k, (0, 0, 0, inputs["global_values"].shape[1]))
            scores = self.queries.to_cuboids(inputs["global_scores"]).flatten(0, 1)
        return q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), scores

    def _scatter(self, out: Tensor) -> Tensor:
        cuboids = math.prod(self.queries.counts)
        return self.queries.from_cuboids(out.unflatten(0, (-1, cuboids)))

    def sdpa(self, inputs: dict[str, Tensor], dropout: float) -> Tensor:
        """The operator through `scaled_dot_product_attention`, with the bias and the mask as one tensor."""
        q, k, v, scores = self._gather(inputs)
        mask = inputs["bias"].to(q.dtype)[None]
        if self.visible is not None:
            mask = mask.where(self.visible, -math.inf).repeat(len(q) // len(self.visible), 1, 1, 1)
        if scores is not None:
            mask = torch.cat([mask.expand(len(q), -1, -1, -1), scores], 3)
        return self._scatter(F.scaled_dot_product_attention(q, k, v, mask, dropout))

    def flex(self, inputs: dict[str, Tensor], dropout: float) -> Tensor:
        """FlexAttention has no dropout, so it is timed without that work."""
        q, k, v, scores = self._gather(inputs)
        bias, seen = inputs["bias"], self.visible
        keys = bias.shape[2]

        def modify(score: Tensor, cuboid: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            local = key if scores is None else key.clamp(max=keys - 1)
            logit = score + bias[head, query, local]
            if seen is not None:
                logit = torch.where(seen[cuboid % len(seen), 0, query, local], logit, -math.inf)
            if scores is not None:
                logit = torch.where(key < keys, logit, scores[cuboid, head, query, (key - keys).clamp(min=0)])
            return logit

        # Its default backward tiles, of 64 or 128 rows, would be mostly empty.
        rows = 16 if max(q.shape[2], k.shape[2]) <= 16 else 32
        tiles: Any = dict.fromkeys(("BLOCK_M1", "BLOCK_N1", "BLOCK_M2", "BLOCK_N2"), rows)
        out = flex_attention(q, k, v, modify, kernel_options=tiles)
        assert isinstance(out, Tensor)
        return self._scatter(out)
