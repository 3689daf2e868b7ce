"""cutegen.scaled_gemm and cutegen.scaled_quantize"""

from collections.abc import Callable, Mapping
from typing import Any, cast

import torch
from torch import Tensor

from cutegen._errors import ArgumentError, ArgumentTypeError
from cutegen._tensor_checks import dense
from cutegen.core.expr import EPILOGUE
from cutegen.emitters.gemm.plan import plan_scaled_gemm
from cutegen.emitters.quantize.scaled import plan_scaled_quantize
from cutegen.ops import _checks as check
from cutegen.ops._checks import E4M3, FLOATS, TYPES_8_BIT
from cutegen.ops._define import Op
from cutegen.ops._functions import TracedOp
from cutegen.ops._signature import Output, Outputs
from cutegen.ops.gemm import check_matrices, check_result

_MOST_INTEGER_K = 2**31 // 128**2 - 16  # so that no sum of int8 products overflows int32


def scaled_gemm(
    a: Tensor,
    a_scale: Tensor | float,
    b: Tensor,
    b_scale: Tensor | float,
    *,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    epilogue: Callable[..., Any] | None = None,
    epilogue_args: Mapping[str, Any] | None = None,
) -> Tensor:
    """Multiply FP8 or int8 matrices with row scales: `(a * a_scale) @ (b * b_scale).T + bias`.

    This is the W8A8 GEMM with a scale for each tensor, token or channel, as in vLLM's
    `cutlass_scaled_mm`. `scaled_quantize` makes both operands.

    Args:
        a: [M, K] float8_e4m3fn or int8 activations. M may be 0, and K is a multiple of 16. The
            tensor is copied unless its rows are contiguous and start on 16 bytes.
        a_scale: A number, or a float32 tensor with one element or of shape [M, 1].
        b: [N, K] weights with the dtype of `a`. N is a multiple of 8. Rows must be contiguous and
            start on 16 bytes.
        b_scale: A number, or a float32 tensor with one element or of shape [N, 1].
        bias: [N] bfloat16, float16 or float32.
        out_dtype: bfloat16, float16 or float32. The default is the dtype of `out`, or bfloat16.
        out: [M, N], to receive the result. It is written through a copy unless its rows are
            contiguous and start on 16 bytes.
        epilogue: A function `(value)` or `(value, row, column)`, which the kernel applies to each
            float32 result after the bias. See `cutegen.generator.epilogue`.
        epilogue_args: The tensors and numbers for the epilogue's keyword-only parameters. One of
            them may be `out`.

    Returns:
        The [M, N] result, accumulated in float32 or int32. It is `out` if that is given.

    Raises:
        ArgumentError: A shape, dtype or device breaks these rules, the rows of `b` are not aligned,
            int8 operands have a K of 131,072 or more, or the epilogue cannot be traced.

    Examples:
        >>> a, a_scale = cutegen.scaled_quantize(torch.randn(16, 512, device="cuda"))
        >>> b, b_scale = cutegen.scaled_quantize(torch.randn(256, 512, device="cuda"))
        >>> y = cutegen.scaled_gemm(a, a_scale, b, b_scale)
        >>> y.shape, y.dtype
        (torch.Size([16, 256]), torch.bfloat16)
    """
    if out_dtype is not None:
        check.dtype("out_dtype", out_dtype, FLOATS)
        if isinstance(out, Tensor):
            check.agrees(out_dtype, out)
    if a_scale is None or b_scale is None:
        name = "a_scale" if a_scale is None else "b_scale"
        raise ArgumentTypeError(f"{name} is None; it must be a number or a tensor")
    scales = check.tensors_among(a_scale, b_scale)
    number = check.factor("a_scale", a_scale) * check.factor("b_scale", b_scale)
    out_dtype = out_dtype or torch.bfloat16
    if epilogue is None and epilogue_args is None:
        return cast(Tensor, _GEMM(out, a, b, *scales, bias, number, out_dtype)[0])
    arguments = out, a, b, *scales, bias, number, out_dtype
    return cast(Tensor, _TRACED((epilogue,), epilogue_args, *arguments)[0])


def scaled_quantize(
    x: Tensor,
    dtype: torch.dtype = E4M3,
    *,
    scale: Tensor | float | None = None,
    per_tensor: bool = False,
    out: Tensor | None = None,
    amax_limit: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Quantize to FP8 or int8 for `scaled_gemm`, so that `x` is about `q * scale`.

    A dynamic scale is `max(amax, 1e-4)` over 448 for FP8 or 127 for int8, where `amax` is the
    row's largest magnitude. `q` is `x / scale`, rounded to nearest even, and it saturates. A NaN
    stays a NaN in FP8. In int8 it makes its row's scale NaN.

    Args:
        x: [M, K] bfloat16, float16 or float32. K is a positive multiple of 16. The tensor is
            copied unless its rows are contiguous and start on 16 bytes.
        dtype: float8_e4m3fn or int8.
        scale: A static scale: a positive number, or a float32 tensor with one element.
        per_tensor: Take `amax` over all of `x`, which needs a second launch. A token's result then
            depends on the others. A static scale is for the whole tensor in any case.
        out: A tensor of `dtype` with the shape of `x`, to receive `q`.
        amax_limit: A positive bound on the `amax` of a dynamic scale, as FBGEMM's `scale_ub`.
            Larger values saturate, so that an outlier cannot flush the rest of its row to zero.

    Returns:
        `q`, shaped like `x`, and each row's float32 scale, [M, 1].

    Raises:
        ArgumentError: A shape, dtype or device breaks these rules, or a dynamic scale for the
            whole tensor is asked for under `batch_invariant`.

    Examples:
        >>> q, scale = cutegen.scaled_quantize(torch.randn(16, 512, device="cuda"), torch.int8)
        >>> q.dtype, scale.shape
        (torch.int8, torch.Size([16, 1]))
    """
    check.dtype("dtype", dtype, TYPES_8_BIT)
    check.flag("per_tensor", per_tensor)
    dense("x", x)
    (given,) = check.tensors_among(scale)
    number = (
        None if scale is None or given is not None else check.factor("scale", scale, positive=True)
    )
    limit = (
        None if amax_limit is None else check.host_factor("amax_limit", amax_limit, positive=True)
    )
    results = _QUANTIZE(out, x, given, number, per_tensor, dtype, limit)
    return cast("tuple[Tensor, Tensor]", results)


def _check_scale(name: str, scale: Tensor | None, rows: int, meaning: str) -> None:
    if scale is None:
        return
    check.dtype(name, scale.dtype, [torch.float32])
    is_column = scale.dim() == 2 and scale.shape[1] == 1 and scale.shape[0] == rows
    if not is_column and (scale.dim() > 2 or scale.numel() != 1):
        raise ArgumentError(
            f"{name} has shape {list(scale.shape)}; it must have one element{meaning}"
        )


def _check_gemm(call: Any) -> Outputs:
    check.matrix("a", call.a, TYPES_8_BIT, "[M, K]")
    check.matrix("b", call.b, [call.a.dtype], "[N, K]")
    check_matrices(call.a, call.b)
    (m, k), n = call.a.shape, call.b.shape[0]
    if call.a.dtype == torch.int8 and k > _MOST_INTEGER_K:
        raise ArgumentError(
            f"a and b have K = {k}; for int8 it must be at most {_MOST_INTEGER_K}, since int32 "
            "could overflow"
        )
    _check_scale("a_scale", call.a_scale, m, f", or be [M, 1] = [{m}, 1]")
    _check_scale("b_scale", call.b_scale, n, f", or be [N, 1] = [{n}, 1]")
    return check_result(call)


def _check_quantize(call: Any) -> Outputs:
    check.matrix("x", call.x, FLOATS, "[M, K]")
    rows, columns = call.x.shape
    if columns == 0 or columns % 16:
        raise ArgumentError(f"x has K = {columns}; it must be a positive multiple of 16")
    check.dtype("dtype", call.dtype, TYPES_8_BIT)
    _check_scale("scale", call.static_scale, 1, "")
    if call.number is not None and (call.static_scale is not None or not call.number > 0):
        raise ArgumentError(
            f"number is {call.number}; it must be positive, and static_scale must then be None"
        )
    is_static = call.number is not None or call.static_scale is not None
    if call.amax_limit is not None and (is_static or not call.amax_limit > 0):
        raise ArgumentError(
            f"amax_limit is {call.amax_limit}; it must be positive, and scale must then be None"
        )
    if call.out is not None:
        check.dtype("out", call.out.dtype, [call.dtype])
        check.matches("out", call.out, call.x.shape, "out must match x")
    return {"out": Output((rows, columns), call.dtype), "scale": Output((rows, 1), torch.float32)}


_GEMM = Op(
    "scaled_gemm",
    "Tensor a, Tensor b, Tensor? a_scale, Tensor? b_scale, Tensor? bias, float factor, "
    "ScalarType out_dtype",
    outputs=["out"],
    check=_check_gemm,
    plan=plan_scaled_gemm,
    fixed=["b", "b_scale", "bias"],
    unplanned=["out_dtype"],
    fp8=["a", "b"],
    with_out={"out_dtype": None},
)
_TRACED = TracedOp(_GEMM, "scaled_gemm_traced", [EPILOGUE], "epilogue_args")
_QUANTIZE = Op(
    "scaled_quantize",
    "Tensor x, Tensor? static_scale, float? number, bool per_tensor, ScalarType dtype, "
    "float? amax_limit=None",
    outputs=["out", "scale"],
    check=_check_quantize,
    plan=plan_scaled_quantize,
    unplanned=["dtype"],
    fp8=["out"],
)
