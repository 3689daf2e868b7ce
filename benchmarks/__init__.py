"""Measurements on a Hopper GPU. docs/benchmarks.md has the method and the figures."""
