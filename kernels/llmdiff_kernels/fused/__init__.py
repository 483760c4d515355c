"""The Triton implementation. Importing any module of this package imports Triton."""
