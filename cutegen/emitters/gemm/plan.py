"""The plans of the dense, scaled and grouped GEMMs."""

from typing import Any

from cutegen._errors import ArgumentError
from cutegen._numbers import ceil_div
from cutegen.core.choice import Choice
from cutegen.core.dtypes import DataType
from cutegen.core.expr import Bound
from cutegen.core.plan import NULL, Null, Planner
from cutegen.core.symbolic import minimum
from cutegen.core.tensors import ALIGNMENT, TensorInfo, check_addressable
from cutegen.emitters.gemm import choose, choose_grouped
from cutegen.emitters.gemm.problem import (
    DenseVariant,
    Epilogue,
    GemmProblem,
    GroupedProblem,
    GroupedVariant,
    ScaledVariant,
)
from cutegen.emitters.gemm.spec import BLOCK

# Of constant weights, fetched before the PDL wait. More would hold up the kernels that still run.
EARLY_BYTES = 6 << 20
_GROUPINGS = {"offsets": "offsets", "m_indices": "indices", "masked_m": "masked", "psum_m": "psum"}


def plan_gemm(
    planner: Planner,
    *,
    out: TensorInfo,
    a: TensorInfo,
    a_scale: TensorInfo,
    b: TensorInfo,
    b_scale: TensorInfo,
    bias: TensorInfo | None,
    accumulate: bool,
    epilogue: Bound | None = None,
) -> None:
    variant = Epilogue(
        out.dtype, bias and bias.dtype, accumulate, epilogue.functor if epilogue else None
    )
    if epilogue and out.numel and a.shape[1] == 0:
        a, b = _zero_operands(planner, a, b)
        a_scale, b_scale = (_zeros(planner, x, 1) for x in (a_scale, b_scale))
    factors = {"a_scale": a_scale, "b_scale": b_scale, "bias": bias}
    _plan_dense(planner, variant, out, a, b, factors, epilogue)


def _zeros(planner: Planner, like: TensorInfo, columns: int) -> TensorInfo:
    return planner.fill(planner.temporary("zeros", (like.shape[0], columns), like.dtype), 0)


def _zero_operands(planner: Planner, a: TensorInfo, b: TensorInfo) -> tuple[TensorInfo, TensorInfo]:
    """Return stand-ins for operands with K = 0, since only a kernel can apply an epilogue."""
    return _zeros(planner, a, ALIGNMENT), _zeros(planner, b, ALIGNMENT)


def plan_scaled_gemm(
    planner: Planner,
    *,
    out: TensorInfo,
    a: TensorInfo,
    b: TensorInfo,
    a_scale: TensorInfo | None,
    b_scale: TensorInfo | None,
    bias: TensorInfo | None,
    factor: float,
    epilogue: Bound | None = None,
) -> None:
    def by_row(scale: TensorInfo | None) -> Any:
        return NULL if scale is None else scale.leading(min(scale.rank, 1)).broadcast(1)

    factors = {"a_scale": by_row(a_scale), "b_scale": by_row(b_scale), "factor": factor}
    variant = ScaledVariant(
        a.dtype, out.dtype, bias and bias.dtype, epilogue.functor if epilogue else None
    )
    if epilogue and out.numel and a.shape[1] == 0:
        a, b = _zero_operands(planner, a, b)
    _plan_dense(planner, variant, out, a, b, factors | {"bias": bias}, epilogue)


def _plan_dense(
    planner: Planner,
    variant: DenseVariant,
    out: TensorInfo,
    a: TensorInfo,
    b: TensorInfo,
    factors: dict[str, Any],
    epilogue: Bound | None,
) -> None:
    """Plan either dense GEMM. `factors` are the kernel's scales and bias."""
    m, (n, k), bias = a.shape[0], b.shape, factors["bias"]
    check_addressable("a", a.shape)
    check_addressable("b", b.shape)
    if m == 0 or n == 0 or k == 0:  # there is nothing to multiply, and only the addends remain
        if bias is not None:
            planner.elementwise("add" if variant.accumulate else "copy", out, bias)
        elif not variant.accumulate:
            planner.fill(out, 0)
        return
    weight = _as_tma_matrix(b)
    if weight is None:
        raise _misaligned_weight(b)
    activations = _as_tma_matrix(a) or planner.dense_copy(a)
    result = _as_tma_matrix(out)
    inputs = activations, b, *(x for x in factors.values() if isinstance(x, TensorInfo))
    inputs += tuple(epilogue.hazards(out) if epilogue else ())
    if result is None or result.overlaps(inputs):
        result = planner.temporary("out", (m, n), out.dtype)
        if variant.accumulate:
            planner.copy(result, out)
    choice = planner.choose(choose.choose, _dense_problem, (n, k, variant), (m,))
    is_early = planner.machine.constant_weights and b.address is not None
    planner.launch(
        choice,
        {"a": activations, "b": weight, **factors, **(epilogue.arguments() if epilogue else {})}
        | {"out": result, "m": m, "n": n, "k_blocks": ceil_div(k, BLOCK)},
        optional={"k": k, "early_blocks": _early_blocks(choice) if is_early else 0},
    )
    if result.buffer != out.buffer:
        planner.copy(out, result)


def _early_blocks(choice: Choice) -> int:
    """Return each CTA's share of the weights that are fetched before the PDL wait, in K blocks."""
    spec: Any = choice.spec
    return ceil_div(EARLY_BYTES, choice.launch["ctas"] * spec.tile_n * BLOCK)


def _dense_problem(n: int, k: int, variant: DenseVariant, m: int) -> GemmProblem:
    return GemmProblem(m, n, k, variant)


def _as_tma_matrix(matrix: TensorInfo) -> TensorInfo | None:
    """Return the matrix with strides that TMA takes, or None if it has none."""
    rows, columns = matrix.shape
    row_stride = columns if rows == 1 else matrix.strides[0]
    if matrix.has_aligned_rows() and row_stride >= columns:
        return matrix.view(matrix.shape, (row_stride, 1))
    return None


def _misaligned_weight(b: TensorInfo) -> ArgumentError:
    return ArgumentError(
        f"b has strides {list(b.strides)} and starts at address {b.address:#x}; its rows must be "
        f"contiguous and start on multiples of {ALIGNMENT} bytes, and weights are never copied"
    )


def plan_grouped_gemm(
    planner: Planner,
    *,
    out: TensorInfo,
    a: TensorInfo,
    a_scale: TensorInfo,
    b: TensorInfo,
    b_scale: TensorInfo,
    layout: str,
    counts: TensorInfo,
    expected_m: int | None,
) -> None:
    if a.numel == 0 or b.numel == 0:
        planner.fill(out, 0)
        return
    result = out
    if not out.has_aligned_rows() or out.overlaps((a, a_scale, b, b_scale, counts)):
        result = planner.dense_copy(out)  # rows that belong to no group keep their values
    most_rows = a.leading(a.rank - 1).numel
    groups, n, k = b.shape
    sizes: tuple[int, ...] = (most_rows,)  # a table is filled ahead along its last size only
    if expected_m is not None:
        sizes = minimum(expected_m * groups, most_rows), most_rows
    variant = GroupedVariant(_GROUPINGS[layout], out.dtype)
    choice = planner.choose(choose_grouped.choose, _grouped_problem, (groups, n, k, variant), sizes)
    operands = planner.with_aligned_rows(a), a_scale, b, b_scale
    launch_grouped(planner, choice, *operands, counts=counts, out=result)
    if result is not out:
        planner.copy(out, result)


def _grouped_problem(
    groups: int, n: int, k: int, variant: GroupedVariant, rows: int, most_rows: int | None = None
) -> GroupedProblem:
    return GroupedProblem(groups, rows, most_rows or rows, n, k, variant)


def launch_grouped(
    planner: Planner,
    choice: Choice,
    a: TensorInfo,
    a_scale: TensorInfo,
    b: TensorInfo,
    b_scale: TensorInfo,
    *,
    counts: TensorInfo | Null,
    out: TensorInfo,
    bias: TensorInfo | None = None,
    out_scale: TensorInfo | None = None,
    activation: Bound | None = None,
) -> None:
    """Add the grouped GEMM's launch. The rows of `a` and `out` must start on 16 bytes."""
    if not b.has_aligned_rows():
        raise _misaligned_weight(b)
    check_addressable("a", a.shape)
    check_addressable("b", b.shape)
    groups, n, k = b.shape
    a, b, out = a.for_tma(3), b.for_tma(3).as_dtype(DataType.e4m3), out.for_tma(3)
    planner.launch(
        choice,
        {"a": a, "a_scale": a_scale.unsqueezed(3), "b": b, "b_scale": b_scale, "counts": counts}
        | {"out": out, "bias": bias, "out_scale": out_scale}
        | (activation.arguments() if activation else {})
        | {"groups": groups, "m": a.shape[1], "n": n, "k_blocks": ceil_div(k, BLOCK)},
        optional={"a_part": a, "out_map": out, "out_part": out, "k": k},
    )
