"""The dataset for SEVIR and for anything stored like it."""

import logging
import shlex
from dataclasses import asdict, dataclass
from functools import reduce
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from mmengine.logging import print_log
from torch import Tensor
from torch.utils.data import Dataset

from openstl_llmdiff.core.checks import require_choice, require_count
from openstl_llmdiff.core.errors import DataError
from openstl_llmdiff.data.catalog import SPLIT_RULE, Catalog
from openstl_llmdiff.data.provenance import fingerprint_of
from openstl_llmdiff.data.samples import SPLITS, Sample, fixed_subset, make_sample
from openstl_llmdiff.data.vil_file import VILFile, find_file

BAND_BYTES = 2**17  # Moving time to the front is over twice as fast in bands of rows that stay in the cache.


@dataclass(frozen=True)
class Window:
    """How an event is cut into samples. Lengths and stride count the frames that `frame_step` keeps."""

    observed: int
    predicted: int
    stride: int
    frame_step: int
    pool: int

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            require_count(name, value)

    @property
    def span(self) -> int:
        """Stored frames from a window's first to its last."""
        return (self.observed + self.predicted - 1) * self.frame_step + 1

    def starts(self, shape: tuple[int, int, int], source: object) -> range:
        """The stored frame at which each window of an (H, W, T) event from `source` begins."""
        height, width, frames = shape
        if frames < self.span:
            raise DataError(
                f"A window of {self.observed} observed and {self.predicted} predicted frames spans "
                f"{self.span}, but the events of {source} have {frames}; use a config made for these data."
            )
        if height % self.pool or width % self.pool:
            raise DataError(
                f"pool={self.pool} does not divide the {height} x {width} grid of {source}; "
                "choose a pool that does."
            )
        return range(0, frames - self.span + 1, self.stride * self.frame_step)

    def cut(self, event: np.ndarray, start: int) -> Tensor:
        """(H, W, T) codes -> (observed + predicted, 1, H / pool, W / pool).

        Pooling takes the maximum, so a block with a missing pixel is missing.
        """
        pool = self.pool
        # Pooling first works on whole runs of memory, and leaves less to transpose.
        event = reduce(np.maximum, (event[row::pool] for row in range(pool)))
        event = reduce(np.maximum, (event[:, column::pool] for column in range(pool)))
        stored = event[..., start : start + self.span : self.frame_step].transpose(2, 0, 1)
        frames = np.empty(stored.shape, dtype=np.uint8)
        rows = max(1, BAND_BYTES // event[0].size)
        for row in range(0, len(event), rows):
            frames[:, row : row + rows] = stored[:, row : row + rows]
        return torch.from_numpy(frames[:, None])


class _Location(NamedTuple):
    event: str
    file: VILFile
    file_index: int
    data_max: float
    start: int


class SEVIRDataset(Dataset[Sample]):
    """Windows of the VIL events under `root`, in order of event id and time.

    A sample has `observed` and `target`, uint8 (T, 1, H, W), and an `id`, which is the event's id and the
    first stored frame. The files may lie in `data/vil/YEAR`, `vil/YEAR` or `YEAR` under `root`, which may be
    read-only. Each holds `vil`, uint8 (events, H, W, frames), of any size and length.

    The catalog is UTF-8, with the columns `id`, `file_name`, `file_index`, `img_type`, `time_utc`, `data_max`
    and `pct_missing`. One that a spreadsheet has saved gives the same split, or is refused if it might not.

    An event whose last row is all zero and which lacks the catalog's `data_max` is refused as a broken
    download. Zeros that spare either cannot be told from dry weather.

    Args:
        root: The folder with CATALOG.csv, or with `split_by="folder"` the one above the splits' folders.
        split: "train", "val" or "test".
        observed: The frames that a model is given.
        predicted: The frames that it forecasts.
        stride: The frames from one window's start to the next, counted after `frame_step`.
        frame_step: Keep every n-th frame.
        pool: Keep the maximum of each n x n block of pixels.
        augment: Flip and rotate at random, from torch's global generator.
        subset: Keep a fixed random choice of at most this many windows.
        allow_partial: Go on when files of the split are absent; `partial` then says so.
        split_by: "date" for SEVIR's standard split, "folder" for everything in `root/<split>`.

    Raises:
        DataError: The catalog or a file that the split needs is absent or damaged.
    """

    def __init__(
        self,
        root: str | Path,
        split: str,
        observed: int = 13,
        predicted: int = 12,
        stride: int = 12,
        frame_step: int = 1,
        pool: int = 1,
        augment: bool = False,
        subset: int | None = None,
        allow_partial: bool = False,
        split_by: str = "date",
    ) -> None:
        require_choice("split", split, SPLITS)
        require_choice("split_by", split_by, ("date", "folder"))
        if subset is not None:  # before the files are checked, which can take a minute
            require_count("subset", subset)
        self.window = Window(observed, predicted, stride, frame_step, pool)
        self.augment = augment
        self.name = Path(root).expanduser().resolve().name

        catalog = Catalog(_find_catalog(Path(root).expanduser(), split, split_by))
        events = catalog.events(split if split_by == "date" else None)
        if events.empty:
            rule = f" in the {split} split ({SPLIT_RULE})" if split_by == "date" else ""
            raise DataError(
                f"{catalog.path} has no VIL event with pct_missing 0 and an id of its own{rule}; "
                "use the whole catalog, or other data."
            )
        needed = sorted(set(events.file_name))
        files = _open_files(catalog, needed, split, allow_partial)
        self.partial = len(files) < len(needed)

        starts = {name: self.window.starts(file.event_shape, file.path) for name, file in files.items()}
        self._locations = [
            _Location(row.id, files[row.file_name], row.file_index, row.data_max, start)
            for row in events.itertuples()
            for start in starts.get(row.file_name, ())
        ]
        self._locations = [self._locations[index] for index in fixed_subset(len(self), subset)]

    @property
    def fingerprint(self) -> str:
        """A hash of every window's event, start and highest code, and of some windows' frames."""
        listing = "\n".join(f"{at.event} {at.start} {at.data_max:g}" for at in self._locations)
        return fingerprint_of(self, listing)

    def __len__(self) -> int:
        return len(self._locations)

    def __getitem__(self, index: int) -> Sample:
        event, file, file_index, data_max, start = self._locations[index]
        frames = self.window.cut(file.read(file_index, data_max), start)
        return make_sample(frames, self.window.observed, f"{event}:{start}", self.augment)


def _find_catalog(root: Path, split: str, split_by: str) -> Path:
    in_folder = root / split / "CATALOG.csv"
    path = in_folder if split_by == "folder" else root / "CATALOG.csv"
    if path.is_file():
        return path
    if split_by == "folder":
        advice = "give the folder above train/, val/ and test/ as the data root"
    elif in_folder.is_file():
        advice = 'these data have a folder for each split, so use a config with split_by="folder"'
    else:
        advice = (
            "give another data root, or download SEVIR's VIL (147 GB) with: aws s3 cp --no-sign-request "
            f"s3://sevir/CATALOG.csv {shlex.quote(str(path))} && {_download(root)}"
        )
    raise DataError(f"{path} does not exist; {advice}")


def _download(root: Path) -> str:
    return f"aws s3 sync --no-sign-request s3://sevir/data/vil {shlex.quote(str(root / 'data' / 'vil'))}"


def _open_files(catalog: Catalog, names: list[str], split: str, allow_partial: bool) -> dict[str, VILFile]:
    """Those of the named files that are there, each checked at its end, where a broken download shows."""
    root = catalog.path.parent
    paths = {name: path for name in names if (path := find_file(root, name))}
    if absent := [name for name in names if name not in paths]:
        listed = ", ".join(absent)
        lack = f"{root} lacks {len(absent)} of the {len(names)} VIL files of the {split} split ({listed})"
        if not (paths and allow_partial):
            or_go_on = "pass --allow-partial to use the rest, or " if paths else ""
            raise DataError(f"{lack}; {or_go_on}download SEVIR's with: {_download(root)}")
        print_log(f"{lack}, so results cover only part of it.", "current", logging.WARNING)

    files = {name: VILFile(path) for name, path in paths.items()}
    for name, file in files.items():
        # Reading is the check: the last event shows a file that is too short, the last wet one a zeroed tail.
        rows = catalog.rows[catalog.rows.file_name == name].sort_values("file_index")
        wet_rows = rows[rows.data_max > 0]
        for last in (*rows.tail(1).itertuples(), *wet_rows.tail(1).itertuples()):
            file.read(last.file_index, last.data_max)
        file.close()
    grids = {file.event_shape[:2]: file.path for file in files.values()}
    if len(grids) > 1:
        sizes = ", ".join(f"{height} x {width} in {path}" for (height, width), path in grids.items())
        raise DataError(f"The {split} split mixes grids ({sizes}); keep one size in a catalog.")
    return files
