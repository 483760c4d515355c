"""What a method asks of the radar that it forecasts."""

from dataclasses import dataclass
from typing import Self

from openstl_llmdiff.core.checks import require_choice, require_count
from openstl_llmdiff.core.scale import Scale
from openstl_llmdiff.core.units import QUANTITIES


@dataclass(frozen=True)
class InputNeeds:
    """Which frames a method takes, and how far it forecasts. All times are in minutes.

    Attributes:
        quantity: What it forecasts, a key of `QUANTITIES`.
        min_frames: The fewest frames that it can start from.
        history: It takes the frames of this long before the issue time, both ends included.
        minutes: The shortest and the longest step between frames.
        pixel_km: The smallest and the largest pixel.
        horizon: How far it forecasts unless told.
        max_horizon: How far it forecasts at most.
    """

    quantity: str
    min_frames: int
    history: float
    minutes: tuple[float, float]
    pixel_km: tuple[float, float]
    horizon: float
    max_horizon: float

    def __post_init__(self) -> None:
        require_choice("The quantity", self.quantity, QUANTITIES)
        require_count("min_frames", self.min_frames)

    @classmethod
    def fixed(cls, scale: Scale, frames: int, horizon: float, max_horizon: float) -> Self:
        """The needs of a method that takes exactly `frames` frames at one `scale`."""
        return cls(
            quantity=scale.quantity,
            min_frames=frames,
            history=(frames - 1) * scale.minutes,
            minutes=(scale.minutes, scale.minutes),
            pixel_km=(scale.pixel_km, scale.pixel_km),
            horizon=horizon,
            max_horizon=max_horizon,
        )

    @property
    def scale(self) -> Scale | None:
        """The one scale of a `fixed` method, or None for a method that takes a range of them."""
        if self.minutes[0] != self.minutes[1]:
            return None
        return Scale(self.quantity, self.minutes[0], self.pixel_km[0])
