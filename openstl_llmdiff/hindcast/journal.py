"""The finished cases of a hindcast that is under way, so that it can go on after it is killed."""

import json
from contextlib import suppress
from pathlib import Path

import numpy as np

from openstl_llmdiff.core.files import writing
from openstl_llmdiff.core.version import __version__
from openstl_llmdiff.hindcast.replay import Case, Replay


class Journal:
    """A folder with a file for each case, so that any number of processes can share it.

    Args:
        folder: Made when the first case is done.
        replay: Scores the cases that are not there.
    """

    def __init__(self, folder: Path, replay: Replay) -> None:
        self.folder = folder
        self.replay = replay

    def score(self, time: np.datetime64) -> Case:
        """An earlier run's result for `time` if it had the same settings and frames, or else a new one."""
        path = self.folder / f"case-{time.item():%Y%m%d%H%M%S}.json"
        key = [__version__, self.replay.settings, self.replay.fingerprint(time)]
        if path.exists():
            entry = json.loads(path.read_text())
            if entry["key"] == key:
                return entry["case"]
        case = self.replay.score(time)
        if case["outcome"] != "faulty":  # Its files may be mended before the next run.
            with writing(path) as draft:
                draft.write_text(json.dumps({"key": key, "case": case}))
        return case

    def remove(self) -> None:
        """Delete the cases, and the folder unless it holds anything else."""
        # A kill may have left a draft.
        for path in *self.folder.glob("case-*.json"), *self.folder.glob(".case-*.part"):
            path.unlink(missing_ok=True)
        with suppress(OSError):
            self.folder.rmdir()
