"""The count benchmark: what the SEVIR models would cost on an A100 in bf16. Nothing is measured.

A Triton kernel is charged for moving each argument once, and `linear_gelu` also for its product. GroupNorm
reads its images twice, in separate launches, and is charged for both.
"""

import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from openstl_llmdiff.benchmarks.a100 import Cost, count, pretend_a100
from openstl_llmdiff.benchmarks.contest import SHAPES, chosen, storms
from openstl_llmdiff.benchmarks.methods import untrained
from openstl_llmdiff.benchmarks.reference import reference_model, run_reference
from openstl_llmdiff.benchmarks.report import OURS, REFERENCE, Options, Result
from openstl_llmdiff.benchmarks.timing import MEGABYTE
from openstl_llmdiff.core.shape import Shape
from openstl_llmdiff.models import Earthformer
from openstl_llmdiff.models.earthformer import PUBLISHED_LEVELS, PUBLISHED_STEM

TASK = "Floors counted for an A100 in bf16, not measured"
MEMBERS = 10
TRAINING_BATCH = 2  # what `configs/sevir` passes at once

Costs = dict[tuple[str, str], Cost]
"""By case and implementation."""


def run(options: Options) -> Iterator[list[Result]]:
    """The counts of each model that `--only` leaves: Earthformer, llmdiff and llmdiff_fast."""
    models: dict[str, Callable[[], Costs]] = {
        "Earthformer": earthformer_costs,
        "llmdiff": llmdiff_costs,
        "llmdiff_fast": partial(forecast_costs, "sevir/llmdiff_fast.py"),
    }
    for model in chosen(models, options):
        costs = in_new_process(models[model])
        yield [Result(TASK, case, name, _figures(cost)) for (case, name), cost in costs.items()]


def in_new_process(counts: Callable[[], Costs]) -> Costs:
    """Call one of the functions below where the pretended device cannot meet a real one."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(counts).result()


def earthformer_costs(shape: Shape = SHAPES["SEVIR"]) -> Costs:
    """A forecast, and a training pass with dropout but no optimiser, of ours and of the reference."""
    ours = Earthformer(shape)
    reference = reference_model(shape, PUBLISHED_STEM, PUBLISHED_LEVELS.widths)
    models: dict[str, tuple[nn.Module, Callable[[Tensor], Tensor]]] = {
        OURS: (ours, ours),
        REFERENCE: (reference, partial(run_reference, reference)),
    }
    costs = {}
    with pretend_a100():
        observed, target = _frames(shape, TRAINING_BATCH)
        for name, (model, forward) in models.items():
            model.cuda()
            in_bf16 = torch.autocast("cuda", torch.bfloat16)(forward)
            costs["Earthformer, forward, batch 1", name] = _inference(model, partial(in_bf16, observed[:1]))
            loss = partial(_mean_squared_error, in_bf16, observed, target)
            costs[f"Earthformer, training, batch {TRAINING_BATCH}", name] = _training(model, loss)
    return costs


def llmdiff_costs(config: str = "sevir/llmdiff.py") -> Costs:
    """One step of the sampler's denoiser, and one training pass of stage 2 with all that it runs."""
    model: Any = untrained(config, torch.device("cpu"))
    with pretend_a100():
        model.cuda()
        observed, noisy = _frames(model.shape, MEMBERS)
        steps = torch.empty(MEMBERS, device="cuda")
        with torch.no_grad(), model.autocast():
            memory = model.denoiser.encode(observed)
        step = _inference(model, partial(model.autocast()(model.denoiser), noisy, noisy, steps, memory))
        observed, target = _frames(model.shape, TRAINING_BATCH)
        training = _training(model, partial(model.loss, observed, target, target >= 0))
    return {
        (f"llmdiff, sampling step, {MEMBERS} members", OURS): step,
        (f"llmdiff, training, batch {TRAINING_BATCH}", OURS): training,
    }


def forecast_costs(config: str, **changes: Any) -> Costs:
    """A whole forecast from an array to an array. `changes` are as for `untrained`."""
    model = untrained(config, torch.device("cpu"), **changes)
    frames = storms(1, model.shape.observed, model.shape)[0].numpy()
    with pretend_a100():
        cost = _inference(model.cuda(), partial(model.forecast, frames, MEMBERS))
    return {(f"{config}, forecast, {MEMBERS} members", OURS): cost}


def _frames(shape: Shape, batch: int) -> tuple[Tensor, Tensor]:
    """Observed and future frames on the pretended device."""
    frame = shape.channels, shape.height, shape.width
    observed = torch.empty(batch, shape.observed, *frame, device="cuda")
    return observed, torch.empty(batch, shape.predicted, *frame, device="cuda")


def _mean_squared_error(forward: Callable[[Tensor], Tensor], observed: Tensor, target: Tensor) -> Tensor:
    return F.mse_loss(forward(observed).float(), target)


@torch.no_grad()
def _inference(model: nn.Module, call: Callable[[], object]) -> Cost:
    model.eval()
    call()  # fills the caches
    return count(call)


def _training(model: nn.Module, loss: Callable[[], Tensor]) -> Cost:
    model.train()
    loss()  # fills the caches
    return count(lambda: loss().backward())


def _figures(cost: Cost) -> dict[str, float]:
    return {
        "ms": cost.floor_ms,
        "peak_mb": cost.peak_bytes / MEGABYTE,
        "launches": cost.launches,
        "waits": cost.host_waits.total(),
    }
