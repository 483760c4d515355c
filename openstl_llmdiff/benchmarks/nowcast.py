"""The nowcast benchmark: the shipped model against pysteps STEPS on whole composites, for two hours."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
import xarray as xr

from openstl_llmdiff.benchmarks.contest import chosen, storms
from openstl_llmdiff.benchmarks.report import OURS, Options, Result
from openstl_llmdiff.benchmarks.timing import Call, command_peak_megabytes, measure_wait
from openstl_llmdiff.core.encoding import VIL_CURVE
from openstl_llmdiff.core.shape import Shape
from openstl_llmdiff.inference import Nowcaster, load
from openstl_llmdiff.methods.pysteps import COMPOSITE_OPTIONS, import_pysteps, run_steps
from openstl_llmdiff.radar.arrays import from_xarray

MODEL = "rain"
REAL_RADAR = "radar-days/test/finland_201609281445.nc"  # under LLMDIFF_TEST_DATA
FRAMES, MINUTES, PIXEL_KM = 7, 5, 1
MEMBERS, HORIZON = 20, 120
WHOLE = (1226, 760)
GRIDS = {"256x256": (256, 256), "640x710": (640, 710), "1226x760": WHOLE}
"""Each is the centre of the composite."""
COMMAND_GRIDS = ("640x710", "1226x760")
SCALING = {
    "smallest": ((256, 256), MEMBERS),
    "10 x area": ((862, 760), MEMBERS),
    "10 x members": ((256, 256), 10 * MEMBERS),
}
MEMORY_GRID, MEMORY_HORIZONS = (1750, 3500), (30, 180)
WARM_UP_GRID = (64, 64)
CPU = torch.device("cpu")


def run(options: Options) -> Iterator[list[Result]]:
    """Time the forecast and the command beside STEPS, then our scaling and the command's memory.

    STEPS takes minutes for a grid, so each call is timed once, unless `options` ask for more.
    """
    if not chosen([*GRIDS, "scaling", "memory"], options):
        return
    radar, weather = _composite()
    task = f"{MEMBERS} members, {HORIZON} minutes, {weather}"
    model = load(MODEL, options.device)
    for case in chosen(GRIDS, options):
        rates = _rates(_centre(radar, GRIDS[case]))
        with _one_thread():
            _forecast(model, _rates(_centre(radar, WARM_UP_GRID)), MEMBERS)
            calls: dict[str, Call] = {
                OURS: partial(_forecast, model, rates, MEMBERS),
                "STEPS": partial(_steps, rates, 1),
            }
            results = _timed(f"model.forecast, one thread, {task}", case, calls, options)
        yield results
        if case in COMMAND_GRIDS:
            with _command(_centre(radar, GRIDS[case]), HORIZON) as command:
                calls = {OURS: command, "STEPS": partial(_steps, rates, torch.get_num_threads())}
                yield _timed(f"llmdiff predict against STEPS's computation, {task}", case, calls, options)
    if chosen(["scaling"], options):
        yield _scaling(model, radar, f"model.forecast by size, one thread, {weather}", options)
    if chosen(["memory"], options):
        yield [_peak_memory(radar, horizon, weather) for horizon in MEMORY_HORIZONS]


def _composite() -> tuple[xr.Dataset, str]:
    """The frames to forecast from, and what they show: real radar if it is at hand."""
    path = Path(os.environ.get("LLMDIFF_TEST_DATA", "")) / REAL_RADAR
    if path.exists():
        with xr.open_dataset(path) as dataset:
            return dataset.isel(time=slice(FRAMES)).load(), "Finland"
    codes = storms(1, FRAMES, Shape(FRAMES, 1, *WHOLE))[0].float().numpy()
    return _dataset(VIL_CURVE.decode(codes)), "synthetic storms"


def _dataset(rates: np.ndarray) -> xr.Dataset:
    _, height, width = rates.shape
    coords = {
        "time": np.datetime64("2024-06-01", "ns") + np.arange(FRAMES) * np.timedelta64(MINUTES, "m"),
        "y": ("y", -PIXEL_KM * np.arange(height, dtype=float), {"units": "km"}),
        "x": ("x", PIXEL_KM * np.arange(width, dtype=float), {"units": "km"}),
    }
    return xr.Dataset({"rain_rate": (("time", "y", "x"), rates, {"units": "mm/h"})}, coords)


def _centre(radar: xr.Dataset, size: tuple[int, int]) -> xr.Dataset:
    cuts = {}
    for dim, pixels in zip(("y", "x"), size, strict=True):
        start = (radar.sizes[dim] - pixels) // 2
        cuts[dim] = slice(start, start + pixels)
    return radar.isel(cuts)


def _rates(radar: xr.Dataset) -> np.ndarray:
    return np.stack([frame.linear() for frame in from_xarray(radar).frames])


def _forecast(model: Nowcaster, rates: np.ndarray, members: int) -> None:
    model.forecast(rates, members, horizon=HORIZON, units="mm/h", minutes=MINUTES, pixel_km=PIXEL_KM)


def _steps(rates: np.ndarray, workers: int) -> None:
    """Like our forecast, it ends with all members and lead times in one array of mm/h."""
    result = np.empty((MEMBERS, HORIZON // MINUTES, *rates.shape[1:]), np.float32)
    leads = iter(result.swapaxes(0, 1))

    def keep(members: np.ndarray) -> None:
        next(leads)[:] = members

    run_steps(
        rates, MINUTES, PIXEL_KM, result.shape[1], MEMBERS, keep, num_workers=workers, **COMPOSITE_OPTIONS
    )


@contextmanager
def _one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@contextmanager
def _command(radar: xr.Dataset, horizon: int) -> Iterator[Callable[[], float]]:
    """A call that runs `llmdiff predict` on `radar` in a fresh process, and returns its peak memory in MB."""
    with TemporaryDirectory() as folder:
        source, out = Path(folder) / "radar.nc", Path(folder) / "forecast.nc"
        radar.to_netcdf(source)
        arguments = ["predict", MODEL, source, "--out", out, "--ensemble", MEMBERS, "--horizon", horizon]
        yield partial(command_peak_megabytes, arguments)


def _timed(task: str, case: str, calls: dict[str, Call], options: Options) -> list[Result]:
    if options.peers and "STEPS" not in options.peers:
        calls = {OURS: calls[OURS]}
    else:
        import_pysteps()  # which is not part of its computation
    return [Result(task, case, name, {"ms": _best_ms(call, options)}) for name, call in calls.items()]


def _best_ms(call: Call, options: Options) -> float:
    return min(measure_wait(call, CPU)["ms"] for _ in range(options.repeats or 1))


def _scaling(model: Nowcaster, radar: xr.Dataset, task: str, options: Options) -> list[Result]:
    times = {}
    with _one_thread():
        _forecast(model, _rates(_centre(radar, WARM_UP_GRID)), MEMBERS)
        for case, (size, members) in SCALING.items():
            times[case] = _best_ms(partial(_forecast, model, _rates(_centre(radar, size)), members), options)
    return [
        Result(task, case, OURS, {"ms": ms, "ratio": ms / times["smallest"]}) for case, ms in times.items()
    ]


def _peak_memory(radar: xr.Dataset, horizon: int, weather: str) -> Result:
    rates = _rates(radar)
    padding = [(0, max(0, wanted - side)) for wanted, side in zip(MEMORY_GRID, rates.shape[1:], strict=True)]
    repeated = _dataset(np.pad(rates, [(0, 0), *padding], mode="wrap"))
    with _command(_centre(repeated, MEMORY_GRID), horizon) as command:
        peak = command()
    task = f"llmdiff predict, {MEMBERS} members, {weather} repeated to {MEMORY_GRID[0]} x {MEMORY_GRID[1]}"
    return Result(task, f"{horizon} minutes", OURS, {"peak_mb": peak})
