import dataclasses
import math

import numpy as np
import pytest
import torch

from openstl_llmdiff.core.errors import ConfigError
from openstl_llmdiff.data import Scale, to_codes, to_unit

NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, NO_GPU])])
def test_every_observed_code_survives_the_model_scale_and_missing_is_dry(device):
    unit = to_unit(torch.arange(256, device=device).to(torch.uint8))
    assert unit.dtype == torch.float32
    assert unit[51].item() == pytest.approx(0.2)
    assert to_codes(unit).tolist() == [*range(255), 0]


def test_to_unit_leaves_float_input_as_it_was():
    codes = torch.tensor([255.0, 51.0])
    to_unit(codes)
    assert codes.tolist() == [255, 51]


def test_forecasts_are_clipped_but_not_rounded():
    assert to_codes(torch.tensor([-0.5, 0.5, 1.0, 1.5], dtype=torch.bfloat16)).tolist() == [
        0,
        127.5,
        255,
        255,
    ]


def test_the_curve_is_dry_then_linear_then_exponential():
    physical = Scale("vil", 5, 1).to_physical([0, 5, 6, 18, 19, 83.9, 122.8])
    assert physical == pytest.approx([0, 0, 0.044121, 0.176484, 0.188552, 1, math.e], abs=1e-6)


def test_the_thresholds_span_drizzle_to_downpour():
    scale = Scale("rain_rate", 10, 2)
    assert scale.to_physical([16, 219]) == pytest.approx([0.15, 32], rel=0.03)
    assert (scale.units, Scale("vil", 5, 1).units) == ("mm/h", "kg/m²")


def test_a_scale_is_stored_as_plain_data():
    record = dataclasses.asdict(Scale("vil", np.int64(5), np.float32(1)))
    assert record == {"quantity": "vil", "minutes": 5, "pixel_km": 1}
    assert [type(value) for value in record.values()] == [str, float, float]


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        (("dbz", 5, 1), "quantity"),
        (("vil", 0, 1), "minutes"),
        (("vil", "5", 1), "minutes"),
        (("vil", 5, math.nan), "pixel_km"),
    ],
)
def test_a_bad_scale_is_refused_by_name(arguments, name):
    with pytest.raises(ConfigError, match=name):
        Scale(*arguments)


def test_every_wet_code_survives_the_trip_through_physical_values():
    scale, codes = Scale("rain_rate", 10, 2), np.arange(6, 255)
    np.testing.assert_allclose(scale.from_physical(scale.to_physical(codes)), codes, atol=1e-9)
    assert scale.from_physical([0, 1e6]).tolist() == [0, 254]
