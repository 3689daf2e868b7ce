"""Measurements on a GPU. docs/benchmarks.md has the method and the figures."""
