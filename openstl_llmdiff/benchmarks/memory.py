"""The memory benchmark: training `llmdiff.py` at SEVIR size on a GPU, and ensembles of growing size."""

from collections.abc import Iterator
from functools import partial

import torch

from openstl_llmdiff.benchmarks.contest import chosen, storms
from openstl_llmdiff.benchmarks.methods import untrained
from openstl_llmdiff.benchmarks.report import OURS, Options, Result
from openstl_llmdiff.benchmarks.timing import MEGABYTE, measure, peak_megabytes
from openstl_llmdiff.methods import Method


def run(options: Options) -> Iterator[list[Result]]:
    """The peak memory of each case. Without a GPU, the count benchmark has that of training."""
    if options.device.type == "cuda" and chosen(["SEVIR"], options):
        model = untrained("sevir/llmdiff.py", options.device)
        for batch in options.batches or (2,):
            yield [_training(model, batch, options.device)]
    for config in chosen(["llmdiff", "llmdiff_fast"], options):
        changes = {"sampling__steps": 2} if config == "llmdiff" else {}
        model = untrained(f"radar_mini/{config}.py", options.device, **changes)
        yield [_ensemble(model, config, members, options.device) for members in (10, 100)]


def _training(model: Method, batch: int, device: torch.device) -> Result:
    shape = model.shape
    frames = storms(batch, shape.observed + shape.predicted, shape)[:, :, None].to(device) / 255
    observed, target = frames.split([shape.observed, shape.predicted], dim=1)
    figures = measure(lambda: model.train().loss(observed, target, target >= 0).backward(), device, 3)
    # With the weights and gradients. The optimiser and the average add three copies of the trained ones.
    trained = sum(weight.nbytes for weight in model.parameters() if weight.requires_grad)
    figures["peak_mb"] += (torch.cuda.memory_allocated(device) + 3 * trained) / MEGABYTE
    return Result(f"llmdiff.py with LLaMA-7B, training, batch {batch}", "stage 2", OURS, figures)


def _ensemble(model: Method, config: str, members: int, device: torch.device) -> Result:
    shape = model.shape
    call = partial(model.forecast, storms(1, shape.observed, shape)[0].numpy(), members)
    peak = measure(call, device, 1)["peak_mb"] if device.type == "cuda" else peak_megabytes(call)
    return Result("radar-mini, one forecast with its result", f"{config}, {members}", OURS, {"peak_mb": peak})
