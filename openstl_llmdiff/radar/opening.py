"""From the files that a user names to one sequence of frames."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from openstl_llmdiff.core.errors import DataError
from openstl_llmdiff.core.scale import Scale
from openstl_llmdiff.core.text import counted
from openstl_llmdiff.radar.files import NotObservedError
from openstl_llmdiff.radar.formats import UnknownFormatError, open_file
from openstl_llmdiff.radar.frames import Radar
from openstl_llmdiff.radar.joining import join, other_grid
from openstl_llmdiff.radar.listing import Entry, Inputs, list_entries
from openstl_llmdiff.radar.reading import Reading
from openstl_llmdiff.radar.signature import OwnForecastError
from openstl_llmdiff.radar.times import require_time_in_name

_MOST_TRIED = 3
"""Families, and files of each, that are tried for a feed's grid. They may be pictures, or unfinished."""


class _StrayError(DataError):
    """A lone file lies among those of a feed, on another grid."""


def open_archive(
    inputs: Inputs, reading: Reading | None = None, scale: Scale | None = None, strict: bool = False
) -> Radar:
    """Read the headers of all files. Forecasts and foreign files in a folder are passed over.

    Args:
        inputs: A file, Zarr store, folder or glob pattern, or several.
        reading: What the files do not say themselves.
        scale: What a .npy file of plain codes stands for.
        strict: Refuse a damaged file, or one on another grid than the newest, in place of leaving it out.

    Returns:
        The frames, with a sentence in `skipped` for each file that was left out.

    Raises:
        DataError: If no file can be used, or the files are of several products.
    """
    opener = Opener(list_entries(inputs), replace(reading or Reading(), scale=scale))
    for entry in opener.entries:
        opener.open(entry)
    radar = opener.radar()
    if strict and radar.skipped:
        raise DataError(radar.skipped[0])
    return radar


class Opener:
    """Opens the files that it is asked to, each once, and joins those that belong together.

    Attributes:
        entries: All files on offer.
        parts: The frames of each file that has opened.
        failures: The error of each that has not.
    """

    def __init__(self, entries: Sequence[Entry], reading: Reading) -> None:
        self.entries = entries
        # One start cannot be that of several files.
        self.reading = reading if len(entries) == 1 else replace(reading, start=None)
        self.parts: dict[Entry, Radar] = {}
        self.failures: dict[Entry, DataError] = {}

    def open(self, entry: Entry) -> Radar | None:
        """The frames of one file in order of time, or None if it cannot be used."""
        if entry not in self.parts and entry not in self.failures:
            try:
                part = open_file(Path(entry.path), self.reading)
                if part.is_forecast and not entry.is_named and len(self.entries) > 1:
                    raise NotObservedError(f"{part.name} is a forecast; name it, or observed radar.")
                part = replace(part, frames=sorted(part.frames, key=lambda frame: frame.time))
                self._refuse_stray(entry, part)
                self.parts[entry] = part
            except DataError as error:
                if entry.is_named and isinstance(error, OwnForecastError):
                    raise
                self.failures[entry] = error.with_traceback(None)
        return self.parts.get(entry)

    def radar(self, matters: Callable[[Entry], bool] = lambda entry: True) -> Radar:
        """The frames of the opened files that share the grid of the newest.

        Args:
            matters: Whether a file that was left out is worth a mention.

        Raises:
            DataError: If none has opened, or two products run side by side.
        """
        if not self.parts:
            raise self._first_failure()
        if len(self.parts) > 1:
            for entry in (entry for entry, part in self.parts.items() if not part.dated):
                require_time_in_name(Path(entry.path), self.reading.time_format)
        main, others = self._by_grid()
        parts = [self.parts[entry] for entry in main]
        skipped = [str(self.failures[entry]) for entry in self.damaged(main) if matters(entry)]
        skipped += [other_grid(self.parts[entry], parts[-1]) for entry in others if matters(entry)]
        name = parts[0].name
        if len(parts) > 1:
            name += f" with {counted(len(parts) - 1, 'more file')}"
        joined = join(parts, name)
        return replace(joined, grid=parts[-1].grid, skipped=(*skipped, *joined.skipped))

    def damaged(self, sound: Sequence[Entry]) -> list[Entry]:
        """The files that failed, but for forecasts and for those that are foreign to the `sound` ones."""
        families = {entry.family for entry in sound}
        suffixes = {Path(family).suffix for family in families} - {""}
        return [
            entry
            for entry, error in self.failures.items()
            if not isinstance(error, NotObservedError)
            if isinstance(error, _StrayError)
            or entry.is_named
            or entry.family in families
            or Path(entry.family).suffix in suffixes
        ]

    def _refuse_stray(self, entry: Entry, part: Radar) -> None:
        """A feed that changes its grid keeps its names. A lone file of another name must not displace it."""
        if self._family_sizes[entry.family] > 1 or (feed := self._newest_of_feed) is None:
            return
        if part.frames and part.times[-1] >= feed.times.min() and not part.grid.matches(feed.grid):
            raise _StrayError(other_grid(part, feed))

    @cached_property
    def _family_sizes(self) -> Counter[str]:
        return Counter(entry.family for entry in self.entries)

    @cached_property
    def _newest_of_feed(self) -> Radar | None:
        """The last file, by name, of the largest family that is radar."""
        for family, size in self._family_sizes.most_common(_MOST_TRIED):
            if size == 1:
                break
            paths = sorted(entry.path for entry in self.entries if entry.family == family)
            for path in reversed(paths[-_MOST_TRIED:]):
                with suppress(DataError):
                    part = open_file(Path(path), self.reading)
                    if part.frames and not part.is_forecast:
                        return part
        return None

    def _by_grid(self) -> tuple[list[Entry], list[Entry]]:
        """The files on the grid of the newest frame, oldest first, and the other files."""
        products: list[list[Entry]] = []
        for entry in sorted(self.parts, key=lambda entry: self.parts[entry].times[-1]):
            grid = self.parts[entry].grid
            product = next((files for files in products if self.parts[files[0]].grid.matches(grid)), None)
            if product is None:
                products.append([entry])
            else:
                product.append(entry)
        products.sort(key=lambda files: (self.parts[files[-1]].times[-1], len(files)))
        *rivals, main = products
        start = self.parts[main[0]].times[0]
        for rival in rivals:
            if sum((self.parts[entry].times >= start).sum() for entry in rival) > 1:
                raise DataError(other_grid(self.parts[rival[-1]], self.parts[main[-1]]))
        return main, [entry for rival in rivals for entry in rival]

    def _first_failure(self) -> DataError:
        """The most telling one: that of a radar file, before that of a forecast or a foreign file."""
        errors = list(self.failures.values())
        if all(isinstance(error, OwnForecastError) for error in errors):
            return DataError("The input holds only forecasts that llmdiff wrote; name observed radar.")
        return min(errors, key=lambda e: (isinstance(e, UnknownFormatError), isinstance(e, NotObservedError)))
