"""A GEMM with GELU and a residual in one kernel, in each of the dense formats."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import cutegen


@cutegen.generator.epilogue
def gelu_and_residual(value: Any, row: Any, column: Any, *, residual: Tensor) -> Any:
    return functional.gelu(value) + residual[row, column]


def gemms(x: Tensor, weight: Tensor) -> dict[str, tuple[Callable[..., Tensor], Tensor]]:
    """Return each GEMM with its operands, and their product in fp64."""
    a, a_scale = cutegen.quantize_fp8(x)
    b, b_scale = cutegen.quantize_fp8(weight, block=(128, 128))
    a_values = a.double() * a_scale.repeat_interleave(128, 1)
    b_values = b.double() * b_scale.repeat_interleave(128, 0).repeat_interleave(128, 1)
    blockwise = partial(cutegen.blockwise_gemm, a, a_scale, b, b_scale), a_values @ b_values.T

    (a, a_scale), (b, b_scale) = (cutegen.scaled_quantize(each, torch.int8) for each in (x, weight))
    product = (a.double() * a_scale) @ (b.double() * b_scale).T
    scaled = partial(cutegen.scaled_gemm, a, a_scale, b, b_scale), product

    int4 = cutegen.quantize_weight(weight, "int4")
    product = x.double() @ int4.dequantize().double().T
    marlin = partial(cutegen.marlin_gemm, x, cutegen.pack_weight(int4)), product
    return {"blockwise_gemm": blockwise, "scaled_gemm": scaled, "marlin_gemm": marlin}


def main(m: int = 200, n: int = 512, k: int = 1024) -> None:
    x, residual = (torch.randn(m, size, device="cuda", dtype=torch.bfloat16) for size in (k, n))
    weight = torch.randn(n, k, device="cuda") / k**0.5
    rows, columns = torch.arange(m, device="cuda")[:, None], torch.arange(n, device="cuda")
    for name, (gemm, product) in gemms(x, weight).items():
        result = gemm(epilogue=gelu_and_residual, epilogue_args={"residual": residual})
        expected = gelu_and_residual(product, rows, columns, residual=residual)  # in plain torch
        print(f"{name}: {(result - expected).norm() / expected.norm():.1e} from fp64")


if __name__ == "__main__":
    main()
