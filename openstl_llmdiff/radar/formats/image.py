"""What the formats that hold one picture in a file have in common."""

from collections.abc import Callable
from functools import partial

import numpy as np

from openstl_llmdiff.core.errors import DataError
from openstl_llmdiff.core.units import Units
from openstl_llmdiff.radar.coding import Coding
from openstl_llmdiff.radar.files import RadarFile
from openstl_llmdiff.radar.frames import Frame, Radar
from openstl_llmdiff.radar.grid import Grid
from openstl_llmdiff.radar.reading import Reading
from openstl_llmdiff.radar.times import require_time_in_name


def one_frame(
    file: RadarFile,
    reading: Reading,
    grid: Grid,
    stored: Callable[[], np.ndarray],
    units: Units,
    coding: Coding,
    time: np.datetime64 | None,
    since: np.datetime64 | None = None,
) -> Radar:
    """The `Radar` of a file with one picture.

    Args:
        file: The file.
        reading: What the user says of it.
        grid: Its grid.
        stored: Reads its numbers, in the order in which it holds them.
        units: What they are, once decoded.
        coding: How its header says to decode them.
        time: From its header. If that has none, its name must.
        since: The start of an accumulation, if its header has one.
    """
    time = require_time_in_name(file.path, reading.time_format) if time is None else time
    coding = coding.corrected(reading.nodata, reading.undetect)
    north_up = partial(_north_up, stored, grid.shape, grid.steps)
    return Radar(file.name, grid, [Frame(time, north_up, units, file.name, coding=coding, since=since)])


def not_rain(file: RadarFile, content: str) -> DataError:
    """The error for a product such as echo tops, categories or velocity."""
    return DataError(
        f"{file} holds {content}, which is not rain; "
        "give a product of rain rate, accumulation or reflectivity."
    )


def _north_up(stored: Callable[[], np.ndarray], shape: tuple[int, int], steps: tuple[int, int]) -> np.ndarray:
    numbers = stored()
    if numbers.shape != shape or numbers.dtype.kind not in "fiu":
        raise ValueError("its pixels are not those that its header declares")
    return numbers[:: steps[0], :: steps[1]]
