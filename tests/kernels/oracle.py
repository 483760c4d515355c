"""Cuboid attention in float64 as one masked attention over the whole grid, with geometry of its own."""

import itertools
import math
from dataclasses import dataclass

import torch

from llmdiff_kernels import Cuboids, cuboid_attention


def place(index, length, size, shift, dilated):
    """Along one axis: a label that the tokens which see each other share, the slot, and the slot count."""
    if size is None or size >= length:
        return 0, index, length
    if dilated:
        count = math.ceil(length / size)
        return index % count, index // count, size
    # Without the wrap, a shift just leaves a short cuboid at the start of the axis.
    return (index - shift) // size, (index - shift) % size, size


def places(grid, cuboids):
    """For each token of the grid: its label (tokens, 3) and its slot (tokens,). Then the slot count."""
    labels, slots = [], []
    for token in itertools.product(*map(range, grid)):
        label, (t, h, w), size = zip(
            *map(place, token, grid, cuboids.size, cuboids.shift, cuboids.dilated), strict=True
        )
        labels.append(label)
        slots.append((t * size[1] + h) * size[2] + w)
    return torch.tensor(labels), torch.tensor(slots), math.prod(size)


def dense_attention(q, k, v, cuboids, bias=None, global_scores=None, global_values=None, factor=None):
    """`factor` (B, T, H, W, heads, key slots + G) multiplies the weights, as dropout does."""
    query_label, query_slot, _ = places(q.shape[1:4], cuboids)
    key_label, key_slot, key_slots = places(k.shape[1:4], cuboids)
    values = v.flatten(1, 3)
    scores = torch.einsum("bqhd,bkhd->bqhk", q.flatten(1, 3), k.flatten(1, 3)) / math.sqrt(q.shape[-1])
    if bias is not None:
        scores = scores + bias[:, query_slot][:, :, key_slot].transpose(0, 1)
    scores = scores.masked_fill((query_label[:, None] != key_label).any(-1)[:, None], -math.inf)
    if global_scores is not None:
        scores = torch.cat([scores, global_scores.flatten(1, 3)], -1)
        values = torch.cat([values, global_values], 1)
        key_slot = torch.cat([key_slot, key_slots + torch.arange(global_values.shape[1])])
    weights = scores.softmax(-1)
    if factor is not None:
        weights = weights * factor.flatten(1, 3)[..., key_slot]
    return torch.einsum("bqhk,bkhd->bqhd", weights, values).reshape(q.shape)


@dataclass(frozen=True)
class Problem:
    grid: tuple[int, int, int]
    cuboids: Cuboids
    dim: int = 16
    heads: int = 1
    batch: int = 1
    key_frames: int | None = None
    global_keys: int = 0
    bias: bool = True

    @property
    def key_grid(self):
        return (self.key_frames or self.grid[0], *self.grid[1:])

    def inputs(self, dtype=torch.float32, device="cpu"):
        """Seeded arguments by name. The bias is float32, as it is under autocast."""
        shapes = {
            "q": (self.batch, *self.grid, self.heads, self.dim),
            "k": (self.batch, *self.key_grid, self.heads, self.dim),
            "v": (self.batch, *self.key_grid, self.heads, self.dim),
        }
        if self.bias:
            shapes["bias"] = (self.heads, *(places(g, self.cuboids)[2] for g in (self.grid, self.key_grid)))
        if self.global_keys:
            shapes["global_scores"] = (self.batch, *self.grid, self.heads, self.global_keys)
            shapes["global_values"] = (self.batch, self.global_keys, self.heads, self.dim)
        generator = torch.Generator().manual_seed(0)
        return {
            name: torch.randn(shape, generator=generator).to(
                device, torch.float32 if name == "bias" else dtype
            )
            for name, shape in shapes.items()
        }

    def dropout_factor(self, dropout, backend, device, seed=0):
        """What dropout multiplies each weight by under that seed, read off outputs for one-hot values."""
        _, key_slot, slots = places(self.key_grid, self.cuboids)
        one_hot = torch.eye(slots + self.global_keys, device=device)
        parts = []
        for columns in one_hot.split(128, dim=1):
            keys = (self.batch, *self.key_grid, self.heads, columns.shape[1])
            v = columns[key_slot].view(*self.key_grid, 1, -1).expand(keys)
            q = v.new_zeros(self.batch, *self.grid, *keys[4:])
            shared = {
                "global_scores": v.new_zeros(*q.shape[:5], self.global_keys),
                "global_values": columns[slots:, None].expand(self.batch, -1, self.heads, -1),
            }
            torch.manual_seed(seed)
            parts.append(cuboid_attention(q, v, v, self.cuboids, dropout=dropout, backend=backend, **shared))
        return (torch.cat(parts, -1) > 0).cpu().double() / (1 - dropout)


def output_gradient(out):
    """Seeded multiples of 1/16, which are exact in every type."""
    return (torch.randint(-32, 33, out.shape, generator=torch.Generator().manual_seed(1)) / 16).to(out)


def results(function, inputs):
    """The output and every gradient, by name, for a seeded gradient of the output."""
    leaves = {name: x.detach().requires_grad_() for name, x in inputs.items()}
    out = function(**leaves)
    gradients = torch.autograd.grad(out, list(leaves.values()), output_gradient(out))
    return {"out": out.detach(), **dict(zip(leaves, gradients, strict=True))}


def exact_results(problem, inputs, factor=None):
    inputs = {name: x.cpu().double() for name, x in inputs.items()}
    return results(lambda **x: dense_attention(cuboids=problem.cuboids, factor=factor, **x), inputs)


def assert_close(found, expected, dtype):
    """Each tensor's largest error is within a few roundings of its largest element."""
    tolerance = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}[dtype]
    assert found.keys() == expected.keys()
    for name, exact in expected.items():
        limit = tolerance * exact.abs().cpu().numpy().max(initial=1.0).item()
        torch.testing.assert_close(
            found[name].cpu().double(), exact.cpu().double(), rtol=0, atol=limit, msg=f"{name}: {{}}".format
        )


def check(problem, backend, device, dtype=torch.float32, dropout=0.0):
    """Compares the output and all gradients with the oracle's."""
    inputs = problem.inputs(dtype, device)
    factor = problem.dropout_factor(dropout, backend, device) if dropout else None
    torch.manual_seed(0)
    found = results(
        lambda **x: cuboid_attention(cuboids=problem.cuboids, dropout=dropout, backend=backend, **x), inputs
    )
    assert found["out"].dtype == dtype
    assert_close(found, exact_results(problem, inputs, factor), dtype)
