"""Building the radar-mini benchmark from a copy of pySTEPS/pysteps-data."""

import csv
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import h5py
import numpy as np

from openstl_llmdiff.core.encoding import MISSING, VIL_CURVE
from openstl_llmdiff.core.errors import ConfigError, DataError
from openstl_llmdiff.core.scale import Scale
from openstl_llmdiff.data.archive import RAINY
from openstl_llmdiff.data.samples import SPLITS
from openstl_llmdiff.radar.conversion import averaging_factor, block_means, round_codes
from openstl_llmdiff.radar.frames import Frame
from openstl_llmdiff.radar.opening import open_archive
from openstl_llmdiff.radar.times import after, locate, show

SCALE = Scale("rain_rate", minutes=10, pixel_km=2)
SIZE = 64
OBSERVED, FRAMES = 4, 8
RAINY_SHARE = 0.08
"""A tile is kept if this share of its observed pixels is rainy."""
HEADER = (
    "id,file_name,file_index,img_type,time_utc,minute_offsets,size_x,size_y,height_m,width_m,"
    "data_min,data_max,pct_missing"
)


@dataclass(frozen=True)
class Cut:
    """Tiles `stride` apart in `columns` of the 2 km grid, of `windows` windows that start `every` minutes."""

    split: str
    stride: int
    windows: int = 1
    every: int = 0
    columns: tuple[int | None, int | None] = (None, None)


RECIPE = {
    ("mrms", "mrms/2019/06/10", "2019-06-10T00:00"): (
        Cut("train", 16, columns=(2100, None)),
        Cut("val", 32, columns=(1800, 2100)),
        Cut("test", 48, columns=(None, 1800)),
    ),
    ("fmi", "radar/fmi/pgm/20160928", "2016-09-28T14:45"): (Cut("train", 40, windows=5, every=30),),
    ("knmi", "radar/KNMI/2010/08", "2010-08-26T00:00"): (Cut("train", 32, windows=10, every=40),),
    ("fmi", "radar/fmi/pgm/20170509", "2017-05-09T10:45"): (Cut("test", 64, windows=2, every=80),),
}
"""For each source's name, folder and first time, what is cut from it."""

Event = tuple[str, np.datetime64, np.ndarray]
"""The source's name, the issue time, and (T, H, W) codes."""


def build_radar_mini(source: Path, out: Path) -> dict[str, int]:
    """Write `out/train`, `out/val` and `out/test`, and return the number of events in each.

    Frames are converted to rain rate (FMI's by Z = 223 R^1.53), averaged over 2 x 2 pixels and rounded to
    codes. A tile is kept if nothing is missing and 8% of its input pixels reach code 16.

    With pysteps 1.21.5 and pysteps-data at eaa59fb8, this gives the catalogs, `val` and `test` that our
    results use, and a `train` in which 4 of 64 million pixels differ by one code.
    """
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise ConfigError(f"{out} exists and is not an empty folder; choose another place for radar-mini.")
    for _, folder, _ in RECIPE:
        if not (source / folder).is_dir():
            raise DataError(f"{source} has no folder {folder}; give a whole copy of pySTEPS/pysteps-data.")
    events: dict[str, list[Event]] = {split: [] for split in SPLITS}
    for (name, folder, first), cuts in RECIPE.items():
        for split, time, tile in _cut(source / folder, np.datetime64(first, "s"), cuts):
            events[split].append((name, time, tile))
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=f".{out.name}.") as scratch:
        draft = Path(scratch) / "radar-mini"
        for split in SPLITS:
            _write(draft / split, split, events[split])
        draft.replace(out)
    return {split: len(events[split]) for split in SPLITS}


def _cut(
    folder: Path, first: np.datetime64, cuts: tuple[Cut, ...]
) -> Iterator[tuple[str, np.datetime64, np.ndarray]]:
    radar = open_archive(folder, strict=True)
    factor = averaging_factor(radar.grid, SCALE.pixel_km, radar.name)
    codes: dict[int, np.ndarray] = {}
    for cut in cuts:
        for window in range(cut.windows):
            times = after(first, window * cut.every + np.arange(FRAMES) * SCALE.minutes)
            indices = locate(radar.times, times, SCALE.minutes)
            if (indices < 0).any():
                raise DataError(f"{folder} has no file for {show(times[indices < 0][0])}; copy it again.")
            for index in set(indices) - codes.keys():
                codes[index] = _codes(block_means(_rates(radar.frames[index]), factor))
            frames = np.stack([codes[index][:, slice(*cut.columns)] for index in indices])
            tops, lefts = (range(0, side - SIZE + 1, cut.stride) for side in frames.shape[1:])
            for top, left in product(tops, lefts):
                tile = frames[:, top : top + SIZE, left : left + SIZE]
                if (tile[:OBSERVED] >= RAINY).mean() >= RAINY_SHARE and tile.max() != MISSING:
                    yield cut.split, times[OBSERVED - 1], tile


def _rates(frame: Frame) -> np.ndarray:
    """As `Frame.linear`, but the benchmark averages FMI's -32 dBZ as the trace of rain that Z-R makes it."""
    values = frame.read()
    return frame.units.to_linear(np.where(frame.units.is_possible(values), values, np.nan))


def _codes(rates: np.ndarray) -> np.ndarray:
    codes = np.nan_to_num(VIL_CURVE.encode(rates), nan=MISSING)
    # Between the two parts of the curve `encode` stays at 18. The benchmark follows the logarithm, to 16.
    between = (codes == 18) & (rates > VIL_CURVE.decode(np.array(18, dtype=np.float32)))
    codes[between] = VIL_CURVE.logarithmic_codes(rates[between])
    return round_codes(codes)


def _write(root: Path, split: str, events: list[Event]) -> None:
    name = f"vil/radar_mini_{split}.h5"
    (root / "data" / name).parent.mkdir(parents=True)
    ids = [f"{source}-{split}-{index:04d}" for index, (source, _, _) in enumerate(events)]
    with h5py.File(root / "data" / name, "w") as file:
        file["id"] = np.array(ids, dtype="S")
        tiles = np.stack([tile for _, _, tile in events]).transpose(0, 2, 3, 1)
        file.create_dataset("vil", data=tiles, chunks=(1, *tiles.shape[1:]), compression="gzip")
    offsets = ":".join(f"{(frame + 1 - OBSERVED) * SCALE.minutes:g}" for frame in range(FRAMES))
    sizes = [SIZE, SIZE, SIZE * SCALE.pixel_km * 1000, SIZE * SCALE.pixel_km * 1000]
    rows = [
        [ids[index], name, index, "vil", time.item(), offsets, *sizes, tile.min(), tile.max(), 0.0]
        for index, (_, time, tile) in enumerate(events)
    ]
    with (root / "CATALOG.csv").open("w", newline="", encoding="utf-8") as catalog:
        csv.writer(catalog, lineterminator="\n").writerows([HEADER.split(","), *rows])
