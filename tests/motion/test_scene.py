import pytest
import torch

from openstl_llmdiff.motion.advection import pixel_coordinates
from openstl_llmdiff.motion.scene import (
    ADVECTED_RAIN,
    ADVECTED_SEEN,
    INPUTS,
    SEEN_HERE,
    VECTORS,
    Scene,
    SceneSettings,
)

SETTINGS = SceneSettings()


def cells_of(frames, pixel_km=(2, 2)):
    return torch.stack([SETTINGS.to_cells(frame, pixel_km) for frame in frames])


@pytest.mark.parametrize(
    ("ages", "chosen"),
    [
        (list(range(30, -1, -5)), [30, 20, 10, 0]),
        (list(range(30, -1, -6)), [30, 18, 12, 0]),
        ([30, 15, 0], [30, 15, 15, 0]),
        ([2, 0], [2, 2, 2, 0]),
    ],
)
def test_the_frames_nearest_to_each_age_are_chosen(ages, chosen):
    assert [ages[index] for index in SETTINGS.choose_frames(ages)] == chosen


@pytest.mark.parametrize(
    ("ages", "tolerance"),
    # In 2 minutes the rain moves by a third of the broad flow's cell.
    [([30, 20, 10, 0], 0.08), ([30, 15, 15, 0], 0.08), ([25, 25, 5, 0], 0.08), ([2, 2, 2, 0], 0.15)],
)
def test_both_flows_find_the_speed_whatever_the_gaps(drifting_rain, ages, tolerance):
    cells = cells_of(drifting_rain([-age for age in ages], east=1.2, south=-0.6))
    km_a_minute = SETTINGS.estimate_flows(cells, ages) * SETTINGS.cell_km
    assert km_a_minute.mean((2, 3)).tolist() == [pytest.approx([1.2, -0.6], abs=tolerance)] * 2


def test_the_edge_of_coverage_does_not_hold_the_flow_back(drifting_rain):
    frames = drifting_rain([-30, -20, -10, 0])
    frames[:, :, 50:80] = torch.nan
    east = SETTINGS.estimate_flows(cells_of(frames), [30, 20, 10, 0])[0, 0] * SETTINGS.cell_km
    assert east[:, 20:45].mean().item() == pytest.approx(0.6, abs=0.03)


def test_missing_pixels_do_not_dilute_a_cell():
    frame = torch.full((40, 40), 5.0)
    frame[::2, ::2] = torch.nan
    rain, seen = SETTINGS.rain_and_seen(cells_of([frame], (1, 1)))
    torch.testing.assert_close(SETTINGS.encoding.decode(rain), torch.full((1, 10, 10), 5.0))
    assert (seen == 1).all()


def test_the_inputs_hold_the_rain_of_the_lead_time_and_say_where_air_flows_in(drifting_rain):
    ages = [30, 20, 10, 0]
    *cells, later = cells_of(drifting_rain([-30, -20, -10, 0, 60], east=0.8, south=0))
    cells = torch.stack(cells)
    flows = SETTINGS.estimate_flows(cells, ages)
    points = pixel_coordinates(cells)[None]
    departures = SETTINGS.trace_back(flows, points.expand(2, -1, -1, -1), 60)
    inputs = Scene(SETTINGS, cells, ages, flows).inputs(points, departures)

    truth = SETTINGS.rain_and_seen(later[None])[0][0]
    assert len(inputs) == INPUTS == VECTORS.stop
    assert (inputs[ADVECTED_RAIN] - truth)[:, 14:].abs().mean() < 0.1 * truth.mean()
    # 48 km are 12 cells.
    assert inputs[ADVECTED_SEEN, :, :11].max() == 0
    assert inputs[ADVECTED_SEEN, 1:-1, 13:].min() == 1
    assert inputs[ADVECTED_RAIN, :, :11].min() > 0
    assert (inputs[SEEN_HERE] == 1).all()


def test_a_shower_that_is_born_after_a_dry_frame_keeps_its_own_speed():
    x, y = pixel_coordinates(torch.empty(96, 96))
    # It moves east by 1.5 km in the last 15 minutes.
    shower = [8 * torch.exp(-((x - east) ** 2 + (y - 48) ** 2) / 50) for east in (47.25, 48)]
    shower = [SETTINGS.without_drizzle(frame) for frame in shower]
    frames = [torch.zeros(96, 96), shower[0], shower[0], shower[1]]
    cells_a_minute = SETTINGS.estimate_flows(cells_of(frames), [30, 15, 15, 0])[:, :, 24, 24]
    torch.testing.assert_close(4 * cells_a_minute, torch.tensor([[0.1, 0]] * 2), atol=0.03, rtol=0)
