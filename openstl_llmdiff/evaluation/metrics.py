"""The scores as mmengine metrics."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from mmengine.dist import all_gather_object
from mmengine.evaluator import BaseMetric
from torch import Tensor

from openstl_llmdiff.core.errors import ConfigError, DataError
from openstl_llmdiff.core.scale import Scale
from openstl_llmdiff.evaluation.blocks import cut_blocks
from openstl_llmdiff.evaluation.crps import CRPS
from openstl_llmdiff.evaluation.csi import CSI
from openstl_llmdiff.evaluation.events import EventTotals
from openstl_llmdiff.evaluation.mean_error import MeanError
from openstl_llmdiff.evaluation.protocols import find_protocol
from openstl_llmdiff.evaluation.thresholds import ThresholdScores, threshold_codes
from openstl_llmdiff.evaluation.totals import Accumulator, prefixed
from openstl_llmdiff.evaluation.verification import Verification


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

    def __init__(self, field: str = "forecast", protocol: str = "llmdiff") -> None:
        super().__init__(prefix=field)
        self.field = field
        self.protocol = find_protocol(protocol)
        self._reset()

    def process(self, data_batch: Any, data_samples: Sequence[dict[str, Any]]) -> None:
        share = self._share
        ids = data_batch.get("id") if isinstance(data_batch, Mapping) else None
        for row, sample in enumerate(data_samples):
            latest = self._measure(*self._fields(sample), None if ids is None else str(ids[row]))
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
        return prefixed(f"{self.field}/", self.compute_metrics(parts))

    def compute_metrics(self, results: list[Accumulator]) -> dict[str, float]:
        self.total = self._start()
        for part in results:
            self.total.merge(part)
        return self.total.compute()

    def _measure(self, members: Tensor, truth: Tensor, sample_id: str | None) -> Accumulator:
        totals = self._start()
        for channel in range(truth.shape[1]):
            fields = members[:, :, channel], truth[:, channel]
            for block in cut_blocks(*fields, unit=True, whole_frames=totals.whole_frames):
                totals.update(block)
        return totals

    def _start(self) -> Any:
        totals = self.accumulator()
        totals.protocol = self.protocol
        return totals

    def _reset(self) -> None:
        self._share = _Share(self._start(), self._start())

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


class CSIMetric(StreamingMetric):
    """`csi_m` and `csi_16` ... `csi_219` of the ensemble mean."""

    accumulator = CSI


class MSEMetric(StreamingMetric):
    """`mse` and `mae` of the ensemble mean; for an ensemble also `spread_skill` and `spread_correlation`."""

    accumulator = MeanError


class CRPSMetric(StreamingMetric):
    """`crps` and `crps_fair`."""

    accumulator = CRPS


class ThresholdMetric(StreamingMetric):
    """`csi_at_*`, `pod_at_*`, `sr_at_*`, `bias_at_*` and `brier_at_*`, at values in the units of `scale`."""

    def __init__(
        self,
        thresholds: Sequence[float],
        scale: Mapping[str, Any],
        field: str = "forecast",
        protocol: str = "llmdiff",
    ) -> None:
        self.codes = threshold_codes(thresholds, Scale(**scale))
        super().__init__(field, protocol)

    def _start(self) -> ThresholdScores:
        return ThresholdScores(self.protocol, self.codes)


class VerificationMetric(StreamingMetric):
    """Every score, in one pass. After `evaluate`, `total` also has `curves()` and the totals by event."""

    accumulator = Verification

    def _measure(self, members: Tensor, truth: Tensor, sample_id: str | None) -> Accumulator:
        totals = super()._measure(members, truth, sample_id).cpu()
        assert isinstance(totals, Verification)
        if sample_id is not None:
            totals.events = EventTotals.of_sample(sample_id, totals.event_totals())
        return totals
