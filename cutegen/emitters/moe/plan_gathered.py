"""The plan of the expert layer on the MoE GEMM, whose intermediates are in the router's order."""

from collections.abc import Container
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from cutegen._errors import ArgumentError
from cutegen._numbers import ceil_div, round_up
from cutegen.archs.arch import WARP_THREADS
from cutegen.core.choice import Choice, Machine
from cutegen.core.dtypes import TYPES_8_BIT, DataType, byte_size
from cutegen.core.plan import NULL, Planner
from cutegen.core.spec import Spec
from cutegen.core.tensors import ALIGNMENT, TensorInfo, check_addressable
from cutegen.emitters.gemm.spec import BLOCK
from cutegen.emitters.moe import choose, steps, variants
from cutegen.emitters.moe.call import ExpertWeight, LayerCall
from cutegen.emitters.moe.expert_gemm import ExpertGemmSpec
from cutegen.emitters.moe.problem import ExpertProblem
from cutegen.emitters.moe.quantize import ExpertQuantizeSpec
from cutegen.emitters.moe.reduce import SumSpec

_LARGEST_STRIDE = 1 << 29  # in elements, so that IndexedRows holds it in 32 bits
_UNSORTED = dict.fromkeys(("sorted_ids", "block_experts", "padded_rows"), NULL)


@dataclass(frozen=True, eq=False)
class _Input:
    """A GEMM's activations."""

    values: TensorInfo
    fan_out: int = 1  # the assignments that share a row
    router_weights: TensorInfo | None = None  # those that are still to be applied
    scales: TensorInfo | None = None
    is_first: bool = False  # no kernel of this call has waited for the routing and the weights


def plan_row_major_layer(planner: Planner, *, amax_limit: float | None, **arguments: Any) -> None:
    up, down = (
        ExpertWeight(*[arguments.pop(prefix + name) for name in ExpertWeight._fields])
        for prefix in ("up_", "down_")
    )
    launch = partial(launch_layer, planner, up, down, amax_limit=amax_limit)
    steps.plan_layer(planner, LayerCall(**arguments), launch)


def launch_layer(
    planner: Planner,
    up: ExpertWeight,
    down: ExpertWeight,
    call: LayerCall,
    power_of_two: bool = False,
    amax_limit: float | None = None,
) -> None:
    experts, rows = down.values.shape[0], call.assignments
    problems = _problems(call, up, down)
    if call.function:
        steps.check_padding(planner, call.function, problems[0].variant.gated, must_be_zero=False)
    block_rows, choices = planner.choose_together(
        choose.choose, _blocked_problems, (problems, call.top_k), call.tokens, call.top_k
    )
    weights = planner.flattened(call.topk_weights, DataType.f32)
    up_bias, down_bias = (steps.in_dense_fp32(planner, x) for x in (call.up_bias, call.down_bias))
    assignments = steps.assignments_of(planner, call.topk_ids, call.expert_map)
    routing = assignments | {"experts": experts, "rows": rows}
    if call.expert_map is None:
        routing |= {"expert_map": NULL, "all_experts": 0}
    if block_rows:
        routing |= steps.sort_into_blocks(planner, assignments, experts, block_rows)
    else:
        routing |= _UNSORTED | {"most_blocks": 0, "block_rows": 0}

    intermediate, parts = _results(planner, problems, rows)
    on_input = weights if call.router_weight_on_input else None
    x_scale = call.x_scale
    if x_scale is not None and x_scale.shape[1] > 1 and x_scale.strides[1] != 1:
        x_scale = planner.dense_copy(x_scale)
    first_input = _Input(call.x, call.top_k, on_input, x_scale, is_first=True)
    up_arguments = routing | (call.function.arguments() if call.function else {})
    gemms = (
        (first_input, up, up_bias, intermediate, up_arguments),
        (_Input(intermediate), down, down_bias, parts, routing),
    )
    for problem, choice, gemm in zip(problems, choices, gemms, strict=True):
        x, weight, bias, out, arguments = gemm
        if problem.variant.operand in TYPES_8_BIT and x.scales is None:
            arch, source, bounded = planner.machine.arch, x.values.dtype, amax_limit is not None
            spec = variants.quantizer(arch, source, problem.variant, power_of_two, bounded)
            x = _quantized(planner, spec, x, weight.input_scale, amax_limit)
        _multiply(planner, choice, x, weight, bias, out, arguments)
    steps.add_up(planner, call, parts, weights, assignments | {"experts": experts})


def _problems(call: LayerCall, up: ExpertWeight, down: ExpertWeight) -> tuple[ExpertProblem, ...]:
    """Return the layer's two GEMMs, with no rows yet."""
    (experts, hidden, intermediate_size), n = down.values.shape, up.values.shape[1]
    operand = DataType.e4m3 if up.values.dtype == DataType.u8 else up.values.dtype
    blockwise = up.scales is not None and up.scales.rank == 3
    first, second = variants.layer_variants(
        call.out.dtype, operand, call.kernel_activation, n > intermediate_size, blockwise
    )
    counts = experts, call.global_experts(experts), 0
    return (
        ExpertProblem(*counts, n, hidden, first),
        ExpertProblem(*counts, hidden, intermediate_size, second),
    )


def _blocked_problems(
    machine: Machine,
    among: Container[Spec] | None,
    problems: tuple[ExpertProblem, ...],
    top_k: int,
    tokens: int,
) -> tuple[int, list[ExpertProblem]]:
    sized = [replace(problem, rows=tokens * top_k) for problem in problems]
    blocked = choose.with_block_rows(sized, machine, among)
    return blocked[0].block_rows, blocked


def _results(planner: Planner, problems: tuple[ExpertProblem, ...], rows: int) -> list[TensorInfo]:
    """Return room for both GEMMs' results.

    An 8-bit layer has quantized the first before it writes the second, so they share memory.
    """
    up, down = problems
    results = (down.k, up.variant.out), (round_up(down.n, SumSpec.vector), down.variant.out)
    if up.variant.operand not in TYPES_8_BIT:
        return [planner.temporary("results", (rows, n), dtype) for n, dtype in results]
    row_bytes = max(n * byte_size(dtype) for n, dtype in results)
    shared = planner.temporary("results", (rows, row_bytes), DataType.u8)
    return [replace(shared, dtype=dtype).view((rows, n), (n, 1)) for n, dtype in results]


def _in_vectors(planner: Planner, x: TensorInfo, multiple: int) -> TensorInfo:
    """Return a matrix as the kernels read it: in aligned rows, padded with zeros to a multiple."""
    rows, columns = x.shape[0], int(x.shape[1])
    if not columns % multiple and x.has_aligned_rows() and x.strides[0] <= _LARGEST_STRIDE:
        return x
    padded = planner.temporary("x", (rows, round_up(columns, multiple)), x.dtype)
    if columns % multiple:
        planner.fill(padded, 0)
    planner.copy(padded.columns(0, columns), x)
    return padded


def _quantized(
    planner: Planner,
    spec: ExpertQuantizeSpec,
    x: _Input,
    static_scale: TensorInfo | None,
    amax_limit: float | None,
) -> _Input:
    source = _in_vectors(planner, x.values, ALIGNMENT)
    rows, columns, fan_out = source.shape[0], int(source.shape[1]), x.fan_out
    arguments: dict[str, Any] = {"router_weights": NULL, "fan_out": 1}
    if (static_scale is not None or spec.bounded) and x.router_weights is not None:
        # A static scale or a bound applies to weighted inputs, so each assignment gets its own row.
        arguments = {"router_weights": x.router_weights, "fan_out": fan_out}
        x, rows = replace(x, fan_out=1, router_weights=None), rows * fan_out
    codes = planner.temporary("codes", (rows, columns), spec.out)
    blocks = ceil_div(columns, BLOCK) if spec.blockwise else 1
    scales = planner.temporary("scales", (rows, blocks), DataType.f32)
    if spec.blockwise:
        arguments, ctas = {}, ceil_div(rows * blocks, spec.roles.threads * spec.run // BLOCK)
    else:
        warps = ceil_div(columns, WARP_THREADS * spec.runs_in_flight * spec.run)
        warps = min(1 << (warps - 1).bit_length(), spec.roles.warps)
        arguments |= {"given": static_scale or NULL, "row_warps": warps}
        ctas = ceil_div(rows, spec.roles.warps // warps)
    planner.launch(
        planner.first_of(spec, ctas=ctas),
        {"x": source.leading(1), "out": codes.leading(1), "scale": scales.leading(1), **arguments}
        | {"rows": rows, "columns": columns, "amax_limit": amax_limit}
        | {"only_x_pending": int(not x.is_first)},
    )
    return replace(x, values=codes, scales=scales, is_first=False)


def _multiply(
    planner: Planner,
    choice: Choice,
    x: _Input,
    weight: ExpertWeight,
    bias: TensorInfo | None,
    out: TensorInfo,
    arguments: dict[str, Any],
) -> None:
    spec, rows = choice.spec, _in_vectors(planner, x.values, ALIGNMENT // x.values.element_bytes)
    assert isinstance(spec, ExpertGemmSpec)
    n, k = weight.values.shape[1], int(rows.shape[1])
    gate_rows = BLOCK if spec.blockwise else n // 2
    planner.launch(
        choice,
        {"weights": _weight_view(spec, weight.values, k, gate_rows), "weight_scale": weight.scales}
        | {"x": rows.leading(1), "x_scale": x.scales and x.scales.leading(1), "out": out.leading(1)}
        | {"n": n, "k": k, "fan_out": x.fan_out, "only_x_pending": int(not x.is_first)}
        | arguments,
        optional={"bias": bias or NULL, "router_weights": x.router_weights or NULL}
        | {"gate_rows": gate_rows},
    )


def _weight_view(spec: ExpertGemmSpec, values: TensorInfo, k: int, gate_rows: int) -> TensorInfo:
    """Return the kernel's view of the weights. A gated TMA box alternates 8 gate and up rows."""
    if not values.has_aligned_rows():
        raise ArgumentError(
            f"experts has strides {list(values.strides)} and starts at address "
            f"{values.address:#x}; its rows must be contiguous and start on multiples of "
            f"{ALIGNMENT} bytes, and weights are never copied"
        )
    check_addressable("experts", values.shape)
    values = values.as_dtype(spec.operand).columns(0, k).for_tma(3)
    if not spec.by_tma:
        return values.leading(2)
    if not spec.gated:
        return values
    (experts, n, _), (expert_stride, row_stride, _) = values.shape, values.strides
    return values.view(
        (experts, (n - gate_rows) // 8, 2, 8, k),
        (expert_stride, 8 * row_stride, gate_rows * row_stride, row_stride, 1),
    )
