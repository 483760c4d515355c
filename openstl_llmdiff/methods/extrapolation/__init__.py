"""Forecasts that carry the latest frame along with its motion."""
