"""The shapes and dtypes that the indexer's inputs may have."""

from typing import Any

import torch
from torch import Tensor

from cutegen._errors import ArgumentError
from cutegen._numbers import as_int
from cutegen.emitters.indexer.logits import DIMS, HEAD_CLASSES
from cutegen.emitters.indexer.plan import MOST_KEYS, SCALE_BYTES
from cutegen.ops import _checks as check
from cutegen.ops._checks import E4M3

_DIMS = " or ".join(map(str, DIMS))


def size(name: str, value: Any) -> Any:
    """Return a plain integer, or torch's symbol as it is, so that a compiled call stays dynamic."""
    return value if type(value) in (int, torch.SymInt) else as_int(name, value)


def check_dim(name: str, tensor: Tensor) -> None:
    if not any(tensor.shape[-1] == dim for dim in DIMS):
        raise ArgumentError(f"{name} has shape {list(tensor.shape)}; its dim must be {_DIMS}")


def check_cache(name: str, cache: Tensor, dim: int) -> None:
    check.dtype(name, cache.dtype, [torch.uint8, E4M3])
    if cache.dim() != 3 or cache.shape[2] != dim + SCALE_BYTES:
        raise ArgumentError(
            f"{name} has shape {list(cache.shape)}; a paged cache must be "
            f"[pages, page_size, {dim + SCALE_BYTES}], for keys of dim {dim} and their scales"
        )
    check_page_size(name, cache)


def check_page_size(name: str, cache: Tensor) -> None:
    if cache.shape[1] == 0 or cache.shape[1] % 16:
        raise ArgumentError(
            f"{name} has a page size of {cache.shape[1]}; it must be a positive multiple of 16"
        )


def check_queries(q: Tensor, dtypes: list[torch.dtype], most_heads: int) -> None:
    check.dtype("q", q.dtype, dtypes)
    if q.dim() != 3 or not 1 <= q.shape[1] <= most_heads:
        raise ArgumentError(
            f"q has shape {list(q.shape)}; it must be [tokens, heads, dim], with 1 to "
            f"{most_heads} heads"
        )
    check_dim("q", q)


def check_bounds(call: Any, **vectors: Tensor | None) -> None:
    """Check `max_keys`, and the vectors that bound each token's keys."""
    for name, bounds in vectors.items():
        if bounds is not None:
            check.dtype(name, bounds.dtype, [torch.int32])
            check.shape(name, bounds, call.q.shape[:1], "[tokens]")
    if call.max_keys is not None and not 0 <= call.max_keys <= MOST_KEYS:
        raise ArgumentError(f"max_keys is {call.max_keys}; it must be between 0 and 2^30")


def check_inputs(call: Any) -> None:
    """Check the arguments that index_logits and index_topk share."""
    check_queries(call.q, [E4M3], max(HEAD_CLASSES))
    check.dtype("weights", call.weights.dtype, [torch.float32])
    check.shape("weights", call.weights, call.q.shape[:2], "[tokens, heads]")
    check_bounds(call, ends=call.ends, starts=call.starts)
    if call.page_table is None:
        _check_contiguous(call)
    else:
        _check_paged(call)


def _check_contiguous(call: Any) -> None:
    if call.key_scales is None:
        raise ArgumentError(
            "key_scales and page_table are both None; contiguous keys need key_scales, and a paged "
            "cache needs page_table"
        )
    if call.cu_seqlens_q is not None:
        raise ArgumentError(
            "cu_seqlens_q is given without page_table; with contiguous keys, starts and ends "
            "separate the requests"
        )
    check.matrix("keys", call.keys, [E4M3], "[keys, dim]")
    count = call.keys.shape[0]
    check.matches("keys", call.keys, (count, call.q.shape[2]), "keys must have the dim of q")
    if count > MOST_KEYS:
        raise ArgumentError(f"keys has {count} rows; it must have at most 2^30")
    check.dtype("key_scales", call.key_scales.dtype, [torch.float32])
    check.shape("key_scales", call.key_scales, (count,), "[keys]")


def _check_paged(call: Any) -> None:
    if call.key_scales is not None:
        raise ArgumentError("key_scales is given with page_table; a paged cache holds its scales")
    check_cache("keys", call.keys, call.q.shape[2])
    check_page_table(call)


def check_page_table(call: Any) -> None:
    check.matrix("page_table", call.page_table, [torch.int32], "[requests, pages]")
    requests, columns = call.page_table.shape
    if columns * call.keys.shape[1] > MOST_KEYS:
        raise ArgumentError(
            f"page_table has {columns} columns of {call.keys.shape[1]} keys; a row must reach at "
            "most 2^30 keys"
        )
    if call.cu_seqlens_q is None:
        reason = "without cu_seqlens_q each token is a request"
        check.matches("page_table", call.page_table, (call.q.shape[0], columns), reason)
    else:
        check.dtype("cu_seqlens_q", call.cu_seqlens_q.dtype, [torch.int32])
        check.shape("cu_seqlens_q", call.cu_seqlens_q, (requests + 1,), "[requests + 1]")
