"""From a config to the dataset of one of its splits."""

from typing import Any

from openstl_llmdiff.core.scale import Scale
from openstl_llmdiff.core.settings import Settings, build, section
from openstl_llmdiff.registry import DATASETS


def build_dataset(config: Settings, split: str) -> Any:
    """The dataset of the config's `<split>_dataloader`.

    Raises:
        InputError: The settings or the data cannot be used, or the model has another scale.
    """
    loader = f"{split}_dataloader"
    with section(loader):
        dataset = build(DATASETS, config[loader]["dataset"], f"{loader}.dataset")
    if "scale" in config["model"]:
        with section("model.scale"):
            scale = Scale(**config["model"]["scale"])
        scale.check(dataset)
    return dataset
