"""cutegen.moe_align and cutegen.fused_moe"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from cutegen._errors import ArgumentError
from cutegen._numbers import as_int
from cutegen.core.expr import ACTIVATION
from cutegen.emitters.marlin.problem import sorted_slots
from cutegen.emitters.moe.call import ExpertWeight
from cutegen.emitters.moe.plan import plan_align, plan_marlin_layer
from cutegen.emitters.moe.plan_blockwise import plan_fp8_layer
from cutegen.emitters.moe.plan_gathered import plan_row_major_layer
from cutegen.ops import _checks as check
from cutegen.ops import _expert_weights as weights
from cutegen.ops import _routes as routes
from cutegen.ops._define import Op
from cutegen.ops._functions import TracedOp
from cutegen.ops._signature import Output, Outputs
from cutegen.ops.marlin import ACTIVATION_SCHEMA, WEIGHT_SCHEMA, weight_names
from cutegen.quant.blockwise import BlockwiseWeight
from cutegen.quant.packed import AnyWeight, PackedExperts, PackedWeight
from cutegen.quant.row_major import RowMajorWeight


def moe_align(
    topk_ids: Tensor, num_experts: int, block_size: int, *, expert_map: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Sort the token-expert assignments by expert into padded blocks, for `marlin_moe_gemm`.

    The results are those of vLLM's `moe_align_block_size`, and the sort is stable. vLLM takes the
    two integers in the opposite order, so pass them by keyword.

    Args:
        topk_ids: [tokens, top_k] int32 or int64, of which the low 32 bits are read. An assignment
            to no local expert, such as -1, is dropped.
        num_experts: The number of experts, from 1 to 1,024. With `expert_map`, it counts only the
            local ones.
        block_size: Each expert's assignments are padded to a multiple of this, from 1 to 1,024.
        expert_map: [global experts] int32 or int64: each expert's local index, or -1.

    Returns:
        Three int32 vectors. `sorted_token_ids` holds `token * top_k + slot` for an assignment, and
        `tokens * top_k` for padding; it is long enough for any routing. `expert_ids` holds each
        block's expert, or -1 for an unused block. `num_tokens_past_padded` has one element, the
        number of entries in the used blocks.

    Raises:
        ArgumentError: `num_experts` or `block_size` is out of range, or a shape, dtype or device
            breaks these rules.

    Examples:
        >>> topk_ids = torch.tensor([[0, 1], [1, 2], [3, 1]], device="cuda")
        >>> routing = cutegen.moe_align(topk_ids, num_experts=4, block_size=16)
        >>> [len(tensor) for tensor in routing]
        [66, 5, 1]
    """
    sizes = as_int("num_experts", num_experts), as_int("block_size", block_size)
    return cast("tuple[Tensor, Tensor, Tensor]", _ALIGN(topk_ids, *sizes, expert_map))


def fused_moe(
    x: Tensor,
    experts: PackedExperts,
    topk_weights: Tensor,
    topk_ids: Tensor,
    *,
    activation: str | Callable[..., Any] = "silu",
    expert_map: Tensor | None = None,
    router_weight_on_input: bool = False,
    activation_dtype: torch.dtype | None = None,
    power_of_two: bool = False,
    out: Tensor | None = None,
    activation_args: Mapping[str, Any] | None = None,
    amax_limit: float | None = None,
    x_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Run a mixture-of-experts layer after its router: the weighted sum of each token's experts.

    An expert computes `down(activation(gate(x)) * up(x))`, or `down(activation(up(x)))` if it has
    no gate. `pack_experts` decides the arithmetic: 16-bit, weight-only quantization or W8A8.

    Args:
        x: [tokens, hidden] bfloat16 or float16. 16-bit experts need their own dtype. With
            `x_scale`, it is in the 8-bit dtype of W8A8 experts.
        experts: Up to 1,024 local experts, from `pack_experts`.
        topk_weights: [tokens, top_k] router weights, in bfloat16, float16 or float32.
        topk_ids: [tokens, top_k] int32 or int64, of which the low 32 bits are read. An assignment
            to no local expert adds nothing.
        activation: "silu", "gelu" (with erf), "gelu_tanh" or "relu2", with or without a gate.
            These need a gate: gpt-oss's "swigluoai", Kimi K3's "situ" with soft caps of 4 and 25,
            and "swiglu" followed by a limit, as in DeepSeek-V4's "swiglu10", which is
            `silu(min(gate, limit)) * clamp(up, -limit, limit)`. Step-3.5's "swiglustep7", also with
            any limit, has `min(silu(gate), limit)` as its first factor. It may also be a function
            `(x)` or `(gate, up)`; see `cutegen.generator.epilogue`. With weight-only quantization,
            that function must give 0 for inputs of 0.
        expert_map: [global experts] int32 or int64: each expert's index among the packed ones, or
            -1, for expert parallelism.
        router_weight_on_input: Apply the router weight to an expert's input instead of its output.
        activation_dtype: The dtype to quantize both GEMMs' inputs to, for W4A8 or W4A4, as in
            `marlin_gemm`. W8A8 experts take only None or the dtype that they were packed for, and
            16-bit experts only None.
        power_of_two: Round the activations' scales up to powers of two, as a checkpoint with
            `scale_fmt: ue8m0` asks. Only FP8 experts with block scales take it.
        out: [tokens, hidden] to receive the result. It may be a 16-bit `x`.
        activation_args: The tensors and numbers for the function's keyword-only parameters.
        amax_limit: A positive bound on the `amax` of each dynamic scale in both GEMMs, as FBGEMM's
            `scale_ub`. Larger values saturate. Only W8A8 experts with a scale per token take it.
        x_scale: The float32 scales of an `x` that is quantized already, as by `rms_norm`:
            [tokens, ceil(hidden / 128)] for experts with block scales, and otherwise [tokens, 1].
            The first GEMM then has no quantizer, so no option for one applies to it.
        out_dtype: bfloat16 or float16 for a quantized `x`. It defaults to that of `out`, and then
            to bfloat16.

    Returns:
        The [tokens, hidden] result, in the dtype of a 16-bit `x`. It is `out` if that is given.

    Raises:
        ArgumentError: `experts` is not from `pack_experts`, an option does not suit the experts, a
            shape, dtype or device breaks these rules, or the activation cannot be traced.

    Examples:
        >>> def quantized(n, k):
        ...     return cutegen.quantize_weight(torch.randn(4, n, k, device="cuda") / k**0.5, "int4")
        >>> gate, up, down = quantized(256, 512), quantized(256, 512), quantized(512, 256)
        >>> experts = cutegen.pack_experts(gate, up, down)
        >>> x = torch.randn(5, 512, device="cuda", dtype=torch.bfloat16)
        >>> topk_weights, topk_ids = torch.randn(5, 4, device="cuda").softmax(-1).topk(2)
        >>> cutegen.fused_moe(x, experts, topk_weights, topk_ids).shape
        torch.Size([5, 512])
    """
    check.instance("experts", experts, PackedExperts, "pack_experts")
    check.flag("router_weight_on_input", router_weight_on_input)
    check_power_of_two(power_of_two, experts)
    if amax_limit is not None:
        amax_limit = checked_amax_limit(amax_limit, experts._up, experts._down)
    tensors = weights.tensors_of(experts, activation_dtype)
    options: tuple[Any, ...]
    if isinstance(experts._up, PackedWeight):
        op, options = "fused_moe", (activation_dtype,)
    elif isinstance(experts._up, RowMajorWeight):
        op, options = "fused_moe_row_major", (amax_limit,)
    else:
        op, options = "fused_moe_fp8", (power_of_two,)
    options += weights.quantized_input(experts, x, x_scale, out_dtype)
    routing = experts._up_bias, experts._down_bias, topk_weights, topk_ids, expert_map
    if callable(activation):
        arguments = out, x, *tensors, *routing, router_weight_on_input, *options
        return cast(Tensor, _TRACED[op]((activation,), activation_args, *arguments)[0])
    routes.check_activation(activation)
    if activation_args is not None and activation_args != {}:
        raise ArgumentError(
            f"activation_args is given, but activation is {activation!r}; only a function takes it"
        )
    results = _LAYERS[op](out, x, *tensors, *routing, activation, router_weight_on_input, *options)
    return cast(Tensor, results[0])


def check_power_of_two(power_of_two: bool, experts: PackedExperts) -> None:
    check.flag("power_of_two", power_of_two)
    if power_of_two and not isinstance(experts._up, BlockwiseWeight):
        raise ArgumentError(
            "power_of_two is True, which needs experts with block scales that were packed with "
            "activation_dtype=torch.float8_e4m3fn"
        )


def checked_amax_limit(amax_limit: Any, *stacks: AnyWeight) -> float:
    limit = check.host_factor("amax_limit", amax_limit, positive=True)
    _require_token_scales(limit, *stacks)
    return limit


def _require_token_scales(amax_limit: float, *stacks: AnyWeight) -> None:
    for x in stacks:
        if not isinstance(x, RowMajorWeight) or x.scales is None or x.input_scale is not None:
            raise ArgumentError(
                f"amax_limit is {amax_limit}, which needs W8A8 experts that were packed with "
                'activation_scales="token"'
            )


def _check_align(call: Any) -> Outputs:
    block_size = call.block_size
    routes.check_ids(call.topk_ids, call.expert_map, call.num_experts)
    if not 1 <= block_size <= 1024:
        raise ArgumentError(f"block_size is {block_size}; it must be from 1 to 1024")
    slots = sorted_slots(call.topk_ids.numel(), call.num_experts, block_size)
    return {
        "sorted_ids": Output((slots,), torch.int32),
        "block_experts": Output(((slots + block_size - 1) // block_size,), torch.int32),
        "padded_rows": Output((1,), torch.int32),
    }


def _check_layer(sizes_of: Callable[[Any], weights.Sizes], call: Any) -> Outputs:
    sizes = sizes_of(call)
    if getattr(call, "amax_limit", None) is not None:
        _require_token_scales(call.amax_limit, *weights.row_major(call))
        if not call.amax_limit > 0:
            raise ArgumentError(f"amax_limit is {call.amax_limit}; it must be positive")
    outputs = weights.check_tokens(call, sizes)
    routes.check_layer(call, sizes.experts, sizes.n, sizes.gated)
    return outputs


_ALIGN = Op(
    "moe_align",
    "Tensor topk_ids, int num_experts, int block_size, Tensor? expert_map",
    outputs=["sorted_ids", "block_experts", "padded_rows"],
    check=_check_align,
    plan=plan_align,
    fixed=["num_experts", "block_size", "expert_map"],
)
_MARLIN_LAYER = Op(
    "fused_moe",
    f"Tensor x, {WEIGHT_SCHEMA.format('up_')}, {WEIGHT_SCHEMA.format('down_')}, "
    f"{routes.SCHEMA}, {ACTIVATION_SCHEMA}",
    outputs=["out"],
    check=partial(_check_layer, weights.marlin_sizes),
    plan=plan_marlin_layer,
    fixed=[*weight_names("up_"), *weight_names("down_"), *routes.FIXED],
)
_FP8_LAYER = Op(
    "fused_moe_fp8",
    "Tensor x, Tensor up_codes, Tensor up_scales, Tensor down_codes, Tensor down_scales, "
    f"{routes.SCHEMA}, bool power_of_two=False, {weights.QUANTIZED_INPUT}",
    outputs=["out"],
    check=partial(_check_layer, weights.blockwise_sizes),
    plan=plan_fp8_layer,
    fixed=["up_codes", "up_scales", "down_codes", "down_scales", *routes.FIXED],
    unplanned=["out_dtype"],
    fp8=["x"],
)
_ROW_MAJOR_LAYER = Op(
    "fused_moe_row_major",
    "Tensor x, Tensor up_values, Tensor? up_scales, Tensor? up_input_scale, Tensor down_values, "
    f"Tensor? down_scales, Tensor? down_input_scale, {routes.SCHEMA}, float? amax_limit=None, "
    + weights.QUANTIZED_INPUT,
    outputs=["out"],
    check=partial(_check_layer, weights.row_major_sizes),
    plan=plan_row_major_layer,
    fixed=[
        *(f"{gemm}_{name}" for gemm in ("up", "down") for name in ExpertWeight._fields),
        *routes.FIXED,
    ],
    unplanned=["out_dtype"],
    fp8=["x"],
)
_LAYERS = {
    "fused_moe": _MARLIN_LAYER,
    "fused_moe_fp8": _FP8_LAYER,
    "fused_moe_row_major": _ROW_MAJOR_LAYER,
}
_TRACED = {
    name: TracedOp(op, f"{name}_traced", [ACTIVATION], "activation_args")
    for name, op in _LAYERS.items()
}
