"""cutegen.grouped_blockwise_gemm"""

from typing import Any, cast

import torch
from torch import Tensor

from cutegen._errors import ArgumentError
from cutegen._numbers import as_int
from cutegen.emitters.gemm.plan import plan_grouped_gemm
from cutegen.ops import _checks as check
from cutegen.ops._checks import E4M3, INDICES, TYPES_16_BIT
from cutegen.ops._define import Op
from cutegen.ops._signature import Output, Outputs
from cutegen.ops.gemm import check_operands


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
    psum_m: Tensor | None = None,
) -> Tensor:
    """Run `blockwise_gemm` on each of G groups of rows, with that group's own weights.

    Exactly one of `offsets`, `m_indices`, `masked_m` and `psum_m` gives the groups, as an int32 or
    int64 tensor on the device. A group may be empty. Rows outside every group may hold NaN. The
    rules for N, K and strides are those of `blockwise_gemm`.

    Args:
        a: [M, K] float8_e4m3fn activations, or [G, M, K] with `masked_m`.
        a_scale: [M, ceil(K / 128)] float32, or [G, M, ceil(K / 128)] with `masked_m`.
        b: [G, N, K] float8_e4m3fn weights.
        b_scale: [G, ceil(N / 128), ceil(K / 128)] float32.
        offsets: [G + 1]: each group's first row, then the last group's end. There is no padding.
        m_indices: [M]: each row's group, as in DeepGEMM's contiguous form. A group starts on a
            multiple of 128 rows, and -1 marks padding.
        masked_m: [G]: the number of rows in use in each matrix, as in DeepGEMM's masked form.
        expected_m: A group's usual number of rows. It only steers the choice of a kernel; give it
            when most of `a` is padding.
        out_dtype: bfloat16 or float16. The default is the dtype of `out`, or bfloat16.
        out: A tensor of the result's shape, to receive it.
        psum_m: [G]: one past each group's last row, as in DeepGEMM's prefix-sum form. The first
            group starts at row 0, and group g at `psum_m[g - 1]` rounded up to a multiple of 128.

    Returns:
        The [M, N] result, or [G, M, N] with `masked_m`. Rows outside every group are unspecified.

    Raises:
        ArgumentError: The groups are not given in exactly one form, a shape, dtype or device breaks
            these rules, or the rows of `b` are not aligned.

    Examples:
        >>> a, a_scale = cutegen.quantize_fp8(torch.randn(83, 512, device="cuda"))
        >>> weights = torch.randn(3, 256, 512, device="cuda")
        >>> b, b_scale = cutegen.quantize_fp8(weights, block=(128, 128))
        >>> offsets = torch.tensor([0, 70, 70, 83], device="cuda")  # Group 1 is empty.
        >>> cutegen.grouped_blockwise_gemm(a, a_scale, b, b_scale, offsets=offsets).shape
        torch.Size([83, 256])
    """
    layouts = {"offsets": offsets, "m_indices": m_indices, "masked_m": masked_m, "psum_m": psum_m}
    given = [(name, counts) for name, counts in layouts.items() if counts is not None]
    if len(given) != 1:
        raise ArgumentError(
            f"{len(given)} of offsets, m_indices and masked_m (or psum_m) are given; give exactly "
            "one"
        )
    check.tensors(optional=False, **dict(given))
    check.tensors(out=out, optional=True)
    if expected_m is not None and not isinstance(expected_m, torch.SymInt | int):
        expected_m = as_int("expected_m", expected_m)
    if out_dtype is None:
        out_dtype = torch.bfloat16 if out is None else out.dtype
    check.dtype("out_dtype" if out is None else "out", out_dtype, TYPES_16_BIT)
    return cast(Tensor, _OP(out, a, a_scale, b, b_scale, *given[0], expected_m, out_dtype)[0])


def _check(call: Any) -> Outputs:
    shape = _check_groups(call.a, call.a_scale, call.b, call.b_scale, call.layout, call.counts)
    if call.expected_m is not None and call.expected_m < 0:
        raise ArgumentError(f"expected_m is {call.expected_m}; it must be at least 0")
    if call.out is not None:
        check.dtype("out", call.out.dtype, [call.out_dtype])
        check.shape("out", call.out, shape, "[M, N]" if len(shape) == 2 else "[G, M, N]")
    return {"out": Output(shape, call.out_dtype)}


def _check_groups(
    a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, layout: str, counts: Tensor
) -> tuple[int, ...]:
    """Check the operands against the form of the groups, and return the result's shape."""
    masked = layout == "masked_m"
    for name, tensor, form in (
        ("a", a, "[G, M, K]" if masked else "[M, K]"),
        ("b", b, "[G, N, K]"),
    ):
        check.dtype(name, tensor.dtype, [E4M3])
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
        "psum_m": (b.shape[0], "[G]"),
    }
    check.dtype(layout, counts.dtype, INDICES)
    check.shape(layout, counts, sizes[layout][:1], sizes[layout][1])
    return *a.shape[:-1], b.shape[1]


_OP = Op(
    "grouped_blockwise_gemm",
    "Tensor a, Tensor a_scale, Tensor b, Tensor b_scale, str layout, Tensor counts, "
    "SymInt? expected_m, ScalarType out_dtype",
    outputs=["out"],
    check=_check,
    plan=plan_grouped_gemm,
    fixed=["b", "b_scale"],
    unplanned=["out_dtype"],
    as_public=lambda named: {named["layout"] if k == "counts" else k: x for k, x in named.items()},
    fp8=["a", "b"],
)
