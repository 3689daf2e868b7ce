"""Checks on the fused ops' norms, RoPE tables and quantized results."""

from typing import Any

import torch
from torch import Tensor

from cutegen._errors import ArgumentError
from cutegen._numbers import ceil_div
from cutegen.emitters.fusion.rows import RUN
from cutegen.emitters.gemm.spec import BLOCK
from cutegen.ops import _checks as check
from cutegen.ops._checks import E4M3, FLOATS, INDICES, TYPES_8_BIT
from cutegen.ops._signature import Output

RESULT_SCHEMA = "ScalarType? out_dtype, bool block_scales, bool power_of_two"


def result_options(out_dtype: Any, block_scales: Any, power_of_two: Any) -> tuple[Any, ...]:
    """Return the values of RESULT_SCHEMA, after checking their types."""
    if out_dtype is not None:
        check.dtype("out_dtype", out_dtype, [*FLOATS, *TYPES_8_BIT])
    check.flag("block_scales", block_scales)
    check.flag("power_of_two", power_of_two)
    return out_dtype, block_scales, power_of_two


def check_result(call: Any, columns: int, column_major: bool = True) -> dict[str, Output | None]:
    """Check `out` and the arguments of RESULT_SCHEMA, and return the result and its scales."""
    x, out, tokens = call.x, call.out, call.x.shape[0]
    dtype = call.out_dtype or (x.dtype if out is None else out.dtype)
    check.dtype("out_dtype", dtype, [E4M3] if call.block_scales else [x.dtype, *TYPES_8_BIT])
    if call.power_of_two and not call.block_scales:
        raise ArgumentError("power_of_two is True, which needs block_scales=True")
    if out is not None:
        check.agrees(dtype, out)
        check.shape("out", out, (tokens, columns), "[tokens, columns]")
    scale = None
    if call.block_scales:  # blockwise_gemm reads them fastest in DeepGEMM's layout
        strides = (1, (tokens + 3) // 4 * 4) if column_major else None
        scale = Output((tokens, ceil_div(columns, BLOCK)), torch.float32, strides)
    elif dtype in TYPES_8_BIT:
        scale = Output((tokens, 1), torch.float32)
    return {"out": Output((tokens, columns), dtype), "scale": scale}


def check_columns(name: str, tensor: Tensor, most: int) -> None:
    if tensor.shape[-1] % RUN or not 0 < tensor.shape[-1] <= most:
        raise ArgumentError(
            f"{name} has shape {list(tensor.shape)}; its last dimension must be a multiple of "
            f"{RUN}, from {RUN} to {most}"
        )


def check_norm(name: str, weight: Tensor | None, x: Tensor, eps: float) -> None:
    if not eps >= 0:
        raise ArgumentError(f"eps is {eps}; it must be at least 0")
    if weight is not None:
        check.dtype(name, weight.dtype, [x.dtype])
        check.shape(name, weight, x.shape[-1:], "[columns]")


def check_table(positions: Tensor, cos_sin: Tensor, q: Tensor) -> None:
    """Check RoPE's arguments for queries of [tokens, heads, dim]."""
    check.dtype("positions", positions.dtype, INDICES)
    check.shape("positions", positions, q.shape[:1], "[tokens]")
    check.matrix("cos_sin", cos_sin, [q.dtype, torch.float32], "[positions, rope_dim]")
    if cos_sin.shape[1] % 16 or not 0 < cos_sin.shape[1] <= q.shape[2]:
        raise ArgumentError(
            f"cos_sin has {cos_sin.shape[1]} columns; they must be a positive multiple of 16, and "
            f"at most q's dim of {q.shape[2]}"
        )


def check_queries(q: Tensor) -> None:
    check.dtype("q", q.dtype, check.TYPES_16_BIT)
    if q.dim() != 3 or q.shape[1] == 0:
        raise ArgumentError(f"q has shape {list(q.shape)}; it must be [tokens, heads, dim]")
