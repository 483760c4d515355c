"""The forecast benchmark: `model.forecast` for 10 members, beside STEPS or beside the machine's ceilings."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import partial

import torch

from openstl_llmdiff.benchmarks.contest import SHAPES, chosen, contest, storms
from openstl_llmdiff.benchmarks.count import forecast_costs, in_new_process
from openstl_llmdiff.benchmarks.methods import untrained
from openstl_llmdiff.benchmarks.report import OURS, Options, Result
from openstl_llmdiff.benchmarks.timing import Call, copy_bandwidth, matrix_rate, measure_wait
from openstl_llmdiff.core.shape import Shape

MEMBERS = 10
# The config's folder, and the task. The radar-mini model covers other grids with tiles.
FAST_CASES = {
    "radar-mini": ("radar_mini", Shape(4, 4, 64, 64)),
    "240x176": ("radar_mini", Shape(4, 4, 240, 176)),
    "SEVIR-LR": ("sevir_lr", SHAPES["SEVIR-LR"]),
    "SEVIR": ("sevir", SHAPES["SEVIR"]),
}


def run(options: Options) -> Iterator[list[Result]]:
    """Time the paper's model against the machine's ceilings, and the fast recipe against STEPS."""
    # On a CPU, 20 steps take a quarter of an hour, and so have to be asked for.
    usual = 20 if options.device.type == "cuda" else 2
    for steps in (2, 20) if options.only else (usual,):
        if chosen([f"7B, {steps} steps"], options):
            yield [_beside_ceilings(steps, options)]
    for case in chosen(FAST_CASES, options):
        yield _beside_steps(case, options)


def _beside_steps(case: str, options: Options) -> list[Result]:
    folder, shape = FAST_CASES[case]
    frames = storms(1, shape.observed, shape)[0].numpy()
    models = {OURS: untrained(f"{folder}/llmdiff_fast.py", options.device)}
    for domain in ("spatial", "spectral"):
        for workers in sorted({1, torch.get_num_threads()}):
            models[f"STEPS {domain} x{workers}"] = untrained(
                f"{folder.removesuffix('_lr')}/pysteps_steps.py",
                torch.device("cpu"),
                shape=asdict(shape),
                options__domain=domain,
                options__num_workers=workers,
            )
    calls: dict[str, Call] = {name: partial(m.forecast, frames, MEMBERS) for name, m in models.items()}
    return contest(f"llmdiff_fast.py, {MEMBERS} members", case, calls, options)


def _beside_ceilings(steps: int, options: Options) -> Result:
    model, device = untrained("sevir/llmdiff.py", options.device), options.device
    model.sampling = replace(model.sampling, steps=steps)
    frames = storms(1, model.shape.observed, model.shape)[0].numpy()
    if device.type == "cuda":
        model.forecast(frames, MEMBERS)  # compiles the kernels
    figures = measure_wait(partial(model.forecast, frames, MEMBERS), device, options.repeats or 1)
    (cost,) = in_new_process(partial(forecast_costs, "sevir/llmdiff.py", sampling__steps=steps)).values()
    seconds, dtype = figures["ms"] / 1e3, torch.bfloat16 if model.in_bf16 else torch.float32
    figures["matrix_share"] = cost.flops / 1e9 / seconds / matrix_rate(device, dtype)
    if device.type == "cuda":  # the bytes are counted for the kernels, which a CPU does not run
        figures["copy_share"] = cost.bytes / 1e9 / seconds / copy_bandwidth(device)
    return Result(f"llmdiff.py, {MEMBERS} members", f"7B, {steps} steps", OURS, figures)
