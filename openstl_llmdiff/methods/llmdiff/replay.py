"""Replaying the denoiser's pass from a CUDA graph: its hundreds of launches outlast the GPU's own work."""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from mmengine.logging import print_log
from torch import Tensor

EAGER_CALLS = 2  # A capture costs about three passes, so it waits until the same shapes have come again.
MOST_GRAPHS = 2  # Each keeps the memory of one pass. Two serve a full chunk of members and the remainder.
# Of the largest value. The same kernels run in both, but atomic sums may fall in another order in bf16.
TOLERANCE = 0.02

Step = Callable[..., Tensor]


class Graph(NamedTuple):
    """A recorded pass: `replay` reads `inputs` and overwrites `output`."""

    replay: Callable[[], None]
    inputs: list[Tensor]
    output: Tensor

    def run(self, inputs: Sequence[Tensor]) -> Tensor:
        """The pass on other values of the same shapes."""
        for recorded, value in zip(self.inputs, inputs, strict=True):
            recorded.copy_(value)
        self.replay()
        return self.output.clone()


class Replayer:
    """Runs a step eagerly at first, and from a graph once its shapes recur.

    Each new graph is compared with the eager step. If it differs or cannot be recorded, there is one warning,
    and all later steps are eager.
    """

    def __init__(self) -> None:
        self._graphs: dict[Hashable, Graph] = {}
        self._calls: Counter[Hashable] = Counter()
        self._state: Hashable = None
        self._has_failed = False
        self._lock = threading.RLock()  # threads that share a model share its graphs' inputs and output

    def __reduce__(self) -> tuple[Any, ...]:
        # A graph points at one model's weights, so a copy of the model starts without any.
        return type(self), ()

    def clear(self) -> None:
        """Free the graphs' memory."""
        with self._lock:
            self._graphs.clear()
            self._calls.clear()

    def __call__(self, step: Step, inputs: Sequence[Tensor], state: Hashable) -> Tensor:
        """Compute `step(*inputs)`.

        Args:
            step: Draws no random numbers, and never waits for the host.
            inputs: Tensors on one GPU.
            state: All else that the step depends on, like where its weights lie. A change drops all graphs.
        """
        with self._lock:
            return self._compute(step, inputs, state)

    def _compute(self, step: Step, inputs: Sequence[Tensor], state: Hashable) -> Tensor:
        if state != self._state:
            self.clear()
            self._state = state
        shapes = tuple((tensor.shape, tensor.dtype) for tensor in inputs)
        if shapes in self._graphs:
            return self._graphs[shapes].run(inputs)

        result = step(*inputs)
        self._calls[shapes] += 1
        has_room = len(self._graphs) < MOST_GRAPHS
        if self._calls[shapes] > EAGER_CALLS and has_room and not self._has_failed:
            self._add_graph(shapes, step, inputs, result)
        return result

    def _add_graph(self, shapes: Hashable, step: Step, inputs: Sequence[Tensor], eager: Tensor) -> None:
        try:
            # Recorded on zeros, it passes the check only if it reads its inputs afresh.
            graph = record(step, [torch.zeros_like(tensor) for tensor in inputs])
            difference = (graph.run(inputs) - eager).abs().max()
        except RuntimeError as error:
            self._give_up(str(error).partition("\n")[0])
            return
        if difference <= TOLERANCE * eager.abs().max():
            self._graphs[shapes] = graph
        else:
            self._give_up(f"its result is off by {difference.item():.3g}")

    def _give_up(self, cause: str) -> None:
        self._has_failed = True
        self.clear()
        message = f"The denoiser cannot be replayed from a CUDA graph ({cause}), so it runs eagerly."
        print_log(message, "current", logging.WARNING)


def record(step: Step, inputs: list[Tensor]) -> Graph:
    """Capture `step(*inputs)` after a warm-up on a side stream, as PyTorch's notes on CUDA graphs ask."""
    graph = torch.cuda.CUDAGraph()
    main_stream = torch.cuda.current_stream(inputs[0].device)
    side_stream = torch.cuda.Stream(inputs[0].device)
    side_stream.wait_stream(main_stream)
    # A cast that autocast had cached outside the graph would be freed under it.
    without_cached_casts = torch.autocast("cuda", enabled=False, cache_enabled=False)
    with torch.cuda.device(inputs[0].device), torch.cuda.stream(side_stream), without_cached_casts:
        step(*inputs)
        # A loader's pinning thread and NCCL's watchdog go on calling CUDA meanwhile.
        with torch.cuda.graph(graph, stream=side_stream, capture_error_mode="thread_local"):
            output = step(*inputs)
    main_stream.wait_stream(side_stream)
    return Graph(graph.replay, inputs, output)
