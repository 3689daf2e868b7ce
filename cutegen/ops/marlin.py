"""cutegen.marlin_gemm and cutegen.marlin_moe_gemm"""

from typing import Any, cast

import torch
from torch import Tensor

from cutegen._errors import ArgumentError
from cutegen._numbers import as_int
from cutegen.core.dtypes import DataType
from cutegen.emitters.marlin.plan import plan_gemm, plan_routed_gemm
from cutegen.emitters.marlin.spec import check_tokens
from cutegen.ops import _checks as check
from cutegen.ops import _routes as routes
from cutegen.ops._checks import BYTES, FLOATS, HALVES
from cutegen.ops._define import Op
from cutegen.ops._signature import Output, Outputs
from cutegen.quant.packed import PackedWeight, Parts, check_packed

MAX_BLOCK_SIZE = 128
TOKENS_SCHEMA = "ScalarType? activation_dtype=None"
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
) -> Tensor:
    """Multiply by a quantised weight: x @ weight.T + bias.

    Args:
        x: [M, K] bfloat16 or float16.
        weight: `pack_weight` of an [N, K] weight.
        bias: [N] bfloat16, float16 or float32.
        activation_dtype: int8 or float8_e4m3fn, to quantise x with one scale for each token and
            multiply in 8 bits. The weight must then be int4, or for FP8 also MXFP4.
        out: [M, N] of x's type, to receive the result.
    """
    check.instance("weight", weight, PackedWeight, "pack_weight")
    if len(weight.shape) != 2:
        raise ArgumentError(f"weight has shape {list(weight.shape)}; it must be [N, K]")
    check_activations(activation_dtype)
    return cast(Tensor, _DENSE(out, x, *weight._parts, bias, activation_dtype)[0])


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
    """Multiply each routed row by its expert: out[i] = (x[i // top_k] @ W[e].T + bias[e]) * w[i].

    Args:
        x: [M, K] bfloat16 or float16.
        weight: `pack_weight` of an [E, N, K] weight.
        sorted_token_ids, expert_ids, num_tokens_past_padded: From `moe_align`, or vLLM's.
        block_size: The one that they were made with, up to 128.
        top_k: Output rows per row of x. A layer's second GEMM passes 1.
        topk_weights: M * top_k floats in any shape, to multiply the output's rows by.
        bias: [E, N] bfloat16, float16 or float32.
        activation_dtype: As for `marlin_gemm`.
        out: [M * top_k, N] of x's type. Rows without an expert keep their values there; in a new
            output they are zero.
    """
    check.instance("weight", weight, PackedWeight, "pack_weight")
    sizes = as_int("block_size", block_size, minimum=1), as_int("top_k", top_k, minimum=1)
    check_activations(activation_dtype)
    routing = sorted_token_ids, expert_ids, num_tokens_past_padded
    others = topk_weights, bias, activation_dtype
    return cast(Tensor, _ROUTED(out, x, *weight._parts, *routing, *sizes, *others)[0])


def check_activations(activation_dtype: torch.dtype | None) -> None:
    if activation_dtype is not None:
        check.dtype("activation_dtype", activation_dtype, BYTES)


def token_type(weight: Parts, activation_dtype: torch.dtype | None = None) -> DataType | None:
    if activation_dtype is None:
        return None
    check_activations(activation_dtype)
    check_tokens(weight.header.packing, BYTES[activation_dtype])
    return BYTES[activation_dtype]


def checked_weight(call: Any, prefix: str = "") -> Parts:
    """Return the packed weight whose parts have this prefix among the call's arguments."""
    weight = Parts._make(getattr(call, name) for name in weight_names(prefix))
    check_packed(weight)
    token_type(weight, call.activation_dtype)
    return weight


def weight_names(prefix: str = "") -> list[str]:
    return [f"{prefix}header", *(prefix + name for name in Parts._fields[1:])]


def check_input(x: Tensor, k: int) -> None:
    check.matrix("x", x, HALVES, "[M, K]")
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
        size = 1 if name == "num_tokens_past_padded" else table.numel()
        check.shape(name, table, (size,), "a vector")
    if not 1 <= call.block_size <= MAX_BLOCK_SIZE:
        raise ArgumentError(f"block_size is {call.block_size}; it must be 1 to {MAX_BLOCK_SIZE}")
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
    f"{_OPERANDS}, Tensor? bias, {TOKENS_SCHEMA}",
    outputs=["out"],
    check=_check_dense,
    plan=plan_gemm,
    fixed=[*weight_names(), "bias"],
    as_public=_with_weight,
)
_ROUTED = Op(
    "marlin_moe_gemm",
    f"{_OPERANDS}, Tensor sorted_token_ids, Tensor expert_ids, Tensor num_tokens_past_padded, "
    f"int block_size, int top_k, Tensor? topk_weights, Tensor? bias, {TOKENS_SCHEMA}",
    outputs=["out"],
    check=_check_routed,
    plan=plan_routed_gemm,
    fixed=[*weight_names(), "bias", "block_size", "top_k"],
    as_public=_with_weight,
)
