"""One module for each family of scores: its `ScoreSpec`s and the accumulator that computes them."""
