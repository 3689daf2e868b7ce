"""FP8 blockwise GEMM: d = (a * a_scale) @ (b * b_scale).T"""
