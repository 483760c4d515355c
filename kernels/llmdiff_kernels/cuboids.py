"""Which tokens of a (T, H, W) grid form each cuboid."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

Grid = tuple[int, int, int]


def grid_of(tokens: Tensor) -> Grid:
    """The (T, H, W) of a tensor (B, T, H, W, ...)."""
    return tokens.shape[1], tokens.shape[2], tokens.shape[3]


class Axis(NamedTuple):
    """How one axis of a grid is cut: plain numbers that both implementations read.

    Slot `i` of cuboid `c` lies at `c * cuboid_step + i * token_step + shift`. A position from `padded` on
    wraps to the start of the axis and attends only to others that wrapped. One that ends up at or
    beyond `length` is padding.
    """

    length: int
    size: int
    shift: int
    dilated: bool

    @property
    def cuboids(self) -> int:
        """How many cuboids cover the axis."""
        return (self.length + self.size - 1) // self.size

    @property
    def padded(self) -> int:
        """The length with its padding."""
        return self.cuboids * self.size

    @property
    def cuboid_step(self) -> int:
        """The distance between the first tokens of neighbouring cuboids."""
        return 1 if self.dilated else self.size

    @property
    def token_step(self) -> int:
        """The distance between neighbouring tokens of one cuboid."""
        return self.cuboids if self.dilated else 1

    @property
    def regular(self) -> bool:
        """Whether every slot holds a token, and none has wrapped."""
        return self.shift == 0 and self.padded == self.length


@dataclass(frozen=True)
class Cuboids:
    """A way to cut a grid into cuboids, each of which attends within itself.

    Attributes:
        size: Tokens along (T, H, W). None is the whole axis, and a larger size is clipped to it.
        shift: Where the first cuboid starts. Ignored on an axis that is dilated or that one cuboid spans.
        dilated: On these axes a cuboid's tokens are spread evenly over the axis instead of adjacent.
    """

    size: tuple[int | None, int | None, int | None]
    shift: tuple[int, int, int] = (0, 0, 0)
    dilated: tuple[bool, bool, bool] = (False, False, False)

    def __post_init__(self) -> None:
        if not len(self.size) == len(self.shift) == len(self.dilated) == 3:
            raise ValueError(f"size, shift and dilated each need one value for T, H and W, but got {self}.")
        for size, shift in zip(self.size, self.shift, strict=True):
            if size is not None and not (isinstance(size, int) and size >= 1):
                raise ValueError(f"Each size of a cuboid is None or a whole number from 1, not {self.size}.")
            if shift < 0 or (size is not None and shift >= size):
                raise ValueError(f"The shift {self.shift} must be at least 0 and below the size {self.size}.")

    def axes(self, grid: Grid) -> tuple[Axis, ...]:
        """The cut along T, H and W of that grid."""
        axes = []
        for length, size, shift, dilated in zip(grid, self.size, self.shift, self.dilated, strict=True):
            if size is None or size >= length:
                axes.append(Axis(length, length, 0, False))
            else:
                axes.append(Axis(length, size, 0 if dilated else shift, dilated))
        return tuple(axes)

    def extent(self, grid: Grid) -> Grid:
        """A cuboid's size on that grid."""
        t, h, w = [min(size or length, length) for size, length in zip(self.size, grid, strict=True)]
        return t, h, w
