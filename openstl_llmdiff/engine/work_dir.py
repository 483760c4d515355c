"""The checkpoints in a run's work directory."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from mmengine.dist import broadcast_object_list, is_main_process
from mmengine.logging import print_log

from openstl_llmdiff.checkpoints.format import read_checkpoint
from openstl_llmdiff.core.errors import CheckpointError, ConfigError

_LOCK_SECONDS = 10  # The loader workers of a killed job can hold its lock for five more.


class WorkDir:
    """`progress` is of the latest stage. `stage1` and `model` appear when their stage is finished."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.progress, self.stage1, self.model = (path / f"{x}.pth" for x in ("last", "stage1", "model"))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other jobs out. Rank 0 holds the lock, and the system frees it however the job ends."""
        lock = FileLock(self.path / "train.lock", timeout=_LOCK_SECONDS)
        try:
            taken = [is_main_process() and _held_by_another(lock)]
            broadcast_object_list(taken)
            if taken[0]:
                raise ConfigError(
                    f"Another job is training in {self.path} (it holds train.lock): "
                    "let it end, or give another --work-dir."
                )
            yield
        finally:
            lock.release()

    def protect(self, source: Path | None) -> None:
        if source and source.resolve() in [x.resolve() for x in (self.progress, self.stage1, self.model)]:
            raise ConfigError(
                f"load_from is {source}, which this run would overwrite: give another --work-dir."
            )

    def read_progress(self) -> dict[str, Any] | None:
        try:
            return read_checkpoint(self.progress) if self.progress.exists() else None
        except CheckpointError as error:
            raise CheckpointError(
                f"{str(error).rstrip('.')}; without this file, an unfinished stage starts again."
            ) from error

    def finished_config(self) -> dict[str, Any] | None:
        """The config of the latest finished stage."""
        return next((read_checkpoint(x)["config"] for x in (self.model, self.stage1) if x.exists()), None)


def _held_by_another(lock: FileLock) -> bool:
    try:
        lock.acquire()
    except Timeout:
        return True
    except (NotImplementedError, OSError) as error:
        # Some cluster file systems have no locks, and a finished run may be in a read-only folder.
        message = f"{lock.lock_file} cannot be locked ({error}), so nothing keeps a second job out."
        print_log(message, "current", logging.WARNING)
    return False
