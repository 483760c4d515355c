"""Radar files as a lazy xarray Dataset."""

import threading
import warnings
from typing import Any

import numpy as np
import xarray as xr
from xarray.backends import BackendArray
from xarray.core import indexing

from openstl_llmdiff.core.errors import ConfigError, DataError
from openstl_llmdiff.core.units import QUANTITIES
from openstl_llmdiff.radar.frames import Frame, Radar
from openstl_llmdiff.radar.listing import Inputs
from openstl_llmdiff.radar.opening import open_archive
from openstl_llmdiff.radar.reading import OPTIONS, Reading
from openstl_llmdiff.radar.screening import Screen, as_warning, check_sequence

_CHECKED_FRAMES, _MOST_TRIED = 3, 12
"""Running totals show in three frames. A few of the newest may be damaged, or still being written."""
_READING = threading.Lock()
"""dask reads on several threads, which the NetCDF library does not survive."""


def open_radar(inputs: Inputs, **options: Any) -> xr.Dataset:
    """Open radar files of any known format. Headers are read now, and a frame when it is used.

    Only the newest three frames are read at once, to refuse units that they cannot have.
    A damaged file, or one on another grid than the newest, is left out with a warning.

    The commands read files by the same rules:

    - A time comes from the header, or else from the file's name, in UTC.
    - Of several heights, the lowest is read. Of several products for one time, it is the rate, or else the
      reflectivity, or else the shortest sum.
    - A sum's period comes from the header, time bounds or `cell_methods`, or else is the time step. Sums that
      share a start are differenced.
    - `kg m-2` is a sum if the variable's names mention rain, precipitation or accumulation, and otherwise
      VIL.
    - `undetect` is dry, and so is -30 down to -100 dBZ.
    - Fill values, values outside `valid_range` and RADOLAN's clutter are missing. So is what no radar
      measures: negative rates, exactly 999, 5,000 mm/h or more, under -100 dBZ, or 95 dBZ or more.
    - Z = 200 R^1.6, but FMI has 223 and 1.53, and MeteoSwiss's GIFs 316 and 1.5.
    - A pixel's size is that on the ground at the grid's centre. A plain grid in degrees gets WGS 84.
    - A frame may have 134 million pixels, and a compressed file may hold 512 MB.

    pysteps 1.21.5 differs: it turns RADOLAN upside down, makes DWD's dry pixels negative, and ignores KNMI's
    calibration.

    Args:
        inputs: A file, Zarr store, folder or glob pattern, or a list of them.
        **options: What the files do not say: `variable`, `units`, `nodata`, `undetect`, `zr`, `pixel_km`,
            `minutes`, `start`, `time_format`, `importer` and `importer_options`, as in `llmdiff predict`.

    Returns:
        `rain_rate` (time, y, x) in mm/h with NaN for missing, or `vil` in kg/m², and the projection as
        `crs`. The two axes keep the names and directions that they have in the files.

    Raises:
        DataError: If no file can be used, or one does not say what an option must then supply.
        ConfigError: If an option is unknown or has a wrong value, or a format's library is not installed.
    """
    if unknown := options.keys() - set(OPTIONS):
        raise ConfigError(f"open_radar has no option {min(unknown)}; choose from {', '.join(OPTIONS)}.")
    reading = Reading(**options)
    radar = open_archive(inputs, reading)
    if not radar.dated:
        raise DataError(f"{radar.name} has no date; give the time of its first frame with start=.")
    screen = Screen(radar)
    screen.drop_repeated_times()
    frames = [radar.frames[index] for index in screen.remaining]
    if not frames:
        raise DataError(screen.faults[0])
    _check_newest(frames, radar.name)
    for fault in (*radar.skipped, *screen.faults):
        warnings.warn(as_warning(fault), stacklevel=2)
    return _as_dataset(radar, frames, reading)


def _check_newest(frames: list[Frame], source: str) -> None:
    """Refuse what `llmdiff predict` would. In a Dataset of mm/h, nothing shows how the files were read."""
    readable, values, errors = [], [], []
    for frame in reversed(frames[-_MOST_TRIED:]):
        try:
            with _READING:
                values.append(frame.linear())
            readable.append(frame)
        except DataError as error:
            errors.append(error)
        if len(readable) == _CHECKED_FRAMES:
            break
    if not readable:
        raise errors[0]
    check_sequence(readable[::-1], np.stack(values[::-1]), source)


def _as_dataset(radar: Radar, frames: list[Frame], reading: Reading) -> xr.Dataset:
    grid = radar.grid
    name = "vil" if frames[-1].units.quantity == "vil" else "rain_rate"
    for frame in frames:
        frame.require_quantity(name)
    quantity = QUANTITIES[name]
    attrs: dict[str, Any] = {"long_name": quantity.title, "units": quantity.cf_units, **grid.mapping}
    if quantity.standard_name:
        attrs["standard_name"] = quantity.standard_name
    if reading.pixel_km or frames[-1].units.coded or not grid.coords.dims:
        attrs["pixel_km"] = grid.pixel_km
    values = indexing.LazilyIndexedArray(_LazyFrames(frames, grid.shape, grid.steps))
    times = np.array([frame.time for frame in frames], dtype="datetime64[ns]")
    coords = grid.coords.isel(grid.turn, missing_dims="ignore").copy(deep=True).coords
    dataset = xr.Dataset({name: xr.Variable(("time", *grid.dims), values, attrs)}, coords)
    return dataset.assign_coords(time=("time", times, {"standard_name": "time"}))


class _LazyFrames(BackendArray):
    """(time, y, x) in the files' own directions, by xarray's protocol for backends."""

    def __init__(self, frames: list[Frame], shape: tuple[int, int], steps: tuple[int, int]) -> None:
        self.frames, self.steps = frames, steps
        self.shape = (len(frames), *shape)
        self.dtype = np.dtype(np.float32)

    def __getitem__(self, key: indexing.ExplicitIndexer) -> np.ndarray:
        return indexing.explicit_indexing_adapter(
            key, self.shape, indexing.IndexingSupport.OUTER_1VECTOR, self._read
        )

    def _read(self, key: tuple[Any, ...]) -> np.ndarray:
        times, pixels = np.arange(len(self.frames))[key[0]], key[1:]
        pixels_shape = np.broadcast_to(0, self.shape[1:])[pixels].shape
        values = np.empty((times.size, *pixels_shape), self.dtype)
        for position, index in enumerate(np.ravel(times)):
            with _READING:
                frame = self.frames[index].linear()
            values[position] = frame[:: self.steps[0], :: self.steps[1]][pixels]
        return values.reshape(times.shape + pixels_shape)
