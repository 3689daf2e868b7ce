"""Checking and timing every schedule on the GPU at hand, for `cutegen check`."""
