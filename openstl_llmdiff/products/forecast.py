"""A forecast as it comes from a model: what is known beforehand, and then one lead time after another."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from openstl_llmdiff.core.units import Units
from openstl_llmdiff.core.version import __version__
from openstl_llmdiff.radar.grid import Grid

PROVENANCE_KEYS = ("version", "model", "model_sha256", "seed", "input_frames", "warnings")
"""The attributes that say what made a forecast."""


class LeadTime(NamedTuple):
    """The ensemble at one lead time, north up.

    Attributes:
        members: (M, H, W) in mm/h, or kg/m² for VIL, with NaN where there is no forecast. Whoever
            takes the lead time may overwrite them.
        unseen: (H, W), true where the air comes from ground that no radar saw.
        motion: (2, h, w) in km a minute, east and south, on any grid over the same area. None if the
            model does not know it.
    """

    members: NDArray[np.float32]
    unseen: NDArray[np.bool_]
    motion: NDArray[np.float32] | None = None


@dataclass(frozen=True)
class Provenance:
    """What made a forecast. Every output carries it.

    Attributes:
        model: The model's shipped name, or its file's name without a folder.
        model_hash: The SHA-256 of its checkpoint.
        seed: Of the members' noise.
        frames: The time or file name of each frame that was used, oldest first.
        summary: How the input was read and converted.
        warnings: What a reader of the forecast must know, a sentence each.
    """

    model: str
    model_hash: str
    seed: int | str
    frames: tuple[str, ...]
    summary: str = ""
    warnings: tuple[str, ...] = ()

    def attributes(self) -> dict[str, str]:
        """The same as text, under the names that it has in every kind of output."""
        frames, warnings = ", ".join(self.frames), " ".join(self.warnings) or "none"
        texts = __version__, self.model, self.model_hash, str(self.seed), frames, warnings
        return dict(zip(PROVENANCE_KEYS, texts, strict=True))

    @classmethod
    def from_attributes(cls, attributes: Mapping[Any, Any]) -> Provenance:
        """The inverse of `attributes`. What an ensemble from elsewhere does not say is unknown."""
        model, model_hash, seed, frames = (
            str(attributes.get(key, "unknown")) for key in ("model", "model_sha256", "seed", "input_frames")
        )
        warnings = str(attributes.get("warnings", "none"))
        return cls(model, model_hash, seed, (frames,), warnings=() if warnings == "none" else (warnings,))


@dataclass(frozen=True)
class Forecast:
    """An ensemble forecast whose lead times are computed as they are read, and can be read once.

    Attributes:
        grid: Where the pixels are. Every array here is on it, north up.
        issue_time: The time of the newest frame in UTC, or None for frames without a date.
        lead_minutes: Each lead time, in minutes after the issue time.
        member_count: The size of the ensemble.
        units: The model's quantity, in which products are given by default, with the time step of an
            accumulation and the Z-R relation of the input. The arrays are linear whatever it is.
        no_coverage: (H, W), true where there is no forecast.
        observed: (T, H, W), the input frames in linear units, oldest first, with NaN for missing.
        observed_ages: The minutes from each of those to the issue time.
        provenance: What made the forecast.
        lead_times: One for each of `lead_minutes`.
        highest_value: The most that the model can forecast, in linear units.
        flags_unseen: False for an ensemble that does not say where the air is unseen.
    """

    grid: Grid
    issue_time: np.datetime64 | None
    lead_minutes: tuple[float, ...]
    member_count: int
    units: Units
    no_coverage: NDArray[np.bool_]
    observed: NDArray[np.float32]
    observed_ages: tuple[float, ...]
    provenance: Provenance
    lead_times: Iterator[LeadTime]
    highest_value: float = np.inf
    flags_unseen: bool = True

    def __iter__(self) -> Iterator[LeadTime]:
        return self.lead_times
