"""The products that `predict` writes. Each takes the members (member, y, x) of a `Quantity`."""

import xarray as xr

from openstl_llmdiff.products.ensemble import ensemble_mean, ensemble_quantile, exceedance_probability
from openstl_llmdiff.products.request import Quantity


def mean(members: xr.DataArray, quantity: Quantity) -> xr.DataArray:
    """The members' mean, (y, x)."""
    return ensemble_mean(members)


def probability(members: xr.DataArray, quantity: Quantity) -> xr.DataArray:
    """The share of members that reach each of the quantity's thresholds, (threshold, y, x)."""
    return exceedance_probability(members, quantity.thresholds)


def quantile(members: xr.DataArray, quantity: Quantity) -> xr.DataArray | None:
    """The quantity's quantiles, (quantile, y, x), or None if none are wanted."""
    return ensemble_quantile(members, quantity.quantiles) if quantity.quantiles else None
