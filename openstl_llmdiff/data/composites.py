"""Training samples for the `rain` model, from archives of whole composites on any grids and time steps."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, default_collate

from openstl_llmdiff.core.checks import require_choice, require_count
from openstl_llmdiff.core.errors import DataError
from openstl_llmdiff.core.settings import Settings
from openstl_llmdiff.data.composite_crops import Augmentation, Region
from openstl_llmdiff.data.composite_source import Cache, CompositeSource
from openstl_llmdiff.data.provenance import PLACE_SEPARATOR
from openstl_llmdiff.data.samples import SPLITS
from openstl_llmdiff.motion.scene import WET, SceneSettings
from openstl_llmdiff.radar.frames import Radar
from openstl_llmdiff.radar.opening import open_archive
from openstl_llmdiff.radar.reading import Reading
from openstl_llmdiff.radar.times import MINUTE, parse_time

# An issue time is the winner of a draw among this many, by their wet areas. So dry days cost little training
# time, and no archive has to be read to the end before training starts.
CANDIDATES = 3
# A dry frame takes part in that draw as if it had this many wet cells.
DRY_FRAME_CELLS = 100
# An archive is refused as dry after this many evenly spread frames without a shower of this many cells.
SEARCHED_FRAMES, SHOWER_CELLS = 500, 4

Paths = str | Path | Sequence[str | Path]


@dataclass(frozen=True)
class Source:
    """One archive of a mixture. All its files lie on one grid.

    Attributes:
        files: A file, folder or glob pattern under the dataset's root.
        weight: Its share of the samples, against the other sources' weights.
        coarsen: Average this many pixels a side, as a coarser radar would.
        reading: The fields of a `Reading`, in place of the dataset's.
    """

    files: str
    weight: float = 1.0
    coarsen: int = 1
    reading: Settings | None = None

    def __post_init__(self) -> None:
        require_count("A source's coarsen", self.coarsen)
        if not self.weight > 0:
            raise ValueError(f"the weight of {self.files} must be positive")


class CompositeDataset(Dataset[dict[str, Tensor]]):
    """Random crops of whole composites. A sample is `crops` of them, stacked; see `Region.crop`.

    Training samples are drawn from torch's global generator. Those of the other splits are fixed.

    Args:
        root: A file, folder or glob pattern, a list of them, or a `Radar`. With `sources`, their folder.
        split: "train", "val" or "test".
        samples: The length of an epoch.
        sources: The fields of a `Source` for each archive to mix. Without it, `root` is the one archive.
        start: Use no frame before this time, in UTC.
        end: Use no frame from this time on.
        reading: The fields of a `Reading`.
        scene: The model's `scene` section.
        horizon: The longest lead time, in minutes.
        side: The side of a crop, in cells.
        crops: The crops of one sample. They share an issue time, which saves preparing it again.
        augment: The fields of an `Augmentation`.
        cache_gb: The most memory for frames that have been read, in each process.

    Raises:
        DataError: An archive cannot be read, is too short, or has no rain.
    """

    def __init__(
        self,
        root: Paths | Radar,
        split: str,
        samples: int,
        sources: Sequence[Settings] | None = None,
        start: str | None = None,
        end: str | None = None,
        reading: Settings | None = None,
        scene: Settings | None = None,
        horizon: float = 180,
        side: int = 64,
        crops: int = 2,
        augment: Settings | None = None,
        cache_gb: float = 4,
    ) -> None:
        require_choice("split", split, SPLITS)
        for name, count in ("samples", samples), ("side", side), ("crops", crops):
            require_count(name, count)
        self.split = split
        self.samples = samples
        self.side = side
        self.crops = crops
        self.scene = SceneSettings.from_config(scene)
        self.augmentation = Augmentation(**augment or {})
        self.name = root.name if isinstance(root, Radar) else _paths(root)[0].resolve().name

        mixture = [Source(**source) for source in sources or [{"files": ""}]]
        cache = Cache(cache_gb * 1e9)
        self.sources = []
        for source in mixture:
            radar = _within(_open(root, source, reading), start, end)
            self.sources.append(CompositeSource(radar, self.scene, horizon, source.coarsen, cache))
            _require_rain(self.sources[-1])
        weights = np.array([source.weight for source in mixture])
        self._shares = weights / weights.sum()

    @property
    def period(self) -> list[str]:
        """The UTC times of the first and the last frame, in ISO 8601."""
        times = np.concatenate([source.radar.times for source in self.sources])
        return [str(times.min()), str(times.max())]

    @property
    def periods(self) -> list[list[str]]:
        """As `period`, for each stretch of a source that has no gap as long as the model's history."""
        stretches = set()
        for source in self.sources:
            times = source.radar.times
            after_gaps = np.flatnonzero(np.diff(times) / MINUTE > max(self.scene.ages)) + 1
            stretches |= {(str(part[0]), str(part[-1])) for part in np.split(times, after_gaps)}
        return [list(stretch) for stretch in sorted(stretches)]

    @property
    def place(self) -> str:
        """The grids of the sources."""
        return PLACE_SEPARATOR.join(dict.fromkeys(source.radar.grid.place for source in self.sources))

    @property
    def fingerprint(self) -> str:
        """A hash of each source's times, and of its first and last frame."""
        digest = hashlib.sha256()
        for source in self.sources:
            digest.update(source.radar.times.tobytes())
            for index in 0, len(source.radar.frames) - 1:
                digest.update(source.codes(index).numpy().tobytes())
        return digest.hexdigest()

    def __len__(self) -> int:
        return self.samples

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        if not 0 <= index < self.samples:
            raise IndexError(index)
        seed = int(torch.randint(2**62, ())) if self.split == "train" else index
        random = np.random.default_rng(seed)
        source = self.sources[random.choice(len(self.sources), p=self._shares)]
        candidates = random.choice(source.issues, CANDIDATES, p=source.chances).tolist()
        chances = np.sqrt([_wet_cells(source, issue) + DRY_FRAME_CELLS for issue in candidates])
        issue = int(random.choice(candidates, p=chances / chances.sum()))
        region = Region(source, issue, self.side, self.augmentation, random)
        return default_collate([region.crop() for _ in range(self.crops)])


def _paths(root: Paths) -> list[Path]:
    return [Path(path).expanduser() for path in ([root] if isinstance(root, str | Path) else root)]


def _open(root: Paths | Radar, source: Source, reading: Settings | None) -> Radar:
    if isinstance(root, Radar):
        return root
    files = [path / source.files for path in _paths(root)]
    return open_archive(files, Reading(**source.reading or reading or {}), strict=True)


def _within(radar: Radar, start: str | None, end: str | None) -> Radar:
    """The frames from `start` to before `end`. Of several with one time, the last counts."""
    frames = list({frame.time: frame for frame in radar.frames}.values())
    if start is not None:
        first = parse_time(start, "start")
        frames = [frame for frame in frames if frame.time >= first]
    if end is not None:
        stop = parse_time(end, "end")
        frames = [frame for frame in frames if frame.time < stop]
    return replace(radar, frames=frames)


def _wet_cells(source: CompositeSource, index: int) -> float:
    return float(source.cells(index)[WET].sum(dtype=torch.float32))


def _require_rain(source: CompositeSource) -> None:
    stride = -(-len(source.issues) // SEARCHED_FRAMES)
    searched = np.random.default_rng(0).permutation(source.issues[::stride]).tolist()
    if not any(_wet_cells(source, issue) >= SHOWER_CELLS for issue in searched):
        raise DataError(f"{source.radar.name} has next to no rain to learn from; give a rainier period.")
