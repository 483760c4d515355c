import numpy as np
import pytest

from openstl_llmdiff.core.units import Units, parse_units
from openstl_llmdiff.data import Scale


@pytest.mark.parametrize(
    ("text", "mm_per_hour"),
    [
        *[(text, 1) for text in ("mm/h", "mm h-1", "mm hr-1", "MM/HR", "mm.h^-1", "mm h**-1", "mm h⁻¹")],
        ("millimeters per hour", 1),
        ("mm/5min", 12),
        ("mm (5 min)-1", 12),
        ("mm/2.5min", 24),
        ("mm_h\N{MINUS SIGN}1", 1),
        ("kg.m-2.s-1", 3600),
        ("mm/day", 1 / 24),
        ("inches/hour", 25.4),
        ("kg m-2 s-1", 3600),
        ("kg/m^2/s", 3600),
        ("m s-1", 3.6e6),
        ("m/s", 3.6e6),
    ],
)
def test_spellings_of_a_rate(text, mm_per_hour):
    assert parse_units(text, "precip").to_linear(np.ones(1)) == pytest.approx([mm_per_hour])


def test_a_variables_name_settles_what_its_units_leave_open():
    assert parse_units("kg m-2", "precipitation_amount").quantity == "accumulation"
    assert parse_units("dBZe") == parse_units("DBZH") == Units("reflectivity")
    assert parse_units("kg/m²", "data").quantity == "vil"
    assert [parse_units(text, "wind") for text in ("m s-1", "m", "K", "1", "dBR")] == [None] * 5


def test_reflectivity_follows_the_z_r_relation():
    # Z = 200 at 1 mm/h, and 200 x 10^1.6 at 10 mm/h.
    dbz = np.array([23.0103, 39.0103, -32])
    np.testing.assert_allclose(Units("reflectivity").to_linear(dbz), [1, 10, 0], atol=1e-3)
    np.testing.assert_allclose(Units("reflectivity").from_linear(np.array([1.0, 10, 0])), dbz, rtol=1e-5)


@pytest.mark.parametrize(
    ("quantity", "units", "value"),
    [("rain_rate", "mm/h", 1), ("accumulation", "mm", 1 / 6), ("reflectivity", "dBZ", 23.0103)],
)
def test_one_millimetre_an_hour_is_the_same_code_on_every_rain_scale(quantity, units, value):
    scale = Scale(quantity, minutes=10, pixel_km=2)
    assert scale.units == units
    assert scale.from_physical(value) == pytest.approx(83.9, abs=1e-3)
    assert scale.to_physical(83.9) == pytest.approx(value, rel=1e-5)
