"""A validation sample of a tiled method, for TensorBoard."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from mmengine.hooks import Hook
from mmengine.runner import Runner
from numpy.typing import NDArray
from torch import Tensor

from openstl_llmdiff.core.encoding import MISSING
from openstl_llmdiff.core.scale import to_codes
from openstl_llmdiff.engine.loop import method_of
from openstl_llmdiff.products.colours import COLOURS, LEVELS, MISSING_COLOUR

_MISSING_RGB = tuple(bytes.fromhex(MISSING_COLOUR.removeprefix("#")))
_WHITE = 255


class PictureHook(Hook):
    """Gives the visualizer the first validation sample: observed, truth, and a member of each forecast."""

    def after_val_iter(
        self, runner: Runner, batch_idx: int, data_batch: dict[str, Any], outputs: Sequence[dict[str, Tensor]]
    ) -> None:
        """Draw the first sample of rank 0's first batch."""
        if batch_idx or runner.rank:
            return
        fields = outputs[0]
        rows = {"observed": data_batch["observed"][0], "truth": fields["truth"]}
        for name in method_of(runner).fields:
            first_member = fields[name][0]
            rows[name] = to_codes(first_member).clamp(max=MISSING - 1)
        for name, codes in rows.items():
            frames = codes[:, 0].byte().cpu().numpy()
            runner.visualizer.add_image(name, _side_by_side(frames), step=runner.iter)


def _side_by_side(codes: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """(T, H, W) codes -> one RGB picture, in which each frame has a white line to its right."""
    palette = np.array([*COLOURS, _MISSING_RGB], np.uint8)
    frames = palette[np.digitize(codes, LEVELS[1:])]
    with_lines = np.pad(frames, [(0, 0), (0, 0), (0, 1), (0, 0)], constant_values=_WHITE)
    return np.hstack(list(with_lines))
