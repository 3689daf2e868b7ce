"""The PyTorch ops. Importing this package registers them as torch.ops.cutegen."""

from cutegen.ops.gemm import blockwise_gemm
from cutegen.ops.marlin import marlin_gemm, marlin_moe_gemm
from cutegen.ops.moe import fused_moe, moe_align
from cutegen.ops.quantize import quantize_fp8

__all__ = [
    "blockwise_gemm",
    "fused_moe",
    "marlin_gemm",
    "marlin_moe_gemm",
    "moe_align",
    "quantize_fp8",
]
