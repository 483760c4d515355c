"""The attention benchmark: the operator and the whole layer, each checked and then timed beside its peers.

A case's name, such as `13x32x32 d32 1x32x1 g8`, gives the grid, the head size, the cuboid and the global
vectors. The peer `reference` is the whole layer of `earthformer==0.2.1`. `sdpa`, `sdpa-compiled` and `flex`
are PyTorch's operators with the reordering that they need, and `flex` has no dropout.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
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
from openstl_llmdiff.benchmarks.contest import chosen
from openstl_llmdiff.benchmarks.report import OURS, Options, Result
from openstl_llmdiff.benchmarks.timing import copy_bandwidth
from openstl_llmdiff.benchmarks.trials import FORWARD, Contender, run_trials, working_dtype
from openstl_llmdiff.core.errors import ConfigError

PEERS = ("reference", *OPERATOR_PEERS)
PROJECTIONS = "projections alone"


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
    cases = [case for case in all_cases() if chosen([case.name], options)]
    if not cases:
        raise ConfigError(
            f"No attention case matches {options.only}. Names look like '13x32x32 d32 1x32x1 g8'."
        )
    bandwidth = copy_bandwidth(options.device)
    for batch in options.batches or ((16, 1) if on_gpu else (1,)):
        for case in cases:
            yield compare(case, batch, peers, options, bandwidth)


def compare(case: Case, batch: int, peers: Sequence[str], options: Options, bandwidth: float) -> list[Result]:
    """Check and time one case: the operator against its peers, and the layer against the reference.

    `bandwidth` is the device's rate of copying in GB/s, of which the operator's share is reported.
    """
    device = options.device
    dtype = working_dtype(device)
    torch.manual_seed(0)
    levels = {}
    if names := [name for name in peers if name != "reference"]:
        torch.compiler.reset()  # else its limit on recompilations would stop the later cases
        levels["operator"] = _operators(case, batch, names, dtype, device)
    if "reference" in peers:
        levels["layer"] = _layers(case, batch, dtype, device)

    results = []
    for level, (exact, contenders) in levels.items():
        for trial in run_trials(exact, contenders, options):
            if level == "operator" and trial.step == FORWARD and not trial.failure:
                output_bytes = batch * math.prod(case.grid) * case.width * dtype.itemsize
                moved = sum(x.nbytes for x in trial.contender.inputs) + output_bytes
                trial.figures["copy_share"] = moved / trial.figures["ms"] / 1e6 / bandwidth
            results.append(
                trial.result(f"{level}, {trial.step}, batch {batch}", case.name, all_cases().get(case, ()))
            )
    return results


def _operators(
    case: Case, batch: int, names: list[str], dtype: torch.dtype, device: torch.device
) -> tuple[Contender, list[Contender]]:
    """The PyTorch path in float64, and those that are compared with it."""

    def contender(name: str, implementation: str, inputs: dict[str, Tensor]) -> Contender:
        inputs = {key: x.detach().requires_grad_() for key, x in inputs.items()}
        call = operator(implementation, case, device)
        return Contender(
            name,
            lambda training: [call(inputs, case.dropout if training else 0.0)],
            list(inputs.values()),
            compiled=name in COMPILED,
            context=partial(scheduled, name),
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
            return list(outputs) if isinstance(outputs, tuple) else [outputs]

        return Contender(name, call, inputs, list(layer.to(device).parameters()))

    ours, reference = case.layers()
    narrow = dtype == torch.bfloat16
    contenders = [contender(OURS, ours, narrow), contender("reference", reference, narrow)]
    token_inputs = inputs if case.memory_frames else inputs[:1]
    floor = replace(contender(PROJECTIONS, _Projections(case.width), narrow, token_inputs), floor=True)
    return contender("exact", reference, narrow=False), [*contenders, floor]


class _Projections(nn.Module):
    """The four products over all tokens that any implementation of a layer needs."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(2, 2 * width, width))

    def forward(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        queries_and_output, keys_and_values = self.weight
        return F.linear(inputs[0], queries_and_output), F.linear(inputs[-1], keys_and_values)
