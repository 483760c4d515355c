"""One case of a hindcast: the forecasts from one issue time, scored against what followed."""

import hashlib
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from openstl_llmdiff.core.errors import DataError
from openstl_llmdiff.evaluation.composite import CaseScorer, check_thresholds
from openstl_llmdiff.hindcast.schedule import LEAD_IN_MINUTES
from openstl_llmdiff.inference import Nowcaster
from openstl_llmdiff.methods.pysteps import BASELINES, MOTION_FRAMES, PystepsError
from openstl_llmdiff.radar.conversion import Conversion
from openstl_llmdiff.radar.frames import Radar
from openstl_llmdiff.radar.observation import Observation, observe
from openstl_llmdiff.radar.screening import LONGEST_BLANK, LONGEST_SETBACK, Screen
from openstl_llmdiff.radar.selection import LATENESS
from openstl_llmdiff.radar.times import after, locate, show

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
        feed_step: The minutes between its frames.
        members: The size of each ensemble, by default the model's own.
        horizon: In minutes, by default the model's own.
        seed: Of the model's noise.
        thresholds: For CSI and FSS, in mm/h.
        baseline: Which of pysteps' `BASELINES` is scored too, if any.

    Raises:
        InputError: If the model cannot serve this archive or horizon.
    """

    def __init__(
        self,
        model: Nowcaster,
        radar: Radar,
        feed_step: float,
        members: int | None,
        horizon: float | None,
        seed: int,
        thresholds: Sequence[float],
        baseline: str | None,
    ) -> None:
        self.model = model
        self.radar = radar
        self.members = model.member_count(members)
        self.seed = seed
        self.thresholds = check_thresholds(thresholds)
        self.baseline = baseline
        self._feed_step = feed_step
        if model.scale is None:
            shortest = model.needs.minutes[0]
            self.step = feed_step * math.ceil(shortest / feed_step)
            self._conversion = None
            self.grid = radar.grid
        else:
            self._conversion = Conversion(radar, model.scale)
            self.step = model.scale.minutes
            self.grid = self._conversion.grid
        self.pixel_km = self.grid.pixel_km
        self.lead_minutes = model.lead_minutes(self.step, horizon)

    @property
    def forecasters(self) -> list[str]:
        """The keys of a scored case's results."""
        return ["forecast", "persistence", self.baseline] if self.baseline else ["forecast", "persistence"]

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

    def fingerprint(self, time: np.datetime64) -> str:
        """A hash that changes with a case's frames, and takes the reading of only two of them."""
        radar = self._between(time, -self._lookback, self.lead_minutes[-1] + LATENESS * self._feed_step)
        digest = hashlib.sha256(radar.times.tobytes())
        for path in radar.files:
            with suppress(OSError):  # an xarray is no file
                status = path.stat()
                digest.update(f"{status.st_size} {status.st_mtime_ns}".encode())
        # These change with the reading options too.
        for index in radar.times.searchsorted(time), -1:
            with suppress(DataError):
                digest.update(radar.frames[index].linear().tobytes())
        return digest.hexdigest()

    def score(self, time: np.datetime64) -> Case:
        """Forecast from `time` and score that, or say why not."""
        case: Case = {"time": str(time)}
        try:
            observation = self._observe(time)
            past = self._baseline_offsets() if self.baseline else [0]
            frames = self._read(time, [*past, *self.lead_minutes])
            history, truths = frames[: len(past)], frames[len(past) :]
            newest = history[-1]
            valid = _seen_in_all([newest, *truths])
        except DataError as error:
            return case | {"outcome": "faulty", "reason": str(error)}
        if all(_is_dry(frame, valid) for frame in (newest, *truths)):
            return case | {"outcome": "dry"}

        scorers = {
            name: CaseScorer(valid, self.lead_minutes, self.pixel_km, self.thresholds)
            for name in self.forecasters
        }
        if self.baseline:
            try:
                self._run_baseline(self.baseline, np.stack(history), truths, scorers[self.baseline])
            except PystepsError as error:
                return case | {"outcome": "failed", "reason": f"{self.baseline.upper()} fails: {error}"}
        lead_times = iter(self.model.stream_at(observation, self.lead_minutes, self.members, self.seed))
        for truth in truths:
            scorers["forecast"].add(next(lead_times).members, truth)
            scorers["persistence"].add(newest[None], truth)
        return case | {"outcome": "scored"} | {name: scorer.result() for name, scorer in scorers.items()}

    @property
    def _lookback(self) -> float:
        """The minutes in which the time step is judged and an outage is traced, as in a live folder."""
        return max(2 * self.model.needs.history + self.step, LONGEST_BLANK)

    def _between(self, time: np.datetime64, first_offset: float, last_offset: float) -> Radar:
        """The archive from and to so many minutes after `time`."""
        earliest, latest = after(time, np.array([first_offset, last_offset]))
        first = self.radar.times.searchsorted(earliest)
        end = self.radar.times.searchsorted(latest, side="right")
        return replace(self.radar, frames=self.radar.frames[first:end], skipped=())

    def _observe(self, time: np.datetime64) -> Observation:
        """What the model would have been given at `time`. Later frames are cut off, so none can leak."""
        return observe(self._between(time, -self._lookback, 0), self.model.needs, time)

    def _read(self, time: np.datetime64, offsets: Sequence[float]) -> list[Field]:
        """The frames so many minutes after `time`, on the model's grid.

        They are screened as the model's input is. A blank or frozen frame is no truth, nor fair to STEPS.
        """
        radar = self._between(time, offsets[0] - LONGEST_SETBACK, offsets[-1] + self._feed_step)
        wanted = after(time, np.array(offsets))
        # Of frames with one time, the screen keeps the first if they agree.
        times, first_with_time = np.unique(radar.times, return_index=True)
        found = locate(times, wanted, self._feed_step, LATENESS)
        if (found < 0).any():
            raise DataError(f"There is no frame at {show(wanted[found < 0][0])}.")
        chosen = first_with_time[found]
        screen = Screen(radar)
        if not screen.passes(chosen):
            raise DataError(screen.faults[0])
        if self._conversion is None:
            return [screen.values(index) for index in chosen]
        return [self._conversion.linear(radar.frames[index]) for index in chosen]

    def _baseline_offsets(self) -> list[float]:
        """A baseline takes its frames from the lead-in, which every case has."""
        earlier = min(MOTION_FRAMES - 1, int(LEAD_IN_MINUTES // self.step))
        return [-self.step * age for age in range(earlier, -1, -1)]

    def _run_baseline(self, name: str, history: Field, truths: Sequence[Field], scorer: CaseScorer) -> None:
        remaining = iter(truths)

        def receive(members: Field) -> None:
            scorer.add(members, next(remaining))

        BASELINES[name](history, self.step, self.pixel_km, len(truths), self.members, receive)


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
