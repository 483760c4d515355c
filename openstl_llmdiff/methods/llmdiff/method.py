"""LLMDiff: a frozen first forecast, refined into an ensemble by a diffusion model."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any, Self

import torch
from torch import Tensor

from llmdiff_kernels import is_real_gpu
from openstl_llmdiff.core.checks import require_choice, require_count, require_share
from openstl_llmdiff.core.errors import ConfigError
from openstl_llmdiff.core.settings import Settings, build, section
from openstl_llmdiff.methods.base import Method, masked_mse
from openstl_llmdiff.methods.llmdiff.diffusion import Diffusion
from openstl_llmdiff.methods.llmdiff.ensemble import Memory, draw_in_chunks, memory_per_member, per_member
from openstl_llmdiff.methods.llmdiff.replay import Replayer
from openstl_llmdiff.methods.llmdiff.solvers import sample
from openstl_llmdiff.methods.networks.builders import network_constants
from openstl_llmdiff.methods.sampling import SOLVERS, MemberNoise, Sampling
from openstl_llmdiff.methods.tiles import DEFAULT_OVERLAP, Tiles
from openstl_llmdiff.models import Denoiser
from openstl_llmdiff.registry import MODELS

SHARED_WITH_STAGE1 = ("shape", "scale", "attention", "precision")


class LLMDiff(Method):
    """Trains the denoiser only. The arguments that it shares with `Method` are described there.

    Sampling steps are evenly spaced from pure noise, and each estimate of the clean frames is clipped to
    0..1. A member's noise depends on the seed, the sample's id and the member's number alone, but a CPU and a
    GPU draw different noise.

    On a GPU, the denoiser's pass is replayed from a CUDA graph once its shapes recur. A replay calls no
    forward hooks, and `attention="torch"` turns it off.

    Args:
        stage1: A method that was trained before, whose forecast conditions the denoiser.
        denoiser: A registered network with the interface of `Denoiser`.
        diffusion: The fields of `Diffusion`.
        sampling: The fields of `Sampling`.
        validation: The most `members` and `steps` of sampling while validating.
        draws: How often a training sample is noised. All draws share one pass of stage 1 and the encoder.
        tile_overlap: On a grid larger than `shape`, the least share of a tile that its neighbour covers.
    """

    stochastic = True
    fields = ("forecast", "stage1")
    samplers: tuple[str, ...] = SOLVERS
    predictions: tuple[str, ...] = ("v", "epsilon")

    def __init__(
        self,
        shape: Settings,
        scale: Settings,
        stage1: Settings,
        denoiser: Settings,
        diffusion: Settings,
        sampling: Settings | None = None,
        validation: Settings | None = None,
        draws: int = 1,
        attention: str = "auto",
        precision: str = "auto",
        tile_overlap: float = DEFAULT_OVERLAP,
    ) -> None:
        super().__init__(shape, scale, attention, precision)
        require_count("model.draws", draws)
        require_share("model.tile_overlap", tile_overlap)
        self.draws = draws
        self.tile_overlap = tile_overlap
        with section("model.diffusion"):
            self.diffusion = Diffusion(**diffusion)
        with section("model.sampling"):
            self.sampling = Sampling(**(sampling or {}))
        require_choice("diffusion.prediction", self.diffusion.prediction, self.predictions)
        require_choice("sampling.sampler", self.sampling.sampler, self.samplers)
        self._check_guidance(self.sampling)
        with section("model.validation"):
            self.validation = _validation_sampling(self.sampling, **(validation or {}))

        shared = {"shape": shape, "scale": scale, "attention": attention, "precision": precision}
        self.stage1 = build(MODELS, stage1, "model.stage1", **shared)
        self.stage1.requires_grad_(False).eval()
        network = build(MODELS, denoiser, "model.denoiser", shape=shape, **self._denoiser_fields())
        self.denoiser = self._adopt(network)
        self._denoiser_constants = network_constants(denoiser)
        self._replayer = Replayer()

    def _denoiser_fields(self) -> dict[str, int]:
        """How many fields the denoiser reads and writes, if not one. A user's own need not know of more."""
        return {}

    def _check_guidance(self, sampling: Sampling) -> None:
        if sampling.guidance != 1 and not self.diffusion.condition_dropout:
            raise ConfigError(
                f"sampling.guidance is {sampling.guidance}, which needs a model trained with "
                "diffusion.condition_dropout: leave it at 1."
            )

    def constants(self) -> dict[str, Any]:
        """The task, both stages' settings, the diffusion and the sampling."""
        stage1 = self.stage1.constants()
        return super().constants() | {
            "stage1": {name: value for name, value in stage1.items() if name not in SHARED_WITH_STAGE1},
            "denoiser": self._denoiser_constants,
            "diffusion": asdict(self.diffusion),
            "sampling": asdict(self.sampling),
            "tile_overlap": self.tile_overlap,
        }

    def train(self, mode: bool = True) -> Self:
        """Switch the denoiser's mode. Stage 1 always runs without dropout."""
        super().train(mode)
        self.stage1.eval()
        if mode:  # training needs the memory that the graphs hold
            self._replayer.clear()
        return self

    def loss(self, observed: Tensor, target: Tensor, valid: Tensor) -> Tensor:
        """The mean squared error of the denoiser's prediction, at random steps."""
        condition = self._condition(observed)
        signal = self._signal(target, valid, condition)
        steps = self._training_steps(self.draws * len(observed))
        noisy, wanted = self.diffusion.corrupt(self._for_each_draw(signal), steps)
        with self.autocast():
            memory = [self._for_each_draw(level) for level in self.denoiser.encode(observed)]
            condition = self._for_each_draw(condition)
            if self.diffusion.condition_dropout:
                hidden = torch.rand(len(noisy), device=self.device) < self.diffusion.condition_dropout
                condition, memory = self._hide_conditioning(condition, memory, hidden)
            prediction = self.denoiser(noisy, condition, steps, memory)
        return masked_mse(prediction, wanted, self._for_each_draw(valid))

    def predict(self, observed: Tensor, ids: Sequence[str], sampling: Sampling) -> dict[str, Tensor]:
        """The members, and stage 1's forecast."""
        self._check_guidance(sampling)
        conditions = self._condition(observed)
        tiles = Tiles(self.shape, observed, self.tile_overlap)
        memories = list(self._encode(tiles, observed))

        def draw(sample_index: Tensor, noise: MemberNoise) -> Tensor:
            condition = per_member(conditions, sample_index)

            # Tiles are blended at every step, so that neighbours go on from the same noisy frames.
            def denoise(noisy: Tensor, steps: Tensor) -> Tensor:
                own_memories = (memory_per_member(memory, sample_index, len(ids)) for memory in memories)
                batches = zip(tiles.cut(noisy, condition), own_memories, strict=True)
                predictions = (
                    self._guided(fields, steps, memory, sampling.guidance) for fields, memory in batches
                )
                return tiles.join(predictions, len(noisy))

            return sample(denoise, condition, noise, self.diffusion, sampling)

        members = draw_in_chunks(draw, conditions, ids, sampling, tiles)
        return {"forecast": members, "stage1": conditions[:, None]}

    def _guided(self, fields: Sequence[Tensor], steps: Tensor, memory: Memory, guidance: float) -> Tensor:
        """The prediction for a batch of tiles of the noisy signal and its condition."""
        noisy, condition = fields
        steps = steps.repeat(len(noisy) // len(steps))
        conditional = self._denoise(noisy, condition, steps, memory)
        if guidance == 1:
            return conditional
        everywhere = torch.ones_like(steps, dtype=torch.bool)
        no_condition, no_memory = self._hide_conditioning(condition, memory, everywhere)
        unconditional = self._denoise(noisy, no_condition, steps, no_memory)
        return unconditional + guidance * (conditional - unconditional)

    def _hide_conditioning(self, condition: Tensor, memory: Memory, hidden: Tensor) -> tuple[Tensor, Memory]:
        """Blank stage 1's forecast and the encoder's memory in the rows (N,) that are `hidden`."""
        rows = hidden.view(-1, 1, 1, 1, 1)
        blank_condition = condition.masked_fill(rows, self.diffusion.null_condition)
        return blank_condition, [level.masked_fill(rows, 0) for level in memory]

    def _denoise(self, noisy: Tensor, condition: Tensor, steps: Tensor, memory: Memory) -> Tensor:
        """One pass of the denoiser, as float32. While sampling on a GPU, it is replayed from a graph."""
        inputs = noisy, condition, steps, *memory
        is_sampling = not self.denoiser.training and not torch.is_grad_enabled()
        # A user's own denoiser may do what a graph cannot record.
        may_record = isinstance(self.denoiser, Denoiser) and self.attention != "torch"
        if not (is_sampling and may_record and is_real_gpu(self.device)):
            return self._denoise_eagerly(*inputs)
        addresses = tuple(weight.data_ptr() for weight in self.denoiser.parameters())
        state = addresses, self.precision, torch.is_inference_mode_enabled()
        return self._replayer(self._denoise_eagerly, inputs, state)

    def _denoise_eagerly(self, noisy: Tensor, condition: Tensor, steps: Tensor, *memory: Tensor) -> Tensor:
        with self.autocast():
            return self.denoiser(noisy, condition, steps, list(memory)).float()

    def _condition(self, observed: Tensor) -> Tensor:
        """Stage 1's forecast, (B, T', C, H, W)."""
        return self.stage1.predict(observed, (), self.stage1.sampling)["forecast"][:, 0]

    def _signal(self, target: Tensor, valid: Tensor, condition: Tensor) -> Tensor:
        # A missing pixel has no loss, but the denoiser sees it: let it show stage 1's forecast.
        filled = torch.where(valid, target, condition)
        return self.diffusion.to_signal(filled, condition)

    def _encode(self, tiles: Tiles, observed: Tensor) -> Iterator[Memory]:
        """The encoder's memory of each batch of tiles."""
        for (batch,) in tiles.cut(observed):
            with self.autocast():
                memory = self.denoiser.encode(batch)
            yield memory

    def _for_each_draw(self, field: Tensor) -> Tensor:
        """Five axes (B, ...) -> (draws x B, ...)."""
        return field.repeat(self.draws, 1, 1, 1, 1)

    def _training_steps(self, count: int) -> Tensor:
        """Steps that are evenly spread from a random start. Each is uniform, and the loss varies less."""
        start = torch.rand(1, device=self.device)
        shares = start + torch.arange(count, device=self.device) / count
        return (shares * self.diffusion.train_steps).long() % self.diffusion.train_steps


def _validation_sampling(sampling: Sampling, members: int = 4, steps: int = 10) -> Sampling:
    # Weights are judged by the distribution that they give, before any matching.
    sampler = "paired" if sampling.sampler == "matched" else sampling.sampler
    members = min(members, sampling.members)
    steps = min(steps, sampling.steps)
    return replace(sampling, sampler=sampler, members=members, steps=steps)


def stage1_settings(model: Settings) -> dict[str, Any]:
    """The first stage of a config's model, as a model of its own. A one-stage model is its own first."""
    shared = {key: model[key] for key in SHARED_WITH_STAGE1 if key in model}
    return {**model.get("stage1", model), **shared}
