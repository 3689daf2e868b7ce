"""The plans of marlin_gemm and marlin_moe_gemm."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from cutegen._errors import ArgumentError
from cutegen._numbers import ceil_div, round_up
from cutegen.core.choice import Choice
from cutegen.core.dtypes import DataType
from cutegen.core.expr import Bound
from cutegen.core.plan import Planner
from cutegen.core.symbolic import maximum, minimum
from cutegen.core.tensors import TensorInfo, check_addressable, dense_strides
from cutegen.emitters.marlin import choose
from cutegen.emitters.marlin.activation_dtype import of_kernel
from cutegen.emitters.marlin.call import PackedInfo, Routing
from cutegen.emitters.marlin.fp4_quantize import Fp4QuantizeSpec
from cutegen.emitters.marlin.problem import MarlinProblem, MarlinVariant
from cutegen.emitters.marlin.reorder import ReorderSpec
from cutegen.emitters.marlin.spec import MarlinSpec
from cutegen.emitters.quantize.per_token import PerTokenSpec

VECTOR = 8  # 16-bit elements; the kernels move rows 16 bytes at a time
_MOST_WARP_COLUMNS = 1024  # one warp quantizes a row of up to this many


def plan_gemm(
    planner: Planner,
    *,
    out: TensorInfo,
    x: TensorInfo,
    bias: TensorInfo | None,
    activation_dtype: DataType | None,
    epilogue: Bound | None = None,
    **parts: Any,
) -> None:
    weight, rows = PackedInfo.take(parts), x.shape[0]
    check_addressable("x", x.shape)
    if rows == 0:
        return
    variant = MarlinVariant(
        bias=bias and bias.dtype,
        activation_dtype=of_kernel(weight.header.packing, activation_dtype, planner.machine),
        epilogue=epilogue.functor if epilogue else None,
    )
    choice = planner.choose(choose.choose, with_rows, (weight.problem(x.dtype, variant),), (rows,))
    with writing_vectors(
        planner, out, (x, bias, *(epilogue.hazards(out) if epilogue else ()))
    ) as result:
        routing = Routing("dense", rows)
        launch(
            planner,
            choice,
            x,
            weight,
            routing,
            result,
            bias=bias and bias.unsqueezed(2),
            function=epilogue,
            activation_dtype=activation_dtype,
        )


def plan_routed_gemm(
    planner: Planner,
    *,
    out: TensorInfo,
    x: TensorInfo,
    sorted_token_ids: TensorInfo,
    expert_ids: TensorInfo,
    num_tokens_past_padded: TensorInfo,
    block_size: int,
    top_k: int,
    topk_weights: TensorInfo | None,
    bias: TensorInfo | None,
    activation_dtype: DataType | None,
    **parts: Any,
) -> None:
    weight, rows = PackedInfo.take(parts), out.shape[0]
    check_addressable("the output", out.shape)
    if rows == 0:
        return
    most_blocks = minimum(sorted_token_ids.shape[0] // block_size, expert_ids.shape[0])
    tables = {
        "sorted_ids": sorted_token_ids,
        "block_experts": expert_ids,
        "padded_rows": num_tokens_past_padded,
        "most_blocks": most_blocks,
        "block_rows": block_size,
    }
    variant = MarlinVariant(
        routing="sorted",
        bias=bias and bias.dtype,
        row_weight=None if topk_weights is None else "output",
        activation_dtype=of_kernel(weight.header.packing, activation_dtype, planner.machine),
    )
    fixed = replace(weight.problem(x.dtype, variant, weight.experts), block_rows=block_size)
    choice = planner.choose(choose.choose, with_rows, (fixed,), (rows, most_blocks))
    with writing_vectors(planner, out, (x, bias, topk_weights), partly=True) as result:
        routing = Routing("sorted", rows, top_k, tables)
        weights = topk_weights and planner.flattened(topk_weights, DataType.f32)
        launch(
            planner, choice, x, weight, routing, result,
            bias=bias, router_weights=weights, activation_dtype=activation_dtype,
        )  # fmt: skip


def with_rows(fixed: MarlinProblem, rows: int, most_blocks: int = 0) -> MarlinProblem:
    return replace(fixed, rows=rows, most_blocks=most_blocks)


def _is_in_vectors(matrix: TensorInfo) -> bool:
    return matrix.shape[1] % VECTOR == 0 and matrix.has_aligned_rows()


@contextmanager
def writing_vectors(
    planner: Planner, out: TensorInfo, inputs: Sequence[TensorInfo | None], partly: bool = False
) -> Iterator[TensorInfo]:
    """Give a matrix whose rows are whole vectors, and which is `out` itself where that is safe.

    `partly` says that the launches leave some rows alone. Those keep the values of a caller's
    `out`, and are zero in a new one.
    """
    rows, n = out.shape
    result = out
    if not _is_in_vectors(out) or out.overlaps(inputs):
        result = planner.temporary("out", (rows, round_up(n, VECTOR)), out.dtype)
    if partly and out.address is None:
        planner.fill(result, 0)
    elif partly and result is not out:
        planner.copy(result.columns(0, n), out)
    yield result
    if result is not out:
        planner.copy(out, result.columns(0, n))


def launch(
    planner: Planner,
    choice: Choice,
    x: TensorInfo,
    weight: PackedInfo,
    routing: Routing,
    out: TensorInfo,
    *,
    bias: TensorInfo | None = None,
    router_weights: TensorInfo | None = None,
    only_x_pending: bool = False,
    function: Bound | None = None,
    activation_dtype: DataType | None = None,
) -> None:
    """Add one GEMM, after the kernels that permute or quantize its activations.

    Args:
        out: Its rows are whole vectors, with the channels rounded up to 8.
        bias: [E, N].
        only_x_pending: This plan's last launch makes x, and has found all else ready.
        function: The caller's epilogue or activation.
        activation_dtype: What the caller wants x rounded to. The kernel may still take 16 bits.
    """
    spec: Any = choice.spec
    n, k_offset = weight.header.n, weight.header.k_offset
    _check_parts(weight)
    if weight.order is not None:
        x = _permuted(planner, x, weight, routing)
        routing = replace(routing, fan_out=1)
    elif not _is_in_vectors(x):
        x = planner.dense_copy(x)
    x_scale, k = None, x.shape[1]
    if activation_dtype:
        x, x_scale, k = _quantized(planner, x, activation_dtype, spec, k_offset, only_x_pending)
        k_offset = 0
        # The quantizer has waited for the routing. A dense GEMM gains nothing by an early start.
        only_x_pending |= spec.gathers_scales and routing.kind != "dense"
    if bias is not None and n % VECTOR and not spec.gated:
        padded = planner.temporary("bias", (bias.shape[0], round_up(n, VECTOR)), bias.dtype)
        planner.copy(planner.fill(padded, 0).columns(0, n), bias)
        bias = padded
    arguments = {
        "x": x,
        "x_scale": x_scale,
        "packed": weight.blocks.leading(3),
        "channel_scale": weight.channel_scale,
        "table": weight.table and weight.table.leading(3),
        "out": out,
        "bias": bias,
        "router_weights": router_weights,
        "n": round_up(n, VECTOR),
        "k": k,
        "k_offset": k_offset,
    }
    if weight.table is not None and weight.visits is not None:
        arguments["visits"] = weight.visits.leading(2)
        arguments |= {"code_blocks": weight.blocks.shape[2], "table_rows": weight.table.shape[2]}
    arguments |= routing.kernel_arguments(weight.experts)
    arguments |= function.arguments() if function else {}
    only_x_pending |= planner.machine.constant_weights and routing.kind == "dense"
    planner.launch(choice, arguments, optional={"only_x_pending": int(only_x_pending)})


def _check_parts(weight: PackedInfo) -> None:
    for name, part in (
        ("blocks", weight.blocks),
        ("table", weight.table),
        ("visits", weight.visits),
    ):
        if part is not None:
            dense = part.view(part.shape, dense_strides(part.shape)).broadcast(part.rank)
            if part.broadcast(part.rank).strides != dense.strides or not part.is_aligned():
                raise ArgumentError(f"the packed {name} must be contiguous and start on 16 bytes")


def _permuted(planner: Planner, x: TensorInfo, weight: PackedInfo, routing: Routing) -> TensorInfo:
    """Return one row for each output row, with its columns in its expert's act-order."""
    assert weight.order is not None
    k, ctas = weight.order.shape[1], routing.rows
    if routing.kind == "sorted":
        ctas = maximum(routing.arguments["most_blocks"] * routing.arguments["block_rows"], 1)
    out = planner.temporary("permuted", (routing.rows, k), x.dtype)
    spec = ReorderSpec(arch=planner.machine.arch.name, routing=routing.kind)
    planner.launch(
        planner.first_of(spec, ctas=ctas),
        {"x": x.as_dtype(DataType.u16), "order": weight.order, "out": out.as_dtype(DataType.u16)}
        | {"x_columns": x.shape[1], "k": k}
        | routing.kernel_arguments(weight.experts),
    )
    return out


def _quantized(
    planner: Planner,
    x: TensorInfo,
    dtype: DataType,
    gemm: MarlinSpec,
    k_offset: int,
    only_x_pending: bool,
) -> tuple[TensorInfo, TensorInfo | None, int]:
    """Return the GEMM's activations, their scales if it takes any, and their padded columns."""
    (rows, columns), has_scales = x.shape, gemm.activation_dtype is not None
    spec: PerTokenSpec | Fp4QuantizeSpec
    if dtype is DataType.e2m1:
        spec = Fp4QuantizeSpec(
            arch=gemm.arch, source=x.dtype, format=gemm.packing.code, packed=has_scales
        )
        k = round_up(k_offset + columns, spec.block)
        width = spec.out_columns(k)
    else:
        spec = PerTokenSpec(arch=gemm.arch, source=x.dtype, out=dtype)
        k = width = round_up(k_offset + columns, 16)
    out = planner.temporary("quantized", (rows, width), spec.out)
    scale = planner.temporary("scale", (rows,), DataType.f32) if has_scales else None
    by_warps = int(columns) <= _MOST_WARP_COLUMNS
    planner.launch(
        planner.first_of(spec, ctas=ceil_div(rows, spec.roles.warps) if by_warps else rows),
        {"x": x, "out": out, "scale": scale, "rows": rows, "columns": columns}
        | {"by_warps": int(by_warps), "k_offset": k_offset},
        optional={"only_x_pending": int(only_x_pending)},
    )
    return out, scale, k
