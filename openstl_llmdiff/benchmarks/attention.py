"""The attention benchmark: the operator and the whole layer, each checked and then timed beside its peers."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from openstl_llmdiff.benchmarks.attention_cases import Case, config_cases, other_cases
from openstl_llmdiff.benchmarks.attention_peers import (
    COMPILED,
    OPERATOR_PEERS,
    SCHEDULES,
    operator,
    scheduled,
)
from openstl_llmdiff.benchmarks.report import OURS, Options, Result
from openstl_llmdiff.benchmarks.timing import copy_bandwidth, measure, saved_megabytes
from openstl_llmdiff.core.errors import ConfigError

PEERS = ("reference", *OPERATOR_PEERS)
PROJECTIONS = "projections alone"
FORWARD, TRAINING = "forward", "forward + backward"
TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 3e-2}  # relative, in the norm of each tensor


@dataclass(frozen=True)
class Contender:
    name: str
    call: Callable[[bool], list[Tensor]]  # whether to train, with dropout -> the outputs
    inputs: Sequence[Tensor]
    weights: Sequence[Tensor] = ()

    def gradients(self, outputs: list[Tensor]) -> list[Tensor]:
        """Those of half the outputs' squared norm, which takes no work to differentiate."""
        leaves = [*self.inputs, *self.weights]
        return list(torch.autograd.grad(outputs, leaves, [x.detach() for x in outputs]))

    def infer(self) -> list[Tensor]:
        with torch.no_grad():
            return self.call(False)

    def train(self) -> list[Tensor]:
        return self.gradients(self.call(True))

    def evidence(self, step: str) -> list[Tensor]:
        """Without dropout: the outputs of the forward pass, or the inputs' gradients."""
        return self.infer() if step == FORWARD else self.gradients(self.call(False))[: len(self.inputs)]


@cache
def all_cases() -> dict[Case, tuple[str, ...]]:
    """Each case, with the groups that it counts towards."""
    sevir = config_cases("sevir/llmdiff.py")
    groups: dict[Case, tuple[str, ...]] = {
        case: ("SEVIR", f"SEVIR, {network}") for case, network in sevir.items()
    }
    return groups | {
        case: ("other patterns",) for case in other_cases(next(iter(sevir))) if case not in sevir
    }


def run(options: Options) -> Iterator[list[Result]]:
    """The results of each case as soon as it is done."""
    on_gpu = options.device.type == "cuda"
    peers = options.peers or (PEERS if on_gpu else ["reference"])
    if unknown := set(peers) - {*PEERS, *SCHEDULES}:
        raise ConfigError(f"The peers are {', '.join([*PEERS, *SCHEDULES])}, not {min(unknown)}.")
    cases = [case for case in all_cases() if any(fnmatch(case.name, only) for only in options.only or ["*"])]
    if not cases:
        raise ConfigError(
            f"No attention case matches {options.only}. Names look like '13x32x32 d32 1x32x1 g8'."
        )
    bandwidth = copy_bandwidth(options.device)
    for batch in options.batches or ((16, 1) if on_gpu else (1,)):
        for case in cases:
            yield compare(case, batch, peers, options, bandwidth)


def compare(case: Case, batch: int, peers: Sequence[str], options: Options, bandwidth: float) -> list[Result]:
    device = options.device
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    repeats = options.repeats or (20 if device.type == "cuda" else 2)
    torch.manual_seed(0)
    levels = {}
    if names := [name for name in peers if name != "reference"]:
        torch.compiler.reset()  # else its limit on recompilations would stop the later cases
        levels["operator"] = _operators(case, batch, names, dtype, device)
    if "reference" in peers:
        levels["layer"] = _layers(case, batch, dtype, device)

    results = []
    for level, (exact, contenders) in levels.items():
        expected = {step: exact.evidence(step) for step in (FORWARD, TRAINING)}
        trials = [
            Trial(contender, step, device)
            for contender in contenders
            for step in expected
            if step == FORWARD or contender.name != PROJECTIONS
        ]
        for trial in trials:
            trial.attempt(partial(trial.check, expected[trial.step], TOLERANCE[dtype]))
        # On a CPU they take turns, since a call's time depends on what the one before left in the heap.
        rounds, calls = (1, repeats) if device.type == "cuda" else (repeats, 1)
        for trial in trials * rounds:
            trial.attempt(partial(trial.time, calls))
        for trial in trials:
            name, groups = trial.contender.name, all_cases().get(case, ())
            if level == "operator" and trial.step == FORWARD and not trial.failure:
                moved = sum(x.nbytes for x in trial.contender.inputs)
                moved += expected[FORWARD][0].numel() * dtype.itemsize
                trial.figures["copy_share"] = moved / trial.figures["ms"] / 1e6 / bandwidth
            task = f"{level}, {trial.step}, batch {batch}"
            results.append(
                Result(task, case.name, name, trial.figures, groups, trial.failure, name == PROJECTIONS)
            )
    return results


class Trial:
    """The figures of one contender's step so far, or why it has none. Wrong results are not timed."""

    def __init__(self, contender: Contender, step: str, device: torch.device) -> None:
        self.contender, self.step, self.device = contender, step, device
        self.figures: dict[str, float] = {}
        self.failure: str | None = None

    def attempt(self, work: Callable[[], None]) -> None:
        if self.failure:
            return
        try:
            with scheduled(self.contender.name):
                work()
        except Exception as error:  # a peer can refuse a shape in many ways, and the others must go on
            first_line = str(error).strip().partition("\n")[0]
            self.figures, self.failure = {}, f"{type(error).__name__}: {first_line}"

    def check(self, expected: list[Tensor], tolerance: float) -> None:
        # A compiled peer's gradients without dropout would be one more compilation.
        if self.contender.name == PROJECTIONS or (self.contender.name in COMPILED and self.step == TRAINING):
            return
        pairs = zip(self.contender.evidence(self.step), expected, strict=True)
        error = torch.stack([(found - exact).norm() / exact.norm() for found, exact in pairs]).max().item()
        if not error <= tolerance:
            raise ArithmeticError(f"its relative error is {error:.1e}")
        self.figures["error"] = error
        if self.contender.weights and self.step == TRAINING:
            self.figures["saved_mb"] = saved_megabytes(partial(self.contender.call, True))

    def time(self, calls: int) -> None:
        found = measure(
            self.contender.infer if self.step == FORWARD else self.contender.train, self.device, calls
        )
        if found["ms"] < self.figures.get("ms", math.inf):
            self.figures |= found


def _operators(
    case: Case, batch: int, names: list[str], dtype: torch.dtype, device: torch.device
) -> tuple[Contender, list[Contender]]:
    """The PyTorch path in float64, and those that are compared with it."""

    def contender(name: str, implementation: str, inputs: dict[str, Tensor]) -> Contender:
        inputs = {key: x.detach().requires_grad_() for key, x in inputs.items()}
        call = operator(implementation, case, device)
        return Contender(
            name, lambda training: [call(inputs, case.dropout * training)], list(inputs.values())
        )

    inputs = case.operator_inputs(batch, dtype, device)
    exact = contender("exact", "torch", {key: x.double() for key, x in inputs.items()})
    return exact, [contender(OURS, "auto", inputs), *(contender(name, name, inputs) for name in names)]


def _layers(
    case: Case, batch: int, dtype: torch.dtype, device: torch.device
) -> tuple[Contender, list[Contender]]:
    """The reference layer in full precision, and those that are compared with it."""
    inputs = [x.to(device).requires_grad_() for x in case.layer_inputs(batch)]

    def contender(name: str, layer: nn.Module, narrow: bool, inputs: list[Tensor] = inputs) -> Contender:
        def call(training: bool) -> list[Tensor]:
            if layer.training != training:
                layer.train(training)
            with torch.autocast(device.type, torch.bfloat16, enabled=narrow):
                outputs = layer(*inputs)
            return [x for x in (outputs if isinstance(outputs, tuple) else [outputs]) if x is not None]

        return Contender(name, call, inputs, list(layer.to(device).parameters()))

    ours, reference = case.layers()
    narrow = dtype == torch.bfloat16
    contenders = [contender(OURS, ours, narrow), contender("reference", reference, narrow)]
    floor = contender(PROJECTIONS, _Projections(case.width), narrow, inputs[: 2 if case.memory_frames else 1])
    return contender("exact", reference, narrow=False), [*contenders, floor]


class _Projections(nn.Module):
    """The four products over all tokens that any implementation of a layer needs."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(2, 2 * width, width))

    def forward(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        queries_and_output, keys_and_values = self.weight
        return F.linear(inputs[0], queries_and_output), F.linear(inputs[-1], keys_and_values)
