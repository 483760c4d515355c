"""The latest frames of a folder that a radar keeps filling. Only the newest files are opened."""

import os
import re
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime

import numpy as np

from openstl_llmdiff.core.checks import is_positive_number
from openstl_llmdiff.core.errors import ConfigError, DataError
from openstl_llmdiff.core.needs import InputNeeds
from openstl_llmdiff.radar.frames import Radar
from openstl_llmdiff.radar.listing import Entry, Inputs, list_entries
from openstl_llmdiff.radar.observation import Observation, observe
from openstl_llmdiff.radar.opening import Opener
from openstl_llmdiff.radar.reading import Reading
from openstl_llmdiff.radar.screening import LONGEST_BLANK, LONGEST_SETBACK, has_vanished, is_blank
from openstl_llmdiff.radar.times import MINUTE, from_iso, show, time_in_name

_JITTER = np.timedelta64(59, "s")
"""A name has whole minutes, and a header may have seconds."""
_NO_TIME = np.timedelta64(0, "s")
_FURTHEST_AHEAD = np.timedelta64(1, "D")
"""No time zone puts a header further ahead of the clock. A later time is a fault of its file."""
_MOST_FAILURES = 200
"""After this many files in a row that fail, a folder is not searched further back."""
_FEW_FILES = 16
"""Up to this many files without a time in their names are all opened. Of more, as many are tried."""


def observe_files(
    inputs: Inputs,
    needs: InputNeeds,
    reading: Reading | None = None,
    issue_time: np.datetime64 | None = None,
    max_age: float | None = None,
) -> Observation:
    """Read the frames that a method needs from files, folders and patterns.

    Names, or else modification times, say which files are the newest, and their headers confirm it.

    A tiled model needs all of its frames, each within a fifth of the feed's step. Rain that drifts out of
    range is no fault, and a feed that has been empty for over three hours passes for dry weather.

    Args:
        inputs: A file, Zarr store, folder or glob pattern, or several.
        needs: What the method takes.
        reading: What the files do not say themselves.
        issue_time: The time of the last frame. By default, that of the newest sound one.
        max_age: Refuse a last frame that is more than this many minutes old.

    Returns:
        The frames, with a warning for each that was absent or left out.

    Raises:
        DataError: If the files cannot serve the method, or the feed is stale.
        ConfigError: If `max_age` is not a positive number.
    """
    if max_age is not None and not is_positive_number(max_age):
        raise ConfigError(f"--max-age is {max_age:g}; give a positive number of minutes.")
    feed = _Feed(inputs, replace(reading or Reading(), scale=needs.scale), issue_time)
    observation = None
    radar = feed.recent(needs.history)
    with suppress(DataError):
        observation = observe(radar, needs, issue_time)
    # If the feed has stumbled, the frames that the method needs may lie further back.
    if observation is None or _is_in_doubt(observation, radar):
        observation = observe(feed.recent(needs.history, LONGEST_SETBACK), needs, issue_time)
    elif observation.ages[0] + observation.minutes <= needs.history:
        with suppress(DataError):
            longer = feed.recent(needs.history, LONGEST_SETBACK)
            if len(longer.frames) > len(radar.frames):
                observation = observe(longer, needs, issue_time)
    if all(map(is_blank, observation.frames[::-1])):
        observation = observe(feed.recent(needs.history, LONGEST_BLANK), needs, issue_time)
    if max_age is not None:
        _refuse_stale(observation, max_age)
    return observation


def _is_in_doubt(observation: Observation, radar: Radar) -> bool:
    """Whether only earlier files can show the period of uneven sums, or why the first frame is empty."""
    steps = np.diff(np.unique(radar.times)) / MINUTE
    if radar.frames[-1].is_period_assumed and (steps > 1.5 * steps.min(initial=np.inf)).any():
        return True
    return has_vanished(observation.frames[-1], observation.frames[0], observation.grid.pixel_km)


def _refuse_stale(observation: Observation, max_age: float) -> None:
    if observation.issue_time is None:
        raise DataError(
            f"{observation.sources[-1]} has no date, which --max-age needs; give it with --start."
        )
    age = (_now() - observation.issue_time) / MINUTE
    if age < -max_age:
        raise DataError(
            f"The newest frame, of {show(observation.issue_time)} UTC, lies {-age:,.0f} minutes ahead of the "
            "clock, so --max-age cannot tell its age; check that the files' times are in UTC."
        )
    if age > max_age:
        raise DataError(
            f"The feed is stale: its newest sound frame, of {show(observation.issue_time)} UTC, is "
            f"{age:,.0f} minutes old, and --max-age is {max_age:g}; check what delivers the files."
        )


def _now() -> np.datetime64:
    return from_iso(datetime.now(UTC))


class _Feed:
    """Walks back through a folder's files from the newest, or from an issue time.

    Attributes:
        stamps: The time in the name of each file that has one.
        by_name: Those files, newest first.
        modified: The modification time of each other file.
        by_age: Those files, newest first.
        latest: The issue time, or else the latest time that an observation can have.
        end: The newest time found in a header so far, up to `latest`.
    """

    def __init__(self, inputs: Inputs, reading: Reading, issue_time: np.datetime64 | None) -> None:
        entries = list_entries(inputs)
        self.opener = Opener(entries, reading)
        self.issue_time = issue_time
        self.latest = _now() + _FURTHEST_AHEAD if issue_time is None else issue_time + _JITTER
        stamps = {entry: time_in_name(entry.name, reading.time_format) for entry in entries}
        self.stamps = {entry: stamp for entry, stamp in stamps.items() if stamp is not None}
        order = np.argsort(np.array(list(self.stamps.values()), dtype="datetime64[s]"), kind="stable")
        stamped = list(self.stamps)
        self.by_name = [stamped[index] for index in order[::-1]]
        self.modified = {entry: _modified(entry) for entry in entries if entry not in self.stamps}
        self.by_age = sorted(self.modified, key=self.modified.__getitem__, reverse=True)
        self.end: np.datetime64 | None = None

    def recent(self, minutes: float, margin: float = 0) -> Radar:
        """The frames of the last `minutes` and of a `margin` before, in which faults are not mentioned."""
        reach = np.timedelta64(round((minutes + margin) * 60), "s")
        self._walk(self._from_issue_time(), reach)
        self._walk(self.by_age, reach)
        if self.by_age and not self._ages_agree_with_headers(reach):
            for entry in self.by_age:
                self._open(entry)
        if self.end is None:
            return self.opener.radar()
        # Files after the issue time may be on another grid.
        parts = self.opener.parts.items()
        self.opener.parts = {entry: part for entry, part in parts if part.times[0] <= self.end}
        ahead = [part for _, part in parts if part.times[0] > self.latest and self.issue_time is None]
        self._refuse_if_down()
        since = self.end - np.timedelta64(round(minutes * 60), "s") - _JITTER
        radar = self.opener.radar(lambda entry: self._is_recent(entry, since))
        misdated = [
            f"{part.name} is dated {show(part.times[0])}, in the future; correct its time." for part in ahead
        ]
        return replace(radar, skipped=(*radar.skipped, *misdated))

    def _open(self, entry: Entry) -> np.ndarray | None:
        """A file's times up to `latest`, or None if it cannot be used."""
        if (part := self.opener.open(entry)) is None:
            return None
        times = part.times[part.times <= self.latest]
        if len(times) and (self.end is None or times[-1] > self.end):
            self.end = times[-1]
        return times

    def _from_issue_time(self) -> list[Entry]:
        """Without the files whose names are too late. Names may be in local time, or end a long file."""
        if self.issue_time is None:
            return self.by_name
        for entry in self.by_name[:_MOST_FAILURES]:
            if self.stamps[entry] <= self.issue_time:
                break
            if part := self.opener.open(entry):
                ahead = max(self.stamps[entry] - part.times[0], _NO_TIME)
                latest = self.issue_time + ahead + _JITTER
                return [entry for entry in self.by_name if self.stamps[entry] <= latest] or self.by_name[-1:]
        return self.by_name

    def _walk(self, entries: list[Entry], reach: np.timedelta64) -> None:
        """Open `entries`, which are newest first, until the frames go back by `reach`."""
        oldest_name, frames, failures = None, 0, 0
        for entry in entries:
            stamp = self.stamps.get(entry)
            is_too_old = stamp is not None and oldest_name is not None and stamp < oldest_name
            if is_too_old or failures >= _MOST_FAILURES:
                return
            times = self._open(entry)
            failures = failures + 1 if times is None and stamp is not None else 0
            if times is None or not len(times) or self.end is None:
                continue
            frames += len(times)
            # How much further back than this file the frames must go.
            lacking = times[0] - (self.end - reach)
            if stamp is None and lacking < -_JITTER:
                return
            # One frame alone may be a stray, and the name of a long file says little of the next one's.
            if stamp is not None and frames > 1 and (len(times) == 1 or lacking <= _NO_TIME):
                # Files that share this name's time, such as a packed copy, are still opened.
                oldest_name = stamp - max(lacking + _JITTER, _NO_TIME)

    def _ages_agree_with_headers(self, reach: np.timedelta64) -> bool:
        """Copying a folder gives its files new modification times, in the order of the copy."""
        if len(self.by_age) <= _FEW_FILES:
            return False
        unopened = [entry for entry in self.by_age if entry not in self.opener.parts]
        unopened = [entry for entry in unopened if entry not in self.opener.failures]
        if not unopened or self.end is None:
            return True
        ends_by_name = [choose(unopened, key=_natural_order) for choose in (min, max)]
        start = self.end - reach
        for entry in (*ends_by_name, *unopened[:: max(1, len(unopened) // _FEW_FILES)]):
            times = self._open(entry)
            if times is not None and len(times) and times[-1] >= start:
                return False
            self.opener.parts.pop(entry, None)
        return True

    def _refuse_if_down(self) -> None:
        """Refuse to fall back on old files when the feed's own newer ones cannot be used."""
        parts = self.opener.parts
        newest = max(parts, key=lambda entry: parts[entry].times[-1])
        if newest not in self.stamps or self.issue_time is not None:
            return
        length = parts[newest].times[-1] - parts[newest].times[0]
        too_late = self.stamps[newest] + length + LONGEST_SETBACK * MINUTE
        for entry in self.opener.damaged([newest]):
            if entry.family == newest.family and too_late < self.stamps.get(entry, too_late) <= self.latest:
                raise self.opener.failures[entry]

    def _is_recent(self, entry: Entry, since: np.datetime64) -> bool:
        """Whether a file that was left out would have been among the frames."""
        parts = self.opener.parts
        if entry in parts:
            return bool(parts[entry].times[-1] >= since)
        in_use = [other for other, part in parts.items() if part.times[-1] >= since]
        if entry in self.modified:
            return self.modified[entry] >= min(map(_modified, in_use))
        if self.issue_time is not None and self.stamps[entry] > self.latest:
            return False
        return bool(self.stamps[entry] >= min([since, *(self.stamps.get(other, since) for other in in_use)]))


def _modified(entry: Entry) -> float:
    """A file that has been removed since the folder was listed counts as the oldest."""
    try:
        return os.stat(entry.path).st_mtime  # noqa: PTH116
    except OSError:
        return 0


def _natural_order(entry: Entry) -> list[tuple[int, str]]:
    """Sorts 9.nc before 10.nc."""
    return [(len(piece), piece) for piece in re.findall(r"\d+|\D+", entry.path)]
