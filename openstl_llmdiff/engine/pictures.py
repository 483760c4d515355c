"""A validation sample's frames, for TensorBoard."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from mmengine.hooks import Hook
from mmengine.runner import Runner
from numpy.typing import NDArray
from torch import Tensor

from openstl_llmdiff.core.encoding import MISSING
from openstl_llmdiff.core.scale import to_codes
from openstl_llmdiff.engine.loop import unwrapped
from openstl_llmdiff.products.colours import COLOURS, LEVELS, MISSING_COLOUR

_MISSING_RGB = tuple(bytes.fromhex(MISSING_COLOUR.removeprefix("#")))


class PictureHook(Hook):
    """Gives the visualizer the first validation sample: observed, truth, and a member of each forecast."""

    def after_val_iter(
        self, runner: Runner, batch_idx: int, data_batch: dict[str, Any], outputs: Sequence[dict[str, Tensor]]
    ) -> None:
        if batch_idx or runner.rank:
            return
        rows = {"observed": data_batch["observed"][0], "truth": outputs[0]["truth"]}
        for field in unwrapped(runner).fields:
            rows[field] = to_codes(outputs[0][field][0]).clamp(max=MISSING - 1)
        for name, codes in rows.items():
            runner.visualizer.add_image(name, _strip(codes[:, 0].byte().cpu().numpy()), step=runner.iter)


def _strip(codes: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """(T, H, W) codes -> RGB frames side by side, each with a white line to its right."""
    colours = np.array([*COLOURS, _MISSING_RGB], np.uint8)[np.digitize(codes, LEVELS[1:])]
    return np.hstack(list(np.pad(colours, [(0, 0), (0, 0), (0, 1), (0, 0)], constant_values=255)))
