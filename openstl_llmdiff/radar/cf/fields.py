"""Which variable of a CF file is the radar, and how its numbers are coded."""

from __future__ import annotations

import re
from collections.abc import Hashable, Mapping
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any

import numpy as np

from openstl_llmdiff.core.errors import DataError
from openstl_llmdiff.core.units import parse_units
from openstl_llmdiff.radar.axes import axis_of
from openstl_llmdiff.radar.coding import Coding
from openstl_llmdiff.radar.reading import NOT_RAIN, Reading, option

if TYPE_CHECKING:
    import xarray as xr

CODED = "coded_quantity"
"""The attribute of a variable that `llmdiff pack` wrote. Nothing in a `Reading` applies to such a file."""
_NOT_RAIN_IN_TITLE = re.compile("echo.?top|velocity|precipitable|hail (size|diameter)", re.IGNORECASE)
"""Fewer words than in a name, as a title may tell how the rain was corrected."""
_OVER_TIME = re.compile(r"time\w*:\s*(sum|mean)", re.IGNORECASE)
_DEFAULT_FILLS = {"u1": 255, "i2": -32767, "u2": 65535, "i4": -2147483647, "u4": 4294967295}
"""What NetCDF leaves in pixels that were never written. That of floats is beyond any rain."""


def linked(variable: xr.Variable, attribute: str) -> str:
    """An attribute that names other variables. Decoding may have moved it to the encoding."""
    return str(variable.attrs.get(attribute) or variable.encoding.get(attribute) or "")


def stated_units(field: xr.Variable) -> object:
    """CF's attribute `units`, or else `unit`, which wradlib and pysteps write."""
    return field.attrs.get("units") or field.attrs.get("unit")


def names_of(name: object, field: xr.Variable) -> str:
    """All the words by which a variable says what it holds."""
    summed = "accumulation" if "sum" in str(field.attrs.get("cell_methods")) else ""
    return f"{name} {field.attrs.get('standard_name', '')} {field.attrs.get('long_name', '')} {summed}"


def spans_period(field: xr.Variable) -> bool:
    """Whether a variable says that it is a sum or a mean over time, or has the units of a sum."""
    units = parse_units(str(stated_units(field)))
    is_sum = units is not None and units.quantity == "accumulation"
    return is_sum or _OVER_TIME.search(str(field.attrs.get("cell_methods"))) is not None


def choose_field(
    groups: Mapping[str, xr.Dataset], wanted: str | None, source: str
) -> tuple[str, xr.Dataset, str]:
    """The only variable with radar units, or else the only one on a grid, or the `wanted` one.

    Returns:
        The variable's path, its group with all that it inherits from those above, and its name.

    Raises:
        DataError: If there is none or several, or it is not rain.
    """
    fields = {
        str(PurePosixPath(path, name)).removeprefix("/"): field
        for path, dataset in groups.items()
        for name, field in _fields(dataset).items()
    }
    if not fields:
        raise DataError(f"{source} has no variable on a grid; give a file of radar images.")
    if wanted is None:
        candidates = _candidates(fields, source)
    else:
        candidates = [path for path in fields if wanted.strip("/") in (path, path.rpartition("/")[2])]
        if not candidates:
            raise DataError(f"{source} has no variable {wanted}; choose from {', '.join(fields)}.")
    if len(candidates) > 1 and wanted not in candidates:
        raise DataError(
            f"{source} has several variables that could be the radar ({', '.join(candidates)}); "
            f"choose one with {option('variable')}."
        )
    path = PurePosixPath("/", wanted if wanted in candidates else candidates[0])
    return str(path), _with_inherited(groups, path), path.name


def coding_of(field: xr.Variable, reading: Reading) -> Coding:
    """How to decode a variable's values, and what the user's `nodata` and `undetect` are among them."""
    if CODED in field.attrs:
        return Coding()
    # If xarray has decoded the variable, it has moved the packing to the encoding.
    attrs = {**field.encoding, **field.attrs}
    gain, offset = float(attrs.get("scale_factor", 1)), float(attrs.get("add_offset", 0))
    is_decoded = not {"scale_factor", "add_offset"}.isdisjoint(field.encoding)
    packed_type = np.dtype(field.encoding.get("dtype", field.dtype))
    if str(attrs.get("_Unsigned")).lower() == "true" and packed_type.kind == "i":
        packed_type = np.dtype(f"u{packed_type.itemsize}")

    nodata = _numbers(attrs, ("_FillValue", "missing_value", "nodata"), packed_type)
    if "_FillValue" not in attrs and (fill := _DEFAULT_FILLS.get(packed_type.str[1:])):
        nodata += (fill,)
    undetect = _numbers(attrs, ("_Undetect", "undetect"), packed_type)
    valid = _valid_range(field, packed_type, gain, offset)
    coding = Coding(gain, offset, nodata, undetect, valid).corrected(reading.nodata, reading.undetect)
    if not is_decoded:
        return coding
    # The same steps in the same precision as xarray's, so that the numbers are equal.
    as_decoded = field.dtype.type
    nodata, undetect, (low, high) = (
        tuple(float(as_decoded(number) * as_decoded(gain) + as_decoded(offset)) for number in numbers)
        for numbers in (coding.nodata, coding.undetect, coding.valid)
    )
    slack = abs(gain) / 2 if packed_type.kind in "iu" else 0
    return Coding(1, 0, nodata, undetect, (min(low, high) - slack, max(low, high) + slack))


def _fields(dataset: xr.Dataset) -> dict[str, xr.Variable]:
    """The numeric variables with two axes or more, but for coordinates and their bounds."""
    variables = dataset.variables
    links = {
        word
        for v in variables.values()
        for key in ("coordinates", "bounds")
        for word in linked(v, key).split()
    }
    return {
        str(name): variable
        for name, variable in variables.items()
        if variable.dtype.kind in "fiu" and sum(length != 1 for length in variable.shape) >= 2
        if name not in dataset.coords and name not in links and not str(name).endswith(("bnds", "bounds"))
        if not axis_of(name, variable.attrs)
    }


def _candidates(fields: dict[str, xr.Variable], source: str) -> list[str]:
    ancillary = {word for field in fields.values() for word in linked(field, "ancillary_variables").split()}
    possible = {
        name: field
        for name, field in fields.items()
        if not NOT_RAIN.search(f"{name} {field.attrs.get('standard_name', '')}") and name not in ancillary
        if not _NOT_RAIN_IN_TITLE.search(str(field.attrs.get("long_name")))
        if "flag_meanings" not in field.attrs or _has_radar_units(name, field)
    }
    if not possible:
        raise DataError(
            f"{source} holds {', '.join(fields)}, which is not rain; "
            f"give a product of rain or reflectivity, or insist with {option('variable')}."
        )
    return [name for name, field in possible.items() if _has_radar_units(name, field)] or list(possible)


def _has_radar_units(name: str, field: xr.Variable) -> bool:
    return parse_units(str(stated_units(field)), names_of(name, field)) is not None


def _with_inherited(groups: Mapping[str, xr.Dataset], path: PurePosixPath) -> xr.Dataset:
    """In CF a variable finds its coordinates and its projection in its own group or the nearest above."""
    import xarray as xr

    lineage = [groups[str(parent)] for parent in reversed(path.parents) if str(parent) in groups]
    if len(lineage) == 1:
        return lineage[0]
    sizes = lineage[-1].sizes
    variables: dict[Hashable, xr.Variable] = {}
    attrs: dict[Hashable, Any] = {}
    for group in lineage:
        attrs |= group.attrs
        for name, variable in group.variables.items():
            if all(sizes.get(dim, length) == length for dim, length in variable.sizes.items()):
                variables[name] = variable
    return xr.Dataset(variables, attrs=attrs)


def _numbers(attrs: Mapping[str, Any], names: tuple[str, ...], packed_type: np.dtype) -> tuple[float, ...]:
    """The numbers in some attributes. A classic file writes those of an unsigned type as signed."""
    numbers = [
        float(number) for name in names if attrs.get(name) is not None for number in np.ravel(attrs[name])
    ]
    if packed_type.kind == "u" and "_Unsigned" in attrs:
        return tuple(number % 256**packed_type.itemsize for number in numbers)
    return tuple(number for number in numbers if not np.isnan(number))


def _valid_range(
    field: xr.Variable, packed_type: np.dtype, gain: float, offset: float
) -> tuple[float, float]:
    """In stored numbers."""
    attrs = field.attrs
    keys = ("valid_range",) * 2 if "valid_range" in attrs else ("valid_min", "valid_max")
    kinds = {np.asarray(attrs[key]).dtype.kind for key in keys if key in attrs}
    # Arithmetic on a DataArray keeps the limits of its packed integers, and forgets the packing.
    if not kinds or (packed_type.kind == "f" and "f" not in kinds and "dtype" not in field.encoding):
        return -np.inf, np.inf
    low = min(_numbers(attrs, keys[:1], packed_type), default=-np.inf)
    high = max(_numbers(attrs, keys[1:], packed_type), default=np.inf)
    if packed_type.kind in "iu" and kinds == {"f"}:
        # Floats that limit packed integers are in the unpacked units, if the type can hold them so.
        packed = np.sort(np.rint((np.array([low, high]) - offset) / gain))
        if not np.iinfo(packed_type).max + 1 < packed[1] < np.inf or high < np.iinfo(packed_type).max / 2:
            return float(packed[0]), float(packed[1])
    return low, high
