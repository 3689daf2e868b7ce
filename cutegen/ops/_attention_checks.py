"""Attention's arguments, and all that can be told of them without a GPU."""

import math
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cutegen._errors import ArgumentError, ArgumentTypeError
from cutegen._numbers import as_int
from cutegen.emitters.attention.choose import check_heads
from cutegen.ops import _checks as check
from cutegen.ops._checks import E4M3, FLOATS, HALVES, INDICES

INPUTS = (*HALVES, E4M3)
LONGEST = 2**30 - 1024  # a position and a bound add up within 32 bits


class Tensors(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    q_scale: Tensor | None = None
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None
    sinks: Tensor | None = None
    mask: Tensor | None = None
    alibi_slopes: Tensor | None = None


class Options(NamedTuple):
    left: int  # -1 is unbounded
    right: int
    chunk: int  # 0 is none
    scale: float | None
    qk_factor: float  # the scales of Q and K that were given as numbers
    v_factor: float
    softcap: float  # 0 is none
    return_lse: bool
    out_dtype: torch.dtype | None


def _number(name: str, value: Any, positive: bool = False) -> float:
    if isinstance(value, bool) or not isinstance(value, Real | torch.SymFloat):
        raise ArgumentTypeError(f"{name} is {value!r}; it must be a number")
    number = float(value)
    if not (0 if positive else -math.inf) < number < math.inf:
        raise ArgumentError(f"{name} is {value}; it must be finite{' and positive' * positive}")
    return number


def options(
    causal: Any = False,
    window: Any = None,
    chunk: Any = None,
    scale: Any = None,
    softcap: Any = None,
    q_scale: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    return_lse: Any = False,
    out_dtype: Any = None,
) -> Options:
    """Scales that are tensors count as 1 here."""
    check.flag("causal", causal)
    check.flag("return_lse", return_lse)
    left = right = -1
    if window is not None:
        if not isinstance(window, tuple | list) or len(window) != 2:
            raise ArgumentTypeError(f"window is {window!r}; it must be a pair (left, right)")
        left, right = (min(as_int("a side of window", side, -1), LONGEST) for side in window)
    if out_dtype is not None:
        check.dtype("out_dtype", out_dtype, FLOATS)
    return Options(
        left,
        0 if causal else right,
        0 if chunk is None else min(as_int("chunk", chunk, 1), LONGEST),
        None if scale is None else _number("scale", scale),
        _factor("q_scale", q_scale) * _factor("k_scale", k_scale),
        _factor("v_scale", v_scale),
        0.0 if softcap is None else _number("softcap", softcap, positive=True),
        return_lse,
        out_dtype,
    )


def _factor(name: str, scale: Any) -> float:
    return 1.0 if scale is None or isinstance(scale, Tensor) else _number(name, scale)


def out_dtype(dtype: torch.dtype, wanted: torch.dtype | None, out: Tensor | None) -> torch.dtype:
    if out is None:
        return wanted or (torch.bfloat16 if dtype == E4M3 else dtype)
    check.dtype("out", out.dtype, FLOATS)
    if wanted not in (None, out.dtype):
        raise ArgumentError(f"out_dtype is {wanted}, but out is {out.dtype}; they must agree")
    return out.dtype


def sequences(tensors: Tensors) -> int:
    bounds = tensors.cu_seqlens_q
    return tensors.q.shape[0] if bounds is None else bounds.shape[0] - 1


def check_tensors(tensors: Tensors, out: Tensor | None, tracing: bool = False) -> None:
    q, k, v = tensors[:3]
    _check_operands(tensors)
    batch, heads, kv_heads = sequences(tensors), q.shape[-2], k.shape[-2]
    for name in ("q_scale", "k_scale", "v_scale"):
        if (scale := getattr(tensors, name)) is not None:
            check.dtype(name, scale.dtype, [torch.float32])
            _broadcasts(name, scale, (batch, kv_heads), "[batch, kv_heads]")
    if (sinks := tensors.sinks) is not None:
        check.dtype("sinks", sinks.dtype, FLOATS)
        check.shape("sinks", sinks, (heads,), "[heads]")
    if (slopes := tensors.alibi_slopes) is not None:
        check.dtype("alibi_slopes", slopes.dtype, FLOATS)
        _broadcasts("alibi_slopes", slopes, (batch, heads), "[batch, heads]")
    if (mask := tensors.mask) is not None:
        check.dtype("mask", mask.dtype, [torch.bool])
        lengths = (q.shape[1], k.shape[1]) if q.dim() == 4 else (1, 1, *mask.shape)[-2:]
        _broadcasts("mask", mask, (batch, heads, *lengths), "[batch, heads, max_q, max_kv]")
    if out is not None:
        check.shape("out", out, (*q.shape[:-1], v.shape[-1]), "that of q with V's head dim")
    check.one_gpu(**tensors._asdict(), out=out, tracing=tracing)


def _check_operands(tensors: Tensors) -> None:
    q, k, v, q_bounds, k_bounds = tensors[:5]
    if (q_bounds is None) != (k_bounds is None):
        raise ArgumentError("only one of cu_seqlens_q and cu_seqlens_k is given; give both or none")
    rank, form = 4, "[batch, seq, heads, dim], unless cu_seqlens_q and cu_seqlens_k are given"
    if q_bounds is not None and k_bounds is not None:
        rank, form = 3, "[tokens, heads, dim], since cu_seqlens_q is given"
        for name, bounds in (("cu_seqlens_q", q_bounds), ("cu_seqlens_k", k_bounds)):
            check.dtype(name, bounds.dtype, INDICES)
            check.shape(name, bounds, (max(q_bounds.numel(), 1),), "[batch + 1]")
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        check.dtype(name, tensor.dtype, INPUTS if name == "q" else [q.dtype])
        if tensor.dim() != rank:
            raise ArgumentError(f"{name} has shape {list(tensor.shape)}; it must be {form}")
    check.shape("k", k, (*q.shape[:-3], *k.shape[-3:-1], q.shape[-1]), "of q's batch and head dim")
    check.shape("v", v, (*k.shape[:-1], v.shape[-1]), "that of k but for the head dim")
    check_heads(q.shape[-2], k.shape[-2], q.shape[-1], v.shape[-1])


def _broadcasts(name: str, tensor: Tensor, shape: tuple[int, ...], meaning: str) -> None:
    pairs = zip(reversed(tensor.shape), reversed(shape), strict=False)
    if tensor.dim() > len(shape) or any(size != 1 and size != full for size, full in pairs):
        raise ArgumentError(
            f"{name} has shape {list(tensor.shape)}; it must broadcast to {meaning} = {list(shape)}"
        )
