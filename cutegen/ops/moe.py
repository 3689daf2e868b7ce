"""cutegen.moe_align and cutegen.fused_moe"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cutegen._errors import ArgumentError
from cutegen._numbers import as_int, round_up
from cutegen._settings import Settings
from cutegen.emitters.marlin import choose
from cutegen.emitters.marlin.problem import MarlinProblem, MarlinVariant, sorted_slots
from cutegen.jit import kernels
from cutegen.ops import _checks as check
from cutegen.ops import _fp8_layer
from cutegen.ops import _library as library
from cutegen.ops import _marlin_steps as steps
from cutegen.ops import _replay as replay
from cutegen.ops import _routes as routes
from cutegen.ops._checks import E4M3, FLOATS
from cutegen.ops._routes import Routes
from cutegen.ops.marlin import (
    TOKENS_SCHEMA,
    WEIGHT_SCHEMA,
    check_activations,
    check_operands,
    token_type,
)
from cutegen.quant.blockwise import BlockwiseWeight
from cutegen.quant.packed import PackedExperts, PackedWeight, Parts, check_packed


def moe_align(
    topk_ids: Tensor, num_experts: int, block_size: int, *, expert_map: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Sort the routes by expert, keeping their order, into blocks as vLLM lays them out.

    Args:
        topk_ids: [tokens, top_k] int32 or int64. Routes to no expert, such as -1, are dropped.
        num_experts: Up to 1,024. With `expert_map`, the local ones.
        block_size: Each expert's routes are padded to a multiple of this.
        expert_map: [all experts] int32 or int64: each one's local number, or -1.

    Returns:
        sorted_token_ids, whose values are token * top_k + slot, or tokens * top_k for padding;
        expert_ids, one per block and -1 for unused blocks; and num_tokens_past_padded, [1].
    """
    check.tensors(topk_ids=topk_ids)
    check.tensors(expert_map=expert_map, optional=True)
    sizes = as_int("num_experts", num_experts), as_int("block_size", block_size)
    dispatch = library.needs_dispatcher((topk_ids,), (expert_map,))
    ids, experts, count = (_ALIGN if dispatch else partial(_align, False))(
        topk_ids, *sizes, expert_map
    )
    return ids, experts, count


def fused_moe(
    x: Tensor,
    experts: PackedExperts,
    topk_weights: Tensor,
    topk_ids: Tensor,
    *,
    activation: str = "silu",
    expert_map: Tensor | None = None,
    router_weight_on_input: bool = False,
    activation_dtype: torch.dtype | None = None,
    power_of_two: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """A mixture-of-experts layer after its router: the weighted sum of each token's experts.

    Args:
        x: [tokens, hidden] bfloat16 or float16.
        experts: From `pack_experts`.
        topk_weights: [tokens, top_k] floats.
        topk_ids: [tokens, top_k] int32 or int64. A route to no local expert adds nothing.
        activation: "silu", "gelu", "relu2" or, with a gate, gpt-oss's "swigluoai".
        expert_map: [all experts] int32 or int64: each one's local number, or -1.
        router_weight_on_input: Weight what goes into an expert instead of what comes out.
        activation_dtype: As for `marlin_gemm`, in both GEMMs. Experts that were packed for FP8
            activations always have them.
        power_of_two: Round the activations' scales up to powers of two, as a checkpoint with
            `scale_fmt: ue8m0` asks. Only for experts that were packed for FP8 activations.
        out: [tokens, hidden] of x's type, to receive the result. It may be x.
    """
    check.tensors(x=x, topk_weights=topk_weights, topk_ids=topk_ids)
    check.tensors(expert_map=expert_map, out=out, optional=True)
    check.instance("experts", experts, PackedExperts, "pack_experts")
    check.flag("router_weight_on_input", router_weight_on_input)
    routes.check_activation(activation)
    check_power_of_two(power_of_two, experts)
    up, down, biases = experts._up, experts._down, (experts._up_bias, experts._down_bias)
    layer = *biases, topk_weights, topk_ids, expert_map, activation, router_weight_on_input
    if isinstance(up, PackedWeight) and isinstance(down, PackedWeight):
        check_activations(activation_dtype)
        return _LAYER(out, x, *up._parts, *down._parts, *layer, activation_dtype)
    assert isinstance(up, BlockwiseWeight) and isinstance(down, BlockwiseWeight)
    check.dtype("activation_dtype", E4M3 if activation_dtype is None else activation_dtype, [E4M3])
    return _fp8_layer.OP(out, x, up.codes, up.scales, down.codes, down.scales, *layer, power_of_two)


def check_power_of_two(power_of_two: bool, experts: PackedExperts) -> None:
    check.flag("power_of_two", power_of_two)
    if power_of_two and isinstance(experts._up, PackedWeight):
        raise ArgumentError(
            "power_of_two is True, which needs experts that were packed with "
            "activation_dtype=torch.float8_e4m3fn"
        )


def _align(
    tracing: bool, topk_ids: Tensor, experts: int, block_size: int, expert_map: Tensor | None
) -> tuple[Any, ...]:
    routes.check_ids(topk_ids, expert_map, experts)
    check.one_gpu(topk_ids=topk_ids, expert_map=expert_map, tracing=tracing)
    if not 1 <= block_size <= 1024:
        raise ArgumentError(f"block_size is {block_size}; it must be 1 to 1024")
    slots = sorted_slots(topk_ids.numel(), experts, block_size)
    if tracing:
        sizes = slots, (slots + block_size - 1) // block_size, 1
        return tuple(topk_ids.new_empty(size, dtype=torch.int32) for size in sizes)
    check.addressable("the sorted ids", (2 * slots,))
    return tuple(routes.align(topk_ids, expert_map, experts, block_size).tensors.values())


class _Layer(NamedTuple):
    up: Parts
    down: Parts
    routes: Routes
    up_use: MarlinVariant
    down_use: MarlinVariant


def _layer(tracing: bool, out: Tensor | None, x: Tensor, *arguments: Any) -> Tensor:
    up, down, given = Parts(*arguments[:6]), Parts(*arguments[6:12]), Routes(*arguments[12:19])
    others = given.tensors() | {f"down's {name}": t for name, t in down.tensors().items()}
    check_operands(x, up, tracing, **others, out=out)
    check_packed(down)
    experts, inner = up.blocks.shape[0], down.header.k
    halves_fit = up.header.n in (inner, 2 * inner) and down.header.n == up.header.k
    if not halves_fit or down.blocks.shape[0] != experts:
        raise ArgumentError(f"experts has the halves {up.text} and {down.text}, which do not fit")
    gated = up.header.n > inner
    given.check(x, out, experts, up.header.n, gated)
    uses = [MarlinVariant(tokens=token_type(half, *arguments[19:])) for half in (up, down)]
    if tracing:
        return x.new_empty(x.shape)
    weight = "input" if given.on_input else None
    up_use = uses[0]._replace(row_weight=weight, activation=given.activation, gated=gated)
    return given.deliver(x, out, partial(_write, x, _Layer(up, down, given, up_use, uses[1])))


def _block_rows(settings: Settings, x: Tensor, layer: _Layer) -> int:
    """The size of block to sort the routes into, or 0 not to sort them."""
    machine, given = kernels.machine(x.get_device(), settings), layer.routes
    experts = len(layer.up.blocks)

    def problem(weight: Parts, use: MarlinVariant, bias: Tensor | None) -> MarlinProblem:
        bias_type = None if bias is None else FLOATS[bias.dtype]
        use = use._replace(mapped=given.expert_map is not None, bias=bias_type)
        return steps.problem_of(weight, x.dtype, given.topk_ids.numel(), given.spread(experts), use)

    up = problem(layer.up, layer.up_use, given.up_bias)
    down = problem(layer.down, layer.down_use, given.down_bias)
    among = None if kernels.can_compile() else kernels.at_hand(x.get_device())
    # Reordering x's columns follows the sorted routes.
    must_sort = layer.up.order is not None or layer.down.order is not None
    return choose.choose_block_rows(up, down, experts, machine, among, must_sort)


_BLOCK_ROWS = library.Plans(_block_rows)


def _write(x: Tensor, layer: _Layer, out: Tensor) -> None:
    up, down, given, up_use, down_use = layer
    ids, weights = given.topk_ids, routes.router_weights(given.topk_weights)
    rows, experts = ids.numel(), len(up.blocks)
    tensors = x, up.blocks, up.order, down.order, *given[:5]
    key = *map(library.describe, tensors), up.text, down.text, up_use, down_use
    if block_rows := _BLOCK_ROWS.get(key, x.get_device(), x, layer):
        routing = routes.align(ids, given.expert_map, experts, block_rows, even=True)
    else:
        choices = {"topk_ids": ids.reshape(-1), "expert_map": given.expert_map}
        routing = routes.Routing(
            "direct", choices, rows, ids.shape[1], spread=given.spread(experts)
        )

    inner = replay.empty(x, rows, down.header.k)
    steps.multiply(
        x, up, routing, inner, up_use, given.up_bias, weights if given.on_input else None
    )
    parts = replay.empty(x, rows, round_up(down.header.n, 8))
    routing = routing._replace(fan_out=1)
    steps.multiply(inner, down, routing, parts, down_use, given.down_bias, only_x_pending=True)
    routes.add_up(parts, out, None if given.on_input else weights, given, experts)


_ALIGN = library.register(
    "moe_align(Tensor topk_ids, int num_experts, int block_size, Tensor? expert_map) "
    "-> (Tensor, Tensor, Tensor)",
    partial(_align, False),
    partial(_align, True),
)
_LAYER = library.register_with_out(
    "fused_moe",
    f"Tensor x, {WEIGHT_SCHEMA.format('up_')}, {WEIGHT_SCHEMA.format('down_')}, "
    f"{routes.SCHEMA}, {TOKENS_SCHEMA}",
    replay.replayed(partial(_layer, False)),
    partial(_layer, True),
)
