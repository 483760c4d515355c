"""From a config to the dataset of one of its splits."""

from typing import Any

from openstl_llmdiff.core.scale import Scale
from openstl_llmdiff.core.settings import Settings, build, section
from openstl_llmdiff.radar.frames import Radar
from openstl_llmdiff.registry import DATASETS


def build_dataset(config: Settings, split: str, archive: Radar | None = None) -> Any:
    """The dataset of the config's `<split>_dataloader`. An open `archive` stands in for its `root`.

    Raises:
        InputError: The settings or the data cannot be used, or the model has another scale.
    """
    loader = f"{split}_dataloader"
    with section(loader):
        settings = config[loader]["dataset"]
        if archive is not None:
            settings = {**settings, "root": archive}
        dataset = build(DATASETS, settings, f"{loader}.dataset")
    if "scale" in config["model"]:
        with section("model.scale"):
            scale = Scale(**config["model"]["scale"])
        scale.check(dataset)
    return dataset
