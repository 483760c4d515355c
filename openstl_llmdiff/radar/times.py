"""Time stamps in UTC: reading them from text, and finding frames by them."""

import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from openstl_llmdiff.core.errors import ConfigError, DataError
from openstl_llmdiff.radar.reading import option

Times = NDArray[np.datetime64]
MINUTE = np.timedelta64(60, "s")
JITTER = 0.05
"""A frame may be early or late by this share of the model's time step."""

_STEPS = np.array([1, 2, 2.5, 3, 4, 5, 6, 7.5, 10, 12, 15, 20, 30, 60, 120, 180, 360, 720, 1440])
"""Radars scan a whole number of times in an hour."""
_IN_NAME = re.compile(
    r"(?<!\d)((?:19|20)\d\d)[-_.]?(\d\d)[-_.]?(\d\d)[-_.TZ ]?(\d\d)[-_:h]?(\d\d)[-_:]?([0-5]\d)?(?!\d)"
)
_IN_DWD_NAME = re.compile(r"(?:-|^[A-Z]{2}|_[A-Z]{2})(\d\d)(\d\d)(\d\d)(\d\d)(\d\d)(?:-dwd|_\d{3})")
"""As in raa01-ry_10000-1408102050-dwd---bin, or DE1200_RV2406011230_000."""
_IN_SWISS_NAME = re.compile(r"[A-Z]{3}(\d{9})(?:\d?_|[A-Z])")
"""As in AQC161932045V_00005.801.gif, with the day of the year."""
_TIME_ATTRIBUTES = (
    "valid_time",
    "nominal_product_time",
    "time",
    "datetime",
    "time_coverage_end",
)


def parse_time(text: object, name: str) -> np.datetime64:
    """The time that a user gave for the option or key `name`, in ISO 8601."""
    plain = str(text).strip().upper().removesuffix("UTC").strip()
    try:
        # Digits alone are how the time stands in a file's name.
        if len(plain) > len("YYYYMMDD") and plain.isdigit():
            return from_digits(plain)
        return from_iso(plain).astype("datetime64[s]")
    except ValueError as error:
        raise ConfigError(f"{name} is {text!r}; give a time like 2019-06-10T00:30.") from error


def from_iso(value: object) -> np.datetime64:
    """ISO 8601 text, or an object that prints as such, in UTC unless it has an offset."""
    time = datetime.fromisoformat((value.decode() if isinstance(value, bytes) else str(value)).strip())
    return np.datetime64(time.astimezone(UTC).replace(tzinfo=None) if time.tzinfo else time, "us")


def from_digits(text: str) -> np.datetime64:
    """A header's year, month, day, hour, minute and perhaps second, as in 201906100030."""
    if not (match := re.fullmatch(r"(\d{4})(\d\d)(\d\d)(\d\d)(\d\d)(\d\d)?", text.strip())):
        raise ValueError(f"its time is {text!r}")
    return np.datetime64("{}-{}-{}T{}:{}:{}".format(*match.groups("00")))


def time_in_attributes(attrs: Mapping[str, object]) -> np.datetime64 | None:
    """The time of a single frame, if one of the usual attributes has it in ISO 8601 with the hour."""
    for text in (str(attrs.get(name)) for name in _TIME_ATTRIBUTES):
        with suppress(ValueError):
            if re.search(r"\d[T ]\d\d", text):
                return from_iso(text).astype("datetime64[s]")
    return None


def time_in_name(path: Path | str, pattern: str | None) -> np.datetime64 | None:
    """The time that a file's name starts with by `pattern`, or else holds in one of the usual ways."""
    name = path.name if isinstance(path, Path) else path
    with suppress(ValueError, re.error):
        if pattern:
            length = len(datetime(2000, 1, 1).strftime(pattern))
            return np.datetime64(datetime.strptime(name[:length], pattern), "s")
        if match := _IN_NAME.search(name):
            return np.datetime64("{}-{}-{}T{}:{}:{}".format(*match.groups("00")))
        if match := _IN_DWD_NAME.search(name):
            return np.datetime64("20{}-{}-{}T{}:{}:00".format(*match.groups()))
        if match := _IN_SWISS_NAME.match(name):
            return np.datetime64(datetime.strptime(match[1], "%y%j%H%M"), "s")
    return None


def require_time_in_name(path: Path, pattern: str | None) -> np.datetime64:
    """`time_in_name`, for a file that has no other."""
    if (time := time_in_name(path, pattern)) is None:
        raise DataError(
            f"The name of {path} has no time like {pattern or 201906100030}; "
            f"say how it starts with {option('time_format')}, such as AQC%y%j%H%M."
        )
    return time


def show(time: np.datetime64) -> str:
    """As in 2019-06-10 00:30, with seconds only if there are any."""
    return str(time.astype("datetime64[s]")).replace("T", " ").removesuffix(":00")


def after(start: np.datetime64 | Times, minutes: NDArray) -> Times:
    """The times that lie `minutes` after `start`, to the second."""
    return start + np.rint(minutes * 60).astype("timedelta64[s]")


def period_minutes(start: np.datetime64 | None, end: np.datetime64 | None) -> float | None:
    """The period that a header states, in whole minutes, if it states one."""
    if start is None or end is None or end <= start:
        return None
    minutes = float((end - start) / MINUTE)
    return minutes if minutes % 0.5 == 0 else round(minutes) or None


def usual_step(times: Times) -> float | None:
    """The minutes between sorted times: the lower median, which gaps do not move."""
    steps = np.diff(np.unique(times)) / MINUTE
    return float(np.quantile(steps, 0.5, method="lower")) if len(steps) else None


def nominal_step(times: Times) -> float | None:
    """The step that a feed aims at: `usual_step` without the jitter of its clock."""
    step = usual_step(times)
    gaps = np.diff(np.unique(times)) / MINUTE
    if step is None or step < 1:
        return step
    single_steps = gaps[abs(gaps - step) < step / 2]
    mean = float(single_steps.mean())
    nearest = float(_STEPS[np.argmin(abs(_STEPS - mean))])
    is_steady = np.ptp(single_steps) == 0 and (len(single_steps) > 1 or step % 1 == 0)
    return step if is_steady or abs(nearest - mean) > 0.1 * mean else nearest


def locate(times: Times, wanted: Times, minutes: float, jitter: float = JITTER) -> NDArray[np.intp]:
    """The index of each wanted time in sorted `times`, or -1. `minutes` is the model's time step."""
    later = np.searchsorted(times, wanted).clip(max=len(times) - 1)
    earlier = (later - 1).clip(min=0)
    nearest = np.where(abs(times[earlier] - wanted) < abs(times[later] - wanted), earlier, later)
    return np.where(abs(times[nearest] - wanted) / MINUTE <= jitter * minutes, nearest, -1)


def require_step(times: Times, minutes: float, source: str) -> None:
    """Refuse frames that cannot be thinned to one every `minutes`."""
    step = usual_step(times)
    if not step or (locate(times, after(times, np.array(minutes)), minutes) >= 0).any():
        return  # Two frames are one model step apart, so any longer steps are gaps.
    if abs(max(1, round(minutes / step)) * step - minutes) > JITTER * minutes:
        raise DataError(
            f"{source} has a time step of {step:g} minutes, and the model needs a frame every {minutes:g}; "
            "use frames whose step divides that, or train a model for this step."
        )
