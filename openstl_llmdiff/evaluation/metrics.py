"""The scores as mmengine metrics."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from mmengine.dist import all_gather_object
from mmengine.evaluator import BaseMetric
from mmengine.registry import METRICS
from torch import Tensor

from openstl_llmdiff.errors import ConfigError, DataError
from openstl_llmdiff.evaluation.blocks import cut_blocks
from openstl_llmdiff.evaluation.crps import CRPS
from openstl_llmdiff.evaluation.csi import CSI
from openstl_llmdiff.evaluation.mean_error import MeanError
from openstl_llmdiff.evaluation.totals import Accumulator


@dataclass
class _Share:
    """What one process has seen. Its latest sample stays apart, since it may be a sampler's padding."""

    earlier: Accumulator
    latest: Accumulator
    samples: int = 0


class StreamingMetric(BaseMetric):
    """A metric that keeps sums, not samples. Its results are named `<field>/<score>`.

    Each data sample has `truth`, uint8 codes (T, C, H, W), and `field`, floats on 0..1 (M, T, C, H, W).
    """

    accumulator: ClassVar[type[Accumulator]]

    def __init__(self, field: str = "forecast") -> None:
        super().__init__(prefix=field)
        self.field = field
        self._reset()

    def process(self, data_batch: Any, data_samples: Sequence[dict[str, Any]]) -> None:
        share = self._share
        for sample in data_samples:
            members, truth = self._fields(sample)
            latest = self.accumulator()
            for block in cut_blocks(members.flatten(1, 2), truth.flatten(0, 1), unit=True):
                latest.update(block)
            share.earlier.merge(share.latest)
            share.latest = latest
            share.samples += 1

    def evaluate(self, size: int) -> dict[str, float]:
        """The scores of a dataset of `size` samples over all processes, the same on each. Starts afresh."""
        share = self._share
        self._reset()
        shares = all_gather_object(_Share(share.earlier.cpu(), share.latest.cpu(), share.samples))
        padded = _padded_ranks([share.samples for share in shares], size)
        parts = [share.earlier for share in shares]
        parts += [share.latest for rank, share in enumerate(shares) if rank not in padded]
        return {f"{self.field}/{name}": value for name, value in self.compute_metrics(parts).items()}

    def compute_metrics(self, results: list[Accumulator]) -> dict[str, float]:
        total = self.accumulator()
        for part in results:
            total.merge(part)
        return total.compute()

    def _reset(self) -> None:
        self._share = _Share(self.accumulator(), self.accumulator())

    def _fields(self, sample: dict[str, Any]) -> tuple[Tensor, Tensor]:
        for key in (self.field, "truth"):
            if key not in sample:
                raise ConfigError(
                    f"{type(self).__name__} needs {key!r}, but the model's samples have {', '.join(sample)}; "
                    "choose a field that the model returns."
                )
        members, truth = torch.as_tensor(sample[self.field]), torch.as_tensor(sample["truth"])
        shapes_fit = members.ndim == 5 and members.shape[1:] == truth.shape and members.numel()
        if not (shapes_fit and members.is_floating_point() and truth.dtype == torch.uint8):
            raise DataError(
                f"A sample's {self.field} is {members.dtype} {tuple(members.shape)} and its truth "
                f"{truth.dtype} {tuple(truth.shape)}; give floats on 0..1 of shape (M, T, C, H, W) "
                "and uint8 codes of shape (T, C, H, W)."
            )
        return members, truth


def _padded_ranks(counts: list[int], size: int) -> range:
    """The ranks whose last sample repeats another's, given how many samples each has seen.

    mmengine's and PyTorch's samplers deal to the ranks in turn, and fill the last round with repeats.
    """
    seen, ranks = sum(counts), len(counts)
    if not seen:
        raise DataError("No sample reached the metric; evaluate on a dataset that has some.")
    if seen > size and set(counts) != {math.ceil(size / ranks)}:
        raise ConfigError(
            f"The metric saw {seen} samples of a dataset of {size}, so some would count twice; "
            "use a sampler that gives each sample to one process, such as DefaultSampler."
        )
    return range(ranks - (seen - size), ranks)


@METRICS.register_module()
class CSIMetric(StreamingMetric):
    """`csi_m` and `csi_16` ... `csi_219` of the ensemble mean."""

    accumulator = CSI


@METRICS.register_module()
class MSEMetric(StreamingMetric):
    """`mse` and `mae` of the ensemble mean; for an ensemble also `spread_skill` and `spread_correlation`."""

    accumulator = MeanError


@METRICS.register_module()
class CRPSMetric(StreamingMetric):
    """`crps` and `crps_fair`."""

    accumulator = CRPS
