"""Plain arrays into and out of a forecast. They say nothing about themselves, so the caller has to."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from openstl_llmdiff.core.encoding import CODES, VIL_CURVE
from openstl_llmdiff.core.errors import DataError
from openstl_llmdiff.core.needs import InputNeeds
from openstl_llmdiff.core.units import Units
from openstl_llmdiff.methods.horizon import as_codes, as_frames
from openstl_llmdiff.products.forecast import Forecast
from openstl_llmdiff.radar.arrays import from_array
from openstl_llmdiff.radar.frames import Radar


def are_model_codes(
    frames: ArrayLike, needs: InputNeeds, units: str | None, minutes: float | None, pixel_km: float | None
) -> bool:
    """Whether an array is codes at a tiled model's own time step and pixel size.

    Raises:
        DataError: If it has no `units`, and is not plainly codes. Rain in mm/h would pass for dry weather.
    """
    scale = needs.scale
    if units is None and (scale is None or not _are_whole(frames)):
        raise DataError(
            "The array has no units; describe it, as in units='mm/h', minutes=5, pixel_km=1, "
            "or say units='codes' if it holds codes on 0..255."
        )
    if scale is None or units not in (None, CODES):
        return False
    return minutes in (None, scale.minutes) and pixel_km in (None, scale.pixel_km)


def _are_whole(frames: ArrayLike) -> bool:
    values = as_frames(frames).filled(0)
    return bool((values == np.rint(values)).all())


def to_radar(
    frames: ArrayLike, needs: InputNeeds, units: str | None, minutes: float | None, pixel_km: float | None
) -> Radar:
    """An array (T, H, W) as radar. Without `units` it is codes, which a tiled model's scale describes."""
    if units not in (None, CODES):
        return from_array(as_frames(frames), units, minutes, pixel_km)
    if needs.scale is not None:
        minutes = needs.scale.minutes if minutes is None else minutes
        pixel_km = needs.scale.pixel_km if pixel_km is None else pixel_km
    return from_array(as_codes(frames).numpy(), Units(needs.quantity, coded=True), minutes, pixel_km)


def require_own_step(minutes: float | None, forecast_step: float, model: str) -> None:
    """Refuse lead times at another step than the array's `minutes`, as the result could not say so.

    Raises:
        DataError: If the two differ by more than the rounding of times to seconds.
    """
    if minutes is not None and abs(forecast_step - minutes) > 1 / 60:
        raise DataError(
            f"The array's frames are {minutes:g} min apart, but {model} would forecast every "
            f"{forecast_step:g} min, which an array cannot show; give frames at that step, or a DataArray."
        )


def from_forecast(forecast: Forecast, units: Units) -> NDArray[np.float32]:
    """All of a forecast's lead times, (M, T, H, W) in `units`."""
    size = (forecast.member_count, len(forecast.lead_minutes), *forecast.grid.shape)
    result = np.empty(size, dtype=np.float32)
    are_linear = units.quantity in ("rain_rate", "vil") and units.factor == 1
    for index, lead in enumerate(forecast):
        if units.coded:
            result[:, index] = VIL_CURVE.encode(lead.members)
        else:
            result[:, index] = lead.members if are_linear else units.from_linear(lead.members)
    return result
