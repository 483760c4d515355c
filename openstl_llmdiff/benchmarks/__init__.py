"""Speed measurements against the reference implementation and other peers."""

BENCHMARKS = (
    "attention",
    "norms",
    "count",
    "model",
    "nowcast",
    "hindcast",
    "forecast",
    "data",
    "scores",
    "memory",
    "startup",
)
"""Each is a module of this package whose `run(options)` yields a list of results for each case."""
