"""The scores of whole composites in mm/h, which a hindcast reports.

A block's errors are divided by the size of its case, so the totals of many cases give means over cases.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from openstl_llmdiff.evaluation.rain_blocks import ROUGHNESS_KM, TILE_KM, RainBlock
from openstl_llmdiff.evaluation.scores.calibration import brier_scores, reliability_diagram
from openstl_llmdiff.evaluation.scores.crps import crps_sums
from openstl_llmdiff.evaluation.scores.fss import fss_sums
from openstl_llmdiff.evaluation.scores.thresholds import at_thresholds, contingency_scores, spell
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

    def measure(self, block: RainBlock) -> dict[str, Tensor]:
        """Sum both over the block."""
        sums = {"crps_log": _crps(block.wet_logs), "crps_mm": _crps(block.wet), "weight": block.pixels}
        return _shares(sums, block.area.pixels)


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

    def measure(self, block: RainBlock) -> dict[str, Tensor]:
        """Sum it over the block."""
        return _shares({"crps_hourly": _crps(block.wet), "weight": block.pixels}, block.area.pixels)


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

    def measure(self, block: RainBlock) -> dict[str, Tensor]:
        """Sum both over the block's tiles."""
        means = block.tiles(np.add) / block.area.tile_side**2
        log_maxima = np.log1p(block.tiles(np.maximum))
        sums = {"crps_mean16": _crps(means), "crps_max16": _crps(log_maxima), "weight": means.shape[1]}
        return _shares(sums, np.count_nonzero(block.area.valid_tiles))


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

    def measure(self, block: RainBlock) -> dict[str, Tensor]:
        """Sum each amount over the block, as the pair (truth, mean of the members)."""
        area = block.area
        wet_pixels = np.array([np.count_nonzero(field >= _WET_RATE) for field in block.wet])
        sums = {"volume": _truth_and_mean(block.wet.sum(1)), "wet": _truth_and_mean(wet_pixels)}
        totals = _shares(sums, area.pixels)
        logs = np.zeros_like(block.fields[: 1 + _ROUGHNESS_MEMBERS])
        for field, wet_logs in zip(logs, block.wet_logs, strict=False):
            field.ravel()[block.wet_indices] = wet_logs
        for km, lag in area.lags.items():
            differences = logs[..., lag:] - logs[..., :-lag]
            differences *= area.valid_pairs[km][block.rows]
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

    def measure(self, block: RainBlock) -> dict[str, Tensor]:
        """Count the tables that `brier_scores` takes, and sum the score over the block."""
        member_count = len(block.fields) - 1
        tables = np.zeros((len(self.thresholds), member_count + 1, 2), np.int64)
        for table, threshold in zip(tables, self.thresholds, strict=True):
            events = block.wet >= threshold
            # Adding bytes is several times as fast as adding booleans into wider integers.
            with_event = events[1:].view(np.uint8).sum(0, np.min_scalar_type(member_count))
            pairs = 2 * with_event.astype(np.intp) + events[0]
            table[:] = np.bincount(pairs, minlength=table.size).reshape(table.shape)
        tables[:, 0, 0] += block.pixels - block.wet.shape[1]
        sums = {"brier": brier_scores(tables) * block.pixels, "weight": block.pixels}
        return _shares(sums, block.area.pixels) | {"table": torch.from_numpy(tables[None])}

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
    """CSI and FSS at `thresholds` in mm/h. Its blocks are whole frames of the truth and the ensemble mean.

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

    def measure(self, block: RainBlock) -> dict[str, Tensor]:
        """Count the events and sum the FSS's terms, as (1, thresholds)."""
        by_threshold = [self._measure_at(block, threshold) for threshold in self.thresholds]
        return {name: torch.tensor([[sums[name] for sums in by_threshold]]) for name in by_threshold[0]}

    def scores(self, totals: Arrays) -> Arrays:
        """Return `csi_at_*` and `fss_at_*`."""
        csi = contingency_scores(self.protocol, totals)["csi"]
        fss = ratios(totals["shared"].sum(0), totals["squares"].sum(0))
        return at_thresholds({"csi": csi, "fss": fss}, self.thresholds)

    def _measure_at(self, block: RainBlock, threshold: float) -> dict[str, int]:
        events = block.fields >= threshold
        observed, forecast = events
        side = block.area.tile_side
        rows, columns = _bounding_box(observed | forecast, margin=side)
        nearby_events = torch.from_numpy(events[:, rows, columns])
        shared, squares = fss_sums(nearby_events, torch.tensor(block.area.valid[rows, columns]), side)
        return {
            "hits": np.count_nonzero(observed & forecast),
            "forecast": np.count_nonzero(forecast),
            "observed": np.count_nonzero(observed),
            "shared": int(shared),
            "squares": int(squares),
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
    crps, _ = crps_sums(torch.from_numpy(values)[:, None])
    return float(crps)


def _truth_and_mean(sums: np.ndarray) -> np.ndarray:
    return np.array([sums[0], sums[1:].mean()])


def _shares(sums: Mapping[str, ArrayLike], count: int) -> dict[str, Tensor]:
    """A block's sums over its case's `count` of pixels or tiles, as the totals of one lead time."""
    return {
        name: torch.from_numpy(np.array([total], np.float64) / max(1, count)) for name, total in sums.items()
    }
