"""Trained models in files: the format, its migration and the shipped weights."""
