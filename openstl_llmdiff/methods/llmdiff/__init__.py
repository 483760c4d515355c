"""LLMDiff as in the paper: a first forecast, refined into an ensemble by a diffusion model."""
