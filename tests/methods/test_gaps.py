"""Missing radar is not dry weather for a tiled method."""

import numpy as np
import pytest
import torch

from openstl_llmdiff.methods.extrapolation.method import Extrapolation
from openstl_llmdiff.methods.gaps import fill_gaps

SPEED = 3  # pixels a frame, to the east


@pytest.fixture
def rain():
    """Eight frames of widespread rain in mm/h, with cells in it."""
    step, y, x = np.ogrid[:8, :48, :96]
    cells = np.sin((x - SPEED * step) / 5) * np.sin(y / 6)
    return torch.from_numpy(4 + 2 * cells).float()


def stream(frames):
    shape = {"observed": 4, "predicted": 4, "height": 48, "width": 48}
    method = Extrapolation(shape, {"quantity": "rain_rate", "minutes": 10, "pixel_km": 2})
    return list(method.stream(frames, [30, 20, 10, 0], (1.8, 2.2), [10, 20, 30, 40], members=1, seed=0))


def test_a_gap_shows_the_same_air_as_another_frame_saw_it(rain):
    codes = 25 * rain[:4]
    codes[0, 10:30, 40:60] = codes[3, 20:40, 50:70] = 255
    error = (255 * fill_gaps(codes) - 25 * rain[:4]).abs()
    assert error.max() < 10  # the cells' amplitude is 50
    assert error[codes != 255].max() < 1e-4


@pytest.mark.parametrize("lost_frames", [1, 4])
def test_rain_goes_on_downwind_of_a_lost_radar_and_that_air_is_flagged(lost_frames, rain):
    frames = rain[:4].clone()
    frames[-lost_frames:, :, :40] = torch.nan
    last = stream(frames)[-1]
    assert 0.85 < last.members[0, :, 40:48].mean() / rain[-1, :, 40:48].mean() < 1.15
    # The air has come 12 pixels.
    assert last.unseen[8:-8, :50].all() and not last.unseen[8:-8, 55:].any()


def test_air_from_beyond_the_edge_is_unseen_and_the_motion_is_in_km_a_minute(rain):
    first, *_, last = stream(rain[:4])
    assert first.unseen[8:-8, :2].all() and not first.unseen[8:-8, 5:].any()
    assert last.unseen[8:-8, :10].all() and not last.unseen[8:-8, 15:].any()
    np.testing.assert_allclose(first.motion.mean((1, 2)), [SPEED * 2.2 / 10, 0], atol=0.04)
