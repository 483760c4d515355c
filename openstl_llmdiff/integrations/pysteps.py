"""A trained model behind the call and the result of pysteps' ensemble nowcasts."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from mmengine.logging import print_log
from numpy.typing import NDArray

from openstl_llmdiff.core.checks import require_count
from openstl_llmdiff.core.encoding import VIL_CURVE
from openstl_llmdiff.core.errors import ConfigError, DataError
from openstl_llmdiff.methods import Method
from openstl_llmdiff.products.dataset import linear_members
from openstl_llmdiff.radar.frames import Frame, Radar, join
from openstl_llmdiff.radar.grid import grid_of
from openstl_llmdiff.radar.latest import observe
from openstl_llmdiff.radar.reading import Reading
from openstl_llmdiff.radar.services import stated_conversion
from openstl_llmdiff.radar.times import after


def forecast(
    precip: np.ndarray,
    velocity: np.ndarray | None,
    timesteps: int | Sequence[float],
    n_ens_members: int = 24,
    *steps_arguments: Any,
    model: Method,
    metadata: Mapping[str, Any],
    kmperpixel: float | None = None,
    timestep: float | None = None,
    seed: int | None = None,
    measure_time: bool = False,
    callback: Callable[[np.ndarray], object] | None = None,
    return_output: bool = True,
    **steps_options: Any,
) -> Any:
    """`pysteps.nowcasts.steps.forecast`, by `model`: (T, H, W) -> (n_ens_members, timesteps, H, W).

    `metadata` is pysteps' description of `precip` as it is passed; the result has the same units and
    transform. `velocity`, and the settings of STEPS's cascade and noise, are not used.
    """
    began = time.perf_counter()
    if not (kmperpixel and timestep and kmperpixel > 0 and timestep > 0):
        raise ConfigError("The model needs kmperpixel and timestep (in minutes); pass both by name.")
    values = _Values(metadata)
    radar = _radar(values.plain(precip), metadata, kmperpixel, timestep)
    observation = observe(radar, model.scale, model.shape.observed)
    wanted = _steps(timesteps) * timestep / model.scale.minutes
    seed = int(np.random.default_rng().integers(2**31)) if seed is None else seed

    ready = time.perf_counter()
    leads = max(1, math.ceil(round(wanted.max(), 6)))
    members = linear_members(
        observation, partial(model.forecast, members=n_ens_members, seed=seed, leads=leads)
    )
    latest = np.where(observation.uncovered, np.nan, VIL_CURVE.decode(observation.codes[-1]))
    fields = [np.broadcast_to(latest, members[:, 0].shape), *members.swapaxes(0, 1)]
    if not np.allclose(wanted, wanted.round()):
        print_log(
            f"Times between the model's {model.scale.minutes:g}-minute steps are interpolated.", "current"
        )

    conversion = observation.conversion
    rows, columns = (
        np.minimum(np.arange(fine) // conversion.factor, coarse - 1)
        for fine, coarse in zip(radar.grid.shape, conversion.grid.shape, strict=True)
    )
    result = np.empty((n_ens_members, len(wanted), *radar.grid.shape), dtype=np.float32)
    for index, lead in enumerate(wanted):
        earlier = min(int(lead), leads - 1)
        weight = float(np.clip(lead - earlier, 0, 1))
        linear = (1 - weight) * fields[earlier] + weight * fields[earlier + 1]
        frames = values.stored(conversion.units.from_linear(linear))
        result[:, index] = frames[:, rows[:, None], columns][:, :: values.row_step]
        if callback is not None:
            callback(result[:, index])
    if not return_output:
        return None
    return (result, ready - began, time.perf_counter() - ready) if measure_time else result


class _Values:
    """Between pysteps' arrays and plain values with north up."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        transform = metadata.get("transform")
        if transform not in (None, "dB"):
            raise ConfigError(f"precip has the transform {transform!r}; pass it untransformed, or in dB.")
        self.is_dbz = metadata.get("unit") == "dBZ"
        self.is_db = transform == "dB" and not self.is_dbz
        self.threshold = metadata.get("threshold", -np.inf) if self.is_db or self.is_dbz else -np.inf
        self.dry = metadata.get("zerovalue", -np.inf)
        self.row_step = -1 if metadata.get("yorigin") == "lower" else 1

    def plain(self, precip: np.ndarray) -> np.ndarray:
        values: np.ndarray = np.ma.asarray(precip, dtype=float).filled(np.nan)
        if values.ndim != 3:
            raise DataError(f"precip has the shape {values.shape}; give it the axes (time, height, width).")
        if not (self.is_db or self.is_dbz) and (values < -1e-3).any():
            raise DataError(
                "precip has negative values, but metadata has no transform; pass its own metadata."
            )
        values = np.where(values < self.threshold, -np.inf, values)[:, :: self.row_step]
        return 10 ** (values / 10) if self.is_db else values

    def stored(self, values: NDArray[np.floating]) -> NDArray[np.floating]:
        with np.errstate(divide="ignore"):
            values = 10 * np.log10(values) if self.is_db else values
        return np.where(values < self.threshold, self.dry, values)


def _radar(values: np.ndarray, metadata: Mapping[str, Any], pixel_km: float, minutes: float) -> Radar:
    import xarray as xr

    if metadata.get("unit") not in ("mm/h", "mm", "dBZ"):
        raise DataError(
            f"metadata has the unit {metadata.get('unit')!r}; give mm/h, mm or dBZ, as pysteps does."
        )
    units = Reading().units_of("precip", metadata["unit"], **stated_conversion(metadata))
    grid = grid_of(xr.DataArray(np.empty(values.shape[1:]), dims=("y", "x")), None, pixel_km, "precip")
    times = after(np.datetime64(0, "s"), np.arange(len(values)) * minutes)
    frames = [Frame(t, partial(values.__getitem__, i), units, f"precip[{i}]") for i, t in enumerate(times)]
    return join([Radar("precip", grid, frames, dated=False)], "precip")


def _steps(timesteps: int | Sequence[float]) -> NDArray[np.floating]:
    if not isinstance(timesteps, Sequence | np.ndarray):
        require_count("timesteps", timesteps)
        return np.arange(1.0, timesteps + 1)
    steps = np.asarray(timesteps, dtype=float)
    if not (len(steps) and steps[0] >= 0 and (np.diff(steps) >= 0).all()):
        raise ConfigError(
            f"timesteps is {timesteps!r}; give a number of steps, or an ascending list of them."
        )
    return steps
