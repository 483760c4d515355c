"""The hindcast benchmark: what scoring costs beside the forecast, and memory by the number of cases."""

import json
import os
import runpy
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import xarray as xr

from openstl_llmdiff.benchmarks.contest import chosen, contest, storms
from openstl_llmdiff.benchmarks.report import OURS, Options, Result
from openstl_llmdiff.benchmarks.timing import Call, command_peak_megabytes
from openstl_llmdiff.core.encoding import VIL_CURVE
from openstl_llmdiff.core.shape import Shape
from openstl_llmdiff.evaluation.composite import CaseScorer
from openstl_llmdiff.hindcast.schedule import LEAD_IN_MINUTES
from openstl_llmdiff.inference import load
from openstl_llmdiff.radar.opening import open_archive

MODEL = "rain"
# Both are under LLMDIFF_TEST_DATA. The second is an independent scorer in plain NumPy.
REAL_RADAR, PEER = "radar-days/val/italy-north_202503150650.nc", "tools/verify.py"
MEMBERS, HORIZON, MINUTES = 20, 120, 10
OBSERVED = LEAD_IN_MINUTES // MINUTES + 1
SCORING_GRID = (480, 620)  # of the synthetic storms that stand in for the real radar
MEMORY_GRID, MEMORY_CASES = (128, 128), (10, 100)


def run(options: Options) -> Iterator[list[Result]]:
    """Time one case's forecast and scores, and measure the command's peak memory."""
    if chosen(["scoring"], options):
        yield _scoring(options)
    if chosen(["cases"], options):
        yield [_peak_memory(cases) for cases in MEMORY_CASES]


def _scoring(options: Options) -> list[Result]:
    shared = Path(os.environ.get("LLMDIFF_TEST_DATA", ""))
    is_real = (shared / REAL_RADAR).exists()
    count = OBSERVED + HORIZON // MINUTES
    if is_real:
        radar = open_archive(shared / REAL_RADAR)
        rates, pixel_km = np.stack([frame.linear() for frame in radar.frames[:count]]), radar.grid.pixel_km
    else:
        rates, pixel_km = _storms(count, SCORING_GRID), 1.0
    observed, truths = rates[:OBSERVED], rates[OBSERVED:]
    model = load(MODEL, options.device)

    def forecast() -> np.ndarray:
        return model.forecast(
            observed, MEMBERS, horizon=HORIZON, units="mm/h", minutes=MINUTES, pixel_km=pixel_km
        )

    members = forecast()
    by_lead = np.ascontiguousarray(members.swapaxes(0, 1))  # as a hindcast streams them

    def score_with_persistence() -> None:
        valid = np.isfinite(observed[-1]) & np.isfinite(truths).all(0)
        for ensembles in by_lead, [observed[-1:]] * len(truths):
            scorer = CaseScorer(valid, range(MINUTES, HORIZON + 1, MINUTES), pixel_km)
            for ensemble, truth in zip(ensembles, truths, strict=True):
                scorer.add(ensemble, truth)
            scorer.result()

    calls: dict[str, Call] = {OURS: score_with_persistence}
    if is_real:
        peer_score = runpy.run_path(str(shared / PEER))["score"]
        calls["NumPy"] = lambda: peer_score(members, observed, truths, MINUTES, pixel_km)
    weather = "Italy" if is_real else "synthetic storms"
    task = f"One case of {MEMBERS} members and {HORIZON} minutes, {weather}"
    return [
        *contest(task, "scoring, ours with persistence", calls, options),
        *contest(task, "the forecast", {OURS: forecast}, options),
    ]


def _storms(frames: int, size: tuple[int, int]) -> np.ndarray:
    """(T, H, W) in mm/h. A short film runs to and fro, so that it rains however long the archive is."""
    film = storms(1, OBSERVED, Shape(OBSERVED, 1, *size))[0].float().numpy()
    return VIL_CURVE.decode(np.pad(film, [(0, frames - OBSERVED), (0, 0), (0, 0)], mode="reflect"))


def _peak_memory(cases: int) -> Result:
    rates = _storms(OBSERVED + HORIZON // MINUTES + cases - 1, MEMORY_GRID)
    times = np.datetime64("2024-06-01", "ns") + np.arange(len(rates)) * np.timedelta64(MINUTES, "m")
    radar = xr.Dataset({"rain_rate": (("time", "y", "x"), rates, {"units": "mm/h"})}, {"time": times})
    with TemporaryDirectory() as folder:
        source, out = Path(folder) / "radar.nc", Path(folder) / "hindcast.json"
        radar.to_netcdf(source)
        options = ["--pixel-km", 1, "--every", MINUTES, "--ensemble", MEMBERS, "--horizon", HORIZON]
        peak = command_peak_megabytes(["hindcast", MODEL, source, "--out", out, *options])
        scored = json.loads(out.read_text())["cases"]
    task = f"llmdiff hindcast, {MEMBERS} members, synthetic storms on {MEMORY_GRID[0]} x {MEMORY_GRID[1]}"
    return Result(task, f"{scored} cases", OURS, {"peak_mb": peak})
