"""A sequence of radar frames on one grid. Frames are read when they are asked for."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from openstl_llmdiff.core.encoding import MISSING, VIL_CURVE
from openstl_llmdiff.core.errors import DataError, InputError
from openstl_llmdiff.core.units import MARSHALL_PALMER, Units
from openstl_llmdiff.radar.coding import Coding
from openstl_llmdiff.radar.grid import Grid
from openstl_llmdiff.radar.plausibility import check_values, sample_of
from openstl_llmdiff.radar.reading import option
from openstl_llmdiff.radar.times import Times

Part = tuple[slice, slice]
"""Rows and columns with north up, each with a start and a stop."""
NO_ECHO_DBZ = -30
"""Services write no echo as the foot of their scale: -32.5, -32, -31.5 or -30 dBZ."""
_BLOCK_PIXELS = 2**16
"""Converting this many pixels at a time keeps the intermediate arrays in the processor's cache."""


class Frame(NamedTuple):
    """One picture of a radar. It holds no pixels and no open file, and can be pickled.

    Attributes:
        time: In UTC.
        stored: Reads the (H, W) numbers that the file stores, with north up.
        units: What they are, once decoded.
        source: The file's name, for messages.
        in_parts: Whether `stored` also takes a `Part`, and then reads little more than that.
        coding: How to decode them.
        since: When an accumulation began, if the file says so.
        is_period_assumed: It is an accumulation that states no period, and is taken to last one time step.
    """

    time: np.datetime64
    stored: Callable[..., np.ndarray]
    units: Units
    source: str
    in_parts: bool = False
    coding: Coding = Coding()
    since: np.datetime64 | None = None
    is_period_assumed: bool = False

    def read(self, part: Part | None = None) -> NDArray[np.float32]:
        """(H, W), or a `part` of that, in `units`, with NaN where the file declares no coverage."""
        return self.coding.decode(self._stored(part), self.units)

    def linear(self, part: Part | None = None) -> NDArray[np.float32]:
        """(H, W), or a `part` of that, in mm/h or kg/m², with NaN for missing."""
        stored = self._stored(part)
        has_table = stored.dtype.kind in "iu" and stored.dtype.itemsize <= 2
        linear = np.empty(stored.shape, dtype=np.float32)
        rows = max(1, _BLOCK_PIXELS // stored.shape[1])
        for block in (slice(top, top + rows) for top in range(0, len(stored), rows)):
            if has_table:
                table = _linear_table(stored.dtype, self.coding, self.units)
                table.take(stored[block], mode="wrap", out=linear[block])
            else:
                linear[block] = _to_linear(stored[block], self.coding, self.units)
        return linear

    def in_terms_of(self, quantity: str) -> Self:
        """A reflectivity model's values stand for dBZ, whatever rain the local Z-R relation makes of them."""
        if quantity != "reflectivity":
            return self
        return self._replace(units=replace(self.units, zr=MARSHALL_PALMER))

    def require_quantity(self, quantity: str) -> None:
        """Refuse a frame whose values cannot be converted to `quantity`."""
        if not self.units.converts_to(quantity):
            other_way = "" if self.units.coded else f", or correct the units with {option('units')}"
            raise DataError(
                f"{self.source} holds {self.units}, which cannot be converted to {Units(quantity)}; "
                f"use a model trained on that quantity{other_way}."
            )

    def _stored(self, part: Part | None) -> np.ndarray:
        if self.units.quantity == "accumulation" and not (self.units.minutes or self.units.coded):
            raise DataError(
                f"{self.source} holds one accumulation, and does not say its period; "
                f"give earlier frames too, or the period with {option('units')}, such as mm/5min."
            )
        with readable(self.source):
            stored = self.stored() if part is None else self.stored(part)
        if part is None and not self.units.coded:
            check_values(self.coding.decode(sample_of(stored), self.units), self.units, self.source)
        return stored


@dataclass(frozen=True)
class Radar:
    """Frames on one grid.

    Attributes:
        name: What messages call them.
        grid: Where their pixels are.
        frames: In order of time.
        dated: If false, only the differences between the times mean anything.
        skipped: For each file that was left out, the sentence that says why.
        is_forecast: The frames are the lead times of another program's forecast.
    """

    name: str
    grid: Grid
    frames: list[Frame]
    dated: bool = True
    skipped: tuple[str, ...] = ()
    is_forecast: bool = False

    @cached_property
    def times(self) -> Times:
        """The time of each frame."""
        return np.array([frame.time for frame in self.frames], dtype="datetime64[s]")

    @property
    def files(self) -> list[Path]:
        """The files that hold the frames."""
        return [Path(source) for source in dict.fromkeys(frame.source for frame in self.frames)]


@contextmanager
def readable(source: object) -> Iterator[None]:
    """Turn any failure of a library that reads `source` into a `DataError` of one sentence."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # damaged files make readers fail in arbitrary ways
        cause = str(error).partition("\n")[0].partition(". ")[0].rstrip(".") or type(error).__name__
        raise DataError(f"{source} cannot be read ({cause[:200]}); replace it or leave it out.") from error


def _to_linear(stored: np.ndarray, coding: Coding, units: Units) -> NDArray[np.float32]:
    values = coding.decode(stored, units)
    if units.coded:
        return np.where(values == MISSING, np.nan, VIL_CURVE.decode(values)).astype(np.float32)
    is_possible = units.is_possible(values)
    if units.quantity != "reflectivity":
        values[~is_possible] = np.nan
        return units.to_linear(values)
    linear = np.where(is_possible, np.float32(0), np.float32(np.nan))
    # Most pixels are dry, and the power law is the slow step.
    is_echo = is_possible & (values > NO_ECHO_DBZ)
    linear[is_echo] = units.to_linear(values[is_echo])
    return linear


@lru_cache(maxsize=8)
def _linear_table(dtype: np.dtype, coding: Coding, units: Units) -> NDArray[np.float32]:
    """The linear value of every number that a small integer type can hold, with negative ones at the end."""
    numbers = np.arange(256**dtype.itemsize).astype(dtype)
    with np.errstate(over="ignore"):
        return _to_linear(numbers, coding, units)
