"""The small kernels of a mixture-of-experts layer, and the plans of whole layers."""
