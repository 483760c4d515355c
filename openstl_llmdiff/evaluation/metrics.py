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
from openstl_llmdiff.evaluation.protocols import find_protocol
from openstl_llmdiff.evaluation.scores.contingency import CSI
from openstl_llmdiff.evaluation.scores.crps import CRPS
from openstl_llmdiff.evaluation.scores.errors import MeanError
from openstl_llmdiff.evaluation.scores.thresholds import ThresholdScores, threshold_codes
from openstl_llmdiff.evaluation.totals import LeadAccumulator, prefixed
from openstl_llmdiff.evaluation.verification import Verification


@dataclass
class _RankTotals:
    """What one process has seen. Its latest sample stays apart, since it may be a sampler's padding."""

    earlier: LeadAccumulator
    latest: LeadAccumulator
    samples: int = 0


class StreamingMetric(BaseMetric):
    """A metric that keeps sums, not samples. A subclass names its `accumulator`.

    Args:
        field: Which of the model's outputs to score. Results are named `<field>/<score>`.
        protocol: Whose rules to follow.

    Attributes:
        total: After `evaluate`, the accumulator of the whole dataset.
    """

    accumulator: ClassVar[type[LeadAccumulator]]

    def __init__(self, field: str = "forecast", protocol: str = "llmdiff") -> None:
        super().__init__(prefix=field)
        self.field = field
        self.protocol = find_protocol(protocol)
        self._reset()

    def process(self, data_batch: Any, data_samples: Sequence[dict[str, Any]]) -> None:
        """Add a batch to the totals.

        Args:
            data_batch: The loader's batch. Its `id`, if it has one, names each sample's event.
            data_samples: Each has `truth`, uint8 codes (T, C, H, W), and the field, floats on 0..1 of shape
                (M, T, C, H, W).
        """
        seen = self._seen
        ids = data_batch.get("id") if isinstance(data_batch, Mapping) else None
        for row, sample in enumerate(data_samples):
            members, truth = self._members_and_truth(sample)
            latest = self._measure(members, truth, None if ids is None else str(ids[row]))
            seen.earlier.merge(seen.latest)
            seen.latest = latest
            seen.samples += 1

    def evaluate(self, size: int) -> dict[str, float]:
        """Return the scores of a dataset of `size` samples, the same on each process, and start afresh."""
        seen = self._seen
        self._reset()
        ranks = all_gather_object(_RankTotals(seen.earlier.cpu(), seen.latest.cpu(), seen.samples))
        padded = _padded_ranks([rank.samples for rank in ranks], size)
        accumulators = [rank.earlier for rank in ranks]
        accumulators += [rank.latest for index, rank in enumerate(ranks) if index not in padded]
        return prefixed(f"{self.field}/", self.compute_metrics(accumulators))

    def compute_metrics(self, results: list[LeadAccumulator]) -> dict[str, float]:
        """Merge accumulators into `total`, and return its scores."""
        self.total = self._new_accumulator()
        for accumulator in results:
            self.total.merge(accumulator)
        return self.total.compute()

    def _new_accumulator(self) -> Any:
        return self.accumulator(self.protocol)

    def _reset(self) -> None:
        self._seen = _RankTotals(self._new_accumulator(), self._new_accumulator())

    def _measure(self, members: Tensor, truth: Tensor, sample_id: str | None) -> Any:
        totals = self._new_accumulator()
        for channel in range(truth.shape[1]):
            fields = members[:, :, channel], truth[:, channel]
            for block in cut_blocks(*fields, unit=True, whole_frames=totals.whole_frames):
                totals.update(block)
        return totals

    def _members_and_truth(self, sample: dict[str, Any]) -> tuple[Tensor, Tensor]:
        for key in (self.field, "truth"):
            if key not in sample:
                raise ConfigError(
                    f"{type(self).__name__} needs {key!r}, but the model's samples have {', '.join(sample)}; "
                    "choose a field that the model returns."
                )
        members = torch.as_tensor(sample[self.field])
        truth = torch.as_tensor(sample["truth"])
        shapes_fit = members.ndim == 5 and members.shape[1:] == truth.shape and members.numel()
        dtypes_fit = members.is_floating_point() and truth.dtype == torch.uint8
        if not (shapes_fit and dtypes_fit):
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
    repeats = seen - size
    if repeats > 0 and set(counts) != {math.ceil(size / ranks)}:
        raise ConfigError(
            f"The metric saw {seen} samples of a dataset of {size}, so some would count twice; "
            "use a sampler that gives each sample to one process, such as DefaultSampler."
        )
    return range(ranks - repeats, ranks)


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
    """`csi_at_*`, `pod_at_*`, `sr_at_*`, `bias_at_*` and `brier_at_*`.

    Observations are stored as whole codes, 2.6% apart, so an event reaches the threshold or the code that it
    is stored as: 10 mm/h is code 173.47, and 173 counts.

    Args:
        thresholds: In the units of `scale`.
        scale: The arguments of the model's `Scale`.
        field: Which of the model's outputs to score.
        protocol: Whose rules to follow.
    """

    accumulator = ThresholdScores

    def __init__(
        self,
        thresholds: Sequence[float],
        scale: Mapping[str, Any],
        field: str = "forecast",
        protocol: str = "llmdiff",
    ) -> None:
        self.codes = threshold_codes(thresholds, Scale(**scale))
        super().__init__(field, protocol)

    def _new_accumulator(self) -> ThresholdScores:
        return ThresholdScores(self.protocol, self.codes)


class VerificationMetric(StreamingMetric):
    """Every family, in one pass. After `evaluate`, `total` also has `curves()` and the totals by event."""

    accumulator = Verification

    def _measure(self, members: Tensor, truth: Tensor, sample_id: str | None) -> Verification:
        totals = super()._measure(members, truth, sample_id).cpu()
        if sample_id is not None:
            # The windows `<event>:<frame>` of an event overlap, so they are kept, and resampled, together.
            totals.keep_as_event(sample_id.rsplit(":", 1)[0])
        return totals
