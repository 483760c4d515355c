"""What a dataset found and what it leaves out, in lines for a user."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from openstl_llmdiff.core.encoding import MISSING
from openstl_llmdiff.core.errors import DataError
from openstl_llmdiff.core.settings import Settings
from openstl_llmdiff.data.archive import RAINY, ArchiveDataset
from openstl_llmdiff.data.catalog import Catalog
from openstl_llmdiff.data.split import SPLITS
from openstl_llmdiff.data.vil_file import find_file
from openstl_llmdiff.radar.times import show, usual_step


def survey_archive(dataset: ArchiveDataset) -> Iterator[str]:
    """Reads every frame, and ends in an error if any cannot be read."""
    times = dataset.radar.times
    yield (
        f"Found {len(times)} frames in {len(dataset.files)} file{'s' * (len(dataset.files) > 1)}, "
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
            shares.append(
                [part.mean() for part in (covered, covered & (codes >= RAINY), codes == MISSING - 1)]
            )
    if faults:
        raise DataError(f"{len(faults)} of the {len(times)} frames cannot be used; the first: {faults[0]}")
    covered, rainy, capped = np.transpose(shares)
    yield (
        f"Of all pixels, {covered.mean():.1%} are covered, {rainy.mean():.1%} rainy "
        f"and {capped.mean():.3%} at the top of the scale."
    )
    yield f"Frames without coverage: {(covered == 0).sum()}; without rain: {(rainy == 0).sum()}."


def survey_sevir(settings: Settings) -> Iterator[str]:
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
