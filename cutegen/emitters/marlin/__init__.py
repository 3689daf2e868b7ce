"""Marlin: GEMM on quantized weights (W4A16, W8A16 and W4A8), dense or for MoE layers."""

# Importing a schedule registers it.
from cutegen.emitters.marlin import mma, wgmma

__all__ = ["mma", "wgmma"]
