"""cutegen.marlin_gemm and cutegen.marlin_moe_gemm"""

from functools import partial

import torch
from torch import Tensor

from cutegen._errors import ArgumentError
from cutegen._numbers import as_int
from cutegen.core.dtypes import DataType
from cutegen.emitters.marlin.problem import MarlinVariant
from cutegen.emitters.marlin.spec import check_tokens
from cutegen.ops import _checks as check
from cutegen.ops import _library as library
from cutegen.ops import _marlin_steps as steps
from cutegen.ops import _replay as replay
from cutegen.ops import _routes as routes
from cutegen.ops._checks import BYTES, FLOATS, HALVES
from cutegen.ops._steps import delivering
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
    check.tensors(x=x)
    check.tensors(bias=bias, out=out, optional=True)
    check.instance("weight", weight, PackedWeight, "pack_weight")
    if len(weight.shape) != 2:
        raise ArgumentError(f"weight has shape {list(weight.shape)}; it must be [N, K]")
    check_activations(activation_dtype)
    return _DENSE(out, x, *weight._parts, bias, activation_dtype)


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
    routing = {
        "sorted_token_ids": sorted_token_ids,
        "expert_ids": expert_ids,
        "num_tokens_past_padded": num_tokens_past_padded,
    }
    check.tensors(optional=False, x=x, **routing)
    check.tensors(topk_weights=topk_weights, bias=bias, out=out, optional=True)
    check.instance("weight", weight, PackedWeight, "pack_weight")
    sizes = as_int("block_size", block_size, minimum=1), as_int("top_k", top_k, minimum=1)
    check_activations(activation_dtype)
    return _ROUTED(
        out, x, *weight._parts, *routing.values(), *sizes, topk_weights, bias, activation_dtype
    )


def check_activations(activation_dtype: torch.dtype | None) -> None:
    if activation_dtype is not None:
        check.dtype("activation_dtype", activation_dtype, BYTES)


def token_type(weight: Parts, activation_dtype: torch.dtype | None = None) -> DataType | None:
    if activation_dtype is None:
        return None
    check_activations(activation_dtype)
    check_tokens(weight.header.packing, BYTES[activation_dtype])
    return BYTES[activation_dtype]


def check_operands(x: Tensor, weight: Parts, tracing: bool, **others: Tensor | None) -> None:
    check_packed(weight)
    check.matrix("x", x, HALVES, "[M, K]")
    check.shape("x", x, (x.shape[0], weight.header.k), "[M, K]")
    packed = dict(zip(("weight", *Parts._fields[2:]), weight[1:], strict=True))
    check.one_gpu(x=x, **packed, **others, tracing=tracing)
    if not tracing and (out := others.get("out")) is not None:
        check.writable("out", out)


def _dense(
    tracing: bool,
    out: Tensor | None,
    x: Tensor,
    header: str,
    blocks: Tensor,
    channel_scale: Tensor,
    order: Tensor | None,
    table: Tensor | None,
    visits: Tensor | None,
    bias: Tensor | None,
    activation_dtype: torch.dtype | None = None,
) -> Tensor:
    weight = Parts(header, blocks, channel_scale, order, table, visits)
    use = MarlinVariant(tokens=token_type(weight, activation_dtype))
    check_operands(x, weight, tracing, bias=bias, out=out)
    shape = x.shape[0], weight.header.n
    check.output(out, x, shape, "[M, N]")
    routes.check_bias("bias", bias, shape[1:])
    if tracing:
        return x.new_empty(shape)
    check.addressable("x", x.shape)

    def write(target: Tensor) -> None:
        routing = routes.Routing("dense", {}, shape[0])
        steps.multiply(x, weight, routing, target, use, None if bias is None else bias[None])

    return delivering(out, x, shape, (x, bias), write)


def _routed(
    tracing: bool,
    out: Tensor | None,
    x: Tensor,
    header: str,
    blocks: Tensor,
    channel_scale: Tensor,
    order: Tensor | None,
    table: Tensor | None,
    visits: Tensor | None,
    sorted_ids: Tensor,
    block_experts: Tensor,
    padded_rows: Tensor,
    block_size: int,
    top_k: int,
    topk_weights: Tensor | None,
    bias: Tensor | None,
    activation_dtype: torch.dtype | None = None,
) -> Tensor:
    weight = Parts(header, blocks, channel_scale, order, table, visits)
    tokens = token_type(weight, activation_dtype)
    named = {
        "sorted_token_ids": sorted_ids,
        "expert_ids": block_experts,
        "num_tokens_past_padded": padded_rows,
    }
    check_operands(x, weight, tracing, **named, topk_weights=topk_weights, bias=bias, out=out)
    for name, tensor in named.items():
        check.dtype(name, tensor.dtype, [torch.int32])
        check.shape(name, tensor, (1 if tensor is padded_rows else tensor.numel(),), "a vector")
    if not 1 <= block_size <= MAX_BLOCK_SIZE:
        raise ArgumentError(f"block_size is {block_size}; it must be 1 to {MAX_BLOCK_SIZE}")
    as_int("top_k", top_k, minimum=1)
    shape = x.shape[0] * top_k, weight.header.n
    check.output(out, x, shape, "[M * top_k, N]")
    routes.check_bias("bias", bias, (len(blocks), shape[1]))
    if topk_weights is not None:
        check.dtype("topk_weights", topk_weights.dtype, FLOATS)
        if topk_weights.numel() != shape[0]:
            raise ArgumentError(
                f"topk_weights has shape {list(topk_weights.shape)}; "
                f"it must hold M * top_k = {shape[0]} values"
            )
    if tracing:
        return x.new_empty(shape)
    check.addressable("the output", shape)

    def write(target: Tensor) -> None:
        tensors = {
            "sorted_ids": sorted_ids,
            "block_experts": block_experts,
            "padded_rows": padded_rows,
        }
        routing = routes.Routing("sorted", tensors, shape[0], top_k, block_size, len(blocks))
        use = MarlinVariant(row_weight=None if topk_weights is None else "output", tokens=tokens)
        steps.multiply(x, weight, routing, target, use, bias, routes.router_weights(topk_weights))

    return delivering(out, x, shape, (x, bias, topk_weights), write, partly=True)


_OPERANDS = f"Tensor x, {WEIGHT_SCHEMA.format('')}"
_DENSE = library.register_with_out(
    "marlin_gemm",
    f"{_OPERANDS}, Tensor? bias, {TOKENS_SCHEMA}",
    replay.replayed(partial(_dense, False)),
    partial(_dense, True),
)
_ROUTED = library.register_with_out(
    "marlin_moe_gemm",
    f"{_OPERANDS}, Tensor sorted_token_ids, Tensor expert_ids, Tensor num_tokens_past_padded, "
    f"int block_size, int top_k, Tensor? topk_weights, Tensor? bias, {TOKENS_SCHEMA}",
    partial(_routed, False),
    partial(_routed, True),
)
