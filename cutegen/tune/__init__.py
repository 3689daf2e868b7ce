"""Timing a layer's candidates on the GPU at hand."""
