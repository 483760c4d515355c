"""Writing synthetic storms in SEVIR's file format."""

import csv
from datetime import datetime, timedelta
from pathlib import Path

import h5py
import numpy as np
import torch

from openstl_llmdiff.core.checks import require_count
from openstl_llmdiff.core.errors import ConfigError, DataError
from openstl_llmdiff.core.files import replacing
from openstl_llmdiff.core.scale import Scale
from openstl_llmdiff.data.samples import SPLITS
from openstl_llmdiff.data.storms import simulate_storms

MARK = "openstl-llmdiff synthetic storms"
"""In each file's attributes and each catalog row, so that a later call knows what it may replace."""

HEADER = (
    "id,file_name,file_index,img_type,time_utc,minute_offsets,event_type,"
    "size_x,size_y,data_min,data_max,pct_missing"
)
FIRST_TIMES = {"train": datetime(2018, 3, 1), "val": datetime(2019, 2, 1), "test": datetime(2019, 7, 1)}
FILE_NAMES = {
    split: f"vil/{time.year}/SYNTHETIC_VIL_{split.upper()}.h5" for split, time in FIRST_TIMES.items()
}
BATCH_PIXELS = 2**19  # Enough to hide Python's overhead, and few enough to stay in the cache.


def write_storms(
    root: str | Path,
    events: dict[str, int],
    *,
    frames: int = 8,
    size: int | tuple[int, int] = 64,
    minutes: float = 10,
    seed: int = 0,
) -> None:
    """Write `events[split]` storms for each split, dated so that SEVIR's standard split separates them.

    Storms from an earlier call are replaced.

    Rain areas with convective cells drift at 1 to 3 pixels a frame, within 60 degrees of left to right, while
    they grow and decay. Scores on them say nothing about real weather.

    Args:
        root: The folder, which becomes a SEVIR root.
        events: The number of storms for any of "train", "val" and "test".
        frames: The length of each storm.
        size: The side of a frame in pixels, or (height, width).
        minutes: The time between frames, as the catalog states it.
        seed: With the split's name, it decides the storms.

    Raises:
        DataError: Another catalog or data file is in the way, or the folder cannot be written to.
    """
    height, width = size if isinstance(size, tuple | list) and len(size) == 2 else (size, size)
    for name, value in {"frames": frames, "height": height, "width": width}.items():
        require_count(name, value)
    require_count("seed", seed, least=0)
    for split, count in events.items():
        require_count(f"events[{split!r}]", count, least=0)
    if not set(events) <= set(SPLITS) or not any(events.values()):
        raise ConfigError(f"events is {events!r}; give a number of storms for any of {', '.join(SPLITS)}.")
    minutes = Scale("vil", minutes, pixel_km=1).minutes
    offsets = ":".join(f"{(frame - frames // 2) * minutes:g}" for frame in range(frames))

    root = Path(root).expanduser()
    catalog = root / "CATALOG.csv"
    paths = {split: root / "data" / name for split, name in FILE_NAMES.items()}
    try:
        _remove_earlier_storms([catalog, *paths.values()])
        rows = []
        for split in (split for split in SPLITS if events.get(split)):
            ids = [f"synthetic-{split}-{index:06d}" for index in range(events[split])]
            # A stream for each split, so that more training storms leave the test storms as they were.
            stream = int(np.random.SeedSequence([seed, SPLITS.index(split)]).generate_state(1)[0])
            ranges = _write_file(paths[split], ids, frames, (height, width), stream)
            for index, (name, (low, high)) in enumerate(zip(ids, ranges, strict=True)):
                # 90 days fit inside each split.
                time = FIRST_TIMES[split] + timedelta(hours=index % (90 * 24))
                rows.append(
                    [name, FILE_NAMES[split], index, "vil", time, offsets, MARK, width, height, low, high, 0]
                )
        with replacing(catalog) as draft, draft.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([HEADER.split(","), *rows])
    except OSError as error:
        raise DataError(f"Storms cannot be written to {root} ({error}); choose another folder.") from error


def _write_file(path: Path, ids: list[str], frames: int, size: tuple[int, int], seed: int) -> list[list[int]]:
    """Write a storm for each id, and return the lowest and highest code of each."""
    generator = torch.Generator().manual_seed(seed)
    batch = max(1, BATCH_PIXELS // (frames * size[0] * size[1]))
    ranges = []
    with replacing(path) as draft, h5py.File(draft, "w") as file:
        file.attrs["source"] = MARK
        file["id"] = np.array(ids, dtype="S")
        vil = file.create_dataset("vil", (len(ids), *size, frames), dtype=np.uint8)
        for first in range(0, len(ids), batch):
            storms = simulate_storms(min(batch, len(ids) - first), frames, size, generator)
            vil[first : first + batch] = storms.permute(0, 2, 3, 1).contiguous().numpy()
            ranges += torch.stack([storms.amin((1, 2, 3)), storms.amax((1, 2, 3))], dim=1).tolist()
    return ranges


def _remove_earlier_storms(paths: list[Path]) -> None:
    present = [path for path in paths if path.exists() or path.is_symlink()]
    for path in present:
        if not _has_mark(path):
            raise DataError(
                f"{path} exists and is not from write_storms; choose an empty folder for the storms."
            )
    for path in present:
        path.unlink()


def _has_mark(path: Path) -> bool:
    try:
        if path.suffix == ".csv":
            header, *rows = path.read_text(encoding="utf-8").splitlines()
            return header == HEADER and all(MARK in row for row in rows)
        with h5py.File(path, "r") as file:
            return str(file.attrs.get("source")) == MARK
    except (OSError, ValueError):
        return False
