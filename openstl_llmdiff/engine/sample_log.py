"""What a test notes about its samples besides their scores."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from mmengine.dist import all_gather_object
from mmengine.hooks import Hook
from torch import Tensor

from openstl_llmdiff.core.scale import to_codes
from openstl_llmdiff.evaluation import ensemble_mean


class SampleLog(Hook):
    """The ids that were scored, how many members the model gave, and the codes (T, H, W) of one example."""

    def __init__(self, example_id: str) -> None:
        self.example_id = example_id
        self.ids: set[str] = set()
        self.members = 0
        self.example: dict[str, np.ndarray] = {}

    def after_test_iter(
        self, runner: Any, data_batch: dict[str, Any], outputs: Sequence[dict[str, Tensor]], **_: Any
    ) -> None:
        for name, observed, fields in zip(data_batch["id"], data_batch["observed"], outputs, strict=True):
            self.ids.add(str(name))
            self.members = len(fields["forecast"])
            if name == self.example_id:
                members = to_codes(fields["forecast"])
                rows = {"member": members[0], "mean": ensemble_mean(members)}
                rows |= {"observed": observed, "truth": fields["truth"]}
                # Rounding down keeps every pixel on its side of the colour levels.
                self.example = {key: frames[:, 0].byte().cpu().numpy() for key, frames in rows.items()}

    def after_test(self, runner: Any) -> None:
        for ids, members, example in all_gather_object((self.ids, self.members, self.example)):
            self.ids = self.ids | ids
            self.members = max(self.members, members)
            self.example = self.example or example
