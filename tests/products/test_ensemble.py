import numpy as np
import pytest
import torch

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
        (MEMBERS * np.nan, 0.5, "NaN"),
        (np.ma.masked_less(MEMBERS, 99), 0.5, "masked"),
    ],
)
def test_bad_members_and_levels_are_refused(members, level, message):
    with pytest.raises(InputError, match=message):
        ensemble_quantile(members, level)
