"""What a dataset found and what it leaves out, in lines for a user."""

from collections.abc import Iterator
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np

from openstl_llmdiff.core.encoding import MISSING
from openstl_llmdiff.core.errors import DataError, InputError
from openstl_llmdiff.core.scale import Scale
from openstl_llmdiff.core.settings import Settings, section
from openstl_llmdiff.core.shape import Shape
from openstl_llmdiff.core.text import counted
from openstl_llmdiff.data.archive import RAINY, ArchiveDataset
from openstl_llmdiff.data.building import build_dataset
from openstl_llmdiff.data.catalog import Catalog
from openstl_llmdiff.data.provenance import describe_dataset, overlap
from openstl_llmdiff.data.samples import SPLITS
from openstl_llmdiff.data.sevir import SEVIRDataset
from openstl_llmdiff.data.vil_file import find_file
from openstl_llmdiff.evaluation.protocols import THRESHOLDS
from openstl_llmdiff.radar.times import show, usual_step


def survey_data(config: Settings) -> Iterator[str]:
    """Describe each split of a config's data, and check its samples against the model's shape.

    Yields:
        Lines of text, each as soon as it is known.

    Raises:
        DataError: After all splits have been described, if any cannot be used or two share frames.
    """
    faults: list[str] = []
    surveyed_archives = set()
    dated_splits = {}
    for split in SPLITS:
        if not config.get(f"{split}_dataloader"):
            continue
        try:
            dataset = build_dataset(config, split)
            if isinstance(dataset, ArchiveDataset) and tuple(dataset.files) not in surveyed_archives:
                surveyed_archives.add(tuple(dataset.files))
                yield from _survey_archive(dataset)
                yield _describe_thresholds(dataset.scale)
            yield f"{split}: {_describe_size(dataset)}"
            if isinstance(dataset, SEVIRDataset):
                settings = config[f"{split}_dataloader"]["dataset"]
                yield from (f"  {line}" for line in _survey_sevir(settings))
            _check_samples(dataset, config["model"])
            if getattr(dataset, "period", None):
                dated_splits[split] = describe_dataset(dataset)
        except InputError as error:
            yield f"{split}: cannot be used"
            faults.append(str(error))
    for first, second in combinations(dated_splits, 2):
        if overlap(dated_splits[first], dated_splits[second]):
            faults.append(f"The {first} and {second} splits share frames; give all splits the same cuts.")
    if faults:
        raise DataError("\nerror: ".join(dict.fromkeys(faults)))


def _describe_thresholds(scale: Scale) -> str:
    pairs = (f"{code} = {scale.to_physical(code):.3g}" for code in THRESHOLDS)
    return f"Scores are taken at the codes {', '.join(pairs)} {scale.units}."


def _describe_size(dataset: Any) -> str:
    if not isinstance(dataset, ArchiveDataset):
        return counted(len(dataset), "window")
    kind = "random crop" if dataset.split == "train" else "tile"
    return f"{counted(len(dataset.windows), 'window')}, {counted(len(dataset), kind)}"


def _check_samples(dataset: Any, model: Settings) -> None:
    """Read the first and the last sample, which must fit a tiled model's shape."""
    samples = dataset[0], dataset[len(dataset) - 1]
    if "shape" in model:
        with section("model.shape"):
            shape = Shape(**model["shape"])
        for sample in samples:
            shape.check(sample["observed"][None], sample["target"][None])


def _survey_archive(dataset: ArchiveDataset) -> Iterator[str]:
    """Reads every frame, and ends in an error if any cannot be read."""
    times = dataset.radar.times
    yield (
        f"Found {len(times)} frames in {counted(len(dataset.files), 'file')}, "
        f"{usual_step(times):g} minutes apart, from {show(times[0])} to {show(times[-1])} UTC."
    )
    for reason, starts in dataset.schedule.dropped.items():
        if len(starts):
            yield f"No window starts at {len(starts)} frame(s), as {reason} (first: {show(starts[0])})."
    faults, shares = [], []
    for frame in dataset.radar.frames:
        try:
            codes = dataset.conversion.whole_codes(frame)
        except DataError as error:
            faults.append(error)
            yield str(error)
        else:
            covered = codes != MISSING
            rainy = covered & (codes >= RAINY)
            capped = codes == MISSING - 1
            shares.append([covered.mean(), rainy.mean(), capped.mean()])
    if faults:
        raise DataError(f"{len(faults)} of the {len(times)} frames cannot be used; the first: {faults[0]}")
    covered, rainy, capped = np.transpose(shares)
    yield (
        f"Of all pixels, {covered.mean():.1%} are covered, {rainy.mean():.1%} rainy "
        f"and {capped.mean():.3%} at the top of the scale."
    )
    yield f"Frames without coverage: {(covered == 0).sum()}; without rain: {(rainy == 0).sum()}."


def _survey_sevir(settings: Settings) -> Iterator[str]:
    """For the settings of a `SEVIRDataset` that could be built."""
    split, by_folder = settings["split"], settings.get("split_by") == "folder"
    root = Path(settings["root"]).expanduser() / (split if by_folder else "")
    catalog = Catalog(root / "CATALOG.csv")
    kept = {name: catalog.events(None if by_folder else name) for name in ([split] if by_folder else SPLITS)}
    events, rows = kept[split], catalog.rows
    absent = [name for name in events.file_name.unique() if find_file(root, name) is None]
    yield f"Found {len(events)} events in {events.file_name.nunique()} file(s), by {catalog.path}."
    if absent:
        lost = events.file_name.isin(absent).sum()
        yield f"Dropped {lost} of them, as their files are absent ({', '.join(absent)})."
    incomplete = int((rows.pct_missing != 0).sum())
    repeated = len(rows) - incomplete - sum(map(len, kept.values()))
    yield (
        f"Dropped from the whole catalog's {len(rows)} VIL rows: {incomplete} with missing pixels, "
        f"{repeated} with a repeated id."
    )
