"""cutegen.blockwise_gemm"""

from typing import Any, cast

import torch
from torch import Tensor

from cutegen._errors import ArgumentError
from cutegen.emitters.gemm.plan import plan_gemm
from cutegen.emitters.gemm.spec import BLOCK
from cutegen.ops import _checks as check
from cutegen.ops._checks import E4M3, FLOATS
from cutegen.ops._define import Op
from cutegen.ops._signature import Output, Outputs


def blockwise_gemm(
    a: Tensor,
    a_scale: Tensor,
    b: Tensor,
    b_scale: Tensor,
    *,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    accumulate: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Multiply FP8 matrices with block scales: (a * a_scale) @ (b * b_scale).T + bias.

    Args:
        a: [M, K] float8_e4m3fn activations. K is a multiple of 16.
        a_scale: [M, ceil(K / 128)] float32, with any strides.
        b: [N, K] float8_e4m3fn weights. N is a multiple of 8, and rows start on 16 bytes.
        b_scale: [ceil(N / 128), ceil(K / 128)] float32, with any strides.
        bias: [N] bfloat16, float16 or float32.
        out_dtype: bfloat16, float16 or float32. The default is the type of `out`, or bfloat16.
        accumulate: Add the result to what `out` holds.
        out: [M, N], to receive the result.

    Returns:
        The [M, N] result, summed in float32 and rounded once.
    """
    if accumulate is not False:
        check.flag("accumulate", accumulate)
        if out is None:
            raise ArgumentError("accumulate is True, so out must be given")
    if out_dtype is not None:
        check.dtype("out_dtype", out_dtype, FLOATS)
        if isinstance(out, Tensor):
            check.agrees(out_dtype, out)
    out_dtype = out_dtype or torch.bfloat16
    return cast(Tensor, _OP(out, a, a_scale, b, b_scale, bias, out_dtype, accumulate)[0])


def check_operands(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor) -> None:
    """Either may be a stack of matrices."""
    k, n = a.shape[-1], b.shape[-2]
    a_stack, b_stack = ("G, " * (x.dim() - 2) for x in (a, b))
    check.shape("b", b, (*b.shape[:-1], k), f"[{b_stack}N, K]")
    if k % 16:
        raise ArgumentError(f"a and b have K = {k}; it must be a multiple of 16")
    if n % 8:
        raise ArgumentError(f"b has N = {n}; it must be a multiple of 8")
    n_blocks, k_blocks = (n + BLOCK - 1) // BLOCK, (k + BLOCK - 1) // BLOCK
    check.dtype("a_scale", a_scale.dtype, [torch.float32])
    check.shape("a_scale", a_scale, (*a.shape[:-1], k_blocks), f"[{a_stack}M, ceil(K / 128)]")
    check.dtype("b_scale", b_scale.dtype, [torch.float32])
    blocks = *b.shape[:-2], n_blocks, k_blocks
    check.shape("b_scale", b_scale, blocks, f"[{b_stack}ceil(N / 128), ceil(K / 128)]")


def _check(call: Any) -> Outputs:
    check.matrix("a", call.a, [E4M3], "[M, K]")
    check.matrix("b", call.b, [E4M3], "[N, K]")
    check_operands(call.a, call.a_scale, call.b, call.b_scale)
    m, n = call.a.shape[0], call.b.shape[0]
    if call.bias is not None:
        check.dtype("bias", call.bias.dtype, FLOATS)
        check.shape("bias", call.bias, (n,), "[N]")
    if call.out is None:
        check.dtype("out_dtype", call.out_dtype, FLOATS)
        return {"out": Output((m, n), call.out_dtype)}
    check.dtype("out", call.out.dtype, FLOATS)
    check.shape("out", call.out, (m, n), "[M, N]")
    return {"out": Output((m, n), call.out.dtype)}


_OP = Op(
    "blockwise_gemm",
    "Tensor a, Tensor a_scale, Tensor b, Tensor b_scale, Tensor? bias, ScalarType out_dtype, "
    "bool accumulate",
    outputs=["out"],
    check=_check,
    plan=plan_gemm,
    fixed=["b", "b_scale", "bias"],
    unplanned=["out_dtype"],
    fp8=["a", "b"],
    without_out={"accumulate": False},
    with_out={"out_dtype": None},
)
