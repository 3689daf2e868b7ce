"""Checks on the arguments of the ops on a latent cache, none of which needs a GPU."""

from typing import Any, TypedDict

import torch
from torch import Tensor

from cutegen._errors import ArgumentError, ArgumentTypeError
from cutegen._numbers import as_int
from cutegen.core.dtypes import DataType
from cutegen.emitters.latent.records import PACKED, Record, record_of
from cutegen.emitters.latent.spec import LatentSpec
from cutegen.ops import _attention_checks as attention
from cutegen.ops import _checks as check
from cutegen.ops._checks import E4M3, FLOATS, INDICES, TYPES_16_BIT
from cutegen.ops._signature import DATA_TYPES, TORCH_DTYPES, Outputs

Queries = Tensor | tuple[Tensor, Tensor]
# The arguments that both attention ops end with.
SHARED_SCHEMA = (
    "Tensor? q_rope, Tensor? q_scale, Tensor? kv_scale, Tensor? sinks, float scale, "
    "float q_factor, float kv_factor, int v_dim, str? cache_format, bool return_lse, "
    "ScalarType? out_dtype"
)
UNPLANNED = ("v_dim", "return_lse", "out_dtype")


class Keywords(TypedDict, total=False):
    """The optional keywords of both attention ops beside `return_lse`, for typing overloads."""

    v_dim: int
    cache_format: str | None
    q_scale: float | Tensor | None
    kv_scale: float | Tensor | None
    sinks: Tensor | None
    out_dtype: torch.dtype | None
    out: Tensor | None


class PagedKeywords(Keywords, total=False):
    cu_seqlens_q: Tensor | None
    max_seqlen_q: int | None
    causal: bool


class SparseKeywords(Keywords, total=False):
    counts: Tensor | None
    extra_cache: Tensor | None
    extra_indices: Tensor | None
    extra_counts: Tensor | None


def query_parts(q: Any) -> tuple[Any, Any]:
    """Return q and None, or the two parts of a pair."""
    if not isinstance(q, tuple | list):
        return q, None
    if len(q) != 2 or not all(isinstance(part, Tensor) for part in q):
        raise ArgumentTypeError(
            f"q is a sequence of {[type(part).__name__ for part in q]}; it must be a tensor or a "
            "pair of tensors (latent, rope)"
        )
    return q[0], q[1]


def format_name(cache_format: Any) -> str | None:
    if cache_format is None or (isinstance(cache_format, str) and cache_format in PACKED):
        return cache_format
    raise ArgumentError(
        f"cache_format is {cache_format!r}; it must be None or one of {', '.join(PACKED)}"
    )


def shared_arguments(
    scale: Any,
    v_dim: Any,
    cache_format: Any,
    q_scale: Any,
    kv_scale: Any,
    sinks: Any,
    out_dtype: Any,
    return_lse: Any,
) -> tuple[Any, ...]:
    """Check the public options, and return the arguments of SHARED_SCHEMA that follow `q_rope`."""
    if scale is None or isinstance(scale, Tensor):
        raise ArgumentTypeError(f"scale is of type {type(scale).__name__}; it must be a number")
    check.flag("return_lse", return_lse)
    if out_dtype is not None:
        check.dtype("out_dtype", out_dtype, FLOATS)
    return (
        *check.tensors_among(q_scale, kv_scale),
        sinks,
        check.factor("scale", scale),
        check.factor("q_scale", q_scale),
        check.factor("kv_scale", kv_scale),
        v_dim if type(v_dim) is int else as_int("v_dim", v_dim),
        format_name(cache_format),
        return_lse,
        out_dtype,
    )


def torch_types(dtypes: tuple[DataType, ...]) -> list[torch.dtype]:
    return [TORCH_DTYPES[dtype] for dtype in dtypes]


def check_cache(call: Any, name: str = "cache") -> Record:
    """Check a cache against the call's `cache_format` and `kv_scale`, and return its record."""
    cache, cache_format = getattr(call, name), format_name(call.cache_format)
    check.dtype(name, cache.dtype, [torch.uint8, E4M3] if cache_format else [*TYPES_16_BIT, E4M3])
    if cache.dim() != 3 or cache.shape[1] == 0:
        raise ArgumentError(
            f"{name} has shape {list(cache.shape)}; it must be [pages, page_size, width], with a "
            "page_size of at least 1"
        )
    if cache_format and (call.kv_scale is not None or call.kv_factor != 1):
        raise ArgumentError(
            f"kv_scale is {call.kv_factor if call.kv_scale is None else 'a tensor'}; a cache in "
            f"the format {cache_format!r} holds its own scales, and takes no other"
        )
    return record_of(name, cache_format, DATA_TYPES[cache.dtype], int(cache.shape[2]))


def check_paged(call: Any) -> Outputs:
    attention.check_query_form(call.q, call.cu_seqlens_q)
    attention.check_page_table(call)
    return _check_shared(call, attention.sequences(call), "[batch, 1]")


def check_sparse(call: Any) -> Outputs:
    if call.q.dim() != 3:
        raise ArgumentError(f"q has shape {list(call.q.shape)}; it must be [tokens, heads, dim]")
    tokens = call.q.shape[0]
    outputs = _check_shared(call, tokens, "[tokens, 1]")
    if (call.extra_cache is None) != (call.extra_indices is None):
        raise ArgumentError("only one of extra_cache and extra_indices is given; give both or none")
    if call.extra_cache is not None:
        if check_cache(call, "extra_cache") != check_cache(call):
            raise ArgumentError(
                f"extra_cache is {call.extra_cache.dtype} of shape {list(call.extra_cache.shape)}; "
                f"it must have the dtype and width of cache, {call.cache.dtype} and "
                f"{call.cache.shape[2]}"
            )
    elif call.extra_counts is not None:
        raise ArgumentError("extra_counts is given; it needs extra_cache and extra_indices")
    for prefix in ("", "extra_"):
        if (indices := getattr(call, name := f"{prefix}indices")) is not None:
            check.matrix(name, indices, [torch.int32], "[tokens, k]")
            check.shape(name, indices, (tokens, indices.shape[1]), "[tokens, k]")
        if (counts := getattr(call, name := f"{prefix}counts")) is not None:
            check.dtype(name, counts.dtype, INDICES)
            check.shape(name, counts, (tokens,), "[tokens]")
    return outputs


def _check_queries(call: Any, record: Record) -> None:
    q, rope, tail = call.q, call.q_rope, LatentSpec.tail_columns
    check.dtype("q", q.dtype, torch_types(record.query_dtypes))
    rows = q.shape[:-1]
    if rope is None:
        check.matches("q", q, (*rows, record.dim), f"the cache's keys have {record.dim} columns")
        return
    reason = f"a pair holds the first {record.dim - tail} columns and the last {tail}"
    check.matches("q[0]", q, (*rows, record.dim - tail), reason)
    check.dtype("q[1]", rope.dtype, [q.dtype])
    check.matches("q[1]", rope, (*rows, tail), reason)


def _check_shared(call: Any, requests: int, scale_form: str) -> Outputs:
    record = check_cache(call)
    _check_queries(call, record)
    if call.v_dim != record.v_dim:
        raise ArgumentError(
            f"v_dim is {call.v_dim}; with keys of {record.dim} columns it must be {record.v_dim}"
        )
    for name in ("q_scale", "kv_scale"):
        if (scale := getattr(call, name)) is not None:
            check.dtype(name, scale.dtype, [torch.float32])
            check.broadcasts(name, scale, (requests, 1), scale_form)
    attention.check_sinks(call)
    return attention.outputs(call, record.v_dim, "v_dim columns")
