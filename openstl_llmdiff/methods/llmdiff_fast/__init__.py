"""LLMDiff in one to four steps, on top of the motion prior."""
