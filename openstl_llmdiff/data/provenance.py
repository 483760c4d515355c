"""What a checkpoint records about a dataset: enough to know it again anywhere, and no path."""

import hashlib
from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
import torch

from openstl_llmdiff.core.settings import Settings
from openstl_llmdiff.radar.times import parse_time

PROBES = 32
"""How many samples a fingerprint reads, evenly spread. Reading all of SEVIR would take an hour."""
PLACE_SEPARATOR = "; "
"""Between the places of a dataset that mixes several radars."""


def describe_dataset(dataset: Any) -> dict[str, Any]:
    """A record of any dataset, as plain data. A dataset can state each entry in an attribute of that name.

    Returns:
        A dict with the dataset's `type`, its number of `samples`, and:

        - `name`: The last part of its root's name, or else its type.
        - `fingerprint`: A hash of its content, which does not change when its files move.
        - `period`: The UTC times of its first and last frame, in ISO 8601, or None.
        - `periods`: The same for each stretch without a gap, or None.
        - `place`: A text that is equal for archives of the same radar, or None.
    """
    kind = type(dataset).__name__
    return {
        "type": kind,
        "samples": len(dataset),
        "name": str(getattr(dataset, "name", kind)),
        "fingerprint": getattr(dataset, "fingerprint", None) or fingerprint_of(dataset),
        "period": getattr(dataset, "period", None),
        "periods": getattr(dataset, "periods", None),
        "place": getattr(dataset, "place", None),
    }


def overlap(first: Settings, second: Settings) -> bool:
    """Whether two datasets, as `describe_dataset` records them, are the same or share a place and a time."""
    if first["fingerprint"] == second["fingerprint"]:
        return True
    if not places_of(first) & places_of(second):
        return False
    pairs = product(periods_of(first), periods_of(second))
    return any(start <= other_end and other_start <= end for (start, end), (other_start, other_end) in pairs)


def trainings_in(trained_on: Settings) -> Iterator[Settings]:
    """Each training in a checkpoint's `trained_on`, oldest first, with its datasets' records by split."""
    own = dict(trained_on)
    yield from own.pop("earlier", [])
    if own:
        yield own


def places_of(record: Settings) -> set[str]:
    """The place of each radar in a dataset's record."""
    return set(record["place"].split(PLACE_SEPARATOR)) if record.get("place") else set()


def periods_of(record: Settings) -> list[list[np.datetime64]]:
    """The first and the last time of each stretch in a dataset's record. One without times has none."""
    periods = filter(None, record.get("periods") or [record.get("period")])
    return [[parse_time(time, "period") for time in period] for period in periods]


def fingerprint_of(dataset: Any, listing: str = "") -> str:
    """The SHA-256 of a dataset's length and of `PROBES` of its samples, augmented the same way each time.

    Samples that vary by random numbers other than torch's, which we cannot repeat, are left out.

    Args:
        dataset: Its samples are dicts with tensors or arrays among their values.
        listing: What else is cheap to know about all samples, such as their names.
    """
    content = _hash_probes(dataset)
    # Our own datasets draw from torch alone, so they are spared the second reading.
    is_ours = type(dataset).__module__.startswith("openstl_llmdiff.")
    if not is_ours and content != _hash_probes(dataset):
        content = ""
    return hashlib.sha256(f"{len(dataset)}\n{listing}\n{content}".encode()).hexdigest()


def _hash_probes(dataset: Any) -> str:
    digest = hashlib.sha256()
    indices = np.unique(np.linspace(0, len(dataset) - 1, PROBES).round().astype(int))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        for index in indices.tolist():
            for value in dataset[index].values():
                if isinstance(value, torch.Tensor | np.ndarray):
                    digest.update(np.asarray(value).tobytes())
    return digest.hexdigest()
