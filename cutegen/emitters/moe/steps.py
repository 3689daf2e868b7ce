"""The steps that every expert layer's plan shares: sorting the assignments, and the final sum."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from cutegen._errors import ArgumentError
from cutegen._numbers import ceil_div
from cutegen.core.choice import Machine
from cutegen.core.dtypes import DataType
from cutegen.core.expr import Bound
from cutegen.core.expr_value import value_at
from cutegen.core.plan import Planner
from cutegen.core.symbolic import maximum, minimum
from cutegen.core.tensors import TensorInfo, check_addressable, dense_strides
from cutegen.emitters.marlin import plan as marlin
from cutegen.emitters.marlin.problem import sorted_slots
from cutegen.emitters.moe.align import AlignSpec
from cutegen.emitters.moe.call import LayerCall
from cutegen.emitters.moe.expert_gemm import WIDTH_STEP
from cutegen.emitters.moe.reduce import SumSpec

_MOST_SORTING_CTAS = 128


def assignments_of(
    planner: Planner, topk_ids: TensorInfo, expert_map: TensorInfo | None
) -> dict[str, Any]:
    """Return the arguments through which a kernel reads each assignment's local expert."""
    return {
        "topk_ids": planner.flattened(topk_ids),
        "expert_map": expert_map,
        "all_experts": expert_map and expert_map.shape[0],
    }


def sort(
    planner: Planner, assignments: dict[str, Any], experts: int, outputs: dict[str, Any]
) -> None:
    rows, mapped = assignments["topk_ids"].shape[0], assignments["expert_map"] is not None
    spec = AlignSpec(arch=planner.machine.arch.name, mapped=mapped, places="places" in outputs)
    ctas = ceil_div(maximum(4 * rows, outputs.get("slots", 0)), 4 * spec.roles.threads)
    planner.launch(
        planner.first_of(spec, ctas=minimum(ctas, _MOST_SORTING_CTAS)),
        assignments | outputs | {"rows": rows, "experts": experts},
    )


def add_up(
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


def check_padding(planner: Planner, activation: Bound, gated: bool, must_be_zero: bool) -> None:
    """Check an activation's result in the channels that packing adds, whose gate and up are 0.

    The down weight has zeros for them, or with `must_be_zero` any values.
    """
    numbers = {k: x for k, x in activation.values.items() if not isinstance(x, TensorInfo)}
    fixed = activation.functor, gated, tuple(numbers)
    is_zero, is_finite = planner.remember(_at_zero, fixed, tuple(numbers.values()))
    if not (is_zero if must_be_zero else is_finite):
        rule = "0, whatever its tensors hold," if must_be_zero else "finite"
        raise ArgumentError(
            f"activation must be {rule} where its inputs are 0, because these experts may be "
            "padded with such channels"
        )


def _at_zero(machine: Machine, fixed: Any, *numbers: Any) -> tuple[int, int]:
    functor, gated, names = fixed
    inputs = {"x": 0.0, "up": 0.0 if gated else 1.0}
    value = value_at(functor, inputs, dict(zip(names, numbers, strict=True)))
    return int(value == 0), int(value is None or math.isfinite(value))


def plan_layer(planner: Planner, call: LayerCall, launch: Callable[[LayerCall], None]) -> None:
    check_addressable("topk_ids", (2 * call.assignments,))
    if call.assignments == 0:
        planner.fill(call.out, 0)
        return
    # x has been read by the time that out is written, so the two may overlap.
    with marlin.writing_vectors(planner, call.out, (call.topk_weights, call.topk_ids)) as result:
        launch(replace(call, out=result))


def sort_into_blocks(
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
    grain = math.gcd(block_rows, WIDTH_STEP)
    sort(planner, assignments, experts, tables | {"grain": grain, "slots": slots})
    return tables | {"most_blocks": minimum(slots // block_rows, rows)}  # no block is empty


def in_dense_fp32(planner: Planner, bias: TensorInfo | None) -> TensorInfo | None:
    if bias is None or (bias.dtype == DataType.f32 and bias.strides == dense_strides(bias.shape)):
        return bias
    return planner.dense_copy(bias, DataType.f32)
