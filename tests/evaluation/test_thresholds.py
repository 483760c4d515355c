"""Scores at thresholds in physical units. Codes are 83.9 + 38.9 ln(mm/h): 1 is 83.9, and 10 is 173.47."""

import math

import pytest
import torch

from openstl_llmdiff.core.errors import ConfigError
from openstl_llmdiff.evaluation import ThresholdMetric

SCALE = {"quantity": "rain_rate", "minutes": 10, "pixel_km": 2}


def scores(members, truth, thresholds, protocol="llmdiff", **scale):
    """Of (members, leads, pixels) and (leads, pixels) codes, as one sample for each pixel."""
    metric = ThresholdMetric(thresholds, SCALE | scale, protocol=protocol)
    members, truth = torch.tensor(members) / 255, torch.tensor(truth, dtype=torch.uint8)
    for forecast, observed in zip(members.unbind(-1), truth.unbind(-1), strict=True):
        metric.process(
            {}, [{"forecast": forecast[..., None, None, None], "truth": observed.view(-1, 1, 1, 1)}]
        )
    return {key.removeprefix("forecast/"): value for key, value in metric.evaluate(truth.shape[1]).items()}


def test_a_hand_counted_case_with_a_missing_pixel():
    # At 10 mm/h the mean has a hit, two misses and a false alarm, with probabilities 1, 1/2, 0 and 1.
    members = [[[200, 200, 0, 255, 200]], [[200, 0, 0, 255, 200]]]
    found = scores(members, [[200, 200, 200, 0, 255]], [10])
    expected = {"csi": 1 / 4, "pod": 1 / 3, "sr": 1 / 2, "bias": 2 / 3, "brier": 2.25 / 4}
    assert found == pytest.approx({f"{name}_at_10": value for name, value in expected.items()})


@pytest.mark.parametrize(
    ("quantity", "value", "stored"),
    [("rain_rate", 10, 173), ("rain_rate", 1, 84), ("reflectivity", 35, 151), ("accumulation", 0.5, 127)],
)
def test_a_stored_value_reaches_its_own_threshold_and_the_code_below_does_not(quantity, value, stored):
    found = scores([[[stored] * 2]], [[stored, stored - 1]], [value], quantity=quantity)
    assert (found[f"pod_at_{value}"], found[f"sr_at_{value}"]) == (1, 0.5)


def test_a_forecast_is_not_rounded():
    assert scores([[[83.85, 83.95]]], [[84, 84]], [1])["pod_at_1"] == 0.5


def test_flowcasts_rules_hold():
    members, truth = [[[200, 200, 84], [0, 0, 0]]], [[200, 200, 84], [200, 0, 0]]
    assert scores(members, truth, [1])["csi_at_1"] == 3 / 4
    assert scores(members, truth, [1], "flowcast")["csi_at_1"] == 1 / 2
    assert math.isnan(scores([[[84]]], [[84]], [1], "flowcast")["csi_at_1"])


@pytest.mark.parametrize("thresholds", [[0], [100], [math.nan], ["1"], [], 1])
def test_thresholds_that_codes_cannot_show_are_refused(thresholds):
    with pytest.raises(ConfigError, match=r"give a .*mm/h\.$"):
        ThresholdMetric(thresholds, SCALE)
