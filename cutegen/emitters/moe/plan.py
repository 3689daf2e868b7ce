"""The plans of moe_align, and of the expert layer on Marlin's GEMM."""

from collections.abc import Container
from dataclasses import replace
from functools import partial
from typing import Any

from cutegen._numbers import round_up
from cutegen.core.choice import Machine
from cutegen.core.dtypes import DataType
from cutegen.core.plan import Planner
from cutegen.core.spec import Spec
from cutegen.core.tensors import TensorInfo, check_addressable
from cutegen.emitters.marlin import choose as choose_marlin
from cutegen.emitters.marlin import plan as marlin
from cutegen.emitters.marlin.activation_dtype import of_kernel
from cutegen.emitters.marlin.call import PackedInfo, Routing
from cutegen.emitters.marlin.problem import MarlinProblem, MarlinVariant, routed
from cutegen.emitters.moe import steps
from cutegen.emitters.moe.call import LayerCall


def plan_align(
    planner: Planner,
    *,
    sorted_ids: TensorInfo,
    block_experts: TensorInfo,
    padded_rows: TensorInfo,
    topk_ids: TensorInfo,
    num_experts: int,
    block_size: int,
    expert_map: TensorInfo | None,
) -> None:
    slots = sorted_ids.shape[0]
    check_addressable("the sorted ids", (2 * slots,))
    if topk_ids.numel == 0:
        planner.fill(padded_rows, 0)
        return
    tables = {"sorted_ids": sorted_ids, "block_experts": block_experts, "padded_rows": padded_rows}
    sizes = {"block_rows": block_size, "grain": block_size, "slots": slots}
    steps.sort(
        planner, steps.assignments_of(planner, topk_ids, expert_map), num_experts, tables | sizes
    )


def plan_marlin_layer(
    planner: Planner, *, activation_dtype: DataType | None, **arguments: Any
) -> None:
    up, down = PackedInfo.take(arguments, "up_"), PackedInfo.take(arguments, "down_")
    launch = partial(_launch_marlin_layer, planner, up, down, activation_dtype)
    steps.plan_layer(planner, LayerCall(**arguments), launch)


def _launch_marlin_layer(
    planner: Planner,
    up: PackedInfo,
    down: PackedInfo,
    activation_dtype: DataType | None,
    call: LayerCall,
) -> None:
    x, rows, top_k, experts = call.x, call.assignments, call.top_k, up.experts
    on_input = call.router_weight_on_input
    plain = MarlinVariant(mapped=call.expert_map is not None)
    activated = plain._replace(
        row_weight="input" if on_input else None,
        activation=call.kernel_activation,
        gated=up.header.n > down.header.k,
    )
    if call.function:
        steps.check_padding(planner, call.function, activated.gated, must_be_zero=True)
    problems = tuple(
        _problem(planner, call, weight, variant._replace(activation_dtype=activation_dtype), bias)
        for weight, variant, bias in ((up, activated, call.up_bias), (down, plain, call.down_bias))
    )
    must_sort = up.order is not None or down.order is not None  # permuting x follows sorted rows
    fixed = problems, experts, must_sort, top_k
    block_rows, (up_choice, down_choice) = planner.choose_together(
        choose_marlin.choose, _routed_problems, fixed, call.tokens, top_k
    )

    weights = planner.flattened(call.topk_weights, DataType.f32)
    assignments = steps.assignments_of(planner, call.topk_ids, call.expert_map)
    if block_rows:
        routing = Routing(
            "sorted", rows, top_k, steps.sort_into_blocks(planner, assignments, experts, block_rows)
        )
    else:
        routing = Routing("direct", rows, top_k, assignments)
    intermediate = planner.temporary("intermediate", (rows, down.header.k), x.dtype)
    marlin.launch(
        planner, up_choice, x, up, routing, intermediate,
        bias=call.up_bias, router_weights=weights if on_input else None, function=call.function,
        activation_dtype=activation_dtype,
    )  # fmt: skip
    parts = planner.temporary("parts", (rows, round_up(down.header.n, marlin.VECTOR)), x.dtype)
    marlin.launch(
        planner, down_choice, intermediate, down, replace(routing, fan_out=1), parts,
        bias=call.down_bias, only_x_pending=True, activation_dtype=activation_dtype,
    )  # fmt: skip
    steps.add_up(planner, call, parts, weights, assignments | {"experts": experts})


def _problem(
    planner: Planner,
    call: LayerCall,
    weight: PackedInfo,
    wanted: MarlinVariant,
    bias: TensorInfo | None,
) -> MarlinProblem:
    """Return one of the layer's GEMMs, with no rows yet."""
    dtype = of_kernel(weight.header.packing, wanted.activation_dtype, planner.machine)
    variant = wanted._replace(bias=bias and bias.dtype, activation_dtype=dtype)
    return weight.problem(call.x.dtype, variant, call.global_experts(weight.experts))


def _routed_problems(
    machine: Machine,
    among: Container[Spec] | None,
    problems: tuple[MarlinProblem, MarlinProblem],
    experts: int,
    must_sort: bool,
    top_k: int,
    tokens: int,
) -> tuple[int, list[MarlinProblem]]:
    """Return the block size for sorting, or 0 not to sort, and both GEMMs under that routing."""
    up, down = (replace(problem, rows=tokens * top_k) for problem in problems)
    block_rows = choose_marlin.choose_block_rows(up, down, experts, machine, among, must_sort)
    return block_rows, [routed(problem, block_rows, experts) for problem in (up, down)]
