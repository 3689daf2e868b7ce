"""The plan of quantize_fp8."""

import math

from cutegen._numbers import ceil_div
from cutegen.core.plan import Planner
from cutegen.core.tensors import TensorInfo, check_addressable
from cutegen.emitters.quantize.blockwise import BLOCK_COLUMNS, VECTOR, QuantizeSpec


def plan_quantize(
    planner: Planner,
    *,
    out: TensorInfo,
    scale: TensorInfo,
    x: TensorInfo,
    block_rows: int,
    power_of_two: bool,
) -> None:
    if x.numel == 0:
        return
    result = out
    matrices = None if out.overlaps([x]) else _as_matrices((x, out, scale), block_rows)
    if matrices is None:
        x, result = planner.dense_copy(x), planner.temporary("out", out.shape, out.dtype)
        matrices = _as_matrices((x, result, scale), block_rows)
        assert matrices is not None
    source, target, scales = matrices
    batch, rows, columns = source.shape
    check_addressable("x", (rows, columns))
    specs = [
        QuantizeSpec(
            arch=planner.machine.arch.name,
            source=x.dtype,
            block_rows=block_rows,
            power_of_two=power_of_two,
            aligned=aligned,
        )
        for aligned in ((True, False) if _is_in_vectors(source, target) else (False,))
    ]
    ctas = batch * ceil_div(rows, specs[0].tile_rows) * ceil_div(columns, BLOCK_COLUMNS)
    planner.launch(
        planner.first_of(*specs, ctas=ctas),
        {"x": source, "out": target, "scale": scales, "rows": rows, "columns": columns},
    )
    if result is not out:
        planner.copy(out, result)


def _as_matrices(tensors: tuple[TensorInfo, ...], block_rows: int) -> list[TensorInfo] | None:
    """View all tensors as [batch, rows, columns] in the same way, or return None if none fits."""
    last = tensors[0].rank - 1
    # Rows with scales of their own need not keep to their matrix, so tiles can stay full.
    for first_row_dim in (0, last - 1) if block_rows == 1 else (last - 1,):
        views = []
        for x in tensors:
            outer, inner = x.merged_stride(0, first_row_dim), x.merged_stride(first_row_dim, last)
            if outer is not None and inner is not None:
                sizes = math.prod(x.shape[:first_row_dim]), math.prod(x.shape[first_row_dim:last])
                views.append(x.view((*sizes, x.shape[-1]), (outer, inner, x.strides[-1])))
        if len(views) == len(tensors):
            return views
    return None


def _is_in_vectors(x: TensorInfo, out: TensorInfo) -> bool:
    """Whether every thread's columns are one aligned vector, in and out."""
    steps = x.strides[0] | x.strides[1] | out.strides[0] | out.strides[1] | x.shape[2]
    contiguous = x.strides[2] == 1 and out.strides[2] == 1
    return contiguous and not steps % VECTOR and x.is_aligned() and out.is_aligned(VECTOR)
