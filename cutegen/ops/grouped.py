"""cutegen.grouped_blockwise_gemm"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from cutegen._errors import ArgumentError
from cutegen._numbers import as_int, ceil_div
from cutegen.core.choice import Chooser, Machine
from cutegen.core.dtypes import DataType
from cutegen.emitters.gemm.choose_grouped import choose
from cutegen.emitters.gemm.problem import GroupedProblem, GroupedVariant
from cutegen.emitters.gemm.spec import BLOCK
from cutegen.ops import _checks as check
from cutegen.ops import _layouts as layouts
from cutegen.ops import _library as library
from cutegen.ops import _replay as replay
from cutegen.ops import _steps as steps
from cutegen.ops._checks import ALIGNMENT, E4M3, FLOATS, HALVES, INDICES
from cutegen.ops.gemm import check_operands

_GROUPINGS = {"offsets": "offsets", "m_indices": "indices", "masked_m": "masked"}


def grouped_blockwise_gemm(
    a: Tensor,
    a_scale: Tensor,
    b: Tensor,
    b_scale: Tensor,
    *,
    offsets: Tensor | None = None,
    m_indices: Tensor | None = None,
    masked_m: Tensor | None = None,
    expected_m: int | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`blockwise_gemm` of each group of rows with its own weights. Give one of the three layouts.

    Args:
        a: [M, K] float8_e4m3fn, or [G, M, K] with masked_m.
        a_scale: float32, shaped like a with ceil(K / 128) columns, with any strides.
        b: [G, N, K] float8_e4m3fn.
        b_scale: [G, ceil(N / 128), ceil(K / 128)] float32, with any strides.
        offsets: [G + 1] int32 or int64: where each group's rows start, then the last's end.
        m_indices: [M]: each row's group. A group starts on a multiple of 128, and -1 pads it.
        masked_m: [G]: how many rows of each matrix are in use.
        expected_m: A group's usual number of rows. It only steers the choice of a kernel.
        out_dtype: bfloat16 or float16. The default is the type of `out`, or bfloat16.
        out: Receives the result.

    Returns:
        [M, N] or [G, M, N]. Rows that belong to no group are unspecified.
    """
    layouts = {"offsets": offsets, "m_indices": m_indices, "masked_m": masked_m}
    given = [(name, counts) for name, counts in layouts.items() if counts is not None]
    if len(given) != 1:
        raise ArgumentError(f"{len(given)} of offsets, m_indices and masked_m are given; give one")
    check.tensors(optional=False, a=a, a_scale=a_scale, b=b, b_scale=b_scale, **dict(given))
    check.tensors(out=out, optional=True)
    check.dtype("a", a.dtype, [E4M3])
    check.dtype("b", b.dtype, [E4M3])
    if expected_m is not None and not isinstance(expected_m, torch.SymInt | int):
        expected_m = as_int("expected_m", expected_m)
    if out_dtype is None:
        out_dtype = torch.bfloat16 if out is None else out.dtype
    check.dtype("out_dtype" if out is None else "out", out_dtype, HALVES)
    return _OP(out, a, a_scale, b, b_scale, *given[0], expected_m, out_dtype)


def _grouped(
    tracing: bool,
    out: Tensor | None,
    a: Tensor,
    a_scale: Tensor,
    b: Tensor,
    b_scale: Tensor,
    layout: str,
    counts: Tensor,
    expected_m: int | None,
    out_dtype: torch.dtype,
) -> Tensor:
    a, b = check.as_e4m3(a), check.as_e4m3(b)
    shape = _check(a, a_scale, b, b_scale, layout, counts)
    if out is not None:
        check.dtype("out", out.dtype, [out_dtype])
        check.shape("out", out, shape, "that of a with N columns")
    named = {"a": a, "a_scale": a_scale, "b": b, "b_scale": b_scale, layout: counts, "out": out}
    check.one_gpu(tracing=tracing, **named)
    if tracing:
        return a.new_empty(shape, dtype=out_dtype)
    if out is not None:
        check.writable("out", out)
    result = replay.empty(a, *shape, dtype=out_dtype) if out is None else out
    if not (a.numel() and b.numel()):
        return result.zero_()
    if out is not None and (
        not layouts.in_place(out) or library.shares_memory(out, (a, a_scale, b, b_scale, counts))
    ):
        result = out.clone(memory_format=torch.contiguous_format)
    rows = a.shape[:-1].numel()
    if expected_m is not None:
        rows = min(as_int("expected_m", expected_m, minimum=0) * len(b), rows)
    use = GroupedVariant(_GROUPINGS[layout], FLOATS[out_dtype])
    multiply(layouts.usable(a), a_scale, b, b_scale, counts, result, use, rows)
    return result if out is None or result is out else out.copy_(result)


def _check(
    a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, layout: str, counts: Tensor
) -> tuple[int, ...]:
    """Returns the result's shape."""
    masked = layout == "masked_m"
    for name, tensor, form in (
        ("a", a, "[G, M, K]" if masked else "[M, K]"),
        ("b", b, "[G, N, K]"),
    ):
        if tensor.dim() != form.count(",") + 1:
            raise ArgumentError(
                f"{name} has shape {list(tensor.shape)}; with {layout} it must be {form}"
            )
    if masked:
        check.shape("a", a, (b.shape[0], *a.shape[1:]), "[G, M, K]")
    check_operands(a, a_scale, b, b_scale)
    sizes = {
        "offsets": (b.shape[0] + 1, "[G + 1]"),
        "m_indices": (a.shape[0], "[M]"),
        "masked_m": (b.shape[0], "[G]"),
    }
    check.dtype(layout, counts.dtype, INDICES)
    check.shape(layout, counts, sizes[layout][:1], sizes[layout][1])
    return *a.shape[:-1], b.shape[1]


def multiply(
    a: Tensor,
    a_scale: Tensor,
    b: Tensor,
    b_scale: Tensor,
    counts: Tensor,
    out: Tensor,
    use: GroupedVariant,
    expected_rows: int,
    bias: Tensor | None = None,
    out_scale: Tensor | None = None,
) -> None:
    """The launch. `a` and `out` are in vectors."""
    if not layouts.in_place(b):
        raise ArgumentError(
            f"b has strides {list(b.stride())} and starts at {b.data_ptr():#x}; its rows must be "
            f"contiguous and start on multiples of {ALIGNMENT} bytes, and weights are never copied"
        )
    groups, n, k = b.shape
    check.addressable("a", a.shape)
    check.addressable("b", b.shape)
    maps = {"a": a, "a_part": a, "b": b, "out_map": out, "out": out}
    sizes: dict[str, Any] = {
        "groups": groups, "m": a.shape[-2], "n": n, "k": k, "k_blocks": ceil_div(k, BLOCK),
        "a_scale_strides": (0, *a_scale.stride())[-3:],
    }  # fmt: skip
    for name, tensor in maps.items():
        sizes[f"{name}_shape"] = (1, *tensor.shape)[-3:]
        sizes[f"{name}_strides"] = (*layouts.row_strides(tensor, tensor.dim() - 1)[1:], 1)
    use = use._replace(bias=None if bias is None else DataType.f32)
    problem = GroupedProblem(groups, expected_rows, a.shape[:-1].numel(), n, k, use)

    def plan(machine: Machine) -> tuple[object, Chooser]:
        return problem, partial(choose, problem, machine)

    others = {"a_scale": a_scale, "b_scale": b_scale, "counts": counts}
    tensors = {**maps, **others, "bias": bias, "out_scale": out_scale}
    steps.launch(problem, tensors, sizes, plan)


_OP = library.register_with_out(
    "grouped_blockwise_gemm",
    "Tensor a, Tensor a_scale, Tensor b, Tensor b_scale, str layout, Tensor counts, "
    "SymInt? expected_m, ScalarType out_dtype",
    replay.replayed(partial(_grouped, False)),
    partial(_grouped, True),
)
