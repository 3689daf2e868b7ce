"""cutegen.rms_norm"""

from typing import Any

import torch
from torch import Tensor

from cutegen._errors import ArgumentError
from cutegen._numbers import ceil_div
from cutegen.emitters.fusion.norm import plan_norm
from cutegen.emitters.fusion.rows import MOST_COLUMNS
from cutegen.emitters.gemm.spec import BLOCK
from cutegen.ops import _checks as check
from cutegen.ops import _rows as rows
from cutegen.ops import router as routers
from cutegen.ops._checks import E4M3, FLOATS, TYPES_8_BIT, TYPES_16_BIT
from cutegen.ops._define import Op
from cutegen.ops._signature import Output, Outputs


def rms_norm(
    x: Tensor,
    weight: Tensor,
    *,
    eps: float = 1e-6,
    residual: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    block_scales: bool = False,
    power_of_two: bool = False,
    static_scale: Tensor | None = None,
    router: routers.Router | None = None,
    is_padding: Tensor | None = None,
    out: Tensor | None = None,
) -> Any:
    """Add a residual, apply RMSNorm, and quantize the result for the next GEMM, in one launch.

    With `h = x + residual` in the dtype of `x`, the result is `h / sqrt(mean(h^2) + eps) * weight`,
    computed in float32 and rounded once. An 8-bit result has the bits that `quantize_fp8` or
    `scaled_quantize` would give for the 16-bit one.

    Args:
        x: [tokens, hidden] in bfloat16 or float16. `hidden` is a multiple of 8, up to 32,768.
        weight: [hidden] in the dtype of `x`.
        eps: Added to the mean square.
        residual: A tensor like `x`, which is left unchanged.
        out_dtype: float8_e4m3fn or int8 quantizes the result, with a scale for each token. The
            default is the dtype of `out`, or else that of `x`.
        block_scales: Give an FP8 result a scale for each 128 columns, as `blockwise_gemm` takes it.
        power_of_two: Round the block scales up to powers of two.
        static_scale: One float32 element, to use for all tokens in place of their own scales.
        router: Also route the normalized tokens, as `moe_route` would. That takes one more launch,
            or two with many tokens. The router's GEMM folds `weight` into its own, so its logits
            round differently.
        is_padding: The tokens that the router gives no experts, as in `moe_route`.
        out: [tokens, hidden], to receive the result. It may be `x`.

    Returns:
        The result alone, or a tuple in which it is followed by those of these that apply: its
        float32 scales, as [tokens, 1] or [tokens, ceil(hidden / 128)]; the new residual `h`; and
        `topk_weights` and `topk_ids`.

    Raises:
        ArgumentError: A shape, dtype or device breaks these rules, or an option does not suit the
            result's dtype.

    Examples:
        >>> x, residual = torch.randn(2, 5, 512, device="cuda", dtype=torch.bfloat16)
        >>> fp8 = {"out_dtype": torch.float8_e4m3fn, "block_scales": True}
        >>> codes, scales, residual = cutegen.rms_norm(x, x.new_ones(512), residual=residual, **fp8)
        >>> scales.shape
        torch.Size([5, 4])
    """
    if out_dtype is not None:
        check.dtype("out_dtype", out_dtype, [*FLOATS, *TYPES_8_BIT])
    check.flag("block_scales", block_scales)
    check.flag("power_of_two", power_of_two)
    options = out_dtype, block_scales, power_of_two
    arguments = out, x, weight, residual, check.number("eps", eps), *options, static_scale
    if router is not None:
        results = _ROUTED(*arguments, *routers.arguments_of(router), is_padding)
    elif is_padding is not None:
        raise ArgumentError("is_padding is given, but router is None")
    else:
        results = _OP(*arguments)
    result, scale, new_residual, *routing = results
    assert result is not None
    others = [scale] if result.dtype in TYPES_8_BIT else []
    others += routing if residual is None else [new_residual, *routing]
    return (result, *others) if others else result


def _check_result(call: Any, column_major: bool) -> dict[str, Output | None]:
    """Check `out` and the options that quantize it, and return the result and its scales."""
    x, out, tokens, columns = call.x, call.out, call.x.shape[0], call.weight.shape[0]
    dtype = call.out_dtype or (x.dtype if out is None else out.dtype)
    check.dtype("out_dtype", dtype, [E4M3] if call.block_scales else [x.dtype, *TYPES_8_BIT])
    if call.power_of_two and not call.block_scales:
        raise ArgumentError("power_of_two is True, which needs block_scales=True")
    if out is not None:
        check.agrees(dtype, out)
        check.shape("out", out, (tokens, columns), "[tokens, columns]")
    scale = None
    if call.block_scales:  # blockwise_gemm reads them fastest in DeepGEMM's layout
        strides = (1, (tokens + 3) // 4 * 4) if column_major else None
        scale = Output((tokens, ceil_div(columns, BLOCK)), torch.float32, strides)
    elif dtype in TYPES_8_BIT:
        scale = Output((tokens, 1), torch.float32)
    return {"out": Output((tokens, columns), dtype), "scale": scale}


def _check(call: Any, for_experts: bool = False) -> dict[str, Output | None]:
    x = call.x
    check.matrix("x", x, TYPES_16_BIT, "[tokens, hidden]")
    rows.check_columns("x", x, MOST_COLUMNS)
    rows.check_norm("weight", call.weight, x, call.eps)
    if call.residual is not None:
        check.dtype("residual", call.residual.dtype, [x.dtype])
        check.matches("residual", call.residual, x.shape, "residual must match x")
    outputs = _check_result(call, column_major=not for_experts)
    if (given := call.static_scale) is not None:
        if outputs["scale"] is None or call.block_scales:
            raise ArgumentError("static_scale is given, which needs 8 bits without block scales")
        check.dtype("static_scale", given.dtype, [torch.float32])
        check.broadcasts("static_scale", given, (1, 1), "one element")
    new_residual = None if call.residual is None else Output(tuple(x.shape), x.dtype)
    return outputs | {"out_residual": new_residual}


def _check_routed(call: Any) -> Outputs:
    outputs = _check(call, for_experts=True)
    if call.router_weight is None:
        raise ArgumentError("router.weight is None; rms_norm has to compute the logits itself")
    weights, ids = routers.check_router(call)
    return outputs | {"topk_weights": weights, "topk_ids": ids}


_SCHEMA = (
    "Tensor x, Tensor weight, Tensor? residual, float eps, ScalarType? out_dtype, "
    "bool block_scales, bool power_of_two, Tensor? static_scale"
)
_OP = Op(
    "rms_norm",
    _SCHEMA,
    outputs=["out", "scale", "out_residual"],
    check=_check,
    plan=plan_norm,
    fixed=["weight", "static_scale"],
    unplanned=["out_dtype"],
    fp8=["out"],
)
_ROUTED = Op(
    "rms_norm_route",
    f"{_SCHEMA}, {routers.SCHEMA}",
    outputs=["out", "scale", "out_residual", "topk_weights", "topk_ids"],
    check=_check_routed,
    plan=plan_norm,
    fixed=["weight", "static_scale", *routers.FIXED],
    unplanned=["out_dtype"],
    fp8=["out"],
)
