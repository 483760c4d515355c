"""Scores of forecasts, mmengine metrics over them, and pictures."""

from openstl_llmdiff.evaluation.figure import draw_forecast
from openstl_llmdiff.evaluation.metrics import CRPSMetric, CSIMetric, MSEMetric
from openstl_llmdiff.evaluation.scoring import score

__all__ = ["CRPSMetric", "CSIMetric", "MSEMetric", "draw_forecast", "score"]
