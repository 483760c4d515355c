"""What a test notes about its samples besides their scores."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from mmengine.dist import all_gather_object
from mmengine.hooks import Hook
from mmengine.runner import Runner
from torch import Tensor

from openstl_llmdiff.core.scale import to_codes
from openstl_llmdiff.evaluation import ensemble_mean


class SampleLogHook(Hook):
    """Notes which samples a test scores, and keeps the one with `example_id`.

    Attributes:
        ids: The samples that were scored.
        members: How many members the method gave.
        example: The example's "observed", "truth", "member" and "mean", as codes (T, H, W).
    """

    def __init__(self, example_id: str) -> None:
        self.example_id = example_id
        self.ids: set[str] = set()
        self.members = 0
        self.example: dict[str, np.ndarray] = {}

    def after_test_iter(
        self, runner: Runner, data_batch: dict[str, Any], outputs: Sequence[dict[str, Tensor]], **_: Any
    ) -> None:
        """Note the samples of a batch."""
        samples = zip(data_batch["id"], data_batch["observed"], outputs, strict=True)
        for sample_id, observed, fields in samples:
            self.ids.add(str(sample_id))
            self.members = len(fields["forecast"])
            if sample_id == self.example_id:
                members = to_codes(fields["forecast"]).cpu()
                rows = {"member": members[0], "mean": ensemble_mean(members)}
                rows |= {"observed": observed, "truth": fields["truth"]}
                # Rounding down keeps every pixel on its side of the colour levels.
                self.example = {name: frames[:, 0].byte().cpu().numpy() for name, frames in rows.items()}

    def after_test(self, runner: Runner) -> None:
        """Join the notes of all ranks."""
        for ids, members, example in all_gather_object((self.ids, self.members, self.example)):
            self.ids = self.ids | ids
            self.members = max(self.members, members)
            self.example = self.example or example
