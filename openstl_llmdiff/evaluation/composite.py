"""Scores a forecast of a whole composite one lead time after another, and sums up many such cases."""

import base64
import io
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from openstl_llmdiff.core.checks import is_positive_number
from openstl_llmdiff.core.encoding import MISSING, VIL_CURVE
from openstl_llmdiff.core.errors import ConfigError
from openstl_llmdiff.evaluation.protocols import PROTOCOLS
from openstl_llmdiff.evaluation.rain_blocks import MeanFrame, RainBlock, ScoredArea
from openstl_llmdiff.evaluation.results import without_nan
from openstl_llmdiff.evaluation.scores import composites
from openstl_llmdiff.evaluation.totals import Arrays, FamilyGroup, LeadAccumulator, prefixed

DEFAULT_THRESHOLDS = (0.5, 1.0, 5.0)
"""In mm/h: light, steady and heavy rain."""

_HOUR = 60  # minutes
# A case keeps a picture of the lead time nearest to this, with at most this many pixels a side.
_PICTURE_MINUTES, _PICTURE_SIDE = 60, 160


class CaseScorer:
    """Scores one forecast while it streams. It holds as much memory as one lead time of the members.

    Args:
        valid: (H, W) bool: the pixels that count. The truth must be finite there.
        lead_minutes: The rising lead times that will be added.
        pixel_km: The side of a pixel.
        thresholds: In mm/h, for CSI, FSS, Brier score and reliability.

    Raises:
        ConfigError: A threshold is not a positive number.
    """

    def __init__(
        self,
        valid: np.ndarray,
        lead_minutes: Sequence[float],
        pixel_km: float,
        thresholds: Sequence[float] = DEFAULT_THRESHOLDS,
    ) -> None:
        self._area = ScoredArea(valid, pixel_km)
        self._lead_minutes = lead_minutes
        self._thresholds = check_thresholds(thresholds)
        self._families = _families(self._thresholds)
        self._totals: Arrays = {}
        self._lead = 0
        self._hour_sums: np.ndarray | None = None
        self._picture_lead = int(np.abs(np.subtract(lead_minutes, _PICTURE_MINUTES)).argmin())
        self._picture: dict[str, Any] = {}

    def add(self, members: np.ndarray, truth: np.ndarray) -> None:
        """Score the next lead time.

        Args:
            members: (M, H, W) in mm/h. NaN counts as dry.
            truth: (H, W) in mm/h.
        """
        area = self._area
        members, truth = (np.require(rates, np.float32, ["C", "W"]) for rates in (members, truth))
        truth_and_mean = np.zeros((2, *truth.shape), np.float32)
        np.copyto(truth_and_mean[0], truth, where=area.valid)
        for strip in area.strips:
            block = RainBlock(members[:, strip.rows], truth[strip.rows], area, strip)
            for name in self._families:
                if name not in ("hourly", "events"):
                    self._measure(name, block)
            self._add_to_hour(block)
            truth_and_mean[1:, strip.rows] = block.on_grid(block.wet[1:].mean(0, keepdims=True))
        self._measure("events", MeanFrame(truth_and_mean, area))
        if self._lead == self._picture_lead:
            frames = {"truth": truth, "member": members[0], "mean": truth_and_mean[1]}
            self._picture = {name: _encode_picture(frame, area.valid) for name, frame in frames.items()}
            self._picture["minutes"] = float(self._lead_minutes[self._lead])
        self._lead += 1

    def result(self) -> dict[str, Any]:
        """Return plain data: the case's `scores`, the `totals` that `summarise` needs, and a `picture`."""
        totals = dict(self._totals)
        if "probabilities.table" in totals:
            # No diagram is drawn for a single lead time, and these counts would be most of the result.
            totals["probabilities.table"] = totals["probabilities.table"].sum(0, keepdims=True)
        result = {
            "totals": {name: total.tolist() for name, total in totals.items()},
            "picture": self._picture,
        }
        return {"scores": without_nan(_summed([result], self._thresholds).compute()), **result}

    def _measure(self, family: str, block: RainBlock | MeanFrame) -> None:
        for name, share in prefixed(f"{family}.", self._families[family].measure(block)).items():
            if name not in self._totals:
                self._totals[name] = np.zeros((len(self._lead_minutes), *np.shape(share)))
            self._totals[name][self._lead] += share

    def _add_to_hour(self, block: RainBlock) -> None:
        """A lead time's rate holds since the lead time before. That span may straddle the end of an hour."""
        if self._lead_minutes[-1] < _HOUR:
            return
        if self._hour_sums is None:
            self._hour_sums = np.zeros((1 + len(block.members), *self._area.valid.shape), np.float32)
        sums = self._hour_sums[:, block.strip.rows]
        truth_sum, member_sums = sums[0], sums[1:]
        start = self._lead_minutes[self._lead - 1] if self._lead else 0
        end = self._lead_minutes[self._lead]
        while start < end:
            end_of_hour = _HOUR * (start // _HOUR + 1)
            hours = float(min(end, end_of_hour) - start) / _HOUR
            truth_sum += hours * block.truth
            # Unlike NumPy, torch scales and adds in one pass.
            torch.from_numpy(member_sums).add_(torch.from_numpy(block.members), alpha=hours)
            if end >= end_of_hour:
                self._measure("hourly", RainBlock(member_sums, truth_sum, self._area, block.strip))
                sums[:] = 0
            start = end_of_hour


def summarise(results: Iterable[Mapping[str, Any]], thresholds: Sequence[float]) -> dict[str, Any]:
    """Sum up one forecaster's cases.

    Args:
        results: From `CaseScorer.result`, all with the same lead times, members and thresholds.
        thresholds: Those thresholds.

    Returns:
        Plain data, with None for what is undefined: `scores`, each of them `by_lead`, and `reliability`.
    """
    total = _summed(results, check_thresholds(thresholds))
    return without_nan({"scores": total.compute(), **total.curves()})


def check_thresholds(thresholds: Sequence[float]) -> tuple[float, ...]:
    """Return the thresholds in rising order, or raise a ConfigError unless they are positive numbers."""
    are_rates = all(is_positive_number(value) for value in thresholds)
    if not are_rates or not len(thresholds):
        raise ConfigError(f"The thresholds are {list(thresholds)}; give one or more rain rates above 0 mm/h.")
    return tuple(sorted(set(map(float, thresholds))))


def decode_picture(text: str) -> np.ndarray:
    """Return the "truth", "member" or "mean" of a case's picture in mm/h, with NaN for missing."""
    codes = np.asarray(Image.open(io.BytesIO(base64.b64decode(text)), formats=["PNG"]), np.float32)
    return np.where(codes == MISSING, np.nan, VIL_CURVE.decode(codes))


def _encode_picture(frame: np.ndarray, valid: np.ndarray) -> str:
    """Every few pixels of a frame as a PNG of codes, in base64."""
    step = math.ceil(max(frame.shape) / _PICTURE_SIDE)
    rates = np.fmax(frame[::step, ::step], 0)
    codes = np.where(valid[::step, ::step], VIL_CURVE.encode(rates).round(), MISSING)
    file = io.BytesIO()
    Image.fromarray(codes.astype(np.uint8)).save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


def _families(thresholds: Sequence[float]) -> dict[str, LeadAccumulator]:
    return {
        "pixels": composites.PixelCRPS(),
        "hourly": composites.HourlyCRPS(),
        "tiles": composites.TileCRPS(),
        "probabilities": composites.Probabilities(thresholds),
        "events": composites.Events(thresholds),
        "amounts": composites.Amounts(),
    }


def _summed(results: Iterable[Mapping[str, Any]], thresholds: Sequence[float]) -> FamilyGroup:
    group = FamilyGroup(PROTOCOLS["llmdiff"], _families(thresholds))
    for result in results:
        group.add(
            {name: torch.tensor(total, dtype=torch.float64) for name, total in result["totals"].items()}
        )
    return group
