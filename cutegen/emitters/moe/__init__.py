"""The MoE GEMM, the small kernels around an expert layer's GEMMs, and the plans of whole layers."""
