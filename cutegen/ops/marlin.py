"""cutegen.marlin_gemm and cutegen.marlin_moe_gemm"""

from collections.abc import Callable, Mapping
from typing import Any, cast

import torch
from torch import Tensor

from cutegen import _settings
from cutegen._errors import ArgumentError
from cutegen._numbers import as_int
from cutegen.core.dtypes import DataType
from cutegen.core.expr import EPILOGUE
from cutegen.emitters.marlin.activation_dtype import check_target, check_weight
from cutegen.emitters.marlin.plan import plan_gemm, plan_routed_gemm
from cutegen.ops import _checks as check
from cutegen.ops import _routes as routes
from cutegen.ops._checks import FLOATS, TYPES_8_BIT, TYPES_16_BIT
from cutegen.ops._define import Op, observer
from cutegen.ops._functions import TracedOp
from cutegen.ops._signature import Output, Outputs
from cutegen.quant.packed import PackedWeight, Parts, check_packed

MAX_BLOCK_SIZE = 128
_ACTIVATION_DTYPES = {**TYPES_8_BIT, torch.float4_e2m1fn_x2: DataType.e2m1}
ACTIVATION_SCHEMA = "ScalarType? activation_dtype=None"
WEIGHT_SCHEMA = (
    "str {0}header, Tensor {0}blocks, Tensor {0}channel_scale, Tensor? {0}order, Tensor? {0}table, "
    "Tensor? {0}visits"
)


def marlin_gemm(
    x: Tensor,
    weight: PackedWeight,
    *,
    bias: Tensor | None = None,
    activation_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    epilogue: Callable[..., Any] | None = None,
    epilogue_args: Mapping[str, Any] | None = None,
) -> Tensor:
    """Multiply 16-bit activations by a quantized weight: `x @ weight.T + bias`.

    This is the W4A16 and W8A16 GEMM, or with `activation_dtype` W4A8 or W4A4. Any N and K work.

    Args:
        x: [M, K] bfloat16 or float16, with any strides.
        weight: An [N, K] weight from `pack_weight`.
        bias: [N] bfloat16, float16 or float32.
        activation_dtype: `torch.int8` or `torch.float8_e4m3fn`, to quantize `x` with one scale for
            each token and multiply in 8 bits. The weight must then be int4, per channel or in
            groups of 32 or more, without float zero points; FP8 also takes MXFP4, and on sm120
            NVFP4. `torch.float4_e2m1fn_x2` quantizes `x` to the format of an MXFP4 or NVFP4
            weight. Only sm120's native kernels multiply in 4 bits; all others add the same
            products in 16. An act-order shard of K is refused.
        out: [M, N] in the dtype of `x`, to receive the result.
        epilogue: A function `(value)` or `(value, row, column)`, which the kernel applies to each
            float32 result after the bias. See `cutegen.generator.epilogue`.
        epilogue_args: The tensors and numbers for the epilogue's keyword-only parameters. One of
            them may be `out`.

    Returns:
        The [M, N] result, in the dtype of `x`. It is `out` if that is given.

    Raises:
        ArgumentError: `weight` is not a packed matrix or does not suit `activation_dtype`, a
            shape, dtype or device breaks these rules, or the epilogue cannot be traced.

    Examples:
        >>> weight = cutegen.quantize_weight(torch.randn(256, 512, device="cuda"), "int4")
        >>> x = torch.randn(5, 512, device="cuda", dtype=torch.bfloat16)
        >>> cutegen.marlin_gemm(x, cutegen.pack_weight(weight)).shape
        torch.Size([5, 256])
    """
    check.instance("weight", weight, PackedWeight, "pack_weight")
    if len(weight.shape) != 2:
        raise ArgumentError(f"weight has shape {list(weight.shape)}; it must be [N, K]")
    check_activations(activation_dtype)
    if epilogue is None and epilogue_args is None:
        return cast(Tensor, _DENSE(out, x, *weight._parts, bias, activation_dtype)[0])
    arguments = out, x, *weight._parts, bias, activation_dtype
    return cast(Tensor, _TRACED((epilogue,), epilogue_args, *arguments)[0])


def marlin_moe_gemm(
    x: Tensor,
    weight: PackedWeight,
    sorted_token_ids: Tensor,
    expert_ids: Tensor,
    num_tokens_past_padded: Tensor,
    *,
    block_size: int,
    top_k: int,
    topk_weights: Tensor | None = None,
    bias: Tensor | None = None,
    activation_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Multiply each token by the quantized weights of its experts, as one GEMM of an MoE layer.

    Output row `i` belongs to assignment `i = token * top_k + slot`. With `e` as its expert, the row
    is `(x[i // top_k] @ weight[e].T + bias[e]) * topk_weights[i]`. The three routing tensors come
    from `moe_align`, or from vLLM's `moe_align_block_size`. `fused_moe` runs a whole layer.

    Args:
        x: [M, K] bfloat16 or float16.
        weight: An [E, N, K] weight from `pack_weight`.
        sorted_token_ids: An int32 vector of the assignments, sorted by expert and padded to blocks.
        expert_ids: An int32 vector of each block's expert.
        num_tokens_past_padded: [1] int32: the number of entries of `sorted_token_ids` in use.
        block_size: The block size of the routing tensors, from 1 to 128.
        top_k: The number of output rows for each row of `x`. A layer's down GEMM passes 1.
        topk_weights: `M * top_k` factors for the output rows, in any shape, in bfloat16, float16 or
            float32.
        bias: [E, N] bfloat16, float16 or float32.
        activation_dtype: The dtype to quantize `x` to, for W4A8 or W4A4, as in `marlin_gemm`.
        out: [M * top_k, N] in the dtype of `x`, to receive the result.

    Returns:
        The [M * top_k, N] result, in the dtype of `x`. Rows with no expert are zero, or keep their
        values if `out` is given.

    Raises:
        ArgumentError: `weight` is not packed or does not suit `activation_dtype`, `block_size` or
            `top_k` is out of range, or a shape, dtype or device breaks these rules.

    Examples:
        >>> weight = cutegen.quantize_weight(torch.randn(4, 256, 512, device="cuda"), "int4")
        >>> packed = cutegen.pack_weight(weight)
        >>> x = torch.randn(3, 512, device="cuda", dtype=torch.bfloat16)
        >>> topk_ids = torch.tensor([[0, 1], [1, 2], [3, 1]], device="cuda")
        >>> routing = cutegen.moe_align(topk_ids, num_experts=4, block_size=16)
        >>> cutegen.marlin_moe_gemm(x, packed, *routing, block_size=16, top_k=2).shape
        torch.Size([6, 256])
    """
    check.instance("weight", weight, PackedWeight, "pack_weight")
    sizes = as_int("block_size", block_size, minimum=1), as_int("top_k", top_k, minimum=1)
    check_activations(activation_dtype)
    routing = sorted_token_ids, expert_ids, num_tokens_past_padded
    others = topk_weights, bias, activation_dtype
    return cast(Tensor, _ROUTED(out, x, *weight._parts, *routing, *sizes, *others)[0])


def check_activations(activation_dtype: torch.dtype | None) -> None:
    if activation_dtype is not None:
        check.dtype("activation_dtype", activation_dtype, _ACTIVATION_DTYPES)


def token_type(weight: Parts, activation_dtype: torch.dtype | None = None) -> DataType | None:
    """Return the quantized activation dtype, if any, after checking that the weight allows it."""
    if activation_dtype is None:
        return None
    check_activations(activation_dtype)
    check_weight(weight.header.packing, _ACTIVATION_DTYPES[activation_dtype])
    return _ACTIVATION_DTYPES[activation_dtype]


def checked_weight(call: Any, prefix: str = "") -> Parts:
    """Return the packed weight whose parts have this prefix among the call's arguments."""
    weight = Parts._make(getattr(call, name) for name in weight_names(prefix))
    check_packed(weight)
    dtype = token_type(weight, call.activation_dtype)
    if weight.blocks.is_cpu and observer.get() is None:  # no plan will check the target
        check_target(weight.header.packing, dtype, _settings.current().arch)
    return weight


def weight_names(prefix: str = "") -> list[str]:
    return [f"{prefix}header", *(prefix + name for name in Parts._fields[1:])]


def check_input(x: Tensor, k: int) -> None:
    check.matrix("x", x, TYPES_16_BIT, "[M, K]")
    check.shape("x", x, (x.shape[0], k), "[M, K]")


def _check_dense(call: Any) -> Outputs:
    x, header = call.x, checked_weight(call).header
    check_input(x, header.k)
    shape = x.shape[0], header.n
    check.output(call.out, x, shape, "[M, N]")
    routes.check_bias("bias", call.bias, shape[1:])
    return {"out": Output(shape, x.dtype)}


def _check_routed(call: Any) -> Outputs:
    x, weight, topk_weights = call.x, checked_weight(call), call.topk_weights
    check_input(x, weight.header.k)
    for name in ("sorted_token_ids", "expert_ids", "num_tokens_past_padded"):
        table = getattr(call, name)
        check.dtype(name, table.dtype, [torch.int32])
        if name == "num_tokens_past_padded":
            check.matches(name, table, (1,), "it holds one count")
        else:
            check.matches(name, table, (table.numel(),), "it must be a vector")
    if not 1 <= call.block_size <= MAX_BLOCK_SIZE:
        raise ArgumentError(
            f"block_size is {call.block_size}; it must be from 1 to {MAX_BLOCK_SIZE}"
        )
    shape = x.shape[0] * as_int("top_k", call.top_k, minimum=1), weight.header.n
    check.output(call.out, x, shape, "[M * top_k, N]")
    routes.check_bias("bias", call.bias, (len(weight.blocks), shape[1]))
    if topk_weights is not None:
        check.dtype("topk_weights", topk_weights.dtype, FLOATS)
        if topk_weights.numel() != shape[0]:
            raise ArgumentError(
                f"topk_weights has shape {list(topk_weights.shape)}; "
                f"it must hold M * top_k = {shape[0]} values"
            )
    return {"out": Output(shape, x.dtype)}


def _with_weight(named: dict[str, Any]) -> dict[str, Any]:
    return {"weight" if name == "blocks" else name: x for name, x in named.items()}


_OPERANDS = f"Tensor x, {WEIGHT_SCHEMA.format('')}"
_DENSE = Op(
    "marlin_gemm",
    f"{_OPERANDS}, Tensor? bias, {ACTIVATION_SCHEMA}",
    outputs=["out"],
    check=_check_dense,
    plan=plan_gemm,
    fixed=[*weight_names(), "bias"],
    as_public=_with_weight,
)
_TRACED = TracedOp(_DENSE, "marlin_gemm_traced", [EPILOGUE], "epilogue_args")
_ROUTED = Op(
    "marlin_moe_gemm",
    f"{_OPERANDS}, Tensor sorted_token_ids, Tensor expert_ids, Tensor num_tokens_past_padded, "
    f"int block_size, int top_k, Tensor? topk_weights, Tensor? bias, {ACTIVATION_SCHEMA}",
    outputs=["out"],
    check=_check_routed,
    plan=plan_routed_gemm,
    fixed=[*weight_names(), "bias", "block_size", "top_k"],
    as_public=_with_weight,
)
