"""What is derived from an ensemble's members, and the files that it is written to.

The names load on first use, since scores need the ensemble's products but none of the writers' libraries.
"""

from importlib import import_module
from typing import Any

_MODULE_OF = {
    "accumulate": "accumulation",
    "ensemble_mean": "ensemble",
    "ensemble_quantile": "ensemble",
    "exceedance_probability": "ensemble",
    "place_series": "writing",
    "probability_matched_mean": "ensemble",
    "read_places": "places",
    "write_forecast": "writing",
    "write_geotiffs": "writing",
    "write_map": "writing",
}

__all__ = list(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name in _MODULE_OF:
        return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
