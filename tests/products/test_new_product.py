"""What docs/architecture.md promises: a product is one new file and one line."""

import sys

import numpy as np
import xarray as xr

from openstl_llmdiff import products
from openstl_llmdiff.products.request import PRODUCTS

WETTEST = """
def wettest(members, quantity):
    return members.max("member").assign_attrs(long_name="wettest member", units=members.units)
"""


def test_a_new_product_is_in_every_output(make_forecast, showers, tmp_path, monkeypatch):
    (tmp_path / "wettest.py").write_text(WETTEST)
    monkeypatch.setattr(products, "__path__", [*products.__path__, str(tmp_path)])
    monkeypatch.setitem(PRODUCTS, "wettest", "wettest:wettest")
    files = {"geotiff": tmp_path, "map": tmp_path / "map.html"}
    products.write_forecast(make_forecast(showers[:, :2]), tmp_path / "f.nc", accumulate=[20], **files)
    del sys.modules["openstl_llmdiff.products.wettest"]

    stored = xr.load_dataset(tmp_path / "f.nc")
    np.testing.assert_allclose(stored.rain_rate_wettest, showers[:, :2].max(0), atol=0.01)
    assert "accumulation_20min_wettest" in stored
    assert (tmp_path / "rain_rate_wettest_+010min.tif").exists()
    assert "wettest" in (tmp_path / "map.html").read_text(encoding="utf-8")
