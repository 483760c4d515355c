"""The files of one forecast, which replace those of the last forecast together or not at all."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from openstl_llmdiff.core.files import writing


class Drafts(ExitStack):
    """Holds complete files under hidden names. They take their own if its block ends without an error."""

    @contextmanager
    def writing(self, path: Path) -> Iterator[Path]:
        """As `core.files.writing`, but `path` is not replaced until all the other files are on disk too."""
        with ExitStack() as one_file:
            draft = one_file.enter_context(writing(path))
            yield draft
            # A full disk may show only now, and must do so before any file is replaced.
            with draft.open("r+b") as file:
                os.fsync(file.fileno())
            self.push(one_file.pop_all())
