"""The benchmark of the kernels around attention: each beside its definition, eager and compiled."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

import llmdiff_kernels as kernels
from openstl_llmdiff.benchmarks.contest import chosen
from openstl_llmdiff.benchmarks.report import OURS, Options, Result
from openstl_llmdiff.benchmarks.trials import Contender, run_trials, working_dtype

EAGER, COMPILED = "eager", "compiled"
FRAMES = 12  # in a sample
DROPOUT = 0.1
LEAK = 0.1


@dataclass(frozen=True)
class Case:
    """One operator at one size.

    Attributes:
        call: The activations, the weights, and the keywords `dropout` and `backend` -> the outputs.
        activations: The shape of each for one frame. They have the working type.
        weights: Their shapes. They are float32, as under autocast.
    """

    call: Callable[..., list[Tensor]]
    activations: list[tuple[int, ...]]
    weights: list[tuple[int, ...]]


def _group_norm(
    pixels: Tensor, conv_bias: Tensor, weight: Tensor, bias: Tensor, *, dropout: float, backend: str
) -> list[Tensor]:
    images = pixels.permute(0, 3, 1, 2)
    groups = len(weight) // 4
    return [
        kernels.group_norm_leaky_relu(
            images, groups, weight, bias, negative_slope=LEAK, input_bias=conv_bias, backend=backend
        )
    ]


def _add_norm(*tensors: Tensor, dropout: float, backend: str) -> list[Tensor]:
    return list(kernels.add_layer_norm(*tensors, dropout=dropout, backend=backend))


def _patch_norm(
    pixels: Tensor, weight: Tensor, bias: Tensor, *, dropout: float, backend: str
) -> list[Tensor]:
    side = math.isqrt(len(weight) // pixels.shape[-1])
    return [kernels.patch_layer_norm(pixels, side, weight, bias, backend=backend)]


def _modulate(pixels: Tensor, patches: Tensor, *affine: Tensor, dropout: float, backend: str) -> list[Tensor]:
    return [kernels.modulate(pixels, *affine, patches=patches, negative_slope=LEAK, backend=backend)]


def _linear_gelu(*tensors: Tensor, dropout: float, backend: str) -> list[Tensor]:
    return [kernels.linear_gelu(*tensors, dropout=dropout, backend=backend)]


CASES: Mapping[str, Case] = {
    "group norm 384x384x16": Case(_group_norm, [(384, 384, 16)], [(16,)] * 3),
    "group norm 128x128x64": Case(_group_norm, [(128, 128, 64)], [(64,)] * 3),
    "group norm 64x64x128": Case(_group_norm, [(64, 64, 128)], [(128,)] * 3),
    "add norm 32x32x128": Case(_add_norm, [(32, 32, 128)] * 2, [(128,)] * 2),
    "add norm 16x16x512": Case(_add_norm, [(16, 16, 512)] * 2, [(512,)] * 2),
    "patch norm 384x384x16": Case(_patch_norm, [(384, 384, 16)], [(144,)] * 2),
    "patch norm 64x64x128": Case(_patch_norm, [(64, 64, 128)], [(512,)] * 2),
    "modulate 384x384x16": Case(_modulate, [(384, 384, 16), (128, 128, 144), (16,), (16,)], []),
    "linear gelu 32x32x256": Case(_linear_gelu, [(32, 32, 256)], [(1024, 256), (1024,)]),
    "linear gelu 16x16x512": Case(_linear_gelu, [(16, 16, 512)], [(1024, 512), (1024,)]),
}
"""The largest and the widest use of each operator in `sevir/llmdiff.py`."""


def run(options: Options) -> Iterator[list[Result]]:
    """The results of each case as soon as it is done. On a CPU, ours is the eager definition itself."""
    on_gpu = options.device.type == "cuda"
    peers = options.peers or ((EAGER, COMPILED) if on_gpu else (EAGER,))
    for batch in options.batches or ((2,) if on_gpu else (1,)):
        for name in chosen(CASES, options):
            torch.compiler.reset()  # else its limit on recompilations would stop the later cases
            exact, *rivals = contenders(CASES[name], batch, options.device)
            asked_for = [contender for contender in rivals if contender.name in (OURS, *peers)]
            trials = run_trials(exact, asked_for, options)
            yield [trial.result(f"norms, {trial.step}, batch {batch}", name, ["SEVIR"]) for trial in trials]


def contenders(case: Case, batch: int, device: torch.device) -> list[Contender]:
    """The definition in float64, then the kernel and its two peers."""
    torch.manual_seed(0)
    dtype = working_dtype(device)
    activations = [torch.randn(batch * FRAMES, *shape, device=device).to(dtype) for shape in case.activations]
    weights = [torch.randn(shape, device=device) for shape in case.weights]

    def contender(name: str, backend: str, exact: bool = False) -> Contender:
        tensors = [(x.double() if exact else x).detach().requires_grad_() for x in activations + weights]
        operator = torch.compile(case.call, dynamic=False) if name == COMPILED else case.call

        def call(training: bool) -> list[Tensor]:
            with torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16 and not exact):
                return operator(*tensors, dropout=DROPOUT if training else 0.0, backend=backend)

        inputs = tensors[: len(activations)]
        return Contender(name, call, inputs, tensors[len(activations) :], compiled=name == COMPILED)

    return [
        contender("exact", "torch", exact=True),
        contender(OURS, "auto"),
        contender(EAGER, "torch"),
        contender(COMPILED, "torch"),
    ]
