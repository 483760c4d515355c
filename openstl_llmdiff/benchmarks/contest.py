"""What the benchmarks of whole jobs share: the sizes, and timing rivals by turns."""

import math
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatch

import torch
from torch import Tensor

from openstl_llmdiff.benchmarks.report import OURS, Options, Result
from openstl_llmdiff.benchmarks.timing import Call, measure_wait
from openstl_llmdiff.core.shape import Shape
from openstl_llmdiff.data.storms import simulate_storms

SHAPES = {
    "SEVIR": Shape(13, 12, 384, 384),
    "SEVIR-LR": Shape(7, 6, 128, 128),
    "240x176": Shape(9, 8, 240, 176),  # which no config uses
}


def chosen(cases: Iterable[str], options: Options) -> list[str]:
    """The cases that the user's `--only` patterns leave."""
    return [case for case in cases if any(fnmatch(case, only) for only in options.only or ["*"])]


def storms(events: int, frames: int, shape: Shape) -> Tensor:
    """Codes (events, frames, H, W). The time of a score, or of STEPS, depends on the weather."""
    return simulate_storms(events, frames, (shape.height, shape.width), torch.Generator().manual_seed(0))


def contest(
    task: str,
    case: str,
    calls: Mapping[str, Call],
    options: Options,
    first: Callable[[Call], Mapping[str, float]] | None = None,
) -> list[Result]:
    """Each call's best time. They take turns, so that a slow spell of the machine meets them all.

    An untimed call comes first. `first` makes it, and may return more figures.
    """
    if options.peers:
        calls = {name: call for name, call in calls.items() if name in (OURS, *options.peers)}
    figures: dict[str, dict[str, float]] = {name: {} for name in calls}
    for name, call in calls.items():
        if first is None:
            call()
        else:
            figures[name] |= first(call)
    for _ in range(options.repeats or 2):
        for name, call in calls.items():
            found = measure_wait(call, options.device)
            found["ms"] = min(found["ms"], figures[name].get("ms", math.inf))
            figures[name] |= found
    return [Result(task, case, name, found) for name, found in figures.items()]


def require_close(ours: Tensor, theirs: Tensor, tolerance: float, what: str) -> None:
    """Raise an `AssertionError` about `what` if its relative error is over `tolerance`."""
    error = (ours.double() - theirs.double()).norm() / theirs.double().norm()
    if not error <= tolerance:
        raise AssertionError(
            f"{what} differs from the peer's by {error:.2g}, so its time would mean nothing."
        )
