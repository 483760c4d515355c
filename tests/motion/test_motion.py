import numpy as np
import pytest
import torch
from scipy import ndimage

from openstl_llmdiff.motion.advection import departure_points
from openstl_llmdiff.motion.flow import optical_flow
from openstl_llmdiff.motion.smoothing import smooth


def drifting(dx, dy, frames=4, size=(64, 64)):
    """A texture that moves by whole pixels, (1, frames, H, W)."""
    field = ndimage.gaussian_filter(np.random.RandomState(0).randn(400, 400), 4).clip(0) * 4
    corners = [(100 - dy * frame, 100 - dx * frame) for frame in range(frames)]
    return torch.tensor(np.stack([field[y : y + size[0], x : x + size[1]] for y, x in corners])).float()[None]


@pytest.mark.parametrize(("dx", "dy"), [(0, 0), (3, -2), (-8, 5)])
@pytest.mark.parametrize("size", [(64, 64), (51, 131)])
def test_the_flow_of_a_drifting_texture_is_its_drift(dx, dy, size):
    flow = optical_flow(drifting(dx, dy, size=size))[0]
    assert (flow - torch.tensor([dx, dy]).view(2, 1, 1)).abs().mean() < 0.1


def test_two_storms_keep_their_own_motions():
    halves = drifting(0, 3, size=(96, 128)), drifting(0, -3, size=(96, 128))
    down = optical_flow(torch.cat(halves, dim=-1))[0, 1]
    assert down[:, :64].mean().item() == pytest.approx(3, abs=0.3)
    assert down[:, -64:].mean().item() == pytest.approx(-3, abs=0.3)


def test_trajectories_bend_with_the_flow():
    flow = torch.zeros(1, 2, 9, 9)
    flow[:, 0, :, 5:], flow[:, 1, :, :5] = 2, 1
    assert [place[0, :, 8, 8].tolist() for place in departure_points(flow, 3)] == [[6, 8], [4, 8], [4, 7]]


@pytest.mark.parametrize(("sigma", "tolerance"), [(2, 1e-4), (8, 0.02)])
def test_smoothing_is_a_gaussian_filter(sigma, tolerance):
    image = drifting(0, 0, 1, (128, 144))
    wanted = torch.from_numpy(ndimage.gaussian_filter(image[0, 0].numpy(), sigma))
    assert (smooth(image, sigma)[0, 0] - wanted)[32:-32, 32:-32].abs().max() < tolerance
