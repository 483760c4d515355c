"""A trained method, ready to forecast any radar."""

import logging
import math
from collections.abc import Iterator, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.logging import print_log
from numpy.typing import NDArray

from openstl_llmdiff.checkpoints.loading import load_method
from openstl_llmdiff.core.checks import require_count
from openstl_llmdiff.core.devices import unusable_gpu
from openstl_llmdiff.core.errors import CheckpointError, ConfigError, DataError
from openstl_llmdiff.core.needs import InputNeeds
from openstl_llmdiff.core.scale import Scale
from openstl_llmdiff.core.seeds import derive_seed
from openstl_llmdiff.core.settings import Settings
from openstl_llmdiff.core.shape import Shape
from openstl_llmdiff.core.units import Units
from openstl_llmdiff.inference import arrays
from openstl_llmdiff.inference.fixed_scale import HIGHEST_FORECAST, on_model_grid, steps_to, stream_tiled
from openstl_llmdiff.inference.memory import room_for
from openstl_llmdiff.methods.base import BaseMethod, Lead, Method
from openstl_llmdiff.methods.horizon import as_codes
from openstl_llmdiff.products.forecast import Forecast, LeadTime, Provenance
from openstl_llmdiff.radar.arrays import from_xarray, is_xarray
from openstl_llmdiff.radar.observation import Observation, observe
from openstl_llmdiff.radar.reading import Reading
from openstl_llmdiff.radar.times import show


class Nowcaster:
    """Turns radar into an ensemble. The command, Python, the pysteps function and the hindcast all use it.

    A tiled model knows one time step and pixel size (`scale`) and one tile (`shape`). On one fully covered
    tile with rain, a forecast differs from that of `llmdiff test` only in its random numbers. Elsewhere:

    - Finer pixels are averaged in whole blocks, to within 30% of the model's pixel, and frames are thinned. A
      block with a missing pixel is missing, and what is left over in the south and east is dropped.
    - A larger grid is covered by overlapping tiles. Only the networks run on tiles, and noise, motion and the
      sampler on the whole grid, so members show no seam. A smaller grid is padded with dry pixels.
    - Missing pixels are filled with the same air from another frame, or else from the air around.
    - A pixel with no rain within one tile's height and width stays dry.
    - Past the model's own length, each member goes on from its own latest frames. After three hours this can
      run away, so the horizon is limited to that.

    The noise of `rain` depends on the seed and the issue time, and that of a tiled model on the seed alone.

    Args:
        method: The trained `torch.nn.Module`.
        name: What outputs call the model.
        sha256: The hash of its checkpoint.
        trained_on: That checkpoint's record of its data.
    """

    def __init__(
        self,
        method: BaseMethod,
        name: str | None = None,
        sha256: str = "",
        trained_on: Settings | None = None,
    ) -> None:
        self.method = method
        self.name = name or type(method).__name__
        self.sha256 = sha256
        self.trained_on = trained_on or {}

    def __repr__(self) -> str:
        return f"Nowcaster({self.name}: {self.method.describe()})"

    @property
    def needs(self) -> InputNeeds:
        """Which radar the model takes, and how far it forecasts."""
        return self.method.needs

    @property
    def shape(self) -> Shape | None:
        """A tiled model's frames in and out, and the size of its tile. None for a model of any grid."""
        return self.method.shape if isinstance(self.method, Method) else None

    @property
    def scale(self) -> Scale | None:
        """A tiled model's quantity, time step and pixel size. None for a model of any grid."""
        return self.needs.scale

    @property
    def precision(self) -> str:
        """That of the networks: "bf16", "fp32" or "auto". It can be set."""
        return self.method.precision

    @precision.setter
    def precision(self, precision: str) -> None:
        self.method.precision = precision

    def forecast(
        self,
        frames: Any,
        members: int | None = None,
        seed: int = 0,
        leads: int | None = None,
        *,
        horizon: float | None = None,
        units: str | None = None,
        minutes: float | None = None,
        pixel_km: float | None = None,
        **products: Any,
    ) -> Any:
        """Forecast from the latest frames, and hold the whole result in memory.

        Args:
            frames: A DataArray or Dataset of radar, or an array (T, H, W), oldest first and north up.
            members: The size of the ensemble, by default the model's own.
            seed: Fixes the members' noise.
            leads: How far to forecast, in time steps.
            horizon: How far to forecast, in minutes. Without either, the model's own length.
            units: Such as "mm/h", "dBZ" or "codes". An xarray's own are the default. Without them, an
                array must hold whole codes on a tiled model's scale.
            minutes: The time between an array's frames.
            pixel_km: The side of a pixel, if `frames` do not say.
            **products: For a Dataset, the attributes of `products.request.Request`, such as `quantiles`.

        Returns:
            For an array, float32 (members, leads, H, W) in its units. For a DataArray, the members
            (member, time, y, x) in the model's units. For a Dataset, what `llmdiff predict` writes.

        Raises:
            InputError: If the frames or an argument cannot be used, or memory runs out.
        """
        is_dataset = is_xarray(frames) and hasattr(frames, "data_vars")
        if products and not is_dataset:
            raise TypeError(f"forecast() takes no {', '.join(products)} here; products need a Dataset.")
        if leads is not None:
            require_count("The number of lead times", leads)
            if horizon is not None:
                raise ConfigError("leads and horizon both say how far to forecast; give one of them.")
        if is_xarray(frames):
            radar = from_xarray(frames, Reading(units=units, minutes=minutes, pixel_km=pixel_km))
        elif arrays.are_model_codes(frames, self.needs, units, minutes, pixel_km):
            return self._forecast_codes(frames, members, seed, leads, horizon)
        else:
            radar = arrays.to_radar(frames, self.needs, units, minutes, pixel_km)

        observation = observe(radar, self.needs)
        if not is_xarray(frames) and self.scale is None:
            arrays.require_own_step(minutes, observation.minutes, self.name)
        horizon = horizon if leads is None else leads * observation.minutes
        forecast = self.stream(observation, members, horizon, seed)
        with room_for(forecast.member_count, len(forecast.lead_minutes), forecast.grid.shape):
            if not is_xarray(frames):
                return arrays.from_forecast(forecast, observation.units)
            # xarray is slow to import, and arrays do without it.
            from openstl_llmdiff.products.layout import members_array, to_dataset

            return to_dataset(forecast, **products) if is_dataset else members_array(forecast)

    def _forecast_codes(
        self, frames: Any, members: int | None, seed: int, leads: int | None, horizon: float | None
    ) -> NDArray[np.float32]:
        """Codes go to a tiled method as they are, since linear units would merge the lowest of them."""
        method = self.method
        assert isinstance(method, Method)
        codes, members = as_codes(frames), self.member_count(members)
        leads = leads or len(self.lead_minutes(method.scale.minutes, horizon))
        with room_for(members, max(leads, method.shape.predicted), codes.shape[1:]):
            forecast = method.forecast(codes, members, seed, leads)
        self._require_finite(torch.from_numpy(forecast))
        return forecast

    def lead_minutes(self, step: float, horizon: float | None = None) -> list[float]:
        """The lead times, `step` minutes apart, that reach `horizon` or the model's own.

        Raises:
            ConfigError: If the horizon is not positive, or beyond the model's longest.
        """
        horizon = self.needs.horizon if horizon is None else horizon
        if not (isinstance(horizon, Real) and horizon > 0):
            raise ConfigError(f"The horizon is {horizon!r}; give a positive number of minutes.")
        self._check_reach(horizon)
        most_steps = math.floor(round(self.needs.max_horizon / step, 6))
        count = min(steps_to(horizon, step), most_steps)
        return [step * number for number in range(1, max(count, 1) + 1)]

    def _check_reach(self, minutes: float) -> None:
        if round(minutes, 6) > round(self.needs.max_horizon, 6):
            raise ConfigError(
                f"{self.name} forecasts {self.needs.max_horizon:g} minutes ahead at most, not {minutes:g}; "
                "choose a shorter horizon."
            )

    def member_count(self, members: int | None) -> int:
        """`members` if that is a valid ensemble size, or for None the model's own."""
        if members is None:
            return self.method.members
        require_count("The number of members", members)
        return int(members)

    def stream(
        self,
        observation: Observation,
        members: int | None = None,
        horizon: float | None = None,
        seed: int = 0,
    ) -> Forecast:
        """Start a forecast at the observation's time step, and log what it starts from.

        Args:
            observation: Frames that were chosen for this model's `needs`.
            members: The size of the ensemble, by default the model's own.
            horizon: In minutes, by default the model's own.
            seed: Fixes the members' noise.

        Returns:
            A forecast whose lead times are computed as they are read.

        Raises:
            InputError: If the model cannot serve the request.
        """
        forecast = self.stream_at(observation, self.lead_minutes(observation.minutes, horizon), members, seed)
        log_input(forecast)
        return forecast

    def stream_at(
        self,
        observation: Observation,
        lead_minutes: Sequence[float],
        members: int | None = None,
        seed: int = 0,
    ) -> Forecast:
        """Like `stream`, for any ascending positive `lead_minutes`, and without a word in the log."""
        method, members = self.method, self.member_count(members)
        require_count("The seed", seed, least=0)
        self._check_reach(lead_minutes[-1])
        summary = observation.summary
        if isinstance(method, Method):
            radar_grid = observation.grid
            observation = on_model_grid(observation, method, lead_minutes[-1])
            if observation.grid is not radar_grid:
                summary += f", averaged to {observation.grid}"
        no_coverage = np.isnan(observation.frames[-1])
        if no_coverage.all():
            raise DataError(f"Every block of {observation.sources[-1]} has a missing pixel; fill the gaps.")

        times = observation.times
        frames = observation.sources if times is None else tuple(map(show, times))
        return Forecast(
            grid=observation.grid,
            issue_time=observation.issue_time,
            lead_minutes=tuple(lead_minutes),
            member_count=members,
            units=Units(self.needs.quantity, minutes=observation.minutes, zr=observation.units.zr),
            no_coverage=no_coverage,
            observed=observation.frames,
            observed_ages=tuple(observation.ages.tolist()),
            provenance=Provenance(self.name, self.sha256, int(seed), frames, summary, observation.warnings),
            lead_times=self._lead_times(observation, lead_minutes, members, int(seed)),
            highest_value=HIGHEST_FORECAST if isinstance(method, Method) else math.inf,
        )

    def _lead_times(
        self, observation: Observation, lead_minutes: Sequence[float], members: int, seed: int
    ) -> Iterator[LeadTime]:
        leads = self._leads(observation, lead_minutes, members, seed)
        missing = torch.from_numpy(observation.frames[-1]).isnan()
        # Adding NaN is a few times faster than filling by a mask.
        blanks = torch.where(missing, torch.nan, 0.0) if missing.any() else None
        held_leads = 1 if self.shape is None else self.shape.predicted

        # A function of its own, so that no variable keeps a lead time while the next is computed, and so
        # that the caller's code does not run inside these contexts.
        def compute_next() -> LeadTime:
            with room_for(members, held_leads, observation.grid.shape), self.method.evaluating():
                return self._finished(next(leads), blanks)

        for _ in lead_minutes:
            yield compute_next()

    def _leads(
        self, observation: Observation, lead_minutes: Sequence[float], members: int, seed: int
    ) -> Iterator[Lead]:
        method = self.method
        if isinstance(method, Method):
            yield from stream_tiled(method, observation, lead_minutes, members, seed)
            return
        # Each issue time gets noise of its own, so that one run's luck does not repeat in the next.
        if observation.issue_time is not None:
            seed = derive_seed(seed, show(observation.issue_time))
        frames = torch.from_numpy(observation.frames).to(method.device, non_blocking=True)
        ages, pixel_km = observation.ages.tolist(), observation.grid.sides
        yield from method.stream(frames, ages, pixel_km, list(lead_minutes), members, seed)

    def _finished(self, lead: Lead, blanks: torch.Tensor | None) -> LeadTime:
        """A method's lead time as NumPy, in the same memory if that is the CPU's."""
        # Copies from a GPU keep their order, so waiting for the members waits for these two as well.
        members_follow = not lead.members.is_cpu
        unseen = lead.unseen.to("cpu", non_blocking=members_follow)
        motion = None if lead.motion is None else lead.motion.to("cpu", non_blocking=members_follow)
        members = lead.members.cpu().contiguous()
        self._require_finite(members)
        if blanks is not None:
            members.add_(blanks)
        return LeadTime(members.numpy(), unseen.numpy(), None if motion is None else motion.numpy())

    def _require_finite(self, members: torch.Tensor) -> None:
        """NaN would give probabilities of 0. One member is enough to show a broken model."""
        if not members[0].sum().isfinite():
            raise CheckpointError(f"{self.name} forecasts values that are not finite; use other weights.")


def log_input(forecast: Forecast) -> None:
    """Say what a forecast starts from, and what its reader must know."""
    provenance = forecast.provenance
    print_log(f"Input: {provenance.summary}; {forecast.no_coverage.mean():.0%} without coverage.", "current")
    for warning in provenance.warnings:
        print_log(warning, "current", logging.WARNING)


def load(
    path: str | Path,
    device: str | torch.device | None = None,
    attention: str = "auto",
    llama: str | Path | None = None,
) -> Nowcaster:
    """Load a trained model, ready to `forecast`.

    Args:
        path: A checkpoint, or the name of shipped weights: "rain".
        device: Where it computes. The default is a GPU if there is one.
        attention: The backend of cuboid attention.
        llama: A folder or hub name to read a frozen LLaMA layer from, if it has moved since training.

    Raises:
        CheckpointError: If the file cannot be read, or holds no usable model.
    """
    if device is None and (gpu_fault := unusable_gpu()):
        print_log(f"{gpu_fault}.", "current", logging.WARNING)
    method, file = load_method(path, device, attention, llama)
    return Nowcaster(method, file.name, file.sha256, file.trained_on)
