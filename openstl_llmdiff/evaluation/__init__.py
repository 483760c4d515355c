"""Scores of forecasts, mmengine metrics over them, the products that they score, and pictures."""

from openstl_llmdiff.evaluation.figure import draw_forecast
from openstl_llmdiff.evaluation.metrics import (
    CRPSMetric,
    CSIMetric,
    MSEMetric,
    ThresholdMetric,
    VerificationMetric,
)
from openstl_llmdiff.evaluation.specs import ScoreSpec, find_spec, register_score
from openstl_llmdiff.evaluation.verification import score, verify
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
    "ScoreSpec",
    "ThresholdMetric",
    "VerificationMetric",
    "draw_forecast",
    "ensemble_mean",
    "ensemble_quantile",
    "exceedance_probability",
    "find_spec",
    "probability_matched_mean",
    "register_score",
    "score",
    "verify",
]
