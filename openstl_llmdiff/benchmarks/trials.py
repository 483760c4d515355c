"""Checking and timing rival implementations of one differentiable operator, forward and backward."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from openstl_llmdiff.benchmarks.report import Options, Result
from openstl_llmdiff.benchmarks.timing import measure, saved_megabytes

FORWARD, TRAINING = "forward", "forward + backward"
TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 3e-2}  # relative, in the norm of each tensor
GPU_REPEATS = 20
CPU_REPEATS = 2


def working_dtype(device: torch.device) -> torch.dtype:
    """The type in which operators are timed on that device."""
    return torch.bfloat16 if device.type == "cuda" else torch.float32


@dataclass(frozen=True)
class Contender:
    """One implementation, ready to run on its inputs.

    Attributes:
        name: What the results call it.
        call: Whether to train, with dropout -> the outputs.
        inputs: The tensors whose gradients are compared.
        weights: Those whose gradients are only computed.
        compiled: Whether each new kind of call is compiled first. Its gradients then go unchecked.
        floor: Whether it does only a part of the work, and so is timed forward but not checked.
        context: Entered around all its calls.
    """

    name: str
    call: Callable[[bool], list[Tensor]]
    inputs: Sequence[Tensor]
    weights: Sequence[Tensor] = ()
    compiled: bool = False
    floor: bool = False
    context: Callable[[], AbstractContextManager[None]] = nullcontext

    def gradients(self, outputs: list[Tensor]) -> list[Tensor]:
        """Those of half the outputs' squared norm, which takes no work to differentiate."""
        leaves = [*self.inputs, *self.weights]
        return list(torch.autograd.grad(outputs, leaves, [x.detach() for x in outputs]))

    def infer(self) -> list[Tensor]:
        """The forward pass, without gradients."""
        with torch.no_grad():
            return self.call(False)

    def train(self) -> list[Tensor]:
        """The forward pass with dropout, and the backward pass."""
        return self.gradients(self.call(True))

    def results(self, step: str) -> list[Tensor]:
        """Without dropout: the outputs of the forward pass, or the inputs' gradients."""
        return self.infer() if step == FORWARD else self.gradients(self.call(False))[: len(self.inputs)]


class Trial:
    """The figures of one contender's step so far, or why it has none. Wrong results are not timed."""

    def __init__(self, contender: Contender, step: str, device: torch.device) -> None:
        self.contender = contender
        self.step = step
        self.device = device
        self.figures: dict[str, float] = {}
        self.failure: str | None = None

    def attempt(self, work: Callable[[], None]) -> None:
        """Do the work unless the trial has failed, and note any error as its failure."""
        if self.failure:
            return
        try:
            with self.contender.context():
                work()
        except Exception as error:  # a peer can refuse a shape in many ways, and the others must go on
            first_line = str(error).strip().partition("\n")[0]
            self.figures = {}
            self.failure = f"{type(error).__name__}: {first_line}"

    def check(self, expected: list[Tensor]) -> None:
        """Raise an ArithmeticError unless the contender's results are close to these."""
        if self.contender.floor or (self.contender.compiled and self.step == TRAINING):
            return
        pairs = zip(self.contender.results(self.step), expected, strict=True)
        errors = [(found - exact).norm() / exact.norm() for found, exact in pairs]
        error = torch.stack(errors).max().item()
        if not error <= TOLERANCE[working_dtype(self.device)]:
            raise ArithmeticError(f"its relative error is {error:.1e}")
        self.figures["error"] = error
        if self.contender.weights and self.step == TRAINING:
            self.figures["saved_mb"] = saved_megabytes(partial(self.contender.call, True))

    def time(self, calls: int) -> None:
        """Time so many calls, and keep the figures if they are the best so far."""
        call = self.contender.infer if self.step == FORWARD else self.contender.train
        found = measure(call, self.device, calls)
        if found["ms"] < self.figures.get("ms", math.inf):
            self.figures |= found

    def result(self, task: str, case: str, groups: Sequence[str]) -> Result:
        """The trial as a row of the report."""
        return Result(
            task, case, self.contender.name, self.figures, groups, self.failure, self.contender.floor
        )


def run_trials(exact: Contender, contenders: Sequence[Contender], options: Options) -> list[Trial]:
    """Check each contender against `exact`, forward and in training, and time those that agree."""
    expected = {step: exact.results(step) for step in (FORWARD, TRAINING)}
    trials = [
        Trial(contender, step, options.device)
        for contender in contenders
        for step in expected
        if step == FORWARD or not contender.floor
    ]
    for trial in trials:
        trial.attempt(partial(trial.check, expected[trial.step]))
    if options.device.type == "cuda":
        rounds, calls = 1, options.repeats or GPU_REPEATS
    else:  # they take turns, since a call's time depends on what the one before left in the heap
        rounds, calls = options.repeats or CPU_REPEATS, 1
    for trial in trials * rounds:
        trial.attempt(partial(trial.time, calls))
    return trials
