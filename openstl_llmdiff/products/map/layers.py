"""The map's layers: each field as a byte a pixel, compressed, and all of them within a size that mails."""

from __future__ import annotations

import base64
import math
import zlib
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from openstl_llmdiff.products.colours import (
    PROBABILITY_COLOURS,
    PROBABILITY_LEVELS,
    RAIN_COLOURS,
    RAIN_LEVELS,
)

MOST_BYTES = 6_000_000
"""Of all frames, which take a third more as text. That leaves the page under 10 MB."""

MOST_PIXELS = 2_000_000
"""Of a frame, so that a phone can still play them."""

_DECADE = (1, 1.2, 1.4, 1.6, 1.8, 2, 2.5, 3, 3.5, 4, 4.5, 5, 6, 7, 8, 9)


@dataclass(frozen=True)
class Palette:
    """How a field becomes bytes and colours. Byte 0 is missing, and byte n is from `edges[n - 2]` up.

    Attributes:
        edges: Whole multiples of `step`, among which are the `levels`.
        step: Finer than any two edges are apart.
        levels: Where each of the `colours` starts. Values under the first have no colour.
        factor: From a field's values to those of the edges.
    """

    edges: tuple[float, ...]
    step: float
    levels: tuple[float, ...]
    colours: tuple[str, ...]
    factor: float = 1

    def to_bytes(self, values: NDArray[np.floating]) -> NDArray[np.uint8]:
        """A field (H, W) -> its bytes."""
        # The table starts with the byte for missing. A little more than 1 keeps 0.7 from falling under 0.7.
        steps = (values * (self.factor / self.step) + 1.01).clip(1, len(self._table) - 1)
        return self._table.take(np.fmax(steps, 0).astype(np.intp))

    @cached_property
    def _table(self) -> NDArray[np.uint8]:
        """The byte for each whole number of steps, which is several times as fast as searching the edges."""
        edges = np.rint(np.divide(self.edges, self.step))
        found = np.searchsorted(edges, np.arange(edges[-1] + 1), side="right")
        return np.concatenate([[0], found + 1]).astype(np.uint8)


_RAIN_EDGES = tuple(round(digits * 10**power, 2) for power in range(3) for digits in _DECADE)
PALETTES = {
    "rain": Palette((0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.8, *_RAIN_EDGES), 0.1, RAIN_LEVELS, RAIN_COLOURS),
    "reflectivity": Palette(tuple(range(10, 76)), 1, tuple(range(10, 60, 5)), RAIN_COLOURS),
    "probability": Palette(tuple(range(1, 101)), 1, PROBABILITY_LEVELS, PROBABILITY_COLOURS, factor=100),
    "flag": Palette((1,), 1, (), ()),
}


@dataclass
class Layer:
    """One field through time.

    Attributes:
        about: What the page's script is told, such as the layer's label and units.
        palette: Its key in `PALETTES`.
        shape: The grid's.
        count: How many frames it will have.
        block: Each of its pixels is the highest of this many by this many of the grid's.
        minutes: The lead time of each frame so far.
        frames: Their compressed bytes.
    """

    about: dict[str, Any]
    palette: str
    shape: tuple[int, int]
    count: int
    block: int = 1
    minutes: list[float] = field(default_factory=list)
    frames: list[bytes] = field(default_factory=list)

    def __post_init__(self) -> None:
        while math.prod(self._stored_shape) > MOST_PIXELS:
            self.block *= 2

    def add(self, minutes: float, values: NDArray[np.floating]) -> None:
        """Add the frame (H, W) of a lead time."""
        while values.shape != self._stored_shape:
            values = _halved(values)
        self.minutes.append(minutes)
        self.frames.append(_compress(PALETTES[self.palette].to_bytes(values)))

    @property
    def expected_bytes(self) -> float:
        """Its size when it has all its frames, if they are like those so far."""
        return self.count * sum(map(len, self.frames)) / max(1, len(self.frames))

    def coarsen(self) -> None:
        """Halve its resolution."""
        shape = self._stored_shape
        self.frames = [_compress(_halved(_decompress(frame, shape))) for frame in self.frames]
        self.block *= 2

    def description(self) -> dict[str, Any]:
        """All that the page's script needs of it."""
        frames = [base64.b64encode(frame).decode() for frame in self.frames]
        stored = {"palette": self.palette, "block": self.block, "minutes": self.minutes, "frames": frames}
        return self.about | stored

    @property
    def _stored_shape(self) -> tuple[int, ...]:
        return tuple(math.ceil(side / self.block) for side in self.shape)


def fit(layers: list[Layer]) -> None:
    """Coarsen layers until all will fit in `MOST_BYTES`: first those that are large and smooth."""

    def gain(layer: Layer) -> float:
        # A radar picture loses more by it than a mean does, and a coarse layer more than a fine one.
        return layer.expected_bytes / layer.block / (4 if layer.about.get("detailed") else 1)

    while sum(layer.expected_bytes for layer in layers) > MOST_BYTES:
        reducible = [layer for layer in layers if layer.block < max(layer.shape)]
        if not reducible:
            return
        max(reducible, key=gain).coarsen()


def _halved(frame: np.ndarray) -> np.ndarray:
    """The highest of each 2 x 2 block that is not missing, so that no small cell disappears."""
    for _ in range(2):
        even, odd = frame[::2], frame[1::2]
        highest = even.copy(order="K")
        np.fmax(even[: len(odd)], odd, out=highest[: len(odd)])
        frame = highest.T
    return frame


def _compress(codes: NDArray[np.uint8]) -> bytes:
    """Each row less the one above, in zlib's format. Runs are all that repeats, and are quick to find."""
    compressor = zlib.compressobj(strategy=zlib.Z_RLE)
    return compressor.compress(np.diff(codes, axis=0, prepend=np.uint8(0)).tobytes()) + compressor.flush()


def _decompress(frame: bytes, shape: tuple[int, ...]) -> NDArray[np.uint8]:
    return np.frombuffer(zlib.decompress(frame), np.uint8).reshape(shape).cumsum(axis=0, dtype=np.uint8)
