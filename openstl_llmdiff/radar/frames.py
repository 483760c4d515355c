"""A sequence of radar frames on one grid. Frames are read when they are asked for."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from openstl_llmdiff.core.encoding import MISSING, VIL_CURVE
from openstl_llmdiff.core.errors import DataError, InputError
from openstl_llmdiff.core.units import Units
from openstl_llmdiff.radar.grid import Grid
from openstl_llmdiff.radar.times import Times, usual_step

Part = tuple[slice, slice]
"""Rows and columns with north up, each with a start and a stop."""


class Frame(NamedTuple):
    """`read` gives the (H, W) values with north up and NaN for missing, and can be pickled.

    If the frame can be read `in_parts`, `read` also takes a `Part`, and reads little more than that.
    """

    time: np.datetime64
    read: Callable[..., np.ndarray]
    units: Units
    source: str
    in_parts: bool = False

    def linear(self, part: Part | None = None) -> NDArray[np.float32]:
        """(H, W), or a `part` of that, in mm/h or kg/m², with NaN for missing."""
        with readable(self.source):
            values = (self.read() if part is None else self.read(part)).astype(np.float32)
        if self.units.coded:
            return np.where(values == MISSING, np.nan, VIL_CURVE.decode(values)).astype(np.float32)
        return self.units.to_linear(np.where(self.units.is_possible(values), values, np.nan))


@dataclass(frozen=True)
class Radar:
    """Frames in order of time. If not `dated`, only the differences between their times mean anything."""

    name: str
    grid: Grid
    frames: list[Frame]
    dated: bool = True
    skipped: tuple[str, ...] = ()

    @cached_property
    def times(self) -> Times:
        return np.array([frame.time for frame in self.frames], dtype="datetime64[s]")


def join(parts: Iterable[Radar], name: str) -> Radar:
    """One sequence from several files. An accumulation that states no period lasts one time step."""
    first, frames = None, []
    for part in parts:
        first = first or part
        if not first.grid.matches(part.grid):
            raise DataError(
                f"{part.name} ({part.grid}) lies on another grid than {first.name} ({first.grid}); "
                "give the files of one product only."
            )
        frames += part.frames
    if first is None or not frames:
        raise DataError(f"{name} holds no frames; give other files.")
    radar = replace(first, name=name, frames=sorted(frames, key=lambda frame: frame.time))
    step = usual_step(radar.times)
    for index, frame in enumerate(radar.frames):
        if frame.units.minutes is None:
            radar.frames[index] = frame._replace(units=replace(frame.units, minutes=step))
    return radar


@contextmanager
def readable(source: object) -> Iterator[None]:
    """Around a library that reads `source`."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # damaged files make readers fail in arbitrary ways
        cause = str(error).partition("\n")[0].partition(". ")[0].rstrip(".") or type(error).__name__
        raise DataError(f"{source} cannot be read ({cause}); replace it or leave it out.") from error
