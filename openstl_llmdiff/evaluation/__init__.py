"""Products of an ensemble, scores of forecasts, mmengine metrics over them, and pictures."""

from openstl_llmdiff.evaluation.figure import draw_forecast
from openstl_llmdiff.evaluation.metrics import (
    CRPSMetric,
    CSIMetric,
    MSEMetric,
    ThresholdMetric,
    VerificationMetric,
)
from openstl_llmdiff.evaluation.scoring import score, verify
from openstl_llmdiff.products.ensemble import (
    ensemble_mean,
    ensemble_quantile,
    exceedance_probability,
    probability_matched_mean,
)

__all__ = [
    "CRPSMetric",
    "CSIMetric",
    "MSEMetric",
    "ThresholdMetric",
    "VerificationMetric",
    "draw_forecast",
    "ensemble_mean",
    "ensemble_quantile",
    "exceedance_probability",
    "probability_matched_mean",
    "score",
    "verify",
]
