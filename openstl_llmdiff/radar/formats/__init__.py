"""A module for each file format. A format is known by its content, whatever the file is called.

Each module has two functions, and imports its libraries inside them:

- `recognises(file, head)` says whether a `RadarFile` with these first bytes is of its format.
- `open_file(file, reading)` reads the header, and returns a `Radar` whose frames read the pixels.

To add a format, write such a module and name it in `FORMATS`.
"""

from importlib import import_module
from pathlib import Path

from openstl_llmdiff.core.errors import DataError
from openstl_llmdiff.radar.files import RadarFile
from openstl_llmdiff.radar.formats import importers
from openstl_llmdiff.radar.frames import Radar, readable
from openstl_llmdiff.radar.reading import Reading, option

FORMATS = (
    "zarr",
    "npy",
    "fmi",
    "radolan",
    "mrms",
    "geotiff",
    "meteoswiss",
    "odim",
    "knmi",
    "netcdf",  # takes any HDF5 that is left
)


class UnknownFormatError(DataError):
    """No format recognises the file."""


def open_file(path: Path, reading: Reading) -> Radar:
    """Read the header of one file or Zarr store.

    Args:
        path: The file, compressed or not.
        reading: What it does not say itself.

    Returns:
        Its frames, in the order in which it holds them.

    Raises:
        DataError: If it is damaged, of no known format, or not radar that we can forecast.
        ConfigError: If its format needs a library that is not installed.
    """
    with readable(path):
        return _open(RadarFile.at(path), reading)


def _open(file: RadarFile, reading: Reading) -> Radar:
    head = file.head()
    if importers.is_asked_for(file, head, reading):
        return importers.open_file(file, reading)
    for name in FORMATS:
        module = import_module(f"{__name__}.{name}")
        if module.recognises(file, head):
            return module.open_file(file, reading)
    if not head:
        raise UnknownFormatError(f"{file} is empty; replace it or leave it out.")
    if head.startswith(b"PK\x03\x04") or head[257:262] == b"ustar":
        raise UnknownFormatError(f"{file} is a zip or tar archive; unpack it, and give the folder.")
    raise UnknownFormatError(
        f"{file} is in no known radar format; convert it to CF NetCDF, "
        f"or name pysteps' importer for it with {option('importer')}."
    )
