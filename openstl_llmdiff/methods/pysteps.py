"""pysteps' extrapolation, STEPS and LINDA: the peers that our methods are scored and timed against."""

import io
import logging
import warnings
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from mmengine.logging import print_log
from numpy.typing import NDArray
from torch import Tensor

from openstl_llmdiff.core.checks import require_count
from openstl_llmdiff.core.encoding import VIL_CURVE
from openstl_llmdiff.core.errors import ConfigError
from openstl_llmdiff.core.scale import forecast_to_unit, to_codes
from openstl_llmdiff.core.seeds import derive_seed
from openstl_llmdiff.core.settings import Settings, section
from openstl_llmdiff.methods.base import Untrained
from openstl_llmdiff.methods.sampling import Sampling

MOTION_FRAMES = 4  # As many as our motion prior reads.
# The threshold and the dry value of pysteps' own examples: 0.1 mm/h, and 5 dB below it.
WET_DB, DRY_DB = -10, -15
# Inflow from the nearest pixel scores better than pysteps' default, dry air.
INFLOW = {"map_coordinates_mode": "nearest"}
SEED = 24  # That of pysteps' examples.
COMPOSITE_OPTIONS: dict[str, Any] = {"seed": SEED, "domain": "spectral"}
"""For STEPS on whole composites, in its faster domain."""
LINDA_FRAMES = 3  # What its default, first-order model takes.


class PystepsError(ValueError):
    """A nowcast of pysteps raised an error. Their fits do so on nearly dry or still fields."""


def import_pysteps() -> Any:
    """The pysteps package, without the line that it prints on import.

    Raises:
        ConfigError: If it is not installed.
    """
    try:
        with _quietly():
            import pysteps
    except ImportError as error:
        raise ConfigError("This needs pysteps: pip install 'openstl-llmdiff[pysteps]'.") from error
    return pysteps


@contextmanager
def _quietly() -> Iterator[None]:
    """Around pysteps, which prints a page for each forecast and warns of frames that it cannot track."""
    with redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        yield


def _decibels(rates: NDArray[np.floating]) -> NDArray[np.float64]:
    rates = np.nan_to_num(rates).astype(np.float64)
    lightest = 10 ** (WET_DB / 10)
    return np.where(rates < lightest, DRY_DB, 10 * np.log10(rates.clip(min=lightest)))


def run_steps(
    rates: NDArray[np.floating],
    minutes: float,
    pixel_km: float,
    leads: int,
    members: int,
    receive: Callable[[NDArray[np.float32]], object],
    **options: Any,
) -> None:
    """STEPS in dB on Lucas-Kanade motion, with nonparametric noise and the incremental mask.

    It hands over one lead time after another, as its own result takes over 13 GB for a country.

    Args:
        rates: (T, H, W) in mm/h, at least 3 frames. NaN counts as dry.
        minutes: Between frames, and between lead times.
        pixel_km: The side of a pixel.
        leads: The number of lead times.
        members: The size of the ensemble.
        receive: Is given each lead time's members (M, H, W) in mm/h.
        **options: Go to pysteps as they are.

    Raises:
        PystepsError: If pysteps fails.
    """

    def to_rates(fields: NDArray[np.float32]) -> None:
        receive(np.where(fields >= WET_DB, 10 ** (fields / 10), 0))

    decibels = _decibels(rates[-MOTION_FRAMES:])
    task = {"kmperpixel": pixel_km, "timestep": minutes, "precip_thr": WET_DB}
    _run_ensemble("steps", decibels, decibels, leads, members, to_rates, task | options)


def run_linda(
    rates: NDArray[np.floating],
    minutes: float,
    pixel_km: float,
    leads: int,
    members: int,
    receive: Callable[[NDArray[np.float32]], object],
) -> None:
    """Probabilistic LINDA with its default settings, and with the arguments and the motion of `run_steps`.

    Raises:
        ConfigError: If scikit-image, with which it finds cells, is not installed.
        PystepsError: If pysteps fails.
    """
    if find_spec("skimage") is None:
        raise ConfigError("LINDA needs scikit-image: pip install 'openstl-llmdiff[pysteps]'.")

    def to_rates(fields: NDArray[np.float32]) -> None:
        receive(np.fmax(fields, 0))  # Its perturbations can be negative, and NaN counts as dry.

    linear = np.nan_to_num(rates[-LINDA_FRAMES:]).astype(np.float64)
    options = {"kmperpixel": pixel_km, "timestep": minutes, "seed": SEED}
    _run_ensemble("linda", linear, _decibels(rates[-MOTION_FRAMES:]), leads, members, to_rates, options)


BASELINES: dict[str, Callable[..., None]] = {
    "steps": partial(run_steps, **COMPOSITE_OPTIONS),
    "linda": run_linda,
}
"""The ensembles that a hindcast can score a model against."""


def _run_ensemble(
    name: str,
    fields: NDArray[np.float64],
    decibels: NDArray[np.float64],
    leads: int,
    members: int,
    receive: Callable[[NDArray[np.float32]], object],
    options: Settings,
) -> None:
    """Pysteps' nowcast `name` of `fields`, along the Lucas-Kanade motion of `decibels`."""
    is_receiving = False

    def hand_over(forecast: np.ndarray) -> None:
        nonlocal is_receiving
        is_receiving = True
        receive(forecast.astype(np.float32).reshape(members, *fields.shape[1:]))
        is_receiving = False

    pysteps = import_pysteps()
    with _quietly():
        try:
            pysteps.nowcasts.get_method(name)(
                fields,
                pysteps.motion.get_method("LK")(decibels),
                leads,
                n_ens_members=members,
                extrap_kwargs=dict(INFLOW),
                callback=hand_over,
                return_output=False,
                **options,
            )
        except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
            if is_receiving:
                raise
            raise PystepsError(str(error).partition("\n")[0]) from error


class _Pysteps(Untrained):
    """pysteps as a tiled method, so that it is scored on the same samples as ours."""

    least_frames = 2

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        require_count(f"For {type(self).__name__}, shape.observed", self.shape.observed, self.least_frames)
        if self.shape.channels != 1:
            raise ConfigError(f"pysteps forecasts one channel, and shape.channels is {self.shape.channels}.")
        import_pysteps()  # so that a missing package is named before any data are read

    @abstractmethod
    def _nowcast(self, codes: np.ndarray, name: str, sampling: Sampling) -> np.ndarray:
        """The codes (T, H, W) of the sample called `name` -> codes (M, T', H, W)."""

    def _extrapolate(self, codes: np.ndarray) -> np.ndarray:
        """Move the codes themselves: in dB, the threshold would erase drizzle and the edges of the rain."""
        pysteps = import_pysteps()
        with _quietly():
            flow = pysteps.motion.get_method("LK")(_decibels(VIL_CURVE.decode(codes)))
            extrapolate = pysteps.nowcasts.get_method("extrapolation")
            return extrapolate(codes[-1], flow, self.shape.predicted, extrap_kwargs=dict(INFLOW))

    def predict(self, observed: Tensor, ids: Sequence[str], sampling: Sampling) -> dict[str, Tensor]:
        """Forecast each sample on the CPU."""
        samples = to_codes(observed[:, -MOTION_FRAMES:, 0]).cpu().double().numpy()
        forecasts = [self._nowcast(codes, name, sampling) for codes, name in zip(samples, ids, strict=True)]
        codes = torch.from_numpy(np.stack(forecasts)).unsqueeze(3)
        return {"forecast": forecast_to_unit(codes).to(observed)}


class PystepsExtrapolation(_Pysteps):
    """The latest frame, carried along pysteps' Lucas-Kanade motion."""

    def _nowcast(self, codes: np.ndarray, name: str, sampling: Sampling) -> np.ndarray:
        return self._extrapolate(codes)[None]


class PystepsSTEPS(_Pysteps):
    """STEPS, as `run_steps` runs it. A sample on which it fails is extrapolated, with a warning.

    Args:
        sampling: The number of `members`, and the `seed`.
        options: Go to pysteps as they are. A `seed` among them gives all samples the same random numbers.
        **settings: Those of `Method`.
    """

    stochastic = True
    least_frames = 3

    def __init__(self, sampling: Settings, options: Settings | None = None, **settings: Any) -> None:
        super().__init__(**settings)
        with section("model.sampling"):
            self.sampling = Sampling(**sampling)
        self.options = dict(options or {})

    def constants(self) -> dict[str, Any]:
        """The task and the sampling."""
        return super().constants() | {"sampling": asdict(self.sampling)}

    def _nowcast(self, codes: np.ndarray, name: str, sampling: Sampling) -> np.ndarray:
        try:
            return self._steps(codes, sampling.members, derive_seed(sampling.seed, name) % 2**31)
        except PystepsError as error:
            self._check_options(codes.shape)
            print_log(
                f"STEPS fails on {name} ({error}), so that is extrapolated.", "current", logging.WARNING
            )
            return np.repeat(self._extrapolate(codes)[None], sampling.members, axis=0)

    def _steps(self, codes: np.ndarray, members: int, seed: int) -> np.ndarray:
        leads: list[NDArray[np.float32]] = []
        task = self.scale.minutes, self.scale.pixel_km, self.shape.predicted
        run_steps(VIL_CURVE.decode(codes), *task, members, leads.append, **{"seed": seed, **self.options})
        return VIL_CURVE.encode(np.stack(leads, axis=1))

    def _check_options(self, size: tuple[int, ...]) -> None:
        """If STEPS fails on widespread random rain too, the weather is not to blame."""
        widespread = np.random.default_rng(0).uniform(0, 200, size)
        try:
            self._steps(widespread, members=1, seed=0)
        except PystepsError as error:
            raise ConfigError(f"The config's model.options cannot be used: {error}.") from error
