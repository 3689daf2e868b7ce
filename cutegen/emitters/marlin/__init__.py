"""Marlin: GEMM on quantized weights (W4A16, W8A16, W4A8 and W4A4), dense or for MoE layers."""

# Importing a schedule registers it. The first of a target serves every kind of call.
from cutegen.emitters.marlin import mma, wgmma, tma, fp4, dsl  # noqa: I001

__all__ = ["dsl", "fp4", "mma", "tma", "wgmma"]
