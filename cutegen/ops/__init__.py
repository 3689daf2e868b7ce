"""The PyTorch ops. Importing this package registers them as torch.ops.cutegen."""

from cutegen.ops.gemm import blockwise_gemm
from cutegen.ops.quantize import quantize_fp8

__all__ = ["blockwise_gemm", "quantize_fp8"]
