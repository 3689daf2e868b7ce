"""Quantizing to FP8 e4m3 with one scale per block, or to 8 bits with one scale per token."""
