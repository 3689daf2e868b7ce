"""The plans of moe_align, and of the expert layer on Marlin's GEMM and on the grouped FP8 GEMM."""

import math
from collections.abc import Callable, Container
from dataclasses import replace
from functools import partial
from typing import Any

from cutegen._numbers import ceil_div, round_up
from cutegen.core.choice import Machine
from cutegen.core.dtypes import DataType
from cutegen.core.plan import Planner
from cutegen.core.spec import Spec
from cutegen.core.symbolic import maximum, minimum
from cutegen.core.tensors import TensorInfo, check_addressable, dense_strides
from cutegen.emitters.gemm import choose_grouped
from cutegen.emitters.gemm.plan import launch_grouped
from cutegen.emitters.gemm.problem import GroupedProblem, GroupedVariant
from cutegen.emitters.gemm.spec import BLOCK
from cutegen.emitters.marlin import choose as choose_marlin
from cutegen.emitters.marlin import plan as marlin
from cutegen.emitters.marlin.call import PackedInfo, Routing
from cutegen.emitters.marlin.problem import MarlinProblem, MarlinVariant, routed, sorted_slots
from cutegen.emitters.moe.align import AlignSpec
from cutegen.emitters.moe.call import LayerCall
from cutegen.emitters.moe.reduce import SumSpec
from cutegen.emitters.quantize.blockwise import QuantizeSpec

_MOST_SORTING_CTAS = 128
_WIDTH_STEP = 16  # between the wgmma widths of Marlin's largest tile


# Sorting and summing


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
    _sort(planner, _assignments(planner, topk_ids, expert_map), num_experts, tables | sizes)


def _assignments(
    planner: Planner, topk_ids: TensorInfo, expert_map: TensorInfo | None
) -> dict[str, Any]:
    """Return the arguments through which a kernel reads each assignment's local expert."""
    return {
        "topk_ids": planner.flattened(topk_ids),
        "expert_map": expert_map,
        "all_experts": expert_map and expert_map.shape[0],
    }


def _sort(
    planner: Planner, assignments: dict[str, Any], experts: int, outputs: dict[str, Any]
) -> None:
    rows, mapped = assignments["topk_ids"].shape[0], assignments["expert_map"] is not None
    spec = AlignSpec(arch=planner.machine.arch.name, mapped=mapped, places="places" in outputs)
    ctas = ceil_div(maximum(4 * rows, outputs.get("slots", 0)), 4 * spec.roles.threads)
    planner.launch(
        planner.first_of(spec, ctas=minimum(ctas, _MOST_SORTING_CTAS)),
        assignments | outputs | {"rows": rows, "experts": experts},
    )


def _sum(
    planner: Planner,
    call: LayerCall,
    parts: TensorInfo,
    router_weights: TensorInfo,
    lookup: dict[str, Any],
) -> None:
    """Add up each token's rows of `parts`, which the kernel finds through `lookup`."""
    weighted = not call.router_weight_on_input
    spec = SumSpec(
        arch=planner.machine.arch.name,
        dtype=parts.dtype,
        weighted=weighted,
        mapped=lookup.get("expert_map") is not None,
        places="places" in lookup,
    )
    n = int(call.out.shape[1])
    ctas = call.tokens * ceil_div(n, spec.roles.threads * spec.vector)
    planner.launch(
        planner.first_of(spec, ctas=ctas),
        {"parts": parts, "out": call.out, "router_weights": router_weights if weighted else None}
        | {"top_k": call.top_k, "n": n}
        | lookup,
    )


def _plan_layer(planner: Planner, call: LayerCall, launch: Callable[[LayerCall], None]) -> None:
    check_addressable("topk_ids", (2 * call.assignments,))
    if call.assignments == 0:
        planner.fill(call.out, 0)
        return
    # x has been read by the time that out is written, so the two may overlap.
    with marlin.writing_vectors(planner, call.out, (call.topk_weights, call.topk_ids)) as result:
        launch(replace(call, out=result))


# The layer on Marlin's GEMM


def plan_marlin_layer(
    planner: Planner, *, activation_dtype: DataType | None, **arguments: Any
) -> None:
    up, down = PackedInfo.take(arguments, "up_"), PackedInfo.take(arguments, "down_")
    launch = partial(_launch_marlin_layer, planner, up, down, activation_dtype)
    _plan_layer(planner, LayerCall(**arguments), launch)


def _launch_marlin_layer(
    planner: Planner,
    up: PackedInfo,
    down: PackedInfo,
    activation_dtype: DataType | None,
    call: LayerCall,
) -> None:
    x, rows, top_k, experts = call.x, call.assignments, call.top_k, up.experts
    on_input = call.router_weight_on_input
    plain = MarlinVariant(mapped=call.expert_map is not None, activation_dtype=activation_dtype)
    activated = plain._replace(
        row_weight="input" if on_input else None,
        activation=call.activation,
        gated=up.header.n > down.header.k,
    )
    problems = tuple(
        weight.problem(
            x.dtype, variant._replace(bias=bias and bias.dtype), call.global_experts(experts)
        )
        for weight, variant, bias in ((up, activated, call.up_bias), (down, plain, call.down_bias))
    )
    must_sort = up.order is not None or down.order is not None  # permuting x follows sorted rows
    fixed = problems, experts, must_sort, top_k
    block_rows, (up_choice, down_choice) = planner.choose_together(
        choose_marlin.choose, _routed_problems, fixed, call.tokens, top_k
    )

    weights = planner.flattened(call.topk_weights, DataType.f32)
    assignments = _assignments(planner, call.topk_ids, call.expert_map)
    if block_rows:
        routing = Routing("sorted", rows, top_k, _sorted(planner, assignments, experts, block_rows))
    else:
        routing = Routing("direct", rows, top_k, assignments)
    intermediate = planner.temporary("intermediate", (rows, down.header.k), x.dtype)
    marlin.launch(
        planner, up_choice, x, up, routing, intermediate,
        bias=call.up_bias, router_weights=weights if on_input else None,
    )  # fmt: skip
    parts = planner.temporary("parts", (rows, round_up(down.header.n, marlin.VECTOR)), x.dtype)
    marlin.launch(
        planner, down_choice, intermediate, down, replace(routing, fan_out=1), parts,
        bias=call.down_bias, only_x_pending=True,
    )  # fmt: skip
    _sum(planner, call, parts, weights, assignments | {"experts": experts})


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


def _sorted(
    planner: Planner, assignments: dict[str, Any], experts: int, block_rows: int
) -> dict[str, Any]:
    """Sort the assignments into blocks, and return the arguments of a sorted routing."""
    rows = assignments["topk_ids"].shape[0]
    slots = sorted_slots(rows, experts, block_rows)
    sizes = {"sorted_ids": slots, "block_experts": ceil_div(slots, block_rows), "padded_rows": 1}
    tables: dict[str, Any] = {
        name: planner.temporary(name, (size,), DataType.s32) for name, size in sizes.items()
    }
    tables["block_rows"] = block_rows
    # An expert's blocks are filled alike, so that their tiles meet the same weights in L2.
    grain = math.gcd(block_rows, _WIDTH_STEP)
    _sort(planner, assignments, experts, tables | {"grain": grain, "slots": slots})
    return tables | {"most_blocks": minimum(slots // block_rows, rows)}  # no block is empty


# The layer on the grouped FP8 GEMM. Every intermediate has one row for each assignment, sorted by
# expert with no padding.


def plan_fp8_layer(
    planner: Planner,
    *,
    up_codes: TensorInfo,
    up_scales: TensorInfo,
    down_codes: TensorInfo,
    down_scales: TensorInfo,
    power_of_two: bool,
    **arguments: Any,
) -> None:
    up, down = (up_codes, up_scales), (down_codes, down_scales)
    launch = partial(_launch_fp8_layer, planner, up, down, power_of_two)
    _plan_layer(planner, LayerCall(**arguments), launch)


def _launch_fp8_layer(
    planner: Planner,
    up: tuple[TensorInfo, TensorInfo],
    down: tuple[TensorInfo, TensorInfo],
    power_of_two: bool,
    call: LayerCall,
) -> None:
    (experts, hidden, intermediate_size), rows = down[0].shape, call.assignments
    weights = planner.flattened(call.topk_weights, DataType.f32)
    up_bias, down_bias = (_in_dense_fp32(planner, x) for x in (call.up_bias, call.down_bias))
    places = planner.temporary("places", (rows,), DataType.s32)
    offsets = planner.temporary("offsets", (experts + 1,), DataType.s32)
    assignments = _assignments(planner, call.topk_ids, call.expert_map)
    _sort(planner, assignments, experts, {"places": places, "offsets": offsets})

    def multiply(
        variant: GroupedVariant,
        activations: tuple[TensorInfo, TensorInfo],
        weight: tuple[TensorInfo, TensorInfo],
        **tensors: Any,
    ) -> None:
        variant = variant._replace(bias=tensors["bias"] and DataType.f32)
        fixed = weight[0].shape, call.global_experts(experts), variant, call.top_k
        choice = planner.choose(
            choose_grouped.choose, _grouped_problem, fixed, (call.tokens,), call.top_k
        )
        launch_grouped(planner, choice, *activations, *weight, counts=offsets, **tensors)

    quantized = _scatter(planner, call, places, weights, power_of_two)
    codes, scales = _quantized_rows(planner, rows, intermediate_size)
    gated = up[0].shape[1] > intermediate_size
    activated = GroupedVariant("offsets", DataType.e4m3, None, call.activation, gated, power_of_two)
    multiply(activated, quantized, up, out=codes, bias=up_bias, out_scale=scales)
    parts = planner.temporary("parts", (rows, hidden), call.x.dtype)
    plain = GroupedVariant("offsets", call.x.dtype)
    multiply(plain, (codes, scales), down, out=parts, bias=down_bias)
    _sum(planner, call, parts, weights, {"places": places, "rows": rows})


def _grouped_problem(
    shape: tuple[int, int, int],
    global_experts: int,
    variant: GroupedVariant,
    top_k: int,
    tokens: int,
) -> GroupedProblem:
    (experts, n, k), rows = shape, tokens * top_k
    return GroupedProblem(experts, rows * experts // global_experts, rows, n, k, variant)


def _in_dense_fp32(planner: Planner, bias: TensorInfo | None) -> TensorInfo | None:
    if bias is None or (bias.dtype == DataType.f32 and bias.strides == dense_strides(bias.shape)):
        return bias
    return planner.dense_copy(bias, DataType.f32)


def _quantized_rows(planner: Planner, rows: int, columns: int) -> tuple[TensorInfo, TensorInfo]:
    """Return room for FP8 codes and their scales, in the layout that the GEMM reads fastest."""
    blocks, padded_rows = ceil_div(columns, BLOCK), round_up(rows, 4)
    scales = planner.temporary("scales", (blocks, padded_rows), DataType.f32)
    codes = planner.temporary("codes", (rows, columns), DataType.e4m3)
    return codes, scales.view((rows, blocks), (1, padded_rows))


def _scatter(
    planner: Planner, call: LayerCall, places: TensorInfo, weights: TensorInfo, power_of_two: bool
) -> tuple[TensorInfo, TensorInfo]:
    """Quantize each token, and write it to the sorted row of each of its assignments."""
    x, columns = planner.with_aligned_rows(call.x), int(call.x.shape[1])
    codes, scales = _quantized_rows(planner, call.assignments, columns)
    spec = QuantizeSpec(
        arch=planner.machine.arch.name,
        source=x.dtype,
        block_rows=1,
        power_of_two=power_of_two,
        routed=True,
        weighted=call.router_weight_on_input,
    )
    ctas = ceil_div(call.tokens, spec.tile_rows) * ceil_div(columns, BLOCK)
    planner.launch(
        planner.first_of(spec, ctas=ctas),
        {"x": x.unsqueezed(3), "out": codes.unsqueezed(3), "scale": scales.unsqueezed(3)}
        | {"places": places, "router_weights": weights if spec.weighted else None}
        | {"rows": call.tokens, "columns": columns, "top_k": call.top_k},
    )
    return codes, scales
