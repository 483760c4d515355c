"""Say what a config's data hold, the samples of each split, and what is dropped and why."""

import argparse
from typing import Any

from openstl_llmdiff.cli.options import add_config_arguments, config_from
from openstl_llmdiff.core.errors import DataError, InputError
from openstl_llmdiff.core.scale import Scale
from openstl_llmdiff.core.settings import Settings, build, section
from openstl_llmdiff.core.shape import Shape
from openstl_llmdiff.data import ArchiveDataset, SEVIRDataset
from openstl_llmdiff.data.split import SPLITS
from openstl_llmdiff.data.survey import survey_archive, survey_sevir
from openstl_llmdiff.evaluation.protocols import THRESHOLDS
from openstl_llmdiff.registry import DATASETS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)


def run(args: argparse.Namespace) -> None:
    config = config_from(args)
    faults: list[str] = []
    surveyed = set()
    for split in (split for split in SPLITS if config.get(f"{split}_dataloader")):
        try:
            dataset = build_dataset(config, split)
            if isinstance(dataset, ArchiveDataset) and (source := tuple(dataset.files)) not in surveyed:
                surveyed.add(source)
                for line in survey_archive(dataset):
                    print(line, flush=True)
                print(_thresholds(dataset.scale))
            print(f"{split}: {_describe(dataset)}")
            if isinstance(dataset, SEVIRDataset):
                for line in survey_sevir(config[f"{split}_dataloader"]["dataset"]):
                    print(f"  {line}")
            _check_samples(dataset, config)
        except InputError as error:
            print(f"{split}: cannot be used")
            faults.append(str(error))
    if faults:
        raise DataError("\nerror: ".join(dict.fromkeys(faults)))


def build_dataset(config: Settings, split: str) -> Any:
    with section(f"{split}_dataloader"):
        dataset = build(DATASETS, config[f"{split}_dataloader"]["dataset"], f"{split}_dataloader.dataset")
    with section("model.scale"):
        scale = Scale(**config["model"]["scale"])
    scale.check(dataset)
    return dataset


def _thresholds(scale: Scale) -> str:
    pairs = (f"{code} = {scale.to_physical(code):.3g}" for code in THRESHOLDS)
    return f"Scores are taken at the codes {', '.join(pairs)} {scale.units}."


def _describe(dataset: Any) -> str:
    if not isinstance(dataset, ArchiveDataset):
        return _count(len(dataset), "window")
    kind = "random crop" if dataset.split == "train" else "tile"
    return f"{_count(len(dataset.windows), 'window')}, {_count(len(dataset), kind)}"


def _count(number: int, thing: str) -> str:
    return f"{number} {thing}{'s' * (number != 1)}"


def _check_samples(dataset: Any, config: Settings) -> None:
    with section("model.shape"):
        shape = Shape(**config["model"]["shape"])
    for sample in dataset[0], dataset[len(dataset) - 1]:
        shape.check(sample["observed"][None], sample["target"][None])
