"""The attention layers that a config's networks hold, each beside the reference's equivalent."""

import math
import warnings
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from llmdiff_kernels import Cuboids
from llmdiff_kernels.cuboids import Grid
from openstl_llmdiff.benchmarks.reference import reference_module
from openstl_llmdiff.engine.config import read_config, shipped_configs
from openstl_llmdiff.models.attention import CrossAttention, CuboidAttention, SelfAttention, grid_of
from openstl_llmdiff.models.denoiser import Denoiser
from openstl_llmdiff.models.earthformer import Earthformer
from openstl_llmdiff.models.patterns import self_pattern
from openstl_llmdiff.models.published import from_reference
from openstl_llmdiff.registry import MODELS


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
        return " ".join([grid, f"d{self.width // self.heads}", cuboid, *filter(notes.get, notes)])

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
        if self.memory_frames:
            # The reference wants a bias table that is longer than both sequences.
            span = (self.grid[0] + self.memory_frames, *self.grid[1:])
            return CrossAttention(self.width, self.heads, self.cuboids, span, self.dropout)
        with_globals = self.global_vectors > 0
        return SelfAttention(self.width, self.heads, self.cuboids, self.grid, self.dropout, with_globals)

    def layers(self) -> tuple[CuboidAttention, nn.Module]:
        """Our layer and the reference's, with the same random weights."""
        ours = self.layer()
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # from its use of meshgrid
            reference = self._reference_layer()
        with torch.no_grad():
            for name, weight in reference.named_parameters():
                weight.add_(torch.randn_like(weight), alpha=0.5 if "bias" in name else 0.02)
        ours.load_state_dict(from_reference(reference.state_dict()))
        return ours, reference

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
    paths = [path for pattern in patterns for path in sorted(shipped_configs().glob(pattern))]
    networks = {repr(network): network for path in paths for network in _networks(read_config(path)["model"])}
    return {case: network["type"] for network in networks.values() for case in _traced(network)}


def other_cases(like: Case) -> list[Case]:
    """The spatial layers of the video-Swin and local-global patterns, on the grid of another case."""
    sides = like.grid[1:]
    layers = [*self_pattern("video_swin_2x4", *sides), *self_pattern("spatial_lg_4", *sides)[1:]]
    layers.append(self_pattern("video_swin_1x8", *sides)[1])
    return [replace(like, cuboids=cuboids, memory_frames=0, global_vectors=0) for cuboids in layers]


def _networks(model: dict[str, Any]) -> list[dict[str, Any]]:
    """The settings of a method's cuboid networks, without the LLaMA block, which would need its weights."""
    stage1 = model.get("stage1", model)
    shape = first = model["shape"]
    if stage1["type"] == "CorrectedExtrapolation":  # whose network reads the advected frames
        first = {**shape, "observed": shape["predicted"]}
    sections = (stage1.get("network", {}), first), (model.get("denoiser", {}), shape)
    return [{**section, "shape": size, "llama": None} for section, size in sections if "levels" in section]


def _traced(settings: dict[str, Any]) -> list[Case]:
    """Runs a network on the meta device, which computes only shapes."""
    cases = []

    def record(layer: CuboidAttention, inputs: tuple[Tensor, ...]) -> None:
        tokens, other = inputs
        count = 0 if other is None else other.shape[1]
        extra = (count, 0) if isinstance(layer, CrossAttention) else (0, count)
        cases.append(
            Case(grid_of(tokens), tokens.shape[-1], layer.heads, layer.cuboids, *extra, layer.dropout.p)
        )

    with torch.device("meta"):
        network: Earthformer | Denoiser = MODELS.build(settings).eval()
    for layer in network.modules():
        if isinstance(layer, CuboidAttention):
            layer.register_forward_pre_hook(record)
    shape = settings["shape"]
    frame = (shape.get("channels", 1), shape["height"], shape["width"])
    observed, future = (torch.empty(1, shape[n], *frame, device="meta") for n in ("observed", "predicted"))
    with torch.no_grad():
        if isinstance(network, Denoiser):
            network(future, future, torch.empty(1, device="meta"), network.encode(observed))
        else:
            network(observed)
    return cases
