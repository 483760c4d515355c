import json
import runpy

import numpy as np
import pytest
import scoringrules

from openstl_llmdiff.core.errors import ConfigError
from openstl_llmdiff.evaluation import find_spec, rain_blocks
from openstl_llmdiff.evaluation.composite import CaseScorer, decode_picture, summarise


def showers(members=5, leads=4, shape=(37, 45), seed=0):
    """Members (M, T, H, W) and truth (T, H, W) in mm/h: half is dry, and the north is dry in all."""
    fields = np.random.default_rng(seed).normal(0, 3, (1 + members, leads, *shape)).clip(0).astype(np.float32)
    fields[..., :9, :] = 0
    return fields[1:], fields[0]


def score_case(members, truth, minutes=30, pixel_km=2, thresholds=(1, 5)):
    members, truth = np.asarray(members, np.float32), np.asarray(truth, np.float32)
    scorer = CaseScorer(
        np.isfinite(truth).all(0), minutes * np.arange(1, len(truth) + 1), pixel_km, thresholds
    )
    for lead in range(len(truth)):
        scorer.add(members[:, lead], truth[lead])
    return json.loads(json.dumps(scorer.result(), allow_nan=False))


def crps(members, truth):
    return scoringrules.crps_ensemble(truth, np.moveaxis(members, 0, -1), estimator="nrg").mean()


@pytest.mark.parametrize(("members", "pixel_km", "block"), [(5, 2, 400), (1, 1.06, 2**16), (2, 0.5, 1)])
def test_the_scores_are_those_of_the_benchmarks_yardstick(test_data, monkeypatch, members, pixel_km, block):
    yardstick = runpy.run_path(str(test_data / "tools" / "verify.py"))
    monkeypatch.setattr(rain_blocks, "_STRIP_PIXELS", block)
    forecast, truth = showers(members)
    truth[1, 20:23, 5:9], truth[3, :, 40:], forecast[0, :, 30, :20] = np.nan, np.nan, np.nan
    wanted = yardstick["score"](forecast, np.zeros_like(truth), truth, 30, pixel_km)
    scores = score_case(forecast, truth, 30, pixel_km)["scores"]
    for key in (*yardstick["LOSSES"], *yardstick["AMOUNTS"]):
        assert scores[key] == pytest.approx(wanted[key] / wanted.get(f"true_{key}", 1), rel=1e-4), key


def test_crps_and_brier_match_scoringrules_and_leave_the_input_alone():
    members, truth = showers()
    scores = score_case(members, truth)["scores"]
    np.testing.assert_array_equal(members, showers()[0])
    hours = [x.reshape(*x.shape[:-3], 2, 2, 37, 45).mean(-3) for x in (members, truth)]
    tiles = [x[..., :32, :40].reshape(*x.shape[:-2], 4, 8, 5, 8) for x in (members, truth)]
    wanted = {
        "crps_mm": crps(members, truth),
        "crps_log": crps(np.log1p(members), np.log1p(truth)),
        "crps_hourly": crps(*hours),
        "crps_mean16": crps(*(x.mean((-3, -1)) for x in tiles)),
        "crps_max16": crps(*(np.log1p(x.max((-3, -1))) for x in tiles)),
        "brier_1": scoringrules.brier_score(1.0 * (truth >= 1), (members >= 1).mean(0)).mean(),
        "brier_at_5": scoringrules.brier_score(1.0 * (truth >= 5), (members >= 5).mean(0)).mean(),
    }
    assert {key: scores[key] for key in wanted} == pytest.approx(wanted, rel=1e-4)
    assert all(find_spec(key) for key in scores)


@pytest.mark.parametrize(("pixel_km", "window"), [(2, 8), (1.06, 15), (20, 1)])
def test_csi_and_fss_of_the_mean_match_pysteps(pixel_km, window):
    verification = pytest.importorskip("pysteps.verification")
    members, truth = showers(2, shape=(60, 70))
    members[..., :25], truth[..., :25] = 0, 0
    scores, mean = score_case(members, truth, pixel_km=pixel_km)["scores"], members.mean(0)
    for threshold in 1, 5:
        assert scores[f"csi_at_{threshold}"] == pytest.approx(
            verification.det_cat_fct(mean, truth, threshold)["CSI"]
        )
        sums = verification.fss_init(threshold, window)
        for pair in zip(mean, truth, strict=True):
            verification.fss_accum(sums, *pair)
        assert scores[f"fss_at_{threshold}"] == pytest.approx(verification.fss_compute(sums))


def test_a_step_that_straddles_the_hour_is_shared_between_its_hours():
    # Steps of 40 minutes at 3, 6 and 9 mm/h give 2 + 2 mm, then 2 + 6 mm.
    members = np.array([3, 6, 9]).reshape(1, 3, 1, 1)
    result = score_case(members, np.zeros((3, 1, 1)), minutes=40)
    assert summarise([result], [1, 5])["by_lead"]["crps_hourly"] == [None, pytest.approx(4), pytest.approx(8)]
    assert "crps_hourly" not in score_case(members, np.zeros((3, 1, 1)), minutes=10)["scores"]


def test_losses_are_means_over_cases_while_counts_and_amounts_are_summed():
    # One pixel with a hit that is 2 too heavy, and four pixels with one miss of 4.
    small = score_case([[[[4]]]], [[[2]]])
    large = score_case([[[[0, 0, 0, 0]]]], [[[4, 0, 0, 0]]])
    scores = summarise([small, large], [1, 5])["scores"]
    assert (scores["crps_mm"], scores["brier_1"]) == ((2 + 1) / 2, (0 + 1 / 4) / 2)
    assert (scores["csi_at_1"], scores["volume"]) == (1 / 2, pytest.approx((4 + 0) / (2 + 1)))
    assert (scores["csi_at_5"], scores["crps_max16"], scores["rough_16"]) == (None, None, None)


def test_reliability_by_hand():
    members, truth = [[[[2, 2, 2, 0, 2]]], [[[0, 0, 0, 0, 2]]]], [[[2, 0, 0, 0, np.nan]]]
    diagram = summarise([score_case(members, truth)], [1, 5])["reliability"]["1"]
    assert diagram == {"probability": [0, 0.5, 1], "frequency": [0, 1 / 3, None], "pixels": [1, 3, 0]}


def test_without_a_valid_pixel_every_score_is_undefined():
    assert set(score_case(np.ones((2, 2, 3, 3)), np.full((2, 3, 3), np.nan))["scores"].values()) == {None}


def test_a_case_keeps_a_small_picture_of_the_hour():
    members, truth = showers(2, shape=(200, 330))
    truth[0, :, :3] = np.nan
    picture = score_case(members, truth)["picture"]
    assert picture["minutes"] == 60
    for name, frame in {"truth": truth[1], "member": members[0, 1], "mean": members[:, 1].mean(0)}.items():
        rates = decode_picture(picture[name])
        assert np.isnan(rates[:, 0]).all()
        np.testing.assert_allclose(rates[:, 1:], frame[::3, 3::3], rtol=0.02, atol=0.04)


@pytest.mark.parametrize("thresholds", [[], [0], [-1], [float("nan")], [float("inf")], ["1"]])
def test_thresholds_that_are_no_rain_rates_are_refused(thresholds):
    with pytest.raises(ConfigError, match="above 0 mm/h"):
        CaseScorer(np.ones((2, 2), bool), [5], 1, thresholds)


def test_read_only_flipped_and_double_arrays_score_the_same():
    members, truth = showers(2, leads=2)
    scorer = CaseScorer(np.ones((37, 45), bool), [30, 60], 2, (1, 5))
    for lead in range(2):
        flipped = members[:, lead, ::-1].copy()[:, ::-1]
        scorer.add(np.broadcast_to(flipped, flipped.shape), truth[lead].astype(float))
    assert scorer.result() == score_case(members, truth)
