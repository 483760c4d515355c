"""The frames that a forecast starts from."""

from dataclasses import dataclass

import numpy as np
from mmengine.logging import print_log
from numpy.typing import NDArray

from openstl_llmdiff.core.encoding import MISSING
from openstl_llmdiff.core.errors import DataError
from openstl_llmdiff.core.scale import Scale
from openstl_llmdiff.radar.conversion import Conversion
from openstl_llmdiff.radar.frames import Radar
from openstl_llmdiff.radar.times import after, locate, require_step, show


@dataclass(frozen=True)
class Observation:
    """A model's input: (T, H, W) codes with north up, the last of them at `time` if that is known."""

    codes: NDArray[np.floating]
    time: np.datetime64 | None
    conversion: Conversion
    summary: str

    @property
    def uncovered(self) -> NDArray[np.bool_]:
        """(H, W): missing in any frame. The model took these pixels for dry, so they get no forecast."""
        return np.any(self.codes == MISSING, axis=0)


def observe(radar: Radar, scale: Scale, count: int, at: np.datetime64 | None = None) -> Observation:
    """The `count` frames, one model step apart, that end `at` a time or with the latest."""
    chosen = [radar.frames[index] for index in _choose(radar, scale.minutes, count, at)]
    conversion = Conversion(radar, scale)
    codes = np.stack([conversion.codes(frame) for frame in chosen])
    for frame, values in zip(chosen, codes, strict=True):
        if (values == MISSING).all():
            when = f" at {show(frame.time)}" * radar.dated
            raise DataError(
                f"Every pixel of {frame.source} is missing{when}; give frames with radar coverage."
            )
    time = chosen[-1].time if radar.dated else None
    summary = f"{count} of {len(radar.frames)} frames, {scale.minutes:g} minutes apart"
    summary += f"{'' if time is None else f', up to {show(time)} UTC'}; {conversion.summary}"
    observation = Observation(codes, time, conversion, summary)
    if observation.uncovered.all():
        raise DataError(
            f"Every pixel of {radar.name} is missing in some frame; give frames with radar coverage."
        )
    shares = f"{observation.uncovered.mean():.0%} without coverage"
    if capped := np.count_nonzero(codes == MISSING - 1):
        shares += f", {capped} values held at the top of the model's scale"
    print_log(f"Input: {summary}; {shares}.", "current")
    return observation


def _choose(radar: Radar, minutes: float, count: int, at: np.datetime64 | None) -> NDArray[np.intp]:
    times = radar.times
    for index in np.flatnonzero(times[1:] == times[:-1]):
        sources = " and ".join(dict.fromkeys(frame.source for frame in radar.frames[index : index + 2]))
        raise DataError(
            f"The time {show(times[index])} is repeated in {sources}; keep one frame for each time."
        )
    wanted = after(times[-1] if at is None else at, np.arange(1 - count, 1) * minutes)
    found = locate(times, wanted, minutes)
    if (found >= 0).all():
        return found
    need = f"the model needs {count} frames {minutes:g} minutes apart"
    if found[-1] < 0:
        raise DataError(
            f"{radar.name} has no frame at {show(wanted[-1])}; "
            f"choose an issue time among its frames, from {show(times[0])} to {show(times[-1])}."
        )
    require_step(times, minutes, radar.name)
    if found[0] < 0 and wanted[0] < times[0]:
        raise DataError(
            f"{radar.name} has too few frames ({found[-1] + 1}), as {need}, "
            f"which span {(count - 1) * minutes:g} minutes; give earlier frames too."
        )
    raise DataError(
        f"{radar.name} has a gap at {show(wanted[found < 0][-1])}, and {need}; "
        "add that frame, or choose another issue time."
    )
