"""The plans of the elementwise kernels around attention: append_kv and merge_attention."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from cutegen._numbers import ceil_div
from cutegen.core.dtypes import DataType
from cutegen.core.plan import NULL, Planner
from cutegen.core.tensors import TensorInfo, check_addressable
from cutegen.emitters.attention import caches
from cutegen.emitters.attention.append import AppendSpec
from cutegen.emitters.attention.merge import MergeSpec, StackMergeSpec


def plan_append(
    planner: Planner,
    *,
    k_cache: TensorInfo,
    v_cache: TensorInfo,
    k: TensorInfo,
    v: TensorInfo,
    slots: TensorInfo,
    k_scale: TensorInfo | None,
    v_scale: TensorInfo | None,
    k_factor: float,
    v_factor: float,
) -> None:
    rows = k.leading(k.rank - 1).numel
    check_addressable("the heads of k", (rows,))
    if rows == 0 or k_cache.numel == 0:
        return
    caches.check_in_place(k_cache, v_cache)
    spec = AppendSpec(arch=planner.machine.arch.name, dtype=k.dtype, cache=k_cache.dtype)
    key_vectors, value_vectors = (x.shape[-1] // spec.vector for x in (k_cache, v_cache))
    rows_per_cta = spec.roles.threads // (key_vectors + value_vectors)
    scales = {
        "k_scale": NULL if k_scale is None else k_scale.broadcast(1),
        "v_scale": NULL if v_scale is None else v_scale.broadcast(1),
        "k_factor": k_factor,
        "v_factor": v_factor,
    }
    planner.launch(
        planner.first_of(spec, ctas=ceil_div(rows, rows_per_cta)),
        {
            "k": planner.with_aligned_rows(k).rows(3),
            "v": planner.with_aligned_rows(v).rows(3),
            "k_cache": k_cache.rows(3),
            "v_cache": v_cache.rows(3),
            "slots": slots.broadcast(2),
            **({} if spec.copies else scales),
            "wide_slots": int(slots.dtype == DataType.s64),
            "pages": k_cache.shape[0],
            **caches.page_divisor(int(k_cache.shape[1])),
            "rows": rows,
            "tokens": k.shape[-3],
            "kv_heads": k_cache.shape[2],
            "key_vectors": key_vectors,
            "value_vectors": value_vectors,
        },
    )


def plan_merge(
    planner: Planner,
    *,
    out: TensorInfo,
    lse: TensorInfo,
    o_a: TensorInfo,
    lse_a: TensorInfo,
    o_b: TensorInfo,
    lse_b: TensorInfo,
) -> None:
    if out.numel == 0:
        planner.elementwise("logaddexp", lse, lse_a, lse_b)
        return
    o_a, o_b = planner.with_aligned_rows(o_a), planner.with_aligned_rows(o_b)
    # A thread reads all that it overwrites, so the very same view may be an input.
    others = [x for x in (o_a, o_b) if not (x.dtype == out.dtype and out.is_same_view(x))]
    parts = {"o_a": o_a.rows(3), "o_b": o_b.rows(3)}
    parts |= {"lse_a": lse_a.broadcast(3), "lse_b": lse_b.broadcast(3)}
    spec = MergeSpec(arch=planner.machine.arch.name, dtype=o_a.dtype, out=out.dtype)
    _launch_merge(planner, spec, parts, out, lse, [*others, lse_a, lse_b])


def plan_stack_merge(
    planner: Planner, *, out: TensorInfo, lse: TensorInfo, o_a: TensorInfo, lse_a: TensorInfo
) -> None:
    def part(stack: TensorInfo, index: int) -> TensorInfo:
        first = stack.view(stack.shape[1:], stack.strides[1:])
        return replace(first, offset=index * stack.strides[0])

    def by_sequence(stack: TensorInfo) -> TensorInfo:
        """Return [part, sequence, token, head], with one sequence if the parts have none."""
        own = part(stack, 0).broadcast(3)
        return stack.view((stack.shape[0], *own.shape), (stack.strides[0], *own.strides))

    if o_a.numel == 0:
        planner.fill(out, 0)
        planner.fill(lse, -math.inf)
        for index in range(o_a.shape[0] if lse.numel else 0):  # heads of no columns
            planner.elementwise("logaddexp", lse, lse, part(lse_a, index))
        return
    check_addressable("the parts of o_a", o_a.shape[:1])
    o_a = planner.with_aligned_rows(o_a)
    parts = {"o_parts": by_sequence(o_a.leading(o_a.rank - 1)), "lse_parts": by_sequence(lse_a)}
    spec = StackMergeSpec(arch=planner.machine.arch.name, dtype=o_a.dtype, out=out.dtype)
    _launch_merge(planner, spec, parts | {"parts": o_a.shape[0]}, out, lse, [o_a, lse_a])


def _launch_merge(
    planner: Planner,
    spec: MergeSpec,
    parts: Mapping[str, Any],
    out: TensorInfo,
    lse: TensorInfo,
    protected: list[TensorInfo],
) -> None:
    """Add the launch, which writes a temporary if `out` overlaps a protected input."""
    check_addressable("the rows of o_a", (lse.numel,))
    result = out
    if not out.has_aligned_rows() or out.overlaps(protected):
        result = planner.temporary("out", out.shape, out.dtype)
    vectors = out.shape[-1] // spec.vector
    planner.launch(
        planner.first_of(spec, ctas=ceil_div(lse.numel, spec.roles.threads // vectors)),
        {**parts, "out": result.rows(3), "lse": lse.broadcast(3)}
        | {"rows": lse.numel, "tokens": lse.shape[-2], "heads": lse.shape[-1], "vectors": vectors},
    )
    if result is not out:
        planner.copy(out, result)
