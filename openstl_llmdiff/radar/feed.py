"""The latest frames of a folder that a radar keeps filling."""

from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from openstl_llmdiff.core.errors import DataError
from openstl_llmdiff.core.needs import InputNeeds
from openstl_llmdiff.radar.observation import Observation, observe
from openstl_llmdiff.radar.opening import find_files, open_radar
from openstl_llmdiff.radar.reading import Reading
from openstl_llmdiff.radar.times import MINUTE, from_iso, show


def observe_files(
    inputs: Sequence[str | Path],
    needs: InputNeeds,
    reading: Reading | None = None,
    issue_time: np.datetime64 | None = None,
    max_age: float | None = None,
) -> Observation:
    """Read the frames that a method needs from files, folders and patterns.

    Args:
        inputs: Files, Zarr stores, folders or glob patterns.
        needs: What the method takes.
        reading: What the files do not say themselves.
        issue_time: The time of the last frame. By default, that of the newest sound one.
        max_age: Refuse a last frame that is more than this many minutes old.

    Raises:
        DataError: If the files cannot serve the method, or the feed is stale.
    """
    reading = reading or Reading()
    observation = observe(open_radar(find_files(inputs, reading), reading, needs.scale), needs, issue_time)
    if max_age is not None and observation.issue_time is not None:
        age = (from_iso(datetime.now(UTC)) - observation.issue_time) / MINUTE
        if age > max_age:
            raise DataError(f"The newest frame, of {show(observation.issue_time)} UTC, is stale.")
    return observation
