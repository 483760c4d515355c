"""The data of a stage, the record of all data that weights have been trained on, and leaks between them."""

from dataclasses import dataclass
from logging import WARNING
from pathlib import Path
from typing import Any, Self

from mmengine.logging import print_log

from openstl_llmdiff.core.errors import ConfigError
from openstl_llmdiff.core.settings import Settings
from openstl_llmdiff.data.building import build_dataset
from openstl_llmdiff.data.provenance import describe_dataset, overlap, trainings_in
from openstl_llmdiff.radar.frames import Radar
from openstl_llmdiff.radar.times import parse_time


@dataclass(frozen=True)
class StageData:
    """A stage's `datasets` and their `records`, under "train" and, if it validates, "val"."""

    datasets: dict[str, Any]
    records: dict[str, Settings]


def open_data(configs: dict[str, Settings], archive: Radar | None = None) -> dict[str, StageData]:
    """Open the data of several stages, each dataset once.

    Args:
        configs: For each stage's label, its config.
        archive: Frames that stand in for the datasets' `root`.

    Returns:
        For each label, the stage's data.
    """
    opened: dict[str, tuple[Any, Settings]] = {}
    data = {}
    for label, config in configs.items():
        data[label] = StageData({}, {})
        for split in ("train", "val") if config.get("val_dataloader") else ("train",):
            loader = config.get(f"{split}_dataloader") or {}
            settings = repr(loader.get("dataset"))
            if settings not in opened:
                dataset = build_dataset(config, split, archive)
                opened[settings] = dataset, describe_dataset(dataset)
            data[label].datasets[split], data[label].records[split] = opened[settings]
    return data


@dataclass
class History:
    """What a stage's weights have been trained on.

    Attributes:
        own: The records of the stage's own data, with their licence and credit.
        earlier: The same for each training that the weights went through before.
        partial: Whether data files were absent in any of them.
    """

    own: Settings
    earlier: list[Settings]
    partial: bool

    @classmethod
    def of(cls, data: StageData, config: Settings) -> Self:
        """The history of weights that start at random."""
        partial = any(getattr(dataset, "partial", False) for dataset in data.datasets.values())
        return cls({**data.records, **(config.get("data_terms") or {})}, [], partial)

    @property
    def record(self) -> dict[str, Any]:
        """What a checkpoint holds as `trained_on`."""
        return {**self.own, "earlier": self.earlier}

    def inherit(self, checkpoint: Settings) -> None:
        """Add the history of weights that the stage takes up."""
        self.partial |= checkpoint["partial_training"]
        for training in trainings_in(checkpoint["trained_on"]):
            if training != self.own and training not in self.earlier:
                self.earlier.append(training)


def refuse_trained_data(checkpoint: Settings, path: Path, dataset: Any, split: str) -> None:
    """Refuse to score a checkpoint on frames that it was trained on, or to test it on its validation.

    Args:
        checkpoint: The file's content.
        path: The file.
        dataset: What is to be scored.
        split: The dataset's name in the message.

    Raises:
        ConfigError: The dataset's period overlaps that of any training or, for a test, of its validation.
    """
    scored = describe_dataset(dataset)
    trainings = list(trainings_in(checkpoint["trained_on"]))
    records = [training["train"] for training in trainings if "train" in training]
    for trained in records or _archive_up_to_its_cut(checkpoint["config"], scored):
        if not overlap(trained, scored):
            continue
        if trained["period"]:
            raise ConfigError(
                f"{path} was trained on {trained['name']} up to {trained['period'][1]}, which overlaps the "
                f"{split} split, so its scores would flatter it: score later frames, or train with the same "
                "cuts as this split's."
            )
        # No cut can have slipped: the config names the training samples, as when checking a model's fit.
        print_log(f"{path} was trained on the very samples of this {split} split.", "current", WARNING)
    validations = [training["val"] for training in trainings if "val" in training]
    for validated in validations:
        if split == "test" and validated["period"] and overlap(validated, scored):
            raise ConfigError(
                f"{path} was validated on {validated['name']} up to {validated['period'][1]}, which overlaps "
                "the test split, so its scores would flatter it: score later frames, or give --split val."
            )


def _archive_up_to_its_cut(config: Settings, scored: Settings) -> list[Settings]:
    """What format 1 tells: an archive of the same name was trained on up to `val_from`."""
    dataset = (config.get("train_dataloader") or {}).get("dataset") or {}
    if not (scored["period"] and "val_from" in dataset and dataset.get("root") == scored["name"]):
        return []
    cut = parse_time(dataset["val_from"], "val_from")
    if parse_time(scored["period"][0], "period") >= cut:
        return []
    return [{**scored, "period": [scored["period"][0], dataset["val_from"]]}]
