"""A trained model behind the call and the result of pysteps' ensemble nowcasts."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from openstl_llmdiff.core.checks import require_count
from openstl_llmdiff.core.errors import ConfigError, DataError
from openstl_llmdiff.core.units import ROUNDING, Units, stated_zr
from openstl_llmdiff.inference.memory import room_for
from openstl_llmdiff.inference.nowcaster import Nowcaster, load, log_input
from openstl_llmdiff.methods.horizon import as_frames
from openstl_llmdiff.radar.arrays import from_array
from openstl_llmdiff.radar.grid import Grid
from openstl_llmdiff.radar.observation import observe

QUANTITY_OF_UNIT = {"mm/h": "rain_rate", "mm": "accumulation", "dBZ": "reflectivity"}


Map = Callable[[np.ndarray], np.ndarray]


def forecast(
    precip: np.ndarray,
    velocity: np.ndarray | None,
    timesteps: int | Sequence[float],
    n_ens_members: int = 24,
    n_cascade_levels: int = 6,
    precip_thr: float | None = None,
    norain_thr: float = 0.0,
    kmperpixel: float | None = None,
    timestep: float | None = None,
    extrap_method: str = "semilagrangian",
    decomp_method: str = "fft",
    bandpass_filter_method: str = "gaussian",
    noise_method: str | None = "nonparametric",
    noise_stddev_adj: str | None = None,
    ar_order: int = 2,
    vel_pert_method: str | None = "bps",
    conditional: bool = False,
    probmatching_method: str | None = "cdf",
    mask_method: str | None = "incremental",
    seed: int | None = None,
    num_workers: int = 1,
    fft_method: str = "numpy",
    domain: str = "spatial",
    extrap_kwargs: dict | None = None,
    filter_kwargs: dict | None = None,
    noise_kwargs: dict | None = None,
    vel_pert_kwargs: dict | None = None,
    mask_kwargs: dict | None = None,
    measure_time: bool = False,
    callback: Callable[[np.ndarray], object] | None = None,
    return_output: bool = True,
    *,
    metadata: Mapping[str, Any],
    model: Nowcaster | str | Path = "rain",
) -> Any:
    """Stand in for `pysteps.nowcasts.steps.forecast`. Its arguments that are not listed here have no effect.

    As in pysteps, the unit "dBZ" is linear Z unless the transform is "dB". `rain` uses the last 30 minutes of
    `precip`. A tiled model needs its whole input: 7 frames 5 minutes apart for a model of 4 frames 10 minutes
    apart. Its averaged pixels are repeated, and times between its steps are interpolated along the motion.

    Args:
        precip: (T, H, W), oldest first.
        timesteps: The number of steps to forecast, or an ascending list of them, which may hold fractions.
        n_ens_members: The size of the ensemble.
        kmperpixel: The side of a pixel.
        timestep: The minutes between frames.
        seed: Fixes the members' noise. Without it, each call has new noise.
        measure_time: Also return the seconds of preparing and of forecasting.
        callback: Is given the members (M, H, W) of each lead time.
        return_output: If false, nothing is kept or returned.
        metadata: pysteps' description of `precip` as it is passed.
        model: What `ol.load` gave, or what it takes.

    Returns:
        (n_ens_members, lead times, H, W), with the grid, unit, transform and dtype of `precip`.

    Raises:
        InputError: If the model cannot forecast from these arguments.
    """
    began = time.perf_counter()
    if not (kmperpixel and timestep and kmperpixel > 0 and timestep > 0):
        raise ConfigError("The model needs kmperpixel and timestep (in minutes); pass both by name.")
    lead_minutes = [step * timestep for step in _steps(timesteps)]
    seed = int(np.random.default_rng().integers(2**31)) if seed is None else seed
    model = model if isinstance(model, Nowcaster) else load(model)
    storage = _Storage(metadata, timestep)
    radar = from_array(storage.unpack(precip), storage.units, timestep, kmperpixel)
    observation = observe(radar, model.needs)
    nowcast = model.stream_at(observation, lead_minutes, n_ens_members, seed)
    log_input(nowcast)

    ready = time.perf_counter()
    dtype = np.result_type(np.asarray(precip).dtype, np.float32)
    kept_leads = len(lead_minutes) if return_output else 1
    with room_for(nowcast.member_count, kept_leads, radar.grid.shape):
        result = np.empty((nowcast.member_count, kept_leads, *radar.grid.shape), dtype)
    for index, lead in enumerate(nowcast):
        values = observation.units.from_linear(lead.members)
        members = storage.pack(_repeat_blocks(values, nowcast.grid, radar.grid)).astype(dtype, copy=False)
        if return_output:
            result[:, index] = members
        if callback is not None:
            callback(members)
    if not return_output:
        return None
    return (result, ready - began, time.perf_counter() - ready) if measure_time else result


def _steps(timesteps: int | Sequence[float]) -> list[float]:
    """The steps at which STEPS gives a frame. It gives none for 0."""
    if not isinstance(timesteps, Sequence | np.ndarray):
        require_count("timesteps", timesteps)
        return list(range(1, timesteps + 1))
    steps = np.asarray(timesteps, dtype=float)
    if not (len(steps) and steps[0] >= 0 and steps[-1] > 0 and (np.diff(steps) >= 0).all()):
        raise ConfigError(
            f"timesteps is {timesteps!r}; give a number of steps, or an ascending list of them."
        )
    return steps[steps > 0].tolist()


def _repeat_blocks(fields: np.ndarray, averaged: Grid, original: Grid) -> np.ndarray:
    """Fields (M, h, w) of a model that averaged its input -> (M, H, W)."""
    factor = round(averaged.pixel_km / original.pixel_km)
    if factor == 1:
        return fields
    rows, columns = (
        np.minimum(np.arange(pixels) // factor, blocks - 1)
        for pixels, blocks in zip(original.shape, averaged.shape, strict=True)
    )
    return fields[:, rows[:, None], columns]


class _Storage:
    """Between pysteps' arrays and values in `units` with north up."""

    def __init__(self, metadata: Mapping[str, Any], timestep: float) -> None:
        unit, self.transform = metadata.get("unit"), metadata.get("transform")
        if unit not in QUANTITY_OF_UNIT:
            raise DataError(f"metadata has the unit {unit!r}; give mm/h, mm or dBZ, as pysteps does.")
        minutes = float(metadata.get("accutime") or timestep)
        self.units = Units(QUANTITY_OF_UNIT[unit], minutes=minutes, zr=stated_zr(metadata))
        # In pysteps, the unit "dBZ" is linear Z, and only its transform "dB" makes decibels of it.
        self.is_z = unit == "dBZ"
        self.apply, self.undo = _transform(metadata)
        self.dry = metadata.get("zerovalue", -np.inf)
        has_threshold = self.is_z or self.transform in ("dB", "BoxCox", "log")
        self.threshold = metadata.get("threshold", -np.inf) if has_threshold else -np.inf
        self.rows = slice(None, None, -1 if metadata.get("yorigin") == "lower" else 1)

    @np.errstate(divide="ignore", invalid="ignore")
    def unpack(self, precip: np.ndarray) -> np.ndarray:
        stored = as_frames(precip).filled(np.nan)[:, self.rows]
        if self.transform is None and (stored < -ROUNDING).any():
            raise DataError(
                "precip has negative values, but metadata has no transform; pass its own metadata."
            )
        is_dry = stored == self.dry if self.transform == "NQT" else stored < np.float32(self.threshold)
        plain = np.where(is_dry, 0, self.undo(stored).clip(min=0))
        return _to_decibels(plain) if self.is_z else plain

    @np.errstate(divide="ignore", invalid="ignore")
    def pack(self, values: np.ndarray) -> np.ndarray:
        if self.is_z and self.transform == "dB":
            stored = values
        else:
            stored = self.apply(_from_decibels(values) if self.is_z else values)
        return np.where(stored < self.threshold, self.dry, stored)[:, self.rows]


def _transform(metadata: Mapping[str, Any]) -> tuple[Map, Map]:
    """The transform that `metadata` name, and its inverse."""
    match metadata.get("transform"):
        case None:
            return np.asarray, np.asarray
        case "dB":
            return _to_decibels, _from_decibels
        case "sqrt":
            return np.sqrt, np.square
        case "BoxCox" | "log":
            power = float(metadata.get("BoxCox_lambda", 0))
            if power == 0:
                return np.log, np.exp
            return lambda x: (x**power - 1) / power, lambda y: (power * y + 1) ** (1 / power)
        case "NQT":
            return partial(_to_normal_quantiles, inverse=metadata["inqt"]), metadata["inqt"]
        case other:
            raise ConfigError(f"precip has the transform {other!r}; use one of pysteps' own, or none.")


def _to_decibels(values: np.ndarray) -> np.ndarray:
    return 10 * np.log10(values)


def _from_decibels(values: np.ndarray) -> np.ndarray:
    return 10 ** (values / 10)


def _to_normal_quantiles(values: np.ndarray, inverse: Any) -> np.ndarray:
    """Invert `inverse`, the interpolator from quantiles to rain that is all that pysteps keeps."""
    quantiles, rain = inverse.x, inverse.y
    lightest = rain[rain > 0].min(initial=np.inf)
    # pysteps gives dry pixels the value 0, whatever their rank.
    return np.where(values < lightest, 0, np.interp(values, rain, quantiles))
