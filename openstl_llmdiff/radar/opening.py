"""From the files, folders and patterns that a user names to one sequence of frames."""

import glob
from collections.abc import Iterator, Sequence
from pathlib import Path

from openstl_llmdiff.core.errors import DataError
from openstl_llmdiff.core.scale import Scale
from openstl_llmdiff.radar.cf import open_cf
from openstl_llmdiff.radar.frames import Radar, join
from openstl_llmdiff.radar.npy import open_npy
from openstl_llmdiff.radar.reading import Reading, option
from openstl_llmdiff.radar.services import importer_for, open_service
from openstl_llmdiff.radar.signature import is_forecast

SUFFIXES = (".nc", ".nc4", ".npy", ".h5", ".hdf", ".hdf5", ".pgm", ".pgm.gz", ".grib2")


def find_files(inputs: Sequence[str | Path], reading: Reading) -> list[Path]:
    """The files and Zarr stores that `inputs` name. Folders are searched at every depth.

    Our own forecasts are left out of folders and patterns.
    """
    found: list[Path] = []
    for name in inputs:
        path = Path(name).expanduser()
        matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
        if not matches:
            raise DataError(f"{name} does not exist; name radar files, or a folder of them.")
        files = [file for match in matches for file in _files_in(match, any_name=bool(reading.importer))]
        if not files:
            raise DataError(
                f"{name} holds no Zarr store and no file that ends in {', '.join(SUFFIXES)}; "
                f"for another format, name pysteps' importer with {option('importer')}."
            )
        # ** matches a folder and its files, so some come twice.
        radar = [file for file in dict.fromkeys(files) if not is_forecast(file)]
        if not radar:
            what = "is a forecast" if path.is_file() else "holds only forecasts"
            raise DataError(f"{name} {what} that llmdiff wrote; name observed radar, or a folder with some.")
        found += radar
    return found


def _files_in(path: Path, any_name: bool) -> Iterator[Path]:
    if not path.is_dir() or any((path / name).exists() for name in ("zarr.json", ".zgroup")):
        yield path
        return
    for child in sorted(path.iterdir()):
        if not child.name.startswith(".") and (
            any_name or child.name.lower().endswith(SUFFIXES) or child.is_dir()
        ):
            yield from _files_in(child, any_name)


def open_radar(files: Sequence[Path], reading: Reading, scale: Scale | None = None) -> Radar:
    """The frames of `files`, which share a format. `scale` says what plain codes stand for."""
    first, others = files[0], len(files) - 1
    name = f"{first} with {others} more file{'s' * (others > 1)}" if others else str(first)
    # A packed archive takes the place of files for which the config may name an importer.
    is_packed = not others and first.suffix == ".nc"
    if importer := None if is_packed else reading.importer or importer_for(first):
        return join([open_service(files, importer, reading)], name)
    if first.suffix.lower() == ".npy":
        return join((open_npy(path, reading, scale, alone=not others) for path in files), name)
    return join((open_cf(path, reading) for path in files), name)
