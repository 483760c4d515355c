import math
import pickle

import numpy as np
import pytest
import scoringrules
import torch
from numpy.lib.stride_tricks import sliding_window_view

from openstl_llmdiff.core.errors import ConfigError, DataError
from openstl_llmdiff.evaluation import (
    MSEMetric,
    VerificationMetric,
    blocks,
    counts,
    probability_matched_mean,
    score,
    verify,
)
from openstl_llmdiff.evaluation.metrics import StreamingMetric
from openstl_llmdiff.evaluation.protocols import PROTOCOLS
from openstl_llmdiff.evaluation.totals import LeadAccumulator, ratios
from openstl_llmdiff.evaluation.verification import Verification

THRESHOLDS = (16, 74, 133, 160, 181, 219)


def storms(shape=(2, 4, 2, 36, 41), seed=0):
    """Whole codes in patches, so that pooled fields vary too, with dry areas and many ties."""
    random = np.random.default_rng(seed)
    n, m, t, h, w = shape
    patches = random.uniform(-120, 250, (n, 1, t, 3, 3)) + random.normal(0, 30, (n, m + 1, t, 3, 3))
    fields = patches.repeat(16, -2).repeat(16, -1)[..., :h, :w] + random.normal(0, 20, (n, m + 1, t, h, w))
    fields = fields.clip(0, 254).round()
    return fields[:, 1:], fields[:, 0]


ENSEMBLE, TRUTH = storms()
HOLED = TRUTH.copy()
HOLED[0, 1, 3:6, 20], HOLED[1, 0, 30, 2] = 255, 255


def verify_pixels(members, truth, protocol="llmdiff"):
    return verify(np.array(members)[None, :, None, None], np.array(truth)[None, None, None], protocol)


def csi(forecast, truth, code):
    either = ((forecast >= code) | (truth >= code)).sum()
    return ((forecast >= code) & (truth >= code)).sum() / either if either else math.nan


def csi_m(forecast, truth):
    return np.mean([csi(forecast, truth, code) for code in THRESHOLDS if truth.max() >= code])


def pooled(fields, kind, size, stride):
    windows = sliding_window_view(fields, (size, size), (-2, -1))[..., ::stride, ::stride, :, :]
    return {"avg": np.mean, "max": np.max}[kind](windows, (-2, -1))


def test_one_hit_and_two_misses():
    scores = verify_pixels([[200, 0, 0, 0]], [200, 200, 200, 0]).compute()
    # HSS: 2 (1 * 1 - 2 * 0) / (3 * 3 + 1 * 1).
    assert [scores[f"{name}_133"] for name in ("pod", "sr", "bias", "hss")] == [1 / 3, 1, 1 / 3, 0.2]


def test_contingency_scores_fss_and_spectrum_match_pysteps():
    verification = pytest.importorskip("pysteps.verification")
    from pysteps.utils.spectral import rapsd

    scores, mean = verify(ENSEMBLE, TRUTH).compute(), ENSEMBLE.mean(1)
    for code in THRESHOLDS:
        theirs = verification.det_cat_fct(mean, TRUTH, code - 0.01)  # pysteps counts what is above
        wanted = [theirs["POD"], 1 - theirs["FAR"], theirs["BIAS"], theirs["HSS"]]
        assert [scores[f"{name}_{code}"] for name in ("pod", "sr", "bias", "hss")] == pytest.approx(wanted)
        for size in (1, 4, 16):
            sums = verification.fss_init(code, size)
            for pair in zip(mean.reshape(-1, 36, 41), TRUTH.reshape(-1, 36, 41), strict=True):
                verification.fss_accum(sums, *pair)
            assert scores[f"fss{size}_{code}"] == pytest.approx(verification.fss_compute(sums))
    for side in (32, 33):
        fields = {"truth": TRUTH, "member": ENSEMBLE, "mean": mean}
        spectrum = verify(ENSEMBLE[..., :side, :side], TRUTH[..., :side, :side]).curves()["spectrum"]
        for name, field in fields.items():
            frames = field[..., :side, :side].reshape(-1, side, side) / 255
            assert spectrum[name] == pytest.approx(np.mean([rapsd(x, np.fft) for x in frames], 0))


@pytest.mark.parametrize("shape", [(16, 40), (40, 16)])
def test_a_wave_has_its_power_at_its_wavelength_along_either_side(shape):
    wave = np.broadcast_to(100 + 50 * np.sin(np.arange(shape[1]) * np.pi / 4), (1, 1, *shape))
    spectrum = verify(wave[None], wave).curves()["spectrum"]
    assert spectrum["wavenumber"][1 + np.argmax(spectrum["truth"][1:])] == pytest.approx(1 / 8)


@pytest.mark.parametrize("protocol", ["llmdiff", "cascast"])
@pytest.mark.parametrize("kind", ["avg", "max"])
@pytest.mark.parametrize(("size", "paper_stride"), [(4, 2), (16, 4)])
def test_pooled_scores_skip_windows_with_a_missing_pixel(protocol, kind, size, paper_stride):
    scores = score(ENSEMBLE, HOLED, protocol, ["pooled_crps", "pooled_csi"])
    stride = paper_stride if protocol == "llmdiff" else size
    kept = pooled(HOLED, "max", size, stride) < 255
    members = np.moveaxis(pooled(ENSEMBLE, kind, size, stride), 1, -1)[kept] / 255
    truth = pooled(HOLED, kind, size, stride)[kept] / 255
    if protocol == "llmdiff":
        crps = scoringrules.crps_ensemble(truth, members, estimator="nrg")
    else:
        crps = scoringrules.crps_normal(truth, members.mean(-1), members.std(-1, ddof=1) + 1e-12)
    assert scores[f"{kind}{size}_crps"] == pytest.approx(crps.mean())

    kept = pooled(HOLED, "max", size, size) < 255
    mean, truth = (pooled(x, kind, size, size)[kept] for x in (ENSEMBLE.mean(1), HOLED))
    assert scores[f"{kind}{size}_csi_m"] == pytest.approx(csi_m(mean, truth))
    if (kind, size) == ("max", 16):
        members = pooled(ENSEMBLE, kind, size, size).swapaxes(0, 1)[:, kept]
        assert scores["member_max16_csi_m"] == pytest.approx(csi_m(members, truth))


@pytest.mark.parametrize(("name", "cells"), [("avg4_", 191), ("max16_", 93)])
def test_384_pixels_pool_to_the_papers_cells(name, cells):
    dry = np.zeros((1, 1, 384, 384), np.uint8)
    assert verify(dry[None], dry, families=["pooled_crps"]).totals[f"pooled_crps.{name}pixels"] == cells**2


def test_each_product_and_the_exceedance_probabilities_have_their_scores():
    scores, kept = verify(ENSEMBLE, HOLED).compute(), HOLED != 255
    members, truth = ENSEMBLE.swapaxes(0, 1), HOLED[kept]
    products = {f"q{p}": np.percentile(members, p, 0)[kept] for p in (50, 60, 70, 80, 90)}
    products |= {"member": members[:, kept], "pmm": probability_matched_mean(members * kept)[kept]}
    for name, product in products.items():
        error = (product - truth) / 255
        wanted = [csi_m(product.round(9), truth), np.mean(error**2), np.mean(abs(error))]
        assert [scores[f"{name}_{key}"] for key in ("csi_m", "mse", "mae")] == pytest.approx(wanted)
    for code in THRESHOLDS:
        brier = scoringrules.brier_score(1.0 * (truth >= code), (members[:, kept] >= code).mean(0))
        assert scores[f"brier_{code}"] == pytest.approx(brier.mean())


def test_reliability_by_hand():
    members, truth = [[200, 200, 200, 0, 200], [0, 0, 0, 0, 200]], [200, 0, 0, 0, 255]
    diagram = verify_pixels(members, truth).curves()["reliability"]["133"]
    assert (diagram["probability"], diagram["pixels"]) == ([0, 0.5, 1], [1, 3, 0])
    assert diagram["frequency"] == pytest.approx([0, 1 / 3, math.nan], nan_ok=True)


def test_tied_ranks_share_their_pixel():
    # The first truth ties with two members once they are whole, the second is above all, the third missing.
    members, truth = [[0, 1, 5], [0.3, 2, 5], [9, 3, 5]], [0, 7, 255]
    assert verify_pixels(members, truth).curves()["rank_histogram"] == pytest.approx([1 / 6] * 3 + [1 / 2])


@pytest.mark.parametrize(("protocol", "crps"), [("llmdiff", 0.25), ("cascast", 0.1652), ("flowcast", 0.1652)])
def test_crps_is_empirical_or_gaussian(protocol, crps):
    scores = verify_pixels([[0], [255]], [127.5], protocol).compute()
    assert (scores["crps"], scores["crps_fair"]) == pytest.approx((crps, 0), abs=5e-5)
    assert verify_pixels([[51], [51]], [0], protocol).compute()["crps"] == pytest.approx(0.2)


@pytest.mark.parametrize(("protocol", "wanted"), [("llmdiff", 0.9), ("cascast", 0.9), ("flowcast", 0.5)])
def test_only_flowcast_averages_lead_times_and_it_skips_dry_ones(protocol, wanted):
    truth = np.zeros((1, 3, 1, 9))
    truth[0, 0], truth[0, 1, 0, 0] = 200, 200
    totals = verify(truth[:, None] * np.array([1, 0, 0])[:, None, None], truth, protocol)
    assert totals.compute()["csi_133"] == totals.compute()["pod_133"] == wanted
    assert totals.curves()["by_lead"]["csi_133"] == pytest.approx([1, 0, math.nan], nan_ok=True)


@pytest.mark.parametrize(("protocol", "wanted"), [("cascast", 1), ("flowcast", 0.5)])
def test_only_flowcast_needs_a_code_above_the_threshold(protocol, wanted):
    assert verify_pixels([[133, 133.01, 0]], [134, 134, 0], protocol).compute()["csi_133"] == wanted


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_false_alarm_at_a_threshold_that_never_occurs_does_not_reverse_a_ranking(protocol):
    truth = np.zeros((1, 1, 16, 64))
    truth[..., :48] = 100
    # The better forecast misses nothing and is too heavy in one window. The other misses a third.
    better, worse = truth.copy(), truth.copy()
    better[..., :16], worse[..., :16] = 250, 0
    scores = [verify(x[:, None].repeat(2, 1), truth, protocol).compute() for x in (better, worse)]
    for key in ("csi_m", "avg16_csi_m", "member_max16_csi_m", "pmm_csi_m", "q90_csi_m", "pod_m"):
        assert [x[key] for x in scores] == pytest.approx([1, 2 / 3]), key
    assert [scores[0][key] for key in ("sr_m", "hss_m", "fss4_m", "csi_219")] == [1, 1, 1, 0]


def test_a_forecast_without_heavy_rain_has_no_success_where_the_truth_has_some():
    scores = verify_pixels([[20, 0]], [100, 0]).compute()
    assert (scores["sr_16"], scores["sr_m"]) == (1, 0.5)
    assert math.isnan(scores["sr_74"])


def test_flowcast_averages_the_same_lead_times_for_every_forecast():
    truth = np.array([200, 0]).reshape(1, 2, 1, 1)
    assert verify(np.full((1, 1, 2, 1, 1), 200), truth, "flowcast").compute()["csi_133"] == 1


@pytest.mark.parametrize("pixels", [100, 10_000])
def test_a_lead_time_scores_as_its_frames_do_alone(monkeypatch, pixels):
    monkeypatch.setattr(blocks, "CPU_PIXELS", pixels)
    by_lead = verify(ENSEMBLE, HOLED).curves()["by_lead"]
    alone = verify(ENSEMBLE[:, :, 1:], HOLED[:, 1:]).compute()
    assert {name: values[1] for name, values in by_lead.items()} == pytest.approx(alone, nan_ok=True)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_missing_border_changes_no_unpooled_score(protocol):
    border = [(0, 0), (0, 0), (2, 1), (1, 3)]
    ensemble = np.pad(ENSEMBLE, [(0, 0), *border], constant_values=200)
    plain = verify(ENSEMBLE, HOLED, protocol)
    framed = verify(ensemble, np.pad(HOLED, border, constant_values=255), protocol)
    wanted = {name: x for name, x in plain.compute().items() if "avg" not in name and "max" not in name}
    scores = framed.compute()
    assert {name: scores[name] for name in wanted} == pytest.approx(wanted, rel=1e-12)
    assert framed.curves()["rank_histogram"] == plain.curves()["rank_histogram"]


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize(("truth", "skill"), [(TRUTH, 1), (0 * TRUTH, math.nan)])
def test_perfect_and_all_dry_forecasts_get_exact_values(protocol, truth, skill):
    totals = verify(truth[:, None].repeat(3, 1), truth, protocol)
    for name, value in totals.compute().items():
        if any(part in name for part in ("crps", "mse", "mae", "brier")):
            assert value == 0, name
        elif name.endswith(("_m", "_16")):
            np.testing.assert_equal(value, skill, name)
    assert totals.curves()["rank_histogram"] == [0.25] * 4


def test_with_no_truth_every_score_is_undefined():
    assert np.isnan(list(verify(ENSEMBLE, 0 * TRUTH + 255).compute().values())).all()


def samples():
    return [
        {"forecast": torch.tensor(x[:, :, None] / 255).float(), "truth": torch.tensor(y[:, None]).byte()}
        for x, y in zip(ENSEMBLE, HOLED, strict=True)
    ]


@pytest.mark.parametrize("protocol", ["llmdiff", "flowcast"])
def test_the_metric_streams_every_score_and_keeps_the_windows_of_an_event_together(protocol):
    metric, (first, second) = VerificationMetric(protocol=protocol), samples()
    metric.process({"id": ["b:0", "a:0"]}, [first, second])
    metric.process({"id": ["b:12"]}, [second])
    wanted = verify(ENSEMBLE[[0, 1, 1]], HOLED[[0, 1, 1]], protocol).compute()
    assert list(metric.evaluate(3).values()) == pytest.approx(list(wanted.values()), nan_ok=True)
    assert metric.total.events.names == ["a", "b"]
    by_event = metric.total.scores(metric.total.events.stacked())
    wanted = verify(ENSEMBLE, HOLED, protocol).compute()
    for name in ("csi_m", "crps", "q70_csi_m", "max4_crps", "spread_skill"):
        assert by_event[name][1] == pytest.approx(wanted[name])


def test_an_event_adds_two_kilobytes_and_another_window_nothing():
    metric, sizes = VerificationMetric(), []
    for name in ("a:0", "a:1", "a:2", "a:3", "b:0", "b:1"):
        metric.process({"id": [name]}, samples()[:1])
        sizes.append(len(pickle.dumps(metric)))
    assert abs(sizes[3] - sizes[2]) < 500
    assert sizes[5] - sizes[3] < 2500


def test_totals_merge_only_with_their_like():
    totals = verify(ENSEMBLE[:1], TRUTH[:1])
    with pytest.raises(DataError, match="number of members"):
        totals.merge(verify(ENSEMBLE[1:, :2], TRUTH[1:]))
    with pytest.raises(ConfigError, match="different protocols"):
        totals.merge(verify(ENSEMBLE[1:], TRUTH[1:], "cascast"))
    totals.merge(verify(ENSEMBLE[1:], TRUTH[1:]))
    assert totals.compute() == pytest.approx(verify(ENSEMBLE, TRUTH).compute(), nan_ok=True)


@pytest.mark.parametrize("option", [{"protocol": "diffcast"}, {"families": "csi"}, {"families": []}])
def test_unknown_protocols_and_families_are_refused(option):
    with pytest.raises(ConfigError, match=r"cascast|pooled_crps"):
        score(ENSEMBLE, TRUTH, **option)


def test_channels_and_samples_of_other_lengths_add_up():
    one = {"forecast": torch.ones(1, 1, 2, 2, 2), "truth": torch.zeros(1, 2, 2, 2).byte()}
    three = {"forecast": torch.zeros(1, 3, 2, 2, 2), "truth": torch.zeros(3, 2, 2, 2).byte()}
    metric = MSEMetric()
    metric.process(None, [one, three])
    assert metric.evaluate(2)["forecast/mse"] == 0.25


def test_a_users_accumulator_becomes_a_metric():
    class MeanTruth(LeadAccumulator):
        def measure(self, block):
            return {"sum": block.truth.sum((-2, -1)), "pixels": block.pixels}

        def scores(self, totals):
            return {"truth": ratios(totals["sum"].sum(0), totals["pixels"].sum(0))}

    class MeanTruthMetric(StreamingMetric):
        accumulator = MeanTruth

    metric = MeanTruthMetric()
    metric.process(None, samples())
    assert metric.evaluate(2) == {"forecast/truth": pytest.approx(HOLED[HOLED != 255].mean())}


def test_no_block_waits_for_its_device():
    # A tensor on the meta device has no values, so reading one fails.
    members, truth = torch.zeros(3, 2, 20, 20, device="meta"), torch.zeros(2, 20, 20, device="meta")
    totals = Verification(PROTOCOLS["flowcast"])
    totals.update(next(blocks.cut_blocks(members, truth, unit=True, whole_frames=True)))
    assert {(total.device.type, len(total)) for total in totals.totals.values()} == {("meta", 2)}


def test_the_histogram_for_other_devices_counts_as_numpy_does(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    # A CPU's histc takes only floats.
    monkeypatch.setattr(torch.Tensor, "histc", lambda self, *bins: torch.histc(self.double(), *bins).long())
    wanted = [np.bincount(HOLED[:, lead].astype(int).ravel(), minlength=256) for lead in range(2)]
    np.testing.assert_array_equal(counts.histogram(torch.tensor(HOLED).byte(), 256), wanted)


def test_deterministic_mode_allows_the_histogram_for_other_devices():
    # The meta device refuses what CUDA refuses.
    codes = torch.zeros(2, 4, 4, dtype=torch.uint8, device="meta")
    torch.use_deterministic_algorithms(True)
    try:
        with pytest.raises(RuntimeError, match="deterministic"):
            codes.double().histc(256, 0, 256)
        assert counts.histogram(codes, 256).shape == (2, 256)
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.gpu
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_gpu_gives_the_cpus_results(protocol):
    cpu, gpu = verify(ENSEMBLE, HOLED, protocol), verify(torch.tensor(ENSEMBLE).cuda(), HOLED, protocol)
    torch.testing.assert_close(gpu.cpu().totals, cpu.totals)
