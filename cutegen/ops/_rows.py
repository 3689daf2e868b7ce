"""Checks on the fused ops' rows, norms and RoPE tables."""

import torch
from torch import Tensor

from cutegen._errors import ArgumentError
from cutegen.emitters.fusion.rows import RUN
from cutegen.ops import _checks as check
from cutegen.ops._checks import INDICES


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
