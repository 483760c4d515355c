import numpy as np
import pytest

from openstl_llmdiff.evaluation import ScoreSpec, find_spec, register_score, verify
from openstl_llmdiff.evaluation.verification import FAMILIES


@pytest.mark.parametrize(
    ("key", "label", "lower_is_better"),
    [
        ("forecast/pod_16", "POD-16", False),
        ("stage1/mse", "MSE (1e-3)", True),
        ("hss_m", "HSS-M", False),
        ("fss4_74", "FSS4-74", False),
        ("sr_219", "Success ratio-219", False),
        ("bias_m", "Frequency bias-M", None),
        ("spread_skill", "Spread/skill", None),
        ("max16_crps_fair", "Fair CRPS, max 16", True),
        ("member_max16_csi_m", "One member's CSI-M, max 16", False),
        ("q70_mae", "MAE, quantile 0.7", True),
        ("forecast/csi_at_0.5", "CSI at 0.5", False),
        ("brier_at_-5", "Brier at -5", True),
    ],
)
def test_a_results_key_tells_its_label_and_direction(key, label, lower_is_better):
    spec = find_spec(key)
    assert (spec.label, spec.lower_is_better) == (label, lower_is_better)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_states_exactly_the_scores_that_it_computes(family):
    keys = verify(np.ones((1, 2, 1, 2, 2)), np.ones((1, 1, 2, 2)), families=[family]).compute()
    assert all(find_spec(key).accumulator is FAMILIES[family] for key in keys)
    assert {spec.name.replace("*", "m") for spec in FAMILIES[family].specs} <= keys.keys()


def test_any_metric_can_state_its_score():
    assert find_spec("forecast/sharpness") is None
    register_score(ScoreSpec("sharpness", "Sharpness", lower_is_better=False))
    assert find_spec("forecast/sharpness").lower_is_better is False
