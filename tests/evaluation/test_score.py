import math

import numpy as np
import pytest
import scoringrules
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from openstl_llmdiff.core.errors import DataError
from openstl_llmdiff.data import SEVIRDataset
from openstl_llmdiff.evaluation import blocks, score

THRESHOLDS = (16, 74, 133, 160, 181, 219)
CSI_NAMES = [f"csi_{code}" for code in THRESHOLDS]
QUICK = settings(max_examples=25, derandomize=True, database=None, deadline=None)


def score_pixels(members, truth):
    """One row of pixels: (M, W) and (W,)."""
    return score(np.array(members)[None, :, None, None], np.array(truth)[None, None, None])


def random_case(shape, seed=0, missing=0.2):
    random = np.random.default_rng(seed)
    truth = random.integers(0, 255, shape[:1] + shape[2:])
    return random.uniform(0, 255, shape), np.where(random.random(truth.shape) < missing, 255, truth)


def by_definition(ensemble, truth):
    """Every score of an ensemble from whole arrays, with NumPy and scoringrules."""
    valid = truth != 255
    fields = np.moveaxis(ensemble, 1, -1)
    members, y = fields[valid], truth[valid]
    mean, m = members.mean(-1), members.shape[-1]
    assert y.max() >= max(THRESHOLDS)
    csi = [((mean >= t) & (y >= t)).sum() / ((mean >= t) | (y >= t)).sum() for t in THRESHOLDS]
    d = np.where(valid[..., None], fields - fields.mean(-1, keepdims=True), np.nan)
    a = np.concatenate([d[:, :, :-1].ravel(), d[:, :, :, :-1].ravel()])
    b = np.concatenate([d[:, :, 1:].ravel(), d[:, :, :, 1:].ravel()])
    pairs = ~np.isnan(a + b)
    return dict(
        zip(CSI_NAMES, csi, strict=True),
        csi_m=np.mean(csi),
        mse=np.mean((mean - y) ** 2) / 255**2,
        mae=np.mean(abs(mean - y)) / 255,
        crps=scoringrules.crps_ensemble(y / 255, members / 255, estimator="nrg").mean(),
        crps_fair=scoringrules.crps_ensemble(y / 255, members / 255, estimator="fair").mean(),
        spread_skill=np.sqrt((m + 1) / m * members.var(-1, ddof=1).mean() / np.mean((mean - y) ** 2)),
        spread_correlation=np.corrcoef(a[pairs], b[pairs])[0, 1],
    )


def test_one_hit_and_two_misses():
    assert score_pixels([[200, 0, 0, 0]], [200, 200, 200, 0])["csi_133"] == 1 / 3


def test_counts_are_summed_over_leads_not_averaged():
    truth = np.zeros((1, 2, 1, 9))
    truth[0, 0], truth[0, 1, 0, 0] = 200, 200
    forecast = truth.copy()
    forecast[0, 1] = 0
    assert score(forecast[:, None], truth)["csi_133"] == 0.9


def test_no_event_is_undefined_and_csi_m_averages_the_rest():
    scores = score_pixels([[100, 20]], [100, 100])
    assert [scores[name] for name in CSI_NAMES] == pytest.approx([1, 0.5, *4 * [math.nan]], nan_ok=True)
    assert scores["csi_m"] == 0.75
    assert math.isnan(score_pixels([[0]], [0])["csi_m"])


def test_only_the_truth_masks():
    scores = score_pixels([[200, 255, 200]], [255, 0, 200])
    assert (scores["csi_133"], scores["mse"], scores["mae"], scores["crps"]) == (0.5, 0.5, 0.5, 0.5)


def test_with_no_truth_every_score_is_undefined():
    assert all(math.isnan(value) for value in score_pixels([[0, 9], [200, 0]], [255, 255]).values())


def test_crps_of_two_members_around_the_truth():
    scores = score_pixels([[0], [255]], [127.5])
    assert (scores["crps"], scores["crps_fair"]) == (0.25, 0)


def test_crps_with_members_tied_at_the_truth():
    assert score_pixels([[0], [0], [4], [8]], [0])["crps"] == pytest.approx(1.25 / 255)


def test_spread_skill_by_hand():
    # The variance is 200 and the mean's squared error 100.
    assert score_pixels([[10], [30]], [30])["spread_skill"] == pytest.approx(math.sqrt(3 / 2 * 200 / 100))


def test_calibrated_pixel_noise_has_unit_spread_and_no_correlation():
    draws = np.random.default_rng(0).normal(120, 15, (1, 4, 2, 100, 100))
    scores = score(draws[:, 1:], draws[:, 0])
    assert (scores["spread_skill"], scores["spread_correlation"]) == pytest.approx((1, 0), abs=0.02)


def test_departures_that_are_even_or_alternate_correlate_fully():
    assert score_pixels([[10, 50, 90], [30, 70, 110]], [0, 0, 0])["spread_correlation"] == 1
    assert score_pixels([[10, 30, 10], [30, 10, 30]], [0, 0, 0])["spread_correlation"] == -1


@pytest.mark.parametrize("pixels", [1, 40, 150, 300, 10_000])
@pytest.mark.parametrize("members", [2, 7])
def test_scores_match_their_definitions_however_a_sample_is_cut(monkeypatch, pixels, members):
    monkeypatch.setattr(blocks, "CPU_PIXELS", pixels)
    ensemble, truth = random_case((2, members, 3, 11, 13))
    assert score(ensemble, truth) == pytest.approx(by_definition(ensemble, truth), rel=1e-10)


@QUICK
@given(st.integers(2, 60), st.sampled_from([np.uint8, np.float32, np.float64]), st.integers(0, 1000))
def test_identical_members_score_exactly_as_one(members, dtype, seed):
    forecast, truth = random_case((1, 1, 2, 8, 8), seed)
    forecast[..., 0, :6] = THRESHOLDS
    forecast[..., 1, :6] = np.nextafter(THRESHOLDS, 0)
    one, many = (score(forecast.astype(dtype).repeat(m, axis=1), truth) for m in (1, members))
    assert many.pop("spread_skill") == 0
    assert math.isnan(many.pop("spread_correlation"))
    assert many == one


@QUICK
@given(st.sampled_from(THRESHOLDS), st.lists(st.integers(-16, 16), min_size=1, max_size=30))
def test_a_mean_exactly_on_a_threshold_reaches_it(code, steps):
    members = [[code + sign * step] for sign in (1, -1) for step in steps]
    assert score_pixels([*members, [code]], [code])[f"csi_{code}"] == 1


def test_a_missing_border_changes_no_score():
    ensemble, truth = random_case((2, 3, 2, 9, 9))
    border = [(0, 0), (0, 0), (2, 1), (1, 3)]
    padded = (
        np.pad(ensemble, [(0, 0), *border], constant_values=200),
        np.pad(truth, border, constant_values=255),
    )
    assert score(*padded) == pytest.approx(score(ensemble, truth), rel=1e-12)


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x.astype(np.float16),
        lambda x: x.astype(">u2"),
        lambda x: x[..., ::-1].copy()[..., ::-1],
        lambda x: np.broadcast_to(x, x.shape),
        np.asfortranarray,
        np.ndarray.tolist,
        torch.from_numpy,
        lambda x: torch.from_numpy(x).bfloat16().requires_grad_(),
        lambda x: torch.from_numpy(x).double(),
    ],
)
def test_any_real_array_gives_the_same_floats_and_is_left_unchanged(convert):
    ensemble, truth = (x.astype(np.uint8) for x in random_case((2, 3, 2, 6, 6)))
    inputs = convert(ensemble.copy()), convert(truth.copy())
    scores = score(*inputs)
    assert scores == score(ensemble, truth) == score(*inputs)
    assert {type(value) for value in scores.values()} == {float}


def test_working_memory_does_not_grow_with_the_grid():
    members = torch.zeros(()).expand(2, 2, 700, 1500)
    assert (
        max(block.codes.numel() for block in blocks.cut_blocks(members, members[0])) <= 3 * blocks.CPU_PIXELS
    )


@pytest.mark.parametrize(
    ("ensemble", "truth"),
    [
        ((2, 4, 8, 8), (2, 4, 8, 8)),
        ((2, 3, 4, 1, 8, 8), (2, 4, 1, 8, 8)),
        ((3, 2, 4, 8, 8), (2, 4, 8, 8)),
        ((2, 3, 4, 8, 8), (2, 1, 8, 8)),
        ((2, 0, 4, 8, 8), (2, 4, 8, 8)),
    ],
)
def test_wrong_shapes_are_refused(ensemble, truth):
    with pytest.raises(DataError, match=r"give \(samples, members, frames"):
        score(np.zeros(ensemble), np.zeros(truth))


@pytest.mark.parametrize(
    ("member", "truth", "message"),
    [
        (math.nan, 0, "forecast holds NaN"),
        (0, math.nan, "truth holds NaN.* code 255"),
        (255.5, 0, "forecast holds 255.5, outside"),
        (math.inf, 0, "forecast holds inf"),
        (0, -1, "truth holds -1.0, outside"),
        (1j, 0, "real numbers"),
    ],
)
def test_values_that_are_not_codes_are_refused(member, truth, message):
    with pytest.raises(DataError, match=message):
        score_pixels([[0, member]], [0, truth])


def test_a_numpy_mask_is_not_silently_dropped():
    with pytest.raises(DataError, match="masked"):
        score(np.zeros((1, 1, 1, 1, 2)), np.ma.masked_equal([[[[0, 7]]]], 7))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("members", [1, 7, 49])
def test_a_gpu_gives_the_cpus_scores(members):
    ensemble, truth = (torch.from_numpy(x).to(torch.uint8) for x in random_case((2, members, 3, 60, 70)))
    assert score(ensemble.cuda(), truth.cuda()) == pytest.approx(score(ensemble, truth), rel=1e-10)


def test_baselines_on_radar_mini(test_data):
    samples = list(SEVIRDataset(test_data / "radar-mini", "test", 4, 4, split_by="folder"))
    observed, truth = (
        torch.stack([sample[key][:, 0] for sample in samples]) for key in ("observed", "target")
    )
    lagged = observed[:, :, None].expand(-1, -1, 4, -1, -1)
    persistence, ensemble = score(lagged[:, -1:], truth), score(lagged, truth)
    csi = [0.334991, 0.223894, 0.167572, 0.176592, 0.164950, 0.095899, 0.193983]
    assert [persistence[name] for name in [*CSI_NAMES, "csi_m"]] == pytest.approx(csi, abs=5e-7)
    assert (persistence["mse"], persistence["mae"]) == pytest.approx((0.01783874, 0.05969672), abs=5e-9)
    assert (ensemble["crps"], ensemble["crps_fair"]) == pytest.approx((0.05045405, 0.04388821), abs=5e-9)


def test_persistence_on_real_sevir_sequences(test_data):
    vil = np.load(test_data / "sevir/sevir_vil_4x25x128x128.npz")["vil"]
    scores = score(vil[:, None, 12:13].repeat(12, axis=2), vil[:, 13:])
    assert scores["csi_m"] == pytest.approx(0.181299, abs=5e-7)
    assert (scores["mse"], scores["mae"]) == pytest.approx((0.02216430, 0.07358993), abs=5e-9)
