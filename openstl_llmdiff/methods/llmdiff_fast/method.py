"""LLMDiff in one to four steps: the denoiser sees the motion prior, and is trained on a proper score."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from openstl_llmdiff.core.checks import require_choice, require_count
from openstl_llmdiff.core.errors import ConfigError
from openstl_llmdiff.core.settings import Settings, section
from openstl_llmdiff.methods.extrapolation.method import CorrectedExtrapolation
from openstl_llmdiff.methods.extrapolation.objective import Objective
from openstl_llmdiff.methods.extrapolation.prior import LeadGains, PriorFields
from openstl_llmdiff.methods.llmdiff.ensemble import Memory, draw_in_chunks, memory_per_member, per_member
from openstl_llmdiff.methods.llmdiff.method import LLMDiff
from openstl_llmdiff.methods.llmdiff_fast.matching import QuantileMatching
from openstl_llmdiff.methods.llmdiff_fast.perturbation import Perturbation
from openstl_llmdiff.methods.sampling import FEW_STEP_SAMPLERS, MemberNoise, Sampling
from openstl_llmdiff.methods.tiles import Tiles
from openstl_llmdiff.motion.smoothing import smooth

# Most training samples take the first step, as most forecasts take no other.
FIRST_STEP_SHARE = 0.85
# The others take a step between these shares of the schedule, which hold the later steps of any sampler.
LATER_STEP_SHARES = (0.2, 0.8)


@dataclass(frozen=True)
class Scaling:
    """How the denoiser's inputs and outputs are brought to sizes near 1.

    Attributes:
        coarse_sigma: The standard deviation, in pixels, of the Gaussian that finds the noisy signal's large
            scales.
        coarse_noise: The noise's variance in those scales, against the signal's, as in a Wiener filter.
        input_scale: The factor on those scales and on stage 1's forecast.
        initial_amplitude: The amplitudes of an untrained denoiser, whose outputs are 0.
    """

    coarse_sigma: float = 2
    coarse_noise: float = 0.02
    input_scale: float = 4
    initial_amplitude: float = 0.3


class Distribution(NamedTuple):
    """What the denoiser predicts of the clean frames, as `Perturbation.draw` takes it."""

    centre: Tensor
    amplitudes: Tensor


class Conditioning(NamedTuple):
    """What the denoiser is given besides the noisy signal, each (B, T', ..., H, W)."""

    stage1: Tensor
    advected: Tensor
    trend: Tensor
    inflow_and_speed: Tensor


class FastLLMDiff(LLMDiff):
    """The denoiser predicts a distribution of clean frames: a centre, and amplitudes of noise around it.

    In training, `draws` members of it are scored. Sampling draws one, adds fresh noise, and predicts again.
    The first step has no noisy signal to read, so all members share its pass through the denoiser.

    `sampling.sampler` says how the members depend on each other:

    - "independent": Not at all, which the fair CRPS and spread/skill assume.
    - "paired": Each second member has the opposite noise of the one before. That lowers the fair CRPS by the
      share `(sqrt(2) - 1) / (M - 1)`, and raises spread/skill to `sqrt((M + 1) / (M - 1))`.
    - "matched": Paired members keep their rank at each pixel, and take even quantiles of the first step's
      distribution. A member then depends on the ensemble's size, is grainier around small showers, and never
      passes the outer quantiles. Validation, and ensembles of under 4 or over 24, are only paired.

    Args:
        objective: The fields of `Objective`.
        perturbation: The fields of `Perturbation`.
        matching: The fields of `QuantileMatching`.
        scaling: The fields of `Scaling`.
        **settings: The arguments of `LLMDiff`. Stage 1 must be a `CorrectedExtrapolation`.
    """

    samplers = FEW_STEP_SAMPLERS
    predictions = ("distribution",)

    def __init__(
        self,
        objective: Settings,
        perturbation: Settings | None = None,
        matching: Settings | None = None,
        scaling: Settings | None = None,
        **settings: Any,
    ) -> None:
        with section("model.perturbation"):  # first, as it sizes the denoiser
            self.perturbation = Perturbation(**(perturbation or {}))
        super().__init__(**settings)
        require_count("model.draws", self.draws, least=2)
        require_choice("diffusion.target", self.diffusion.target, ("residual",))
        with section("model.objective"):
            self.objective = Objective(**objective)
        with section("model.matching"):
            self.matching = QuantileMatching(**(matching or {}))
        with section("model.scaling"):
            self.scaling = Scaling(**(scaling or {}))
        self.prior = self.stage1.prior
        outputs = self._denoiser_fields()["output_fields"] * self.shape.channels
        # One table holds at every step, and the other in proportion to the signal.
        self.gains = LeadGains((2, self.shape.predicted, outputs), self.prior.lead_gain_scale)

    def _denoiser_fields(self) -> dict[str, int]:
        if not isinstance(self.stage1, CorrectedExtrapolation):
            raise ConfigError("FastLLMDiff needs a model.stage1 of type CorrectedExtrapolation.")
        # The noisy signal's large scales, stage 1's forecast, and the prior's features.
        condition_fields = 2 + self.stage1.prior.feature_count
        # A gain for the noisy signal and for each of those.
        gains = 1 + condition_fields
        amplitudes = self.perturbation.amplitude_count
        return {"condition_fields": condition_fields, "output_fields": gains + amplitudes}

    def _check_guidance(self, sampling: Sampling) -> None:
        if sampling.guidance != 1 or self.diffusion.condition_dropout:
            raise ConfigError(
                "FastLLMDiff has no sampling.guidance or diffusion.condition_dropout: leave them out."
            )

    def constants(self) -> dict[str, Any]:
        """Those of `LLMDiff`, and all that turns the denoiser's output into members."""
        return super().constants() | {
            "perturbation": asdict(self.perturbation),
            "matching": asdict(self.matching),
            "scaling": asdict(self.scaling),
        }

    def loss(self, observed: Tensor, target: Tensor, valid: Tensor) -> Tensor:
        """The objective of `draws` members of the predicted distribution."""
        observed, target = self.objective.vary_intensity(observed, target)
        conditioning, departure_points = self._conditioning(observed)
        steps = self._training_steps(len(observed))
        noisy, _ = self.diffusion.corrupt(self._signal(target, valid, conditioning.stage1), steps)
        tiles = Tiles(self.shape, observed, self.tile_overlap)
        distribution = self._distribution(tiles, noisy, conditioning, self._encode(tiles, observed), steps)
        members = self.perturbation.draw(
            self._for_each_draw(distribution.centre),
            self._for_each_draw(distribution.amplitudes),
            self._for_each_draw(departure_points),
            normal=partial(torch.randn, self.draws * len(observed), device=self.device),
        )
        return self.objective(members.unflatten(0, (self.draws, -1)), target, valid)

    def predict(self, observed: Tensor, ids: Sequence[str], sampling: Sampling) -> dict[str, Tensor]:
        """The members, and stage 1's forecast."""
        self._check_guidance(sampling)
        conditioning, departure_points = self._conditioning(observed)
        tiles = Tiles(self.shape, observed, self.tile_overlap)
        first_step, *later_steps = self.diffusion.timesteps(sampling.steps)
        memories: Iterable[Memory] = self._encode(tiles, observed)
        if later_steps:  # One step needs each batch's memory only once, and does not keep it.
            memories = list(memories)
        no_signal = observed.new_zeros(()).expand_as(conditioning.stage1)
        steps = torch.full((len(observed),), first_step, device=self.device)
        first = self._distribution(tiles, no_signal, conditioning, memories, steps)

        def draw(sample_index: Tensor, noise: MemberNoise) -> Tensor:
            frames = self._draw_first(first, departure_points, sample_index, noise)
            for step in later_steps:
                own = Conditioning(*(per_member(field, sample_index) for field in conditioning))
                own_memories = (memory_per_member(memory, sample_index, len(ids)) for memory in memories)
                own_points = per_member(departure_points, sample_index)
                steps = torch.full((len(frames),), step, device=self.device)
                noisy = self._noise_again(frames, own.stage1, steps, noise)
                centre, amplitudes = self._distribution(tiles, noisy, own, own_memories, steps)
                frames = self.perturbation.draw(centre, amplitudes, own_points, noise.normal)
            return frames

        members = draw_in_chunks(draw, conditioning.stage1, ids, sampling, tiles)
        if sampling.sampler == "matched" and self.matching.serves(sampling.members):
            for ensemble, centre, amplitudes in zip(members, *first, strict=True):
                self.matching.apply(
                    ensemble.detach(), centre.detach(), amplitudes.detach(), self.perturbation
                )
        # Not clipped until now, so that dry members have ranks too.
        return {"forecast": members.clamp_(0, 1), "stage1": conditioning.stage1[:, None]}

    def _conditioning(self, observed: Tensor) -> tuple[Conditioning, Tensor]:
        """The conditioning, and the air's departure points."""
        prior_fields, departure_points = self.prior.advect(observed, self.shape.predicted)
        stage1 = self.stage1.correct(prior_fields).clamp(0, 1)
        return Conditioning(stage1, *prior_fields), departure_points

    def _training_steps(self, count: int) -> Tensor:
        train_steps = self.diffusion.train_steps
        lowest, highest = (round(share * train_steps) for share in LATER_STEP_SHARES)
        steps = torch.randint(lowest, highest, (count,), device=self.device)
        takes_first_step = torch.rand(count, device=self.device) < FIRST_STEP_SHARE
        return steps.masked_fill_(takes_first_step, train_steps - 1)

    def _draw_first(
        self, distribution: Distribution, departure_points: Tensor, sample_index: Tensor, noise: MemberNoise
    ) -> Tensor:
        # Antithetic members share one noise field, so only the first of each pair is advected.
        first_of_pair = torch.stack([sample_index[row] for row in noise.drawing_rows])
        return self.perturbation.draw(
            per_member(distribution.centre, sample_index),
            per_member(distribution.amplitudes, first_of_pair),
            per_member(departure_points, first_of_pair),
            noise.draw,
            noise.share,
        )

    def _noise_again(self, frames: Tensor, stage1: Tensor, steps: Tensor, noise: MemberNoise) -> Tensor:
        alpha, sigma = self.diffusion.alpha_and_sigma(steps)
        signal = self.diffusion.to_signal(frames.clamp_(0, 1), stage1)
        return alpha * signal + sigma * noise.normal(*frames.shape[1:])

    def _distribution(
        self,
        tiles: Tiles,
        noisy: Tensor,
        conditioning: Conditioning,
        memories: Iterable[Memory],
        steps: Tensor,
    ) -> Distribution:
        """The denoiser's prediction on the whole grid."""
        batches = zip(tiles.cut(noisy, *conditioning), memories, strict=True)
        outputs = (self._denoise_tile(fields, memory, steps) for fields, memory in batches)
        centre, amplitudes = tiles.join(outputs, len(noisy)).tensor_split([self.shape.channels], dim=2)
        return Distribution(centre, amplitudes)

    def _denoise_tile(self, fields: Sequence[Tensor], memory: Memory, steps: Tensor) -> Tensor:
        """The centre and then the amplitudes, along the channels."""
        noisy, stage1, *prior_fields = fields
        steps = steps.repeat(len(noisy) // len(steps))
        alpha, sigma = self.diffusion.alpha_and_sigma(steps)
        # The first step's signal is lost in its noise.
        has_signal = (steps < self.diffusion.train_steps - 1).view_as(alpha)
        noisy = noisy * alpha * has_signal
        smoothed = smooth(noisy.flatten(0, 1), self.scaling.coarse_sigma, self.prior.cells_per_sigma)
        coarse_signal = smoothed.view_as(noisy) / (alpha.square() + self.scaling.coarse_noise)
        features = self.prior.features(PriorFields(*prior_fields))
        scale = self.scaling.input_scale
        condition = torch.cat([scale * coarse_signal, scale * stage1, features], dim=2)
        output = self._denoise(noisy, condition, steps, memory)

        at_every_step, with_signal = self.gains()
        output = output + at_every_step + alpha * with_signal
        inputs = torch.cat([noisy, condition], dim=2)
        gains, amplitudes = output.tensor_split([inputs.shape[2]], dim=2)
        first_guess = stage1 + self.diffusion.unit * coarse_signal
        centre = first_guess + self.prior.correction(inputs, gains, self.shape.channels)
        amplitudes = (amplitudes + self.scaling.initial_amplitude) * sigma
        return torch.cat([centre, amplitudes], dim=2)
