"""cutegen.moe_align and cutegen.fused_moe"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cutegen import _kernels
from cutegen._errors import ArgumentError
from cutegen._numbers import as_int, round_up
from cutegen._settings import Settings
from cutegen.emitters.marlin import choose
from cutegen.emitters.marlin.helpers import MAX_EXPERTS
from cutegen.emitters.marlin.spec import ACTIVATIONS
from cutegen.emitters.marlin.variants import Use
from cutegen.emitters.spec import Spec
from cutegen.ops import _checks as check
from cutegen.ops import _library as library
from cutegen.ops import _marlin_steps as steps
from cutegen.ops import _replay as replay
from cutegen.ops._checks import FLOATS, INDICES
from cutegen.ops.marlin import WEIGHT_SCHEMA, check_bias, check_operands, router_weights
from cutegen.quant.packed import PackedExperts, Parts, check_packed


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
        out: [tokens, hidden] of x's type, to receive the result. It may be x.
    """
    check.tensors(x=x, topk_weights=topk_weights, topk_ids=topk_ids)
    check.tensors(expert_map=expert_map, out=out, optional=True)
    check.instance("experts", experts, PackedExperts, "pack_experts")
    check.flag("router_weight_on_input", router_weight_on_input)
    _check_activation(activation)
    weights = *experts._up._parts, *experts._down._parts, experts._up_bias, experts._down_bias
    routes = topk_weights, topk_ids, expert_map
    return _LAYER(out, x, *weights, *routes, activation, router_weight_on_input)


def _check_activation(activation: str) -> None:
    if activation not in ACTIVATIONS:
        raise ArgumentError(
            f"activation is {activation!r}; it must be one of {', '.join(ACTIVATIONS)}"
        )


def _check_routes(topk_ids: Tensor, expert_map: Tensor | None, experts: int) -> None:
    check.matrix("topk_ids", topk_ids, INDICES, "[tokens, top_k]")
    if not 1 <= experts <= MAX_EXPERTS:
        raise ArgumentError(f"num_experts is {experts}; it must be 1 to {MAX_EXPERTS}")
    if expert_map is not None:
        check.dtype("expert_map", expert_map.dtype, INDICES)
        check.shape("expert_map", expert_map, (max(expert_map.numel(), 1),), "[all experts]")


def _align(
    tracing: bool, topk_ids: Tensor, experts: int, block_size: int, expert_map: Tensor | None
) -> tuple[Any, ...]:
    _check_routes(topk_ids, expert_map, experts)
    check.one_gpu(topk_ids=topk_ids, expert_map=expert_map, tracing=tracing)
    if not 1 <= block_size <= 1024:
        raise ArgumentError(f"block_size is {block_size}; it must be 1 to 1024")
    slots = choose.sorted_slots(topk_ids.numel(), experts, block_size)
    if tracing:
        sizes = slots, (slots + block_size - 1) // block_size, 1
        return tuple(topk_ids.new_empty(size, dtype=torch.int32) for size in sizes)
    check.addressable("the sorted ids", (2 * slots,))
    return tuple(steps.align(topk_ids, expert_map, experts, block_size).tensors.values())


class _Layer(NamedTuple):
    """The op's arguments after x."""

    up: Parts
    down: Parts
    up_bias: Tensor | None
    down_bias: Tensor | None
    topk_weights: Tensor
    topk_ids: Tensor
    expert_map: Tensor | None
    activation: str
    on_input: bool

    @property
    def gated(self) -> bool:
        return self.up.header.n == 2 * self.down.header.k

    @property
    def spread(self) -> int:
        return len(self.up.blocks if self.expert_map is None else self.expert_map)

    @property
    def up_use(self) -> Use:
        weight = "input" if self.on_input else None
        return Use(row_weight=weight, activation=self.activation, gated=self.gated)


def _check_layer(tracing: bool, out: Tensor | None, x: Tensor, layer: _Layer) -> None:
    up, down = layer.up, layer.down
    others = {name: getattr(layer, name) for name in _Layer._fields[2:7]}
    others |= {f"down's {name}": tensor for name, tensor in down.tensors().items()}
    check_operands(x, up, tracing, **others, out=out)
    check_packed(down)
    experts, inner = up.blocks.shape[0], down.header.k
    halves_fit = up.header.n in (inner, 2 * inner) and down.header.n == up.header.k
    if not halves_fit or down.blocks.shape[0] != experts:
        raise ArgumentError(f"experts has the halves {up.text} and {down.text}, which do not fit")
    check_bias("up_bias", layer.up_bias, (experts, up.header.n))
    check_bias("down_bias", layer.down_bias, (experts, down.header.n))
    _check_routes(layer.topk_ids, layer.expert_map, experts)
    check.shape(
        "topk_ids", layer.topk_ids, (x.shape[0], layer.topk_ids.shape[1]), "[tokens, top_k]"
    )
    check.dtype("topk_weights", layer.topk_weights.dtype, FLOATS)
    check.shape("topk_weights", layer.topk_weights, layer.topk_ids.shape, "that of topk_ids")
    check.output(out, x, x.shape, "that of x")
    _check_activation(layer.activation)
    if layer.activation == "swigluoai" and not layer.gated:
        raise ArgumentError("activation is 'swigluoai', but the experts were packed without a gate")


def _block_rows(settings: Settings, x: Tensor, layer: _Layer) -> int:
    """The size of block to sort the routes into, or 0 not to sort them."""
    machine, rows = _kernels.machine(x.get_device(), settings), layer.topk_ids.numel()

    def problem(weight: Parts, use: Use, bias: Tensor | None) -> choose.MarlinProblem:
        bias_type = None if bias is None else FLOATS[bias.dtype]
        use = use._replace(mapped=layer.expert_map is not None, bias=bias_type)
        return steps.problem_of(weight, x.dtype, rows, layer.spread, use)

    up = problem(layer.up, layer.up_use, layer.up_bias)
    down = problem(layer.down, Use(), layer.down_bias)

    def scores(among: set[Spec] | None) -> dict[int, float]:
        found = choose.layer_options(up, down, len(layer.up.blocks), machine, among)
        # Reordering x's columns follows the sorted routes.
        reorders = layer.up.order is not None or layer.down.order is not None
        return {size: us for size, us in found.items() if size or not reorders}

    usable = scores(None if _kernels.can_compile() else _kernels.at_hand(x.get_device()))
    usable = usable or scores(None)  # the cache may have them; if not, the error says what to build
    return min(usable, key=usable.__getitem__)


_BLOCK_ROWS = library.Plans(_block_rows)


def _layer(tracing: bool, out: Tensor | None, x: Tensor, *arguments: Any) -> Tensor:
    layer = _Layer(Parts(*arguments[:6]), Parts(*arguments[6:12]), *arguments[12:])
    _check_layer(tracing, out, x, layer)
    if tracing:
        return x.new_empty(x.shape)
    check.addressable("topk_ids", (2 * layer.topk_ids.numel(),))
    inputs = layer.topk_weights, layer.topk_ids  # x has been read by the time that out is written
    return steps.delivering(out, x, (x.shape[0], x.shape[1]), inputs, partial(_write, x, layer))


def _write(x: Tensor, layer: _Layer, out: Tensor) -> None:
    up, down, ids, expert_map = layer.up, layer.down, layer.topk_ids, layer.expert_map
    rows, experts, weights = ids.numel(), len(up.blocks), router_weights(layer.topk_weights)
    if not rows:
        out.zero_()
        return
    key = (
        *map(library.describe, (x, up.blocks, up.order, down.order, *layer[2:7])),
        up.text,
        down.text,
        *layer[7:],
    )
    if block_rows := _BLOCK_ROWS.get(key, x, layer):
        routing = steps.align(ids, expert_map, experts, block_rows)
    else:
        choices = {"topk_ids": ids.reshape(-1), "expert_map": expert_map}
        routing = steps.Routing("direct", choices, rows, ids.shape[1], spread=layer.spread)

    inner = replay.empty(x, rows, down.header.k)
    steps.multiply(
        x, up, routing, inner, layer.up_use, layer.up_bias, weights if layer.on_input else None
    )
    parts = replay.empty(x, rows, round_up(down.header.n, 8))
    steps.multiply(inner, down, routing._replace(fan_out=1), parts, Use(), layer.down_bias)
    steps.add_up(parts, out, None if layer.on_input else weights, ids, expert_map, experts)


_ALIGN = library.register(
    "moe_align(Tensor topk_ids, int num_experts, int block_size, Tensor? expert_map) "
    "-> (Tensor, Tensor, Tensor)",
    partial(_align, False),
    partial(_align, True),
)
_LAYER = library.register_with_out(
    "fused_moe",
    f"Tensor x, {WEIGHT_SCHEMA.format('up_')}, {WEIGHT_SCHEMA.format('down_')}, Tensor? up_bias, "
    "Tensor? down_bias, Tensor topk_weights, Tensor topk_ids, Tensor? expert_map, str activation, "
    "bool router_weight_on_input",
    replay.replayed(partial(_layer, False)),
    partial(_layer, True),
)
