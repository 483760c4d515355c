"""LLMDiff: a frozen first forecast, refined into an ensemble by a diffusion model."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import Any, Self

import torch
from torch import Tensor

from openstl_llmdiff.core.checks import require_choice, require_count
from openstl_llmdiff.core.settings import Settings, build, section
from openstl_llmdiff.methods.base import Method, masked_mse
from openstl_llmdiff.methods.llmdiff.diffusion import TRAIN_STEPS, Diffusion
from openstl_llmdiff.methods.sampling import SOLVERS, MemberNoise, Sampling, sample
from openstl_llmdiff.methods.tiles import Tiles
from openstl_llmdiff.registry import MODELS

SHARED_WITH_STAGE1 = ("shape", "scale", "attention", "precision")


class LLMDiff(Method):
    """Trains the denoiser only; `stage1` is a method that was trained before.

    A training sample is noised `draws` times, which share one pass of stage 1 and of the encoder.
    `validation` caps the `members` and `steps` of `sampling` while validating.
    """

    stochastic = True
    fields = ("forecast", "stage1")
    samplers: tuple[str, ...] = SOLVERS
    predictions: tuple[str, ...] = ("v", "epsilon")
    guides = answers = 1
    """The denoiser's fields besides the noisy signal, and those of its answer."""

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
    ) -> None:
        super().__init__(shape, scale, attention, precision)
        require_count("model.draws", draws)
        self.draws = draws
        with section("model.diffusion"):
            self.diffusion = Diffusion(**diffusion)
        with section("model.sampling"):
            self.sampling = Sampling(**(sampling or {}))
        require_choice("diffusion.prediction", self.diffusion.prediction, self.predictions)
        require_choice("sampling.sampler", self.sampling.sampler, self.samplers)
        with section("model.validation"):
            self.validation = _capped(self.sampling, **(validation or {}))
        shared = dict(zip(SHARED_WITH_STAGE1, (shape, scale, attention, precision), strict=True))
        self.stage1 = build(MODELS, stage1, "model.stage1", **shared).requires_grad_(False).eval()
        # A user's own denoiser for the plain recipe need not know of more fields.
        fields = {"condition_fields": self.guides, "output_fields": self.answers} if self.answers > 1 else {}
        self.denoiser = self._adopt(build(MODELS, denoiser, "model.denoiser", shape=shape, **fields))

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.stage1.eval()
        return self

    def _condition(self, observed: Tensor) -> Tensor:
        return self.stage1.predict(observed, (), self.stage1.sampling)["forecast"][:, 0]

    def _signal(self, target: Tensor, valid: Tensor, condition: Tensor) -> Tensor:
        # A missing pixel has no loss, but the denoiser sees it: let it show stage 1's forecast.
        return self.diffusion.to_signal(torch.where(valid, target, condition), condition)

    def _memories(self, tiles: Tiles, observed: Tensor) -> Iterator[list[Tensor]]:
        """The encoder's memory of each batch of tiles."""
        for (batch,) in tiles.cut(observed):
            with self.autocast():
                memory = self.denoiser.encode(batch)
            yield memory

    def loss(self, observed: Tensor, target: Tensor, valid: Tensor) -> Tensor:
        condition = self._condition(observed)
        rows = torch.arange(len(observed), device=self.device).repeat(self.draws)
        # Evenly spread from a random start, the steps are each uniform and the loss varies less.
        spread = torch.rand(1, device=self.device) + torch.arange(len(rows), device=self.device) / len(rows)
        steps = (spread * TRAIN_STEPS).long() % TRAIN_STEPS
        noisy, wanted = self.diffusion.corrupt(self._signal(target, valid, condition)[rows], steps)
        with self.autocast():
            memory = [level.repeat(self.draws, 1, 1, 1, 1) for level in self.denoiser.encode(observed)]
            return masked_mse(self.denoiser(noisy, condition[rows], steps, memory), wanted, valid[rows])

    def predict(self, observed: Tensor, ids: Sequence[str], sampling: Sampling) -> dict[str, Tensor]:
        condition, tiles = self._condition(observed), Tiles(self.shape, observed)
        memories = list(self._memories(tiles, observed))

        def draw(rows: Tensor, noise: MemberNoise) -> Tensor:
            ours = self._take(condition, rows)

            def denoise_tile(batch: list[Tensor], memory: list[Tensor], step: Tensor) -> Tensor:
                seen = self._take_memory(memory, rows, len(observed))
                with self.autocast():
                    return self.denoiser(*batch, step.expand(len(batch[0])), seen).float()

            # Tiles are blended at every step, so that neighbours go on from the same noisy frames.
            def denoise(noisy: Tensor, steps: Tensor) -> Tensor:
                batches = zip(tiles.cut(noisy, ours), memories, strict=True)
                return tiles.join((denoise_tile(*batch, steps[0]) for batch in batches), len(rows))

            return sample(denoise, ours, noise, self.diffusion, sampling)

        return self._ensemble(draw, condition, ids, sampling, tiles)

    def _ensemble(
        self,
        draw: Callable[[Tensor, MemberNoise], Tensor],
        condition: Tensor,
        ids: Sequence[str],
        sampling: Sampling,
        tiles: Tiles,
    ) -> dict[str, Tensor]:
        """`draw` makes a chunk of members, given the sample that each belongs to and their noise."""
        names = list(product(ids, range(sampling.members)))
        rows = torch.arange(len(ids), device=self.device).repeat_interleave(sampling.members)
        members = condition.new_empty(len(rows), *condition.shape[1:])
        size = min(sampling.chunk, max(sampling.group, min(sampling.chunk, tiles.batch) // len(tiles)))
        for start in range(0, len(rows), size):
            chunk = slice(start, start + size)
            members[chunk] = draw(rows[chunk], MemberNoise(names[chunk], sampling, self.device))
        return {"forecast": members.unflatten(0, (len(ids), -1)), "stage1": condition[:, None]}

    @staticmethod
    def _take(field: Tensor, rows: Tensor) -> Tensor:
        """`field[rows]`, without a copy if there is one sample."""
        return field.expand(len(rows), *field.shape[1:]) if len(field) == 1 else field[rows]

    @staticmethod
    def _take_memory(memory: list[Tensor], rows: Tensor, samples: int) -> list[Tensor]:
        """From each sample's memory of some tiles to each row's."""
        return [level.unflatten(0, (-1, samples))[:, rows].flatten(0, 1) for level in memory]


def _capped(sampling: Sampling, members: int = 4, steps: int = 10) -> Sampling:
    # Weights are judged by the distribution that they give, before any matching.
    sampler = "paired" if sampling.sampler == "matched" else sampling.sampler
    members, steps = min(members, sampling.members), min(steps, sampling.steps)
    return replace(sampling, sampler=sampler, members=members, steps=steps)


def stage1_settings(model: Settings) -> dict[str, Any]:
    """The first stage of a model as a model of its own. A one-stage model is its own first stage."""
    shared = {key: model[key] for key in SHARED_WITH_STAGE1 if key in model}
    return {**model.get("stage1", model), **shared}
