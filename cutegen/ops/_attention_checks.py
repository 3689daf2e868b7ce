"""Checks on the arguments of the attention ops, none of which needs a GPU."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypedDict

import torch
from torch import Tensor

from cutegen._errors import ArgumentError, ArgumentTypeError
from cutegen._numbers import as_int
from cutegen.emitters.attention.plan import LONGEST
from cutegen.emitters.attention.problem import check_heads
from cutegen.ops import _caches
from cutegen.ops import _checks as check
from cutegen.ops._checks import E4M3, FLOATS, INDICES, TYPES_16_BIT
from cutegen.ops._signature import Output, Outputs
from cutegen.ops.block_mask import BlockMask

INPUTS = (*TYPES_16_BIT, E4M3)
# The arguments that all the ops have, after their first tensors.
OPTIONS_SCHEMA = (
    "int left, int right, int chunk, float? scale, float qk_factor, float v_factor, float softcap, "
    "bool return_lse, ScalarType? out_dtype, str? arch"
)
TRIM_SCHEMA = "Tensor? seqused_q=None, Tensor? cache_leftpad=None"
UNPLANNED = ("return_lse", "out_dtype", "arch")


class Keywords(TypedDict, total=False):
    """The keywords that all the ops take beside `return_lse`, for their typing overloads."""

    cu_seqlens_q: Tensor | None
    max_seqlen_q: int | None
    causal: bool
    window: tuple[int, int] | None
    chunk: int | None
    mask: Tensor | None
    scale: float | None
    softcap: float | None
    alibi_slopes: Tensor | None
    sinks: Tensor | None
    q_scale: float | Tensor | None
    k_scale: float | Tensor | None
    v_scale: float | Tensor | None
    out_dtype: torch.dtype | None
    out: Tensor | None
    block_indices: Tensor | None
    block_size: int | None
    seqused_q: Tensor | None
    cache_leftpad: Tensor | None
    score_mod: Callable[..., Any] | None
    mask_mod: Callable[..., Any] | None
    mod_args: Mapping[str, Any] | None
    block_mask: BlockMask | None


class ContiguousKeywords(Keywords, total=False):
    cu_seqlens_k: Tensor | None
    seqused_k: Tensor | None


class UnpagedKeywords(Keywords, total=False):
    cache_batch_idx: Tensor | None


class Options(NamedTuple):
    """The arguments of OPTIONS_SCHEMA, in its order."""

    left: int  # the window's sides, where -1 is unbounded and causal has right = 0
    right: int
    chunk: int  # 0 for no chunks
    scale: float | None
    qk_factor: float  # q_scale * k_scale, counting only those given as numbers
    v_factor: float
    softcap: float  # 0 for no soft cap
    return_lse: bool
    out_dtype: torch.dtype | None
    arch: str | None = None  # an AttentionRunner's target, which overrides the settings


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
) -> tuple[Any, ...]:
    """Check the public options and return the fields of `Options`, as a plain tuple for speed.

    A scale that is a tensor counts as 1 here, because it goes to the kernel as an argument.
    """
    if type(causal) is not bool or type(return_lse) is not bool:
        check.flag("causal", causal)
        check.flag("return_lse", return_lse)
    left = right = -1
    if window is not None:
        if not isinstance(window, tuple | list) or len(window) != 2:
            raise ArgumentTypeError(f"window is {window!r}; it must be a pair (left, right)")
        left, right = (min(as_int("a side of window", side), LONGEST) for side in window)
        if left < -1 or right < -1:
            raise ArgumentError(
                f"window is {tuple(window)}; each side must be >= 0, or -1 for unbounded"
            )
    if out_dtype is not None:
        check.dtype("out_dtype", out_dtype, FLOATS)
    qk_factor = v_factor = 1.0
    if q_scale is not None or k_scale is not None or v_scale is not None:
        qk_factor = check.factor("q_scale", q_scale) * check.factor("k_scale", k_scale)
        v_factor = check.factor("v_scale", v_scale)
    return (
        left,
        0 if causal else right,
        0 if chunk is None else min(as_int("chunk", chunk, 1), LONGEST),
        None if scale is None else check.number("scale", scale),
        qk_factor,
        v_factor,
        0.0 if softcap is None else check.number("softcap", softcap, positive=True),
        return_lse,
        out_dtype,
        None,
    )


def longest(max_seqlen_q: Any, mask: Any, sides: int) -> int | None:
    """Return `max_seqlen_q` as an integer, after checking that the mask covers it.

    `sides` is 1 to check the mask's query dimension, or 2 to check its key dimension too.
    """
    if max_seqlen_q is None:
        return None
    if type(max_seqlen_q) not in (int, torch.SymInt) or max_seqlen_q < 0:
        max_seqlen_q = as_int("max_seqlen_q", max_seqlen_q, minimum=0)
    for size in (1, 1, *mask.shape)[-2:][:sides] if isinstance(mask, Tensor) else ():
        if size != 1 and size < max_seqlen_q:
            raise ArgumentError(
                f"mask has shape {list(mask.shape)}; it must cover max_seqlen_q = {max_seqlen_q} "
                "queries"
            )
    tokens: int = max_seqlen_q
    return tokens


def longest_if_trimmed(
    max_seqlen_q: Any, seqused_q: Any, leftpad: Any, seqused_k: Any
) -> int | None:
    """Return `max_seqlen_q` for `attention`, whose plan needs it only for trimmed sequences."""
    if seqused_q is None and leftpad is None and seqused_k is None:
        return None
    return longest(max_seqlen_q, None, sides=0)


def check_contiguous(call: Any) -> Outputs:
    _check_operands(call)
    _check_counts(call, "seqused_k")
    return _check_others(call, call.k, call.v, cached=False)


def check_paged(call: Any) -> Outputs:
    _check_cached_operands(call, paged=True)
    check_page_table(call)
    return _check_others(call, call.k_cache, call.v_cache, cached=True)


def check_unpaged(call: Any) -> Outputs:
    _check_cached_operands(call, paged=False)
    _check_counts(call, "cache_seqlens", "cache_batch_idx")
    if call.cache_batch_idx is None:
        shape = sequences(call), *call.k_cache.shape[1:]
        reason = "without cache_batch_idx, the cache must have q's batch size"
        check.matches("k_cache", call.k_cache, shape, reason)
    return _check_others(call, call.k_cache, call.v_cache, cached=True)


def check_page_table(call: Any) -> None:
    """Check that `kv_lens` and `page_table` have an entry for each request."""
    _check_counts(call, "kv_lens")
    table = call.page_table
    check.matrix("page_table", table, INDICES, "[batch, max_pages]")
    check.shape("page_table", table, (sequences(call), table.shape[1]), "[batch, max_pages]")


def _check_counts(call: Any, *names: str) -> None:
    """Check those of these tensors that are given, each of which has an integer per sequence."""
    for name in names:
        if (counts := getattr(call, name)) is not None:
            check.dtype(name, counts.dtype, INDICES)
            check.shape(name, counts, (sequences(call),), "[batch]")


def sequences(call: Any) -> int:
    bounds = call.cu_seqlens_q
    count: int = call.q.shape[0] if bounds is None else bounds.shape[0] - 1
    return count


def _check_others(call: Any, k: Tensor, v: Tensor, cached: bool) -> Outputs:
    _check_counts(call, "seqused_q", "cache_leftpad")
    q = call.q
    batch, heads, kv_heads = sequences(call), q.shape[-2], k.shape[-2]
    for name in ("q_scale", "k_scale", "v_scale"):
        if (scale := getattr(call, name)) is not None:
            check.dtype(name, scale.dtype, [torch.float32])
            check.broadcasts(name, scale, (batch, kv_heads), "[batch, kv_heads]")
    check_sinks(call)
    if (slopes := call.alibi_slopes) is not None:
        check.dtype("alibi_slopes", slopes.dtype, FLOATS)
        check.broadcasts("alibi_slopes", slopes, (batch, heads), "[batch, heads]")
    if (mask := call.mask) is not None:
        check.dtype("mask", mask.dtype, [torch.bool])
        own = (1, 1, *mask.shape)[-2:]
        if cached:
            lengths = (q.shape[1], q.shape[1]) if q.dim() == 4 else own
            check.broadcasts("mask", mask, (batch, *lengths), "[batch, max_q, max_q]")
        else:
            lengths = (q.shape[1], k.shape[1]) if q.dim() == 4 else own
            check.broadcasts(
                "mask", mask, (batch, heads, *lengths), "[batch, heads, max_q, max_kv]"
            )
    return outputs(call, v.shape[-1], "V's head dim")


def check_sinks(call: Any) -> None:
    if (sinks := call.sinks) is not None:
        check.dtype("sinks", sinks.dtype, FLOATS)
        check.shape("sinks", sinks, (call.q.shape[-2],), "[heads]")


def outputs(call: Any, columns: int, meaning: str) -> Outputs:
    """Check `out`, whose last dimension `meaning` names, and return the output and its LSE."""
    q, out = call.q, call.out
    rows = tuple(q.shape[:-1])
    dtype = call.out_dtype or (torch.bfloat16 if q.dtype == E4M3 else q.dtype)
    if out is not None:
        check.matches("out", out, (*rows, columns), f"out must match q, with {meaning}")
        check.dtype("out", dtype := out.dtype, FLOATS)
        check.agrees(call.out_dtype, out)
    lse = Output(rows, torch.float32) if call.return_lse else None
    return {"out": Output((*rows, columns), dtype), "lse": lse}


def _check_operands(call: Any) -> None:
    q, k, v, q_bounds, k_bounds = call.q, call.k, call.v, call.cu_seqlens_q, call.cu_seqlens_k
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
    k_shape, v_shape = (*q.shape[:-3], *k.shape[-3:-1], q.shape[-1]), (*k.shape[:-1], v.shape[-1])
    check.matches("k", k, k_shape, "k must have q's batch size and head dim")
    check.matches("v", v, v_shape, "v must match k in all but the last dimension")
    check_heads(q.shape[-2], k.shape[-2], q.shape[-1], v.shape[-1])


def _check_cached_operands(call: Any, paged: bool) -> None:
    q, k_cache, v_cache = call.q, call.k_cache, call.v_cache
    check.dtype("q", q.dtype, INPUTS)
    check_query_form(q, call.cu_seqlens_q)
    _caches.check_dtype_for_queries("k_cache", k_cache.dtype, "q", q.dtype)
    _caches.check_shapes(k_cache, v_cache, paged)
    k_shape = *k_cache.shape[:3], q.shape[-1]
    check.matches("k_cache", k_cache, k_shape, "k_cache must have q's head dim")
    check_heads(q.shape[-2], k_cache.shape[2], q.shape[-1], v_cache.shape[3])


def check_query_form(q: Tensor, bounds: Tensor | None) -> None:
    """Check the rank of the queries on a cache, and `bounds`, which is their `cu_seqlens_q`."""
    rank, form = 4, "[batch, q_len, heads, dim], unless cu_seqlens_q is given"
    if bounds is not None:
        rank, form = 3, "[tokens, heads, dim], since cu_seqlens_q is given"
        check.dtype("cu_seqlens_q", bounds.dtype, INDICES)
        check.shape("cu_seqlens_q", bounds, (max(bounds.numel(), 1),), "[batch + 1]")
    if q.dim() != rank:
        raise ArgumentError(f"q has shape {list(q.shape)}; it must be {form}")
