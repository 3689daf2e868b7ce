"""cutegen.blockwise_gemm"""

from collections.abc import Callable, Mapping
from typing import Any, cast

import torch
from torch import Tensor

from cutegen._errors import ArgumentError
from cutegen.core.expr import EPILOGUE
from cutegen.emitters.gemm.plan import plan_gemm
from cutegen.emitters.gemm.spec import BLOCK
from cutegen.ops import _checks as check
from cutegen.ops._checks import E4M3, FLOATS
from cutegen.ops._define import Op
from cutegen.ops._functions import TracedOp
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
    epilogue: Callable[..., Any] | None = None,
    epilogue_args: Mapping[str, Any] | None = None,
) -> Tensor:
    """Multiply FP8 matrices with block scales: `(a * a_scale) @ (b * b_scale).T + bias`.

    This is the W8A8 GEMM of DeepSeek-V3 and DeepGEMM, with a scale for each 1 x 128 block of `a`
    and each 128 x 128 block of `b`. `quantize_fp8` makes both operands.

    Args:
        a: [M, K] float8_e4m3fn activations. M may be 0, and K is a multiple of 16. The tensor is
            copied unless its rows are contiguous and start on 16 bytes.
        a_scale: [M, ceil(K / 128)] float32, with any strides. Column-major is the fastest.
        b: [N, K] float8_e4m3fn weights. N is a multiple of 8. Rows must be contiguous and start on
            16 bytes.
        b_scale: [ceil(N / 128), ceil(K / 128)] float32, with any strides.
        bias: [N] bfloat16, float16 or float32.
        out_dtype: bfloat16, float16 or float32. The default is the dtype of `out`, or bfloat16.
        accumulate: Add the result to what `out` holds.
        out: [M, N], to receive the result. It is written through a copy unless its rows are
            contiguous and start on 16 bytes.
        epilogue: A function `(value)` or `(value, row, column)`, which the kernel applies to each
            float32 result after the bias. See `cutegen.generator.epilogue`.
        epilogue_args: The tensors and numbers for the epilogue's keyword-only parameters. One of
            them may be `out`.

    Returns:
        The [M, N] result, accumulated in float32 and rounded once. It is `out` if that is given.

    Raises:
        ArgumentError: A shape, dtype or device breaks these rules, the rows of `b` are not aligned,
            `accumulate` is set without `out` or with an epilogue, or the epilogue cannot be traced.

    Examples:
        >>> a, a_scale = cutegen.quantize_fp8(torch.randn(16, 512, device="cuda"))
        >>> weight = torch.randn(256, 512, device="cuda")
        >>> b, b_scale = cutegen.quantize_fp8(weight, block=(128, 128))
        >>> y = cutegen.blockwise_gemm(a, a_scale, b, b_scale)
        >>> y.shape, y.dtype
        (torch.Size([16, 256]), torch.bfloat16)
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
    if epilogue is None and epilogue_args is None:
        return cast(Tensor, _OP(out, a, a_scale, b, b_scale, bias, out_dtype, accumulate)[0])
    arguments = out, a, a_scale, b, b_scale, bias, out_dtype, accumulate
    return cast(Tensor, _TRACED((epilogue,), epilogue_args, *arguments)[0])


def check_matrices(a: Tensor, b: Tensor) -> None:
    """Check the sizes of `a` and `b`, each a matrix or a stack of matrices."""
    k, n = a.shape[-1], b.shape[-2]
    check.shape("b", b, (*b.shape[:-1], k), f"[{'G, ' * (b.dim() - 2)}N, K]")
    if k % 16:
        raise ArgumentError(f"a and b have K = {k}; it must be a multiple of 16")
    if n % 8:
        raise ArgumentError(f"b has N = {n}; it must be a multiple of 8")


def check_operands(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor) -> None:
    """Check the sizes of `a` and `b`, and their block scales."""
    check_matrices(a, b)
    k, n = a.shape[-1], b.shape[-2]
    a_stack, b_stack = ("G, " * (x.dim() - 2) for x in (a, b))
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
    if getattr(call, "epilogue", None) is not None and call.accumulate:
        raise ArgumentError(
            "accumulate is True, which excludes an epilogue; give out in epilogue_args, and add "
            "its element in the epilogue"
        )
    return check_result(call)


def check_result(call: Any) -> Outputs:
    """Check a dense GEMM's bias and output."""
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
_TRACED = TracedOp(_OP, "blockwise_gemm_traced", [EPILOGUE], "epilogue_args")
