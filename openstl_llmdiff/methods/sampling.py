"""How an ensemble is drawn, and each member's own random numbers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from openstl_llmdiff.core.checks import require_choice, require_count
from openstl_llmdiff.core.errors import ConfigError
from openstl_llmdiff.core.seeds import derive_seed

SOLVERS = ("ddpm", "ddim", "dpm++")
"""The samplers for a denoiser that predicts noise or velocity."""
FEW_STEP_SAMPLERS = ("matched", "paired", "independent")
"""The samplers for a denoiser that predicts a distribution.

Each second "paired" member has the opposite noise. "matched" then moves the members to even quantiles.
"""
MOST_SOLVER_STEPS = 1000  # One for each noise level of training.
MOST_FEW_STEPS = 4  # A fifth would be less noisy than any step that the fast recipe trains on.


@dataclass(frozen=True)
class Sampling:
    """How an ensemble is drawn.

    Attributes:
        sampler: One of `SOLVERS` or `FEW_STEP_SAMPLERS`.
        steps: The number of denoising steps.
        members: The size of the ensemble.
        seed: Fixes all noise.
        chunk: The most members that go through the denoiser at once. It changes no result.
        guidance: Classifier-free guidance (Ho and Salimans, 2022). A prediction lies this many times as far
            from the unconditional one as the conditional one does, so 1 is no guidance.
    """

    sampler: str = "dpm++"
    steps: int = 20
    members: int = 10
    seed: int = 0
    chunk: int = 10
    guidance: float = 1.0

    def __post_init__(self) -> None:
        require_choice("sampling.sampler", self.sampler, SOLVERS + FEW_STEP_SAMPLERS)
        require_count("The number of sampling steps", self.steps)
        require_count("The number of members", self.members)
        require_count("The seed", self.seed, least=0)
        require_count("sampling.chunk", self.chunk)
        if not isinstance(self.guidance, int | float) or not 0 <= self.guidance < math.inf:
            raise ConfigError(f"sampling.guidance must be a number of at least 0, not {self.guidance!r}.")
        most = MOST_SOLVER_STEPS if self.sampler in SOLVERS else MOST_FEW_STEPS
        if self.steps > most:
            raise ConfigError(f"The {self.sampler} sampler takes at most {most} steps, not {self.steps}.")

    @property
    def members_per_draw(self) -> int:
        """How many members share their random numbers: 2 for antithetic pairs, and otherwise 1."""
        return 2 if self.sampler in ("matched", "paired") else 1


class MemberNoise:
    """The random numbers of a chunk of members, which depend on the seed, sample and member number alone.

    Args:
        members: The sample's id and the member's number, for each row of the chunk.
        sampling: Gives the seed, and says whether members come in antithetic pairs.
        device: Where the numbers are drawn.

    Attributes:
        drawing_rows: The rows that draw. Each other row has the opposite of the row before it.
        generators: One for each drawing row.
    """

    def __init__(self, members: Sequence[tuple[str, int]], sampling: Sampling, device: torch.device) -> None:
        self.drawing_rows: list[int] = []
        self.generators: list[torch.Generator] = []
        self._draw_of_row: list[tuple[int, bool]] = []
        for row, (sample_id, number) in enumerate(members):
            draw_number, position_in_pair = divmod(number, sampling.members_per_draw)
            is_opposite = position_in_pair == 1
            # A chunk can begin with the second of a pair, which then draws the pair's numbers again.
            if row == 0 or not is_opposite:
                seed = derive_seed(sampling.seed, sample_id, draw_number)
                self.drawing_rows.append(row)
                self.generators.append(torch.Generator(device).manual_seed(seed))
            self._draw_of_row.append((len(self.generators) - 1, is_opposite))

    def draw(self, *shape: int) -> Tensor:
        """Standard normal numbers for each drawing row, (drawing rows, *shape)."""
        draws = [torch.randn(shape, generator=source, device=source.device) for source in self.generators]
        return torch.stack(draws)

    def share(self, drawn: Tensor) -> Tensor:
        """The result of `draw`, or any linear function of it -> the same for every row."""
        rows = [-drawn[index] if is_opposite else drawn[index] for index, is_opposite in self._draw_of_row]
        return torch.stack(rows)

    def normal(self, *shape: int) -> Tensor:
        """Standard normal numbers for every row, (rows, *shape)."""
        return self.share(self.draw(*shape))
