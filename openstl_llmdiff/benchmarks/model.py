"""The Earthformer benchmark: a forecast and a training step, beside the reference with the same weights."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from openstl_llmdiff.benchmarks.contest import SHAPES, chosen, contest, require_close, storms
from openstl_llmdiff.benchmarks.reference import reference_model, run_reference
from openstl_llmdiff.benchmarks.report import OURS, REFERENCE, Options, Result
from openstl_llmdiff.benchmarks.timing import Call, peak_megabytes
from openstl_llmdiff.models import Earthformer, Stem
from openstl_llmdiff.models.earthformer import PUBLISHED_LEVELS, PUBLISHED_STEM
from openstl_llmdiff.models.published import from_reference

SCALES = {"SEVIR": (3, 2, 2), "SEVIR-LR": (1, 2, 2), "240x176": (2, 2, 2)}
COMPILED = "compiled"
BF16_TOLERANCE = 5e-2
FP32_TOLERANCE = 1e-3  # on dry frames, the reference's own GroupNorm puts it 1e-4 from its float64 result

Forward = Callable[[Tensor], Tensor]


def run(options: Options) -> Iterator[list[Result]]:
    """For each case, the results of the forward pass and then those of the training step."""
    for case in chosen(SHAPES, options):
        for batch in options.batches or ((4,) if options.device.type == "cuda" else (1,)):
            yield from _compare(case, batch, options)


def _compare(case: str, batch: int, options: Options) -> Iterator[list[Result]]:
    shape, device = SHAPES[case], options.device
    on_gpu = device.type == "cuda"
    stem = Stem(PUBLISHED_STEM.widths, SCALES[case])
    reference = reference_model(shape, stem, PUBLISHED_LEVELS.widths).to(device)
    ours = Earthformer(shape, stem).to(device).eval()
    ours.load_state_dict(from_reference(reference.state_dict()))
    frames = storms(batch, shape.observed + shape.predicted, shape)[:, :, None].to(device) / 255
    observed, target = frames.split([shape.observed, shape.predicted], dim=1)
    precision = torch.autocast(device.type, torch.bfloat16, enabled=on_gpu)

    models: dict[str, tuple[nn.Module, Forward]] = {
        OURS: (ours, ours),
        REFERENCE: (reference, partial(run_reference, reference)),
    }
    note = f"batch {batch}, {'bf16' if on_gpu else 'fp32'}"
    if COMPILED in (options.peers or ()):
        # Both are compiled, as a user who compiles one would compile the other.
        models = {name: (model, torch.compile(forward)) for name, (model, forward) in models.items()}
        models[COMPILED] = models.pop(REFERENCE)
        note += ", compiled"

    def forecast(forward: Forward) -> Tensor:
        with torch.no_grad(), precision:
            return forward(observed)

    forecasts: list[Tensor] = []

    def check(call: Call) -> dict[str, float]:
        forecasts.append(torch.as_tensor(call()))
        require_close(
            forecasts[0], forecasts[-1], BF16_TOLERANCE if on_gpu else FP32_TOLERANCE, "Our forecast"
        )
        return {}

    calls: dict[str, Call] = {name: partial(forecast, forward) for name, (_, forward) in models.items()}
    yield contest(f"Earthformer, forward, {note}", case, calls, options, check)

    def training_step(model: nn.Module, forward: Forward) -> Call:
        optimiser = torch.optim.AdamW(model.train().parameters(), lr=1e-5, fused=True)

        def step() -> None:
            with precision:
                loss = F.mse_loss(forward(observed).float(), target)
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()

        return step

    calls = {name: training_step(*pair) for name, pair in models.items()}
    first = None if on_gpu else lambda call: {"peak_mb": peak_megabytes(call)}
    yield contest(f"Earthformer, training step, {note}", case, calls, options, first)
