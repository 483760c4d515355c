"""A run's work directory: its lock, and what its checkpoints say."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from mmengine.dist import broadcast_object_list, is_main_process
from mmengine.logging import print_log

from openstl_llmdiff.checkpoints.format import read_checkpoint
from openstl_llmdiff.core.errors import CheckpointError, ConfigError
from openstl_llmdiff.core.settings import Settings
from openstl_llmdiff.engine.plan import Progress, Saved

_LOCK_SECONDS = 10  # The loader workers of a killed job can hold its lock for five more.


class WorkDir:
    """The files of a run.

    Attributes:
        last: The progress of the latest stage.
        stage1: The first stage, once it is finished.
        model: The whole model, once it is finished.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.last = path / "last.pth"
        self.stage1 = path / "stage1.pth"
        self.model = path / "model.pth"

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
        """Refuse starting weights that are one of this run's own files."""
        own_files = [path.resolve() for path in (self.last, self.stage1, self.model)]
        if source and source.resolve() in own_files:
            raise ConfigError(
                f"load_from is {source}, which this run would overwrite: give another --work-dir."
            )

    def survey(self) -> tuple[Saved | None, Saved | None, Saved | None]:
        """What `last`, `stage1` and `model` say, with None for a file that is absent."""
        try:
            last = _summarise(self.last)
        except CheckpointError as error:
            cause = str(error).rstrip(".")
            raise CheckpointError(f"{cause}; without this file, an unfinished stage starts again.") from error
        return last, _summarise(self.stage1), _summarise(self.model)


def _summarise(path: Path) -> Saved | None:
    if not path.exists():
        return None
    checkpoint = read_checkpoint(path)
    data = {split: record for split, record in checkpoint["trained_on"].items() if split in ("train", "val")}
    training = checkpoint.get("training")
    return Saved(path, checkpoint["config"], data, _progress(training) if training else None)


def _progress(training: Settings) -> Progress:
    best = training.get("best")
    return Progress(
        updates=training["iter"],
        samples=training["samples"],
        stopped=training["stopped"],
        ended=training.get("finished", training["stopped"]),
        best_epochs={best["name"]: best["epoch"]} if best else {},
    )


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
