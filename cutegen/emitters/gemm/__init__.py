"""FP8 blockwise GEMM, dense and grouped: d = (a * a_scale) @ (b * b_scale).T"""

# Importing a schedule registers it.
from cutegen.emitters.gemm import grouped, mma, persistent, split_k

__all__ = ["grouped", "mma", "persistent", "split_k"]
