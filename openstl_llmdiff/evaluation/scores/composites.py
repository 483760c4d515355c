"""The scores of whole composites in mm/h, which a hindcast reports.

A block's errors are divided by the size of its case, so the totals of many cases give means over cases.
These shares are NumPy values, which `CaseScorer` adds up: with so many small ones, torch's calls would cost
more than the scores.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from openstl_llmdiff.evaluation.rain_blocks import ROUGHNESS_KM, TILE_KM, MeanFrame, RainBlock
from openstl_llmdiff.evaluation.scores.calibration import brier_scores, reliability_diagram
from openstl_llmdiff.evaluation.scores.contingency import contingency_scores
from openstl_llmdiff.evaluation.scores.fss import window_counts
from openstl_llmdiff.evaluation.scores.thresholds import at_thresholds, spell
from openstl_llmdiff.evaluation.specs import ScoreSpec
from openstl_llmdiff.evaluation.totals import Arrays, LeadAccumulator, ratios

_WET_RATE = 0.2  # mm/h
_BRIER_RATE = 1.0  # mm/h: the threshold of `brier_1`, which is scored whatever the user's are
# Members are alike in their texture, so a few measure it.
_ROUGHNESS_MEMBERS = 3


class _CaseMeans(LeadAccumulator):
    """Scores that are a total of their own name over the total `weight`, which a case fills up to 1."""

    def scores(self, totals: Arrays) -> Arrays:
        """Return the means over cases and lead times."""
        return {spec.name: ratios(totals[spec.name].sum(0), totals["weight"].sum(0)) for spec in self.specs}


class PixelCRPS(_CaseMeans):
    """The CRPS of rain rates."""

    specs = (
        ScoreSpec(
            "crps_log",
            "CRPS of log rate",
            lower_is_better=True,
            definition="Empirical CRPS of log(1 + R), with R in mm/h",
        ),
        ScoreSpec("crps_mm", "CRPS (mm/h)", lower_is_better=True, unit="mm/h", definition="The same of R"),
    )

    def measure(self, block: RainBlock) -> dict[str, Any]:
        """Sum both over the block."""
        sums = {
            "crps_log": _crps(block.wet_logs),
            "crps_mm": _crps(block.wet),
            "weight": len(block.strip.pixels),
        }
        return _shares(sums, block.area.pixel_count)


class HourlyCRPS(_CaseMeans):
    """The CRPS of hourly sums. Its blocks hold those, at the lead time that completes an hour."""

    specs = (
        ScoreSpec(
            "crps_hourly",
            "CRPS of hourly sums (mm)",
            lower_is_better=True,
            unit="mm",
            definition="CRPS of each whole hour's sum, which needs members that are coherent in time",
        ),
    )

    def measure(self, block: RainBlock) -> dict[str, Any]:
        """Sum it over the block."""
        return _shares(
            {"crps_hourly": _crps(block.wet), "weight": len(block.strip.pixels)}, block.area.pixel_count
        )


class TileCRPS(_CaseMeans):
    """The CRPS of means and maxima over tiles."""

    specs = (
        ScoreSpec(
            "crps_mean16",
            "CRPS of 16 km means (mm/h)",
            lower_is_better=True,
            unit="mm/h",
            definition="CRPS of means over 16 km tiles, which needs members that are coherent in space",
        ),
        ScoreSpec(
            "crps_max16",
            "CRPS of 16 km log maxima",
            lower_is_better=True,
            definition="The same of each tile's greatest log(1 + R)",
        ),
    )

    def measure(self, block: RainBlock) -> dict[str, Any]:
        """Sum both over the block's tiles."""
        sums = {
            "crps_mean16": _crps(block.wet_tiles(np.add)) / block.area.tile_side**2,
            "crps_max16": _crps(np.log1p(block.wet_tiles(np.maximum))),
            "weight": np.count_nonzero(block.strip.is_scored_tile),
        }
        return _shares(sums, block.area.tile_count)


class Amounts(LeadAccumulator):
    """How much rain the members have, and how rough it is, over the truth's."""

    specs = (
        ScoreSpec(
            "volume",
            "Rain volume / observed",
            lower_is_better=None,
            ideal=1,
            digits=2,
            definition="The members' mean rain over the truth's",
        ),
        ScoreSpec(
            "wet",
            "Wet area / observed",
            lower_is_better=None,
            ideal=1,
            digits=2,
            definition=f"The same for the area that reaches {_WET_RATE} mm/h",
        ),
        *(
            ScoreSpec(
                f"rough_{km}",
                f"Roughness at {km} km / observed",
                lower_is_better=None,
                ideal=1,
                digits=2,
                definition="The same for the mean squared difference of log(1 + R) over 2 and 16 km along "
                "rows, in three members. Under 1 is blurred, over 1 is grainy.",
            )
            for km in ROUGHNESS_KM
        ),
    )

    def measure(self, block: RainBlock) -> dict[str, Any]:
        """Sum each amount over the block, as the pair (truth, mean of the members)."""
        area = block.area
        wet_pixels = np.array([np.count_nonzero(field >= _WET_RATE) for field in block.wet])
        sums = {"volume": _truth_and_mean(block.wet.sum(1)), "wet": _truth_and_mean(wet_pixels)}
        totals = _shares(sums, area.pixel_count)
        logs = block.on_grid(block.wet_logs[: 1 + _ROUGHNESS_MEMBERS])
        for km, lag in area.lags.items():
            differences = logs[..., lag:] - logs[..., :-lag]
            differences *= area.valid_pairs[km][block.strip.rows]
            squares = np.array([np.vdot(field, field) for field in differences])
            totals |= _shares({f"rough_{km}": _truth_and_mean(squares)}, area.pair_counts[km])
        return totals

    def scores(self, totals: Arrays) -> Arrays:
        """Return the members' amounts over the truth's."""
        scores = {}
        for spec in self.specs:
            truth, members = totals[spec.name].sum(0)
            scores[spec.name] = ratios(members, truth)
        return scores


class Probabilities(LeadAccumulator):
    """The Brier score and the `reliability` of the exceedance probabilities, at `thresholds` in mm/h."""

    specs = (
        ScoreSpec(
            "brier_1",
            "Brier at 1 mm/h",
            lower_is_better=True,
            definition="Mean squared error of the probability of at least 1 mm/h",
        ),
    )

    def __init__(self, thresholds: Sequence[float]) -> None:
        super().__init__()
        self.thresholds = sorted({_BRIER_RATE, *thresholds})

    def measure(self, block: RainBlock) -> dict[str, Any]:
        """Count the tables that `brier_scores` takes, and sum the score over the block."""
        member_count = len(block.members)
        tables = np.zeros((len(self.thresholds), member_count + 1, 2), np.int64)
        for table, threshold in zip(tables, self.thresholds, strict=True):
            events = block.wet >= threshold
            # Adding bytes is several times as fast as adding booleans into wider integers.
            with_event = events[1:].view(np.uint8).sum(0, np.min_scalar_type(member_count))
            # Most pixels have no event in any field. They are filled in below, with the dry ones.
            eventful = np.flatnonzero((with_event > 0) | events[0])
            pairs = 2 * with_event.take(eventful).astype(np.intp) + events[0].take(eventful)
            table[:] = np.bincount(pairs, minlength=table.size).reshape(table.shape)
        pixel_count = len(block.strip.pixels)
        tables[:, 0, 0] = pixel_count - tables.sum((1, 2))
        sums = {"brier": brier_scores(tables) * pixel_count, "weight": pixel_count}
        return _shares(sums, block.area.pixel_count) | {"table": tables}

    def scores(self, totals: Arrays) -> Arrays:
        """Return `brier_1`, and `brier_at_*` for the other thresholds."""
        brier = ratios(totals["brier"].sum(0), totals["weight"].sum(0))
        scores = at_thresholds({"brier": brier}, self.thresholds)
        return {"brier_1": scores.pop("brier_at_1"), **scores}

    def diagrams(self, totals: Arrays) -> dict[str, Any]:
        """Return the reliability diagram of each threshold, over the pixels of all cases."""
        tables = zip(self.thresholds, totals["table"].sum(0), strict=True)
        return {"reliability": {spell(threshold): reliability_diagram(table) for threshold, table in tables}}


class Events(LeadAccumulator):
    """CSI and FSS at `thresholds` in mm/h. Its blocks are whole `MeanFrame`s.

    Their counts are summed over cases, since a mean would lack the cases without an event.
    """

    specs = (
        ScoreSpec(
            "fss_at_*",
            "FSS at *",
            lower_is_better=False,
            definition=f"Fractions skill score of the ensemble mean in windows of {TILE_KM} km",
        ),
    )

    def __init__(self, thresholds: Sequence[float]) -> None:
        super().__init__()
        self.thresholds = thresholds

    def measure(self, block: MeanFrame) -> dict[str, Any]:
        """Count the events and sum the FSS's terms, at each threshold."""
        by_threshold = [self._measure_at(block, threshold) for threshold in self.thresholds]
        return {name: np.array([sums[name] for sums in by_threshold]) for name in by_threshold[0]}

    def scores(self, totals: Arrays) -> Arrays:
        """Return `csi_at_*` and `fss_at_*`."""
        csi = contingency_scores(self.protocol, totals)["csi"]
        fss = ratios(totals["shared"].sum(0), totals["squares"].sum(0))
        return at_thresholds({"csi": csi, "fss": fss}, self.thresholds)

    def _measure_at(self, block: MeanFrame, threshold: float) -> dict[str, Any]:
        events = block.fields >= threshold
        observed, forecast = events
        side = block.area.tile_side
        rows, columns = _bounding_box(observed | forecast, margin=side)
        counts = window_counts(torch.from_numpy(events[:, rows, columns]), side).numpy()
        counts *= block.area.valid[rows, columns]
        observed_counts, forecast_counts = counts.astype(np.float32)
        return {
            "hits": np.count_nonzero(observed & forecast),
            "forecast": np.count_nonzero(forecast),
            "observed": np.count_nonzero(observed),
            "shared": 2 * np.vdot(observed_counts, forecast_counts),
            "squares": np.vdot(observed_counts, observed_counts) + np.vdot(forecast_counts, forecast_counts),
        }


def _bounding_box(mask: np.ndarray, margin: int) -> tuple[slice, slice]:
    """The rows and columns within `margin` of a true pixel. Without one, a corner."""
    box = []
    for other_axis in (1, 0):
        indices = np.flatnonzero(mask.any(other_axis))
        first, last = (indices[0], indices[-1]) if indices.size else (0, 0)
        box.append(slice(max(0, first - margin), last + margin + 1))
    return box[0], box[1]


def _crps(values: np.ndarray) -> float:
    """The empirical CRPS of (1 + M, n) truth and members, summed over n."""
    if not values.size:
        return 0.0
    m = len(values) - 1
    # As in `CRPS`: the distances from the truth to each member come first, then those between members.
    distances = torch.pdist(torch.from_numpy(values), p=1).numpy()
    return float(distances[:m].sum() / m - distances[m:].sum() / m**2)


def _truth_and_mean(sums: np.ndarray) -> np.ndarray:
    return np.array([sums[0], sums[1:].sum() / (len(sums) - 1)])


def _shares(sums: Mapping[str, Any], count: int) -> dict[str, Any]:
    """A block's sums over its case's `count` of pixels or tiles."""
    return {name: total / max(1, count) for name, total in sums.items()}
