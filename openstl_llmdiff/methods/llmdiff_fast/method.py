"""LLMDiff in one to four steps: the denoiser sees the motion prior, and is trained on a proper score."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from openstl_llmdiff.core.checks import require_choice, require_count
from openstl_llmdiff.core.errors import ConfigError
from openstl_llmdiff.core.settings import Settings, section
from openstl_llmdiff.methods.extrapolation.method import CorrectedExtrapolation
from openstl_llmdiff.methods.extrapolation.objective import Objective
from openstl_llmdiff.methods.extrapolation.prior import PARTS, LeadGains, Prior, split_parts, weigh_parts
from openstl_llmdiff.methods.llmdiff.diffusion import TRAIN_STEPS
from openstl_llmdiff.methods.llmdiff.method import LLMDiff
from openstl_llmdiff.methods.llmdiff_fast.matching import MEMBERS, match_quantiles
from openstl_llmdiff.methods.llmdiff_fast.perturbation import AMPLITUDES, perturb
from openstl_llmdiff.methods.sampling import FEW_STEP_SAMPLERS, MemberNoise, Sampling
from openstl_llmdiff.methods.tiles import Tiles
from openstl_llmdiff.motion.smoothing import smooth

_INPUTS = 3 + PARTS  # The noisy signal, its large scales, stage 1's forecast, and the prior's parts.
_FIRST_STEP_SHARE = 0.85  # Of training samples. The others take a step that the later ones can be.
_LATER_STEPS = (200, 800)


class FastLLMDiff(LLMDiff):
    """The denoiser answers with a distribution of clean frames: a centre, and amplitudes of noise around it.

    `draws` members of it are scored by `objective`. Sampling draws one, adds fresh noise, and asks again.
    The first step has no noisy signal to read, so all members share its pass through the denoiser.
    """

    samplers = FEW_STEP_SAMPLERS
    predictions = ("distribution",)
    guides = _INPUTS - 1
    answers = _INPUTS + AMPLITUDES

    def __init__(self, objective: Settings, **settings: Any) -> None:
        super().__init__(**settings)
        require_count("model.draws", self.draws, least=2)
        require_choice("diffusion.target", self.diffusion.target, ("residual",))
        if not isinstance(self.stage1, CorrectedExtrapolation):
            raise ConfigError("FastLLMDiff needs a model.stage1 of type CorrectedExtrapolation.")
        with section("model.objective"):
            self.objective = Objective(**objective)
        self.gains = LeadGains(2, self.shape.predicted, self.answers * self.shape.channels)

    def _answer_tile(self, fields: Sequence[Tensor], memory: list[Tensor], step: Tensor) -> Tensor:
        """The centre, then the amplitudes, along the channels."""
        noisy, condition, *prior = fields
        channels = self.shape.channels
        alpha, sigma = self.diffusion.amplitudes(step)
        # The first step's signal is lost in its noise.
        noisy = noisy * alpha * (step < TRAIN_STEPS - 1).view_as(alpha)
        coarse = smooth(noisy.flatten(0, 1), 2).view_as(noisy) / (alpha.square() + 0.02)
        guides = torch.cat([4 * coarse, 4 * condition, split_parts(*prior)], dim=2)
        with self.autocast():
            answer = self.denoiser(noisy, guides, step, memory)
        always, later = self.gains()
        gains, amplitudes = (answer.float() + always + alpha * later).tensor_split(
            [_INPUTS * channels], dim=2
        )
        centre = condition + self.diffusion.unit * coarse
        centre = centre + weigh_parts(torch.cat([noisy, guides], dim=2), gains, channels)
        return torch.cat([centre, (amplitudes + 0.3) * sigma], dim=2)

    def _answer(
        self, tiles: Tiles, fields: Sequence[Tensor], memories: Iterable[list[Tensor]], steps: Tensor
    ) -> list[Tensor]:
        answers = (
            self._answer_tile(batch, memory, steps.repeat(len(batch[0]) // len(steps)))
            for batch, memory in zip(tiles.cut(*fields), memories, strict=True)
        )
        return list(tiles.join(answers, len(steps)).tensor_split([self.shape.channels], dim=2))

    def _guides(self, observed: Tensor) -> tuple[list[Tensor], Tensor]:
        """Stage 1's forecast and the fields that the prior's parts come from; and the air's origins."""
        prior = Prior.of(observed, self.shape.predicted)
        return [
            self.stage1.correct(prior).clamp(0, 1),
            prior.advected,
            prior.trend,
            prior.cues,
        ], prior.origins

    def loss(self, observed: Tensor, target: Tensor, valid: Tensor) -> Tensor:
        observed, target = self.objective.vary(observed, target)
        guides, origins = self._guides(observed)
        rows, tiles = len(observed), Tiles(self.shape, observed)
        steps = torch.randint(*_LATER_STEPS, (rows,), device=self.device)
        steps.masked_fill_(torch.rand(rows, device=self.device) < _FIRST_STEP_SHARE, TRAIN_STEPS - 1)
        noisy, _ = self.diffusion.corrupt(self._signal(target, valid, guides[0]), steps)
        answer = self._answer(tiles, [noisy, *guides], self._memories(tiles, observed), steps)
        centre, amplitudes, origins = (x.repeat(self.draws, 1, 1, 1, 1) for x in (*answer, origins))
        members = perturb(
            centre, amplitudes, origins, lambda *shape: torch.randn(len(centre), *shape, device=self.device)
        )
        return self.objective(members.unflatten(0, (self.draws, rows)), target, valid)

    def predict(self, observed: Tensor, ids: Sequence[str], sampling: Sampling) -> dict[str, Tensor]:
        guides, origins = self._guides(observed)
        condition, tiles = guides[0], Tiles(self.shape, observed)
        first, *later = sampling.timesteps
        memories: Iterable[list[Tensor]] = self._memories(tiles, observed)
        if later:
            memories = list(memories)
        unread = condition.new_zeros(()).expand_as(condition)
        shared = self._answer(tiles, [unread, *guides], memories, self._steps(first, len(observed)))

        def draw(rows: Tensor, noise: MemberNoise) -> Tensor:
            sizes, places = (self._take(x, rows[noise.leaders]) for x in (shared[1], origins))
            frames = perturb(self._take(shared[0], rows), sizes, places, noise.draw, noise.share)
            for step in later:
                steps, ours = self._steps(step, len(rows)), [self._take(x, rows) for x in guides]
                alpha, sigma = self.diffusion.amplitudes(steps)
                noisy = alpha * self.diffusion.to_signal(frames.clamp_(0, 1), ours[0]) + sigma * noise.normal(
                    *frames.shape[1:]
                )
                seen = (self._take_memory(memory, rows, len(observed)) for memory in memories)
                centre, amplitudes = self._answer(tiles, [noisy, *ours], seen, steps)
                frames = perturb(centre, amplitudes, self._take(origins, rows), noise.normal)
            return frames

        fields = self._ensemble(draw, condition, ids, sampling, tiles)
        # Not clipped until now, so that dry members have ranks too.
        if sampling.sampler == "matched" and sampling.members in MEMBERS:
            for sample in zip(fields["forecast"], *shared, strict=True):
                match_quantiles(*(x.detach() for x in sample))
        fields["forecast"].clamp_(0, 1)
        return fields

    def _steps(self, step: int, rows: int) -> Tensor:
        return torch.full((rows,), step, device=self.device)
