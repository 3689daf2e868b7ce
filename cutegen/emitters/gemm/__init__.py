"""W8A8 GEMMs with block or row scales: d = (a * a_scale) @ (b * b_scale).T"""

# Importing a schedule registers it. The opt-in ones come last, as they do in listings.
from cutegen.emitters.gemm import dsl, grouped, last_wave, mma, persistent, scaled, split_k

# isort: split
from cutegen.emitters.gemm import block_scaled, tcgen05

__all__ = [
    "block_scaled",
    "dsl",
    "grouped",
    "last_wave",
    "mma",
    "persistent",
    "scaled",
    "split_k",
    "tcgen05",
]
