"""pysteps' extrapolation and STEPS as methods, so that they are scored on the same samples as ours."""

import io
import warnings
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

import numpy as np
import torch
from torch import Tensor

from openstl_llmdiff.core.checks import require_count
from openstl_llmdiff.core.encoding import VIL_CURVE
from openstl_llmdiff.core.errors import ConfigError
from openstl_llmdiff.core.scale import to_codes
from openstl_llmdiff.core.seeds import derive_seed
from openstl_llmdiff.core.settings import Settings, section
from openstl_llmdiff.methods.base import Untrained
from openstl_llmdiff.methods.extrapolation.prior import HISTORY
from openstl_llmdiff.methods.sampling import Sampling

_WET_DB, _DRY_DB = -10, -15
_INFLOW = {"map_coordinates_mode": "nearest"}


def _decibels(codes: np.ndarray) -> np.ndarray:
    values = VIL_CURVE.decode(codes)
    return np.where(values < 10 ** (_WET_DB / 10), _DRY_DB, 10 * np.log10(values.clip(1e-9)))


class _Pysteps(Untrained):
    """Lucas-Kanade motion of the rain rate or VIL in dB, from as many frames as our prior reads."""

    least_frames = 2

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        require_count(f"For {type(self).__name__}, shape.observed", self.shape.observed, self.least_frames)
        if self.shape.channels != 1:
            raise ConfigError(f"pysteps forecasts one channel, and shape.channels is {self.shape.channels}.")
        try:
            with redirect_stdout(io.StringIO()):
                from pysteps import motion, nowcasts
        except ImportError as error:
            raise ConfigError("This method needs pysteps: pip install 'openstl-llmdiff[pysteps]'.") from error
        self.find_motion, self.find_nowcast = motion.get_method("LK"), nowcasts.get_method

    @abstractmethod
    def _nowcast(self, codes: np.ndarray, flow: np.ndarray, name: str, sampling: Sampling) -> np.ndarray:
        """Codes (T, H, W) -> codes (M, T', H, W)."""

    def predict(self, observed: Tensor, ids: Sequence[str], sampling: Sampling) -> dict[str, Tensor]:
        forecasts = []
        for codes, name in zip(to_codes(observed[:, :, 0]).cpu().numpy(), ids, strict=True):
            codes = codes[-HISTORY:].astype(np.float64)
            # pysteps prints a page for each forecast, and warns of every frame that it cannot track.
            with redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
                forecasts.append(self._nowcast(codes, self.find_motion(_decibels(codes)), name, sampling))
        return {"forecast": torch.from_numpy(np.stack(forecasts)[:, :, :, None] / 255).to(observed)}


class PystepsExtrapolation(_Pysteps):
    """Moves the codes themselves: in dB, the threshold would erase drizzle and the edges of the rain."""

    def _nowcast(self, codes: np.ndarray, flow: np.ndarray, name: str, sampling: Sampling) -> np.ndarray:
        extrapolate = self.find_nowcast("extrapolation")
        return extrapolate(codes[-1], flow, self.shape.predicted, extrap_kwargs=dict(_INFLOW))[None]


class PystepsSTEPS(_Pysteps):
    """STEPS in dB, with nonparametric noise and the incremental mask.

    `options` go to pysteps as they are. A `seed` among them gives all samples the same random numbers.
    """

    stochastic = True
    least_frames = 3

    def __init__(self, sampling: Settings, options: Settings | None = None, **settings: Any) -> None:
        super().__init__(**settings)
        with section("model.sampling"):
            self.sampling = Sampling(**sampling)
        self.options = dict(options or {})

    def _nowcast(self, codes: np.ndarray, flow: np.ndarray, name: str, sampling: Sampling) -> np.ndarray:
        options = {"seed": derive_seed(sampling.seed, name) % 2**31, **self.options}
        with section("model.options"):
            members = self.find_nowcast("steps")(
                _decibels(codes),
                flow,
                self.shape.predicted,
                n_ens_members=sampling.members,
                precip_thr=_WET_DB,
                kmperpixel=self.scale.pixel_km,
                timestep=self.scale.minutes,
                extrap_kwargs=dict(_INFLOW),
                **options,
            )
        return VIL_CURVE.encode(np.where(members >= _WET_DB, 10 ** (members / 10), 0))
