"""GEMM on quantised weights with 16-bit activations, and the MoE layer around it."""
