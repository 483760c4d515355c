"""The attention layers that a config's networks hold, each beside the reference's equivalent."""

import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from llmdiff_kernels import Cuboids
from llmdiff_kernels.cuboids import Grid, grid_of
from llmdiff_kernels.dropout import drop
from openstl_llmdiff.benchmarks.reference import reference_module
from openstl_llmdiff.core.shape import Shape
from openstl_llmdiff.engine.config import read_config, shipped_configs
from openstl_llmdiff.models.attention import CrossAttention, CuboidAttention, SelfAttention
from openstl_llmdiff.models.denoiser import Denoiser
from openstl_llmdiff.models.norm import Residual
from openstl_llmdiff.models.patterns import self_pattern
from openstl_llmdiff.models.published import from_reference
from openstl_llmdiff.registry import MODELS


class Standalone(nn.Module):
    """One of our attention layers with the interface of the reference's: it returns only its changes."""

    def __init__(self, layer: CuboidAttention) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, tokens: Tensor, other: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
        """Tokens, and any memory or global vectors -> the change to the tokens, and any to the vectors."""
        if isinstance(self.layer, CrossAttention):
            stream, vectors_change = self.layer(Residual(tokens), other), None
        else:
            stream, vectors_change = self.layer(Residual(tokens), other)
        change = drop(stream.change, stream.dropout)
        return change if vectors_change is None else (change, vectors_change)


@dataclass(frozen=True)
class Case:
    """One attention layer and the size of its input. `memory_frames` makes it cross-attention."""

    grid: Grid
    width: int
    heads: int
    cuboids: Cuboids
    memory_frames: int = 0
    global_vectors: int = 0
    dropout: float = 0.0

    @property
    def key_grid(self) -> Grid:
        """The (T, H, W) of the keys."""
        return self.memory_frames or self.grid[0], self.grid[1], self.grid[2]

    @property
    def name(self) -> str:
        """Such as "13x32x32 d32 13x1x1 g8": the grid, the head size, the cuboid, and what else is there."""
        grid, cuboid = ("x".join(map(str, n)) for n in (self.grid, self.cuboids.extent(self.grid)))
        notes = {
            "cross": self.memory_frames,
            "shifted": any(self.cuboids.shift),
            "dilated": any(self.cuboids.dilated),
            f"g{self.global_vectors}": self.global_vectors,
        }
        present = [note for note, applies in notes.items() if applies]
        return " ".join([grid, f"d{self.width // self.heads}", cuboid, *present])

    def layer_inputs(self, batch: int) -> list[Tensor]:
        """The tokens, and then any memory or global vectors."""
        inputs = [torch.randn(batch, *self.grid, self.width)]
        if self.memory_frames:
            inputs.append(torch.randn(batch, *self.key_grid, self.width))
        if self.global_vectors:
            inputs.append(torch.randn(batch, self.global_vectors, self.width))
        return inputs

    def operator_inputs(self, batch: int, dtype: torch.dtype, device: torch.device) -> dict[str, Tensor]:
        """What the layer hands to the operator: "qkv", or "q" and "kv", and the keyword arguments."""
        head = (self.heads, self.width // self.heads)
        shapes: dict[str, tuple[int, ...]] = {"qkv": (batch, *self.grid, 3, *head)}
        if self.memory_frames:
            shapes = {"q": (batch, *self.grid, 1, *head), "kv": (batch, *self.key_grid, 2, *head)}
        if self.global_vectors:
            shapes["global_scores"] = (batch, *self.grid, self.heads, self.global_vectors)
            shapes["global_values"] = (batch, self.global_vectors, *head)
        slots = (math.prod(self.cuboids.extent(grid)) for grid in (self.grid, self.key_grid))
        inputs = {name: torch.randn(shape, dtype=dtype, device=device) for name, shape in shapes.items()}
        # Rounded beforehand, since SDPA takes the bias in the type of q.
        return {**inputs, "bias": torch.randn(self.heads, *slots, dtype=dtype, device=device).float()}

    def layer(self) -> CuboidAttention:
        """Our layer, with new weights."""
        if self.memory_frames:
            # The reference wants a bias table that is longer than both sequences.
            span = (self.grid[0] + self.memory_frames, *self.grid[1:])
            return CrossAttention(self.width, self.heads, self.cuboids, span, self.dropout)
        with_globals = self.global_vectors > 0
        return SelfAttention(self.width, self.heads, self.cuboids, self.grid, self.dropout, with_globals)

    def layers(self) -> tuple[Standalone, nn.Module]:
        """Our layer and the reference's, with the same random weights."""
        ours = self.layer()
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # from its use of meshgrid
            reference = self._reference_layer()
        with torch.no_grad():
            for name, weight in reference.named_parameters():
                weight.add_(torch.randn_like(weight), alpha=0.5 if "bias" in name else 0.02)
        ours.load_state_dict(from_reference(reference.state_dict()))
        return Standalone(ours), reference

    def _reference_layer(self) -> nn.Module:
        layers = reference_module("cuboid_transformer.cuboid_transformer")
        size = self.cuboids.extent(self.grid)
        common = {
            "dim": self.width,
            "num_heads": self.heads,
            "strategy": tuple("d" if dilated else "l" for dilated in self.cuboids.dilated),
            "attn_drop": self.dropout,
            "proj_drop": self.dropout,
            "use_global_vector": self.global_vectors > 0,
            "padding_type": "ignore",
        }
        if self.memory_frames:
            return layers.CuboidCrossAttentionLayer(
                cuboid_hw=size[1:],
                shift_hw=self.cuboids.shift[1:],
                max_temporal_relative=self.grid[0] + self.memory_frames,
                **common,
            )
        return layers.CuboidSelfAttentionLayer(
            cuboid_size=size,
            shift_size=self.cuboids.shift,
            use_global_self_attn=True,
            separate_global_qkv=True,
            **common,
        )


def config_cases(*patterns: str) -> dict[Case, str]:
    """Every distinct attention layer of shipped configs such as `sevir/*.py`, with its network's type."""
    return {
        case: kind for kind, network, shape in config_networks(*patterns) for case in _traced(network, shape)
    }


def config_networks(*patterns: str) -> Iterator[tuple[str, nn.Module, Shape]]:
    """Every distinct cuboid network of such configs, on the meta device, with its type and its shape."""
    paths = [path for pattern in patterns for path in sorted(shipped_configs().glob(pattern))]
    networks = [network for path in paths for network in _networks(read_config(path)["model"])]
    for settings in {repr(network): network for network in networks}.values():
        with torch.device("meta"):
            network = MODELS.build(settings)
        yield settings["type"], network, Shape(**settings["shape"])


def run_on_empty_frames(network: nn.Module, shape: Shape) -> Tensor:
    """One pass of one of `config_networks`, which computes only shapes."""
    frame = shape.channels, shape.height, shape.width
    observed = torch.empty(1, shape.observed, *frame, device="meta")
    if not isinstance(network, Denoiser):
        return network(observed)
    future = torch.empty(1, shape.predicted, *frame, device="meta")
    return network(future, future, torch.empty(1, device="meta"), network.encode(observed))


def other_cases(like: Case) -> list[Case]:
    """The spatial layers of the video-Swin and local-global patterns, on the grid of another case."""
    sides = like.grid[1:]
    layers = [*self_pattern("video_swin_2x4", *sides), *self_pattern("spatial_lg_4", *sides)[1:]]
    layers.append(self_pattern("video_swin_1x8", *sides)[1])
    return [replace(like, cuboids=cuboids, memory_frames=0, global_vectors=0) for cuboids in layers]


def _networks(model: dict[str, Any]) -> list[dict[str, Any]]:
    """The settings of a method's cuboid networks, without the LLaMA block, which would need its weights."""
    stage1 = model.get("stage1", model)
    shape = stage1_shape = model["shape"]
    if stage1["type"] == "CorrectedExtrapolation":  # whose network reads the advected frames
        stage1_shape = {**shape, "observed": shape["predicted"]}
    sections = (stage1.get("network", {}), stage1_shape), (model.get("denoiser", {}), shape)
    return [{**section, "shape": size, "llama": None} for section, size in sections if "levels" in section]


def _traced(network: nn.Module, shape: Shape) -> list[Case]:
    cases = []

    def record(layer: CuboidAttention, inputs: tuple[Residual, Tensor | None]) -> None:
        (tokens, _, _), other = inputs
        case = Case(grid_of(tokens), tokens.shape[-1], layer.heads, layer.cuboids, dropout=layer.dropout.p)
        if other is None:
            cases.append(case)
        elif isinstance(layer, CrossAttention):
            cases.append(replace(case, memory_frames=other.shape[1]))
        else:
            cases.append(replace(case, global_vectors=other.shape[1]))

    for layer in network.modules():
        if isinstance(layer, CuboidAttention):
            layer.register_forward_pre_hook(record)
    with torch.no_grad():
        run_on_empty_frames(network.eval(), shape)
    return cases
