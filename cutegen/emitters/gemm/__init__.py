"""W8A8 GEMMs with block or row scales: d = (a * a_scale) @ (b * b_scale).T"""

# Importing a schedule registers it.
from cutegen.emitters.gemm import dsl, grouped, last_wave, mma, persistent, scaled, split_k

__all__ = ["dsl", "grouped", "last_wave", "mma", "persistent", "scaled", "split_k"]
