"""The fused kernels between a decoder layer's GEMMs and its attention."""
