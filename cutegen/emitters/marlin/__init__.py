"""Marlin: GEMM on quantized weights (W4A16, W8A16 and W4A8), dense or for MoE layers."""

# Importing a schedule registers it. The first of a target serves every kind of call.
from cutegen.emitters.marlin import mma, wgmma, tma, dsl  # noqa: I001

__all__ = ["dsl", "mma", "tma", "wgmma"]
