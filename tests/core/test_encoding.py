import math

import numpy as np
import pytest
import torch

from openstl_llmdiff.core.encoding import VIL_CURVE, LogRainEncoding


def test_the_vil_curve_is_sevirs_and_stops_at_79():
    codes = np.array([0, 5, 16, 133.0])
    expected = [0, 0, 14 / 90.66, math.exp(49.1 / 38.9)]
    assert VIL_CURVE.decode(codes) == pytest.approx(expected)
    assert VIL_CURVE.encode(np.array([*expected[1:], 500])) == pytest.approx([0, 16, 133, 254])


def test_rain_comes_back_up_to_500_mm_an_hour_and_missing_stays_missing():
    encoding = LogRainEncoding()
    rates = torch.tensor([0, 0.5, 500, math.nan])
    encoded = encoding.encode(rates)
    assert encoded[:3].tolist() == pytest.approx([0, math.log(2) / 3, math.log(1001) / 3])
    torch.testing.assert_close(encoding.decode(encoded), rates, equal_nan=True)
    assert encoding.decode(torch.tensor(-1.0)) == 0
