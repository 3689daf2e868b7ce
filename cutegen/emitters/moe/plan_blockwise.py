"""The plan of the expert layer on FP8 weights with 128 x 128 scales."""

from dataclasses import replace
from functools import partial
from typing import Any

from cutegen._numbers import ceil_div, round_up
from cutegen.core.choice import Machine
from cutegen.core.dtypes import DataType
from cutegen.core.plan import Planner
from cutegen.core.tensors import TensorInfo
from cutegen.emitters.gemm import choose_grouped
from cutegen.emitters.gemm.plan import launch_grouped
from cutegen.emitters.gemm.problem import GroupedProblem, GroupedVariant
from cutegen.emitters.gemm.spec import BLOCK
from cutegen.emitters.moe import plan_gathered, steps
from cutegen.emitters.moe.call import ExpertWeight, LayerCall
from cutegen.emitters.moe.problem import ExpertProblem, ExpertVariant
from cutegen.emitters.moe.variants import specs, takes_block_scales
from cutegen.emitters.quantize.blockwise import QuantizeSpec

# The most tokens for each expert at which the MoE GEMM is faster than the grouped GEMM. It saves
# the scattered copies of x, but stores the activation's results in fp32, so wide experts gain less.
_MOST_GATHERED_TOKENS, _MOST_GATHERED_TOKENS_IF_WIDE = 80, 2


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
    call = LayerCall(**arguments)
    if _gathers(planner, call, down_codes):
        weights = ExpertWeight(*up), ExpertWeight(*down)
        launch = partial(plan_gathered.launch_layer, planner, *weights, power_of_two=power_of_two)
    else:
        launch = partial(_launch_fp8_layer, planner, up, down, power_of_two)
    steps.plan_layer(planner, call, launch)


def _gathers(planner: Planner, call: LayerCall, down: TensorInfo) -> bool:
    """Whether the layer runs on the MoE GEMM instead of the grouped GEMM. Their bits are equal."""
    has_bias = call.up_bias is not None or call.down_bias is not None
    if not takes_block_scales(planner.machine.arch, has_bias, call.router_weight_on_input):
        return False
    experts, hidden, intermediate_size = down.shape
    most = _MOST_GATHERED_TOKENS_IF_WIDE if intermediate_size > hidden else _MOST_GATHERED_TOKENS
    global_experts = call.global_experts(experts)
    if call.assignments > most * global_experts:
        return False
    if not planner.machine.tuned_configs.labels:
        return True
    layer = down.shape, global_experts, call.out.dtype, call.top_k
    return not planner.remember(_is_tuned_as_grouped, layer, (call.tokens,))[0]


def _is_tuned_as_grouped(machine: Machine, layer: Any, tokens: int) -> tuple[int]:
    """Whether the tuning file has the down GEMM only as a grouped GEMM, which it then stays."""
    shape, global_experts, dtype, top_k = layer
    variant = GroupedVariant("offsets", dtype)
    grouped = _grouped_problem(shape, global_experts, variant, top_k, tokens)
    gathered = ExpertProblem(
        grouped.groups, global_experts, grouped.most_rows, grouped.n, grouped.k,
        ExpertVariant(DataType.e4m3, dtype, blockwise=True),
    )  # fmt: skip
    labels = machine.tuned_configs.labels
    sizes = (0, *(spec.tile_m for spec in specs(machine.arch, gathered.variant)))
    is_retuned = any(str(replace(gathered, block_rows=size)) in labels for size in sizes)
    return (int(str(grouped) in labels and not is_retuned),)


def _launch_fp8_layer(
    planner: Planner,
    up: tuple[TensorInfo, TensorInfo],
    down: tuple[TensorInfo, TensorInfo],
    power_of_two: bool,
    call: LayerCall,
) -> None:
    """Launch the grouped GEMMs. Each intermediate has its rows sorted by expert, unpadded."""
    (experts, hidden, intermediate_size), rows = down[0].shape, call.assignments
    weights = planner.flattened(call.topk_weights, DataType.f32)
    up_bias, down_bias = (steps.in_dense_fp32(planner, x) for x in (call.up_bias, call.down_bias))
    places = planner.temporary("places", (rows,), DataType.s32)
    offsets = planner.temporary("offsets", (experts + 1,), DataType.s32)
    assignments = steps.assignments_of(planner, call.topk_ids, call.expert_map)
    steps.sort(planner, assignments, experts, {"places": places, "offsets": offsets})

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
    if call.function:
        steps.check_padding(planner, call.function, gated, must_be_zero=False)
    activated = GroupedVariant(
        "offsets", DataType.e4m3, None, call.kernel_activation, gated, power_of_two
    )
    multiply(
        activated,
        quantized,
        up,
        out=codes,
        bias=up_bias,
        out_scale=scales,
        activation=call.function,
    )
    parts = planner.temporary("parts", (rows, hidden), call.out.dtype)
    plain = GroupedVariant("offsets", call.out.dtype)
    multiply(plain, (codes, scales), down, out=parts, bias=down_bias)
    steps.add_up(planner, call, parts, weights, {"places": places, "rows": rows})


def _grouped_problem(
    shape: tuple[int, int, int],
    global_experts: int,
    variant: GroupedVariant,
    top_k: int,
    tokens: int,
) -> GroupedProblem:
    (experts, n, k), rows = shape, tokens * top_k
    return GroupedProblem(experts, rows * experts // global_experts, rows, n, k, variant)


def _quantized_rows(planner: Planner, rows: int, columns: int) -> tuple[TensorInfo, TensorInfo]:
    """Return room for FP8 codes and their scales, in the layout that the GEMM reads fastest."""
    blocks, padded_rows = ceil_div(columns, BLOCK), round_up(rows, 4)
    scales = planner.temporary("scales", (blocks, padded_rows), DataType.f32)
    codes = planner.temporary("codes", (rows, columns), DataType.e4m3)
    return codes, scales.view((rows, blocks), (1, padded_rows))


def _scatter(
    planner: Planner, call: LayerCall, places: TensorInfo, weights: TensorInfo, power_of_two: bool
) -> tuple[TensorInfo, TensorInfo]:
    """Write each token, quantized, to the sorted row of each of its assignments."""
    x, columns = planner.with_aligned_rows(call.x), int(call.x.shape[1])
    codes, scales = _quantized_rows(planner, call.assignments, columns)
    spec = QuantizeSpec(
        arch=planner.machine.arch.name,
        source=x.dtype,
        block_rows=1,
        power_of_two=power_of_two and call.x_scale is None,
        routed=True,
        weighted=call.router_weight_on_input,
    )
    ctas = ceil_div(call.tokens, spec.tile_rows) * ceil_div(columns, BLOCK)
    planner.launch(
        planner.first_of(spec, ctas=ctas),
        {"x": x.unsqueezed(3), "out": codes.unsqueezed(3), "scale": scales.unsqueezed(3)}
        | {"places": places, "router_weights": weights if spec.weighted else None}
        | {"x_scale": call.x_scale, "rows": call.tokens, "columns": columns, "top_k": call.top_k},
    )
    return codes, scales
