"""What a user says about files that do not say it themselves."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from numbers import Real
from typing import Any

from openstl_llmdiff.core.checks import is_positive_number
from openstl_llmdiff.core.errors import ConfigError, DataError
from openstl_llmdiff.core.scale import Scale
from openstl_llmdiff.core.units import QUANTITIES, Units, parse_units

NOT_RAIN = re.compile(
    r"hail|\bmesh|snow_?depth|precipitable|echo.?top|velocity|uncertain|error|_std\b|quality.?ind|probab",
    re.IGNORECASE,
)
"""Words in the name of a product that is not rain, even if its units are those of rain."""
_EXAMPLES = "mm/h, mm, mm/5min, dBZ or kg/m2"


@dataclass(frozen=True)
class Reading:
    """What radar files do not say, or say wrongly.

    Each field but `scale` is an option of the commands, and a key of a dataset's `reading`.

    Attributes:
        variable: The variable of NetCDF or Zarr, the quantity of ODIM, or the band of a GeoTIFF.
        units: Of the decoded values, such as "mm/h" or "dBZ".
        nodata: The stored number that means no coverage.
        undetect: The stored number that means dry.
        zr: `a` and `b` of Z = a R^b.
        pixel_km: The size of a pixel on the ground.
        minutes: Between the frames of a .npy file.
        start: The time of the first frame of a single .npy file.
        time_format: How the files' names start, for `strptime`.
        importer: The name of one of pysteps' importers.
        importer_options: Its arguments.
        scale: The model's, which says what a .npy file of plain codes stands for.
    """

    variable: str | None = None
    units: str | None = None
    nodata: float | None = None
    undetect: float | None = None
    zr: tuple[float, float] | None = None
    pixel_km: float | None = None
    minutes: float | None = None
    start: str | None = None
    time_format: str | None = None
    importer: str | None = None
    importer_options: Mapping[str, Any] = field(default_factory=dict)
    scale: Scale | None = None

    def __post_init__(self) -> None:
        if self.zr is not None and len(self.zr) != 2:
            raise ConfigError(f"zr is {self.zr!r}; give a and b of Z = a R^b.")
        for name, values in {"pixel_km": [self.pixel_km], "minutes": [self.minutes], "zr": self.zr}.items():
            for value in values or ():
                if value is not None and not is_positive_number(value):
                    raise ConfigError(f"{option(name)} has {value!r}; give a positive number.")
        for name, value in {"nodata": self.nodata, "undetect": self.undetect}.items():
            if value is not None and not isinstance(value, Real):
                raise ConfigError(f"{option(name)} is {value!r}; give a number.")
        if self.nodata is not None and self.nodata == self.undetect:
            raise ConfigError(f"--nodata and --undetect are both {self.nodata:g}; give each its own value.")

    def units_of(self, source: object, stated: object = None, names: str = "", **known: Any) -> Units:
        """The user's units, or else those that `source` states. `known` are further fields of `Units`."""
        text = str(self.units or stated or "").strip()
        if not text:
            raise DataError(f"{source} has no units; give them with {option('units')}, such as {_EXAMPLES}.")
        units = parse_units(text, "" if self.units else names)
        if units is None:
            raise DataError(
                f"{source} has the units {text!r}, which are not those of {', '.join(QUANTITIES)}; "
                f"give the right ones with {option('units')}, such as {_EXAMPLES}."
            )
        if self.zr is not None:
            known["zr"] = (float(self.zr[0]), float(self.zr[1]))
        return replace(units, **known)


OPTIONS = tuple(field.name for field in fields(Reading) if field.name != "scale")


def option(name: str) -> str:
    """How an error names a field of `Reading`."""
    return f"--{name.replace('_', '-')} (reading.{name} in a config)"
