"""Fused multi-head attention."""
