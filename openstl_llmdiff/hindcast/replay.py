"""One case of a hindcast: the forecasts from one issue time, scored against what followed."""

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from openstl_llmdiff.core.errors import DataError
from openstl_llmdiff.evaluation.composite import CaseScorer, check_thresholds
from openstl_llmdiff.hindcast.schedule import LEAD_IN_MINUTES
from openstl_llmdiff.inference import Nowcaster
from openstl_llmdiff.methods.pysteps import COMPOSITE_OPTIONS, MOTION_FRAMES, STEPSError, run_steps
from openstl_llmdiff.radar.conversion import Conversion
from openstl_llmdiff.radar.frames import Frame, Radar
from openstl_llmdiff.radar.observation import Observation, observe
from openstl_llmdiff.radar.selection import LATENESS
from openstl_llmdiff.radar.times import after, locate, nominal_step, show

# A case is dry if less than this share of its pixels has rain, at the issue time and at every lead time.
# Clutter alone would make a rule of no rain at all useless.
WET_SHARE = 0.001
WET_MM_PER_HOUR = 0.1

Case = dict[str, Any]
"""Its `time`, its `outcome` (scored, dry, faulty or failed), and a `reason` or each forecaster's scores."""
Field = NDArray[np.float32]


class Replay:
    """Scores a model on an archive. All forecasters work on the model's grid and at its time step.

    Args:
        model: What is scored.
        radar: The archive.
        members: The size of each ensemble, by default the model's own.
        horizon: In minutes, by default the model's own.
        seed: Of the model's noise.
        thresholds: For CSI and FSS, in mm/h.
        with_steps: Whether STEPS is scored too.

    Raises:
        InputError: If the model cannot serve this archive or horizon.
    """

    def __init__(
        self,
        model: Nowcaster,
        radar: Radar,
        members: int | None,
        horizon: float | None,
        seed: int,
        thresholds: Sequence[float],
        with_steps: bool,
    ) -> None:
        self.model = model
        self.radar = radar
        self.members = model.member_count(members)
        self.seed = seed
        self.thresholds = check_thresholds(thresholds)
        self.with_steps = with_steps
        feed_step = nominal_step(radar.times)
        if not (radar.dated and feed_step):
            raise DataError(f"{radar.name} has no run of dated frames; give an archive of several hours.")
        self._feed_step = feed_step
        self._linear: Callable[[Frame], Field]
        if model.scale is None:
            shortest = model.needs.minutes[0]
            self.step = feed_step * math.ceil(shortest / feed_step)
            self.grid, self._linear = radar.grid, Frame.linear
        else:
            conversion = Conversion(radar, model.scale)
            self.step = model.scale.minutes
            self.grid, self._linear = conversion.grid, conversion.linear
        self.pixel_km = self.grid.pixel_km
        self.lead_minutes = model.lead_minutes(self.step, horizon)

    @property
    def forecasters(self) -> list[str]:
        """The keys of a scored case's results."""
        return ["forecast", "persistence", "steps"] if self.with_steps else ["forecast", "persistence"]

    @property
    def settings(self) -> dict[str, Any]:
        """All that shapes a case's scores but its frames, as plain data."""
        return {
            "model_sha256": self.model.sha256,
            "precision": self.model.precision,
            "forecasters": self.forecasters,
            "members": self.members,
            "seed": int(self.seed),
            "minutes": self.step,
            "horizon": self.lead_minutes[-1],
            "pixel_km": self.pixel_km,
            "thresholds": list(self.thresholds),
        }

    def fingerprint(self, time: np.datetime64) -> str | None:
        """A hash of a case's newest frame and last truth, or None if they cannot be read."""
        try:
            first, last = self._read(time, [0, self.lead_minutes[-1]])
        except DataError:
            return None
        return hashlib.sha256(first.tobytes() + last.tobytes()).hexdigest()

    def score(self, time: np.datetime64) -> Case:
        """Forecast from `time` and score that, or say why not."""
        case: Case = {"time": str(time)}
        try:
            observation = self._observe(time)
            newest, *truths = self._read(time, [0, *self.lead_minutes])
            valid = _seen_in_all([newest, *truths])
            history = self._read(time, self._steps_offsets()) if self.with_steps else []
        except DataError as error:
            return case | {"outcome": "faulty", "reason": str(error)}
        if all(_is_dry(frame, valid) for frame in (newest, *truths)):
            return case | {"outcome": "dry"}

        scorers = {
            name: CaseScorer(valid, self.lead_minutes, self.pixel_km, self.thresholds)
            for name in self.forecasters
        }
        if self.with_steps:
            try:
                self._run_steps(np.stack(history), truths, scorers["steps"])
            except STEPSError as error:
                return case | {"outcome": "failed", "reason": f"STEPS fails: {error}"}
        lead_times = iter(self.model.stream_at(observation, self.lead_minutes, self.members, self.seed))
        for truth in truths:
            scorers["forecast"].add(next(lead_times).members, truth)
            scorers["persistence"].add(newest[None], truth)
        return case | {"outcome": "scored"} | {name: scorer.result() for name, scorer in scorers.items()}

    def _observe(self, time: np.datetime64) -> Observation:
        """What the model would have been given at `time`. Later frames are cut off, so none can leak."""
        # Twice the history lets the time step be judged as it is in a live folder.
        earliest = after(time, np.array(-2 * self.model.needs.history - self.step))
        first = np.searchsorted(self.radar.times, earliest)
        end = np.searchsorted(self.radar.times, time, side="right")
        known = replace(self.radar, frames=self.radar.frames[first:end], skipped=())
        return observe(known, self.model.needs, time)

    def _read(self, time: np.datetime64, offsets: Sequence[float]) -> list[Field]:
        """The frames so many minutes after `time`, on the model's grid."""
        wanted = after(time, np.array(offsets))
        found = locate(self.radar.times, wanted, self._feed_step, LATENESS)
        if (found < 0).any():
            raise DataError(f"There is no frame at {show(wanted[found < 0][0])}.")
        return [self._linear(self.radar.frames[index]) for index in found]

    def _steps_offsets(self) -> list[float]:
        """STEPS takes its frames from the lead-in, which every case has."""
        earlier = min(MOTION_FRAMES - 1, int(LEAD_IN_MINUTES // self.step))
        return [-self.step * age for age in range(earlier, -1, -1)]

    def _run_steps(self, history: Field, truths: Sequence[Field], scorer: CaseScorer) -> None:
        remaining = iter(truths)

        def receive(members: Field) -> None:
            scorer.add(members, next(remaining))

        run_steps(history, self.step, self.pixel_km, len(truths), self.members, receive, **COMPOSITE_OPTIONS)


def _seen_in_all(frames: Sequence[Field]) -> NDArray[np.bool_]:
    valid = np.isfinite(frames[0])
    for frame in frames[1:]:
        valid &= np.isfinite(frame)
    if not valid.any():
        raise DataError("No pixel is covered at the issue time and at every lead time.")
    return valid


def _is_dry(frame: Field, valid: NDArray[np.bool_]) -> bool:
    wet = np.count_nonzero(valid & (frame >= WET_MM_PER_HOUR))
    return bool(wet < WET_SHARE * np.count_nonzero(valid))
