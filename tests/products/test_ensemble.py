import numpy as np
import pytest
import torch
import xarray as xr

from openstl_llmdiff import InputError
from openstl_llmdiff.evaluation import (
    ensemble_mean,
    ensemble_quantile,
    exceedance_probability,
    probability_matched_mean,
)

MEMBERS = np.random.default_rng(0).integers(0, 256, (5, 2, 6, 7), dtype=np.uint8)


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy, lambda x: x.astype(">f8")])
def test_products_match_numpy_and_keep_the_kind_of_array(convert):
    members = convert(MEMBERS)
    pairs = [
        (ensemble_mean(members), MEMBERS.mean(0)),
        (exceedance_probability(members, 133), (MEMBERS >= 133).mean(0)),
        *(
            (ensemble_quantile(members, q), np.quantile(MEMBERS.astype(float), q, 0))
            for q in (0, 0.5, 0.7, 1)
        ),
    ]
    for ours, wanted in pairs:
        assert type(ours) is type(members)
        np.testing.assert_allclose(np.asarray(ours), wanted, rtol=1e-5)


def test_the_probability_matched_mean_by_hand():
    # The pixels' sums are 30, 160 and 80. All values in order are 0 0 0, 10 20 30, 40 80 90.
    members = np.array([[[0, 90, 0]], [[10, 30, 80]], [[20, 40, 0]]])
    assert probability_matched_mean(members).tolist() == [[0, 80, 20]]


def test_matching_keeps_frames_apart_and_equal_members_as_they_are():
    alone = [probability_matched_mean(MEMBERS[:, frame]) for frame in range(2)]
    np.testing.assert_array_equal(probability_matched_mean(MEMBERS), alone)
    np.testing.assert_array_equal(probability_matched_mean(MEMBERS[:1].repeat(4, 0)), MEMBERS[0])


def test_a_product_shares_no_memory_with_its_members():
    members = torch.ones(1, 2, 2)
    ensemble_mean(members).zero_()
    assert members.all()


@pytest.mark.parametrize(
    ("members", "level", "message"),
    [
        (MEMBERS, 70, "from 0 to 1"),
        (MEMBERS[0, 0], 0.5, "height, width"),
        (MEMBERS[:0], 0.5, "no axis empty"),
        (MEMBERS + np.inf, 0.5, "infinite"),
        (xr.DataArray(MEMBERS), 0.5, "axis named 'member'"),
    ],
)
def test_bad_members_and_levels_are_refused(members, level, message):
    with pytest.raises(InputError, match=message):
        ensemble_quantile(members, level)


@pytest.mark.parametrize("convert", [np.asarray, np.ma.masked_invalid, torch.from_numpy])
def test_a_pixel_that_any_member_lacks_is_missing_and_changes_no_other(convert):
    members = MEMBERS.astype(float)
    members[:, :, 0, :4] = members[2, :, 0, 4:] = np.nan
    for product in (
        ensemble_mean,
        probability_matched_mean,
        lambda values: ensemble_quantile(values, 0.1),
        lambda values: exceedance_probability(values, 100),
    ):
        result = np.asarray(product(convert(members)))
        assert np.isnan(result[:, 0]).all()
        np.testing.assert_allclose(result[:, 1:], product(members[:, :, 1:]))


def test_an_xarray_keeps_its_labels_wherever_its_members_are(monkeypatch):
    monkeypatch.setattr("openstl_llmdiff.products.ensemble.BLOCK_VALUES", 50)
    members = xr.DataArray(
        MEMBERS, {"x": np.arange(7) * 2}, ("member", "time", "y", "x"), attrs={"units": "mm"}
    )
    members = members.transpose("time", "y", "member", "x")
    xr.testing.assert_allclose(ensemble_mean(members), members.mean("member"))
    quantiles = ensemble_quantile(members, [0.1, 0.5])
    xr.testing.assert_allclose(quantiles, members.astype(float).quantile([0.1, 0.5], "member"))
    shares = exceedance_probability(members, 100)
    xr.testing.assert_allclose(shares, (members >= 100).mean("member").assign_coords(threshold=100))
    assert (quantiles.units, shares.units, shares.threshold.units) == ("mm", "1", "mm")


@pytest.mark.parametrize("count", [1, 2, 3, 7, 20, 32, 33, 300])
def test_ensembles_of_any_size_on_a_large_grid_match_numpy(count):
    members = np.random.default_rng(0).integers(0, 50, (count, 90, 100)).astype(np.float32)
    np.testing.assert_allclose(
        ensemble_quantile(members, np.linspace(0, 1, count)), np.sort(members, 0), atol=1e-5
    )
    np.testing.assert_allclose(exceedance_probability(members, 2), (members >= 2).mean(0), rtol=1e-6)
