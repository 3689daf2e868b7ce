"""The plans of the attention ops with lists of key blocks.

The decode kernel takes each token as a request of its own, with a page table that the block table
kernel writes. Each KV head has its own lists, and so its own launch. The decode kernel's pages are
*pieces*: equal runs of keys that cross neither the end of a block nor that of a page of the cache.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from cutegen._errors import ArgumentError
from cutegen._numbers import INT32_MAX, ceil_div
from cutegen.core.choice import Choice
from cutegen.core.dtypes import DataType
from cutegen.core.plan import Planner
from cutegen.core.symbolic import minimum
from cutegen.core.tensors import ALIGNMENT, TensorInfo
from cutegen.emitters.attention import choose_decode, plan
from cutegen.emitters.attention.arguments import (
    cache_arguments,
    decode_arguments,
    layer_of,
    length_arguments,
    nullable,
)
from cutegen.emitters.attention.block_table import BlockTableSpec
from cutegen.emitters.attention.call import AttentionCall
from cutegen.emitters.attention.plan import LONGEST

TABLE_BYTES = 16 << 20
MOST_TOKENS = 8192  # in one launch; every CTA of the decode kernel reads all their lengths


@dataclass(frozen=True, kw_only=True, eq=False)
class _Call(AttentionCall):
    block_indices: TensorInfo
    block_size: int
    causal: bool
    # The lengths that the block table kernel writes stand for all masks.
    mask: None = None
    alibi_slopes: None = None
    left: int = -1
    right: int = 0
    chunk: int = 0


class _Pieces(NamedTuple):
    """K and V as [piece, slot, KV head, dim]. A piece's number is `page * page_step + slot`."""

    k: TensorInfo
    v: TensorInfo
    page_step: int


class _Tables(NamedTuple):
    """The block table kernel's outputs, which serve one range of tokens after another."""

    table: TensorInfo
    lengths: TensorInfo
    bounds: TensorInfo
    used: TensorInfo
    scales: TensorInfo


def plan_attention(planner: Planner, **arguments: Any) -> None:
    call = _Call(**arguments)
    plan.check_length("q", call.q)
    plan.check_length("k", call.k)
    plan.with_usable_tensors(planner, call, _launch)


def plan_paged_attention(planner: Planner, **arguments: Any) -> None:
    plan.with_usable_tensors(planner, plan.paged_call(_Call, **arguments), _launch)


def plan_kvcache_attention(planner: Planner, **arguments: Any) -> None:
    plan.with_usable_tensors(planner, plan.unpaged_call(_Call, **arguments), _launch)


def _launch(planner: Planner, call: AttentionCall) -> None:
    assert isinstance(call, _Call)
    pieces = _paged_pieces(call) if call.cache == "paged" else _contiguous_pieces(planner, call)
    kv_heads, entries = int(call.k.shape[-2]), int(call.block_indices.shape[-1])
    columns = entries * call.block_size // pieces.k.shape[1]
    most = _most_tokens(call, kv_heads, entries, columns)
    rows = minimum(call.tokens, most)
    tables = _Tables(
        planner.temporary("table", (kv_heads, rows, columns), DataType.s32),
        planner.temporary("lengths", (kv_heads, rows), DataType.s32),
        planner.temporary("bounds", (rows + 1,), DataType.s32),
        planner.temporary("used", (rows,), DataType.s32),
        planner.temporary("scales", (3, kv_heads, rows), DataType.f32),
    )
    q, out = (
        planner.copy(planner.aligned_like(x), x) if x.merged_stride(0, x.rank - 2) is None else x
        for x in (call.q, call.out)
    )
    heads = [_head(replace(call, q=q, out=out), pieces, tables, x) for x in range(kv_heads)]
    # The workspace holds the rows of a work item, and here an item has only one token.
    choice = plan.choose_decode_for(planner, layer_of(heads[0]), rows, tokens=1, longest=1)
    workspace = planner.temporary("workspace", (choice.workspace_floats,), DataType.f32)
    spec, shared = BlockTableSpec(arch=planner.machine.arch.name), _table_arguments(call, pieces)
    for first in range(0, int(ceil_div(call.tokens, most)) * most, most):
        tokens = minimum(call.tokens - first, most)
        planner.launch(
            planner.first_of(spec, ctas=tokens * kv_heads),
            shared | tables._asdict() | {"first_token": first, "tokens": tokens},
        )
        for head in heads:
            own = replace(head, cu_seqlens_q=tables.bounds.columns(0, tokens + 1))
            _decode(planner, choice, own, entries * call.block_size, workspace)
    if out is not call.out:
        planner.copy(call.out, out)


def _most_tokens(call: _Call, kv_heads: int, entries: int, columns: int) -> int:
    """Return the tokens of a launch, whose tables must fit and whose steps int32 must count."""
    keys, group = entries * call.block_size, int(call.q.shape[-2]) // kv_heads
    token_bytes = 4 * (kv_heads * (columns + 4) + 3)  # with the other tables
    most = min(
        MOST_TOKENS, TABLE_BYTES // token_bytes, choose_decode.countable_requests(group, keys)
    )
    if most == 0 or keys > LONGEST:
        raise ArgumentError(
            f"block_size is {call.block_size}; with {entries} blocks in a list, one token has more "
            "keys or pages than a call can hold"
        )
    return most


def _paged_pieces(call: _Call) -> _Pieces:
    page_size = call.k.shape[1]
    if call.cache_leftpad is None:
        size = math.gcd(call.block_size, page_size)
        cause = (
            f"block_size is {call.block_size}, which is no multiple of the page size {page_size}"
        )
    else:  # a block may start at any slot of a page
        size, cause = 1, "block_indices is given with cache_leftpad"
    return _Pieces(call.k, call.v, 1) if size == page_size else _in_place(call, size, cause)


def _in_place(call: _Call, size: int, cause: str) -> _Pieces:
    """Return a cache's pieces from any slot on, or refuse it, since a cache is never copied."""
    pieces = _from_any_slot(call.k, call.v, size)
    if pieces is None:
        raise ArgumentError(
            f"{cause}; then each cache's page stride must be the same multiple of its slot stride, "
            f"and span fewer than 2^31 of them, but they are {list(call.k.strides[:2])} and "
            f"{list(call.v.strides[:2])}"
        )
    return pieces


def _contiguous_pieces(planner: Planner, call: _Call) -> _Pieces:
    """Take each request's keys, or all keys of a variable-length batch, as one page."""
    if call.cache:
        return _in_place(
            call, call.block_size, "block_indices takes each request's cache as a page"
        )
    pieces = _from_any_slot(call.k.unsqueezed(4), call.v.unsqueezed(4), call.block_size)
    if pieces is None:
        k, v = (planner.copy(planner.aligned_like(x), x).unsqueezed(4) for x in (call.k, call.v))
        pieces = _from_any_slot(k, v, call.block_size)
        assert pieces is not None
    return pieces


def _from_any_slot(k: TensorInfo, v: TensorInfo, size: int) -> _Pieces | None:
    """Return overlapping pieces, one from each slot on, if one number can find a piece in both."""
    pages, page_size = k.shape[:2]
    for x in (k, v):
        slot_bytes = x.strides[1] * x.element_bytes
        if slot_bytes % ALIGNMENT or not 0 < slot_bytes < 1 << 32:
            return None
    step = k.strides[0] // k.strides[1] if pages > 1 else 0
    count = (pages - 1) * step + page_size
    if count > INT32_MAX or (
        pages > 1 and any(x.strides[0] != step * x.strides[1] for x in (k, v))
    ):
        return None
    k, v = (x.view((count, size, *x.shape[2:]), (x.strides[1], *x.strides[1:])) for x in (k, v))
    return _Pieces(k, v, step)


def _table_arguments(call: _Call, pieces: _Pieces) -> dict[str, Any]:
    return {
        "block_indices": call.block_indices.broadcast(4),
        **length_arguments(call, trimmed=True),
        "page_table": nullable(call.page_table, 2),
        **{f"{x}_scale": nullable(getattr(call, f"{x}_scale"), 2) for x in "qkv"},
        "wide_indices": int(call.block_indices.dtype == DataType.s64),
        "entries": call.block_indices.shape[-1],
        "block_size": call.block_size,
        "piece_size": pieces.k.shape[1],
        "page_size": call.k.shape[-3],
        "pages": call.k.shape[0] if call.cache else call.sequences,
        "page_step": pieces.page_step,
        "requests": call.sequences,
        "q_rows": call.q.shape[-3],
        "k_rows": plan.cache_keys(call),
        "kv_heads": call.k.shape[-2],
        "causal": int(call.causal),
    }


def _narrowed(tensor: TensorInfo, dim: int, start: int, size: int) -> TensorInfo:
    shape = (*tensor.shape[:dim], size, *tensor.shape[dim + 1 :])
    return replace(tensor, shape=shape, offset=tensor.offset + start * tensor.strides[dim])


def _selected(tensor: TensorInfo, index: int) -> TensorInfo:
    return _narrowed(tensor, 0, index, 1).view(tensor.shape[1:], tensor.strides[1:])


def _head(call: _Call, pieces: _Pieces, tables: _Tables, kv_head: int) -> _Call:
    """Return one KV head's part of the call, as a paged call in which each token is a request."""
    group, token_dims = int(call.q.shape[-2]) // int(call.k.shape[-2]), call.q.rank - 2

    def own_rows(tensor: TensorInfo) -> TensorInfo:
        stride = tensor.merged_stride(0, token_dims)
        assert stride is not None
        shape, strides = tensor.shape[token_dims:], tensor.strides[token_dims:]
        by_token = tensor.view((call.tokens, *shape), (stride, *strides))
        return _narrowed(by_token, 1, kv_head * group, group)

    def own_scale(index: int, given: TensorInfo | None) -> TensorInfo | None:
        scales = _selected(_selected(tables.scales, index), kv_head)
        return given and scales.view((*scales.shape, 1), (1, 0))

    return replace(
        call,
        q=own_rows(call.q),
        out=own_rows(call.out),
        lse=call.lse and own_rows(call.lse),
        k=_narrowed(pieces.k, 2, kv_head, 1),
        v=_narrowed(pieces.v, 2, kv_head, 1),
        sinks=call.sinks and _narrowed(call.sinks, 0, kv_head * group, group),
        page_table=_selected(tables.table, kv_head),
        cache="paged",
        cu_seqlens_k=None,
        seqused_q=call.seqused_q and tables.used,
        seqused_k=_selected(tables.lengths, kv_head),
        cache_leftpad=None,
        q_scale=own_scale(0, call.q_scale),
        k_scale=own_scale(1, call.k_scale),
        v_scale=own_scale(2, call.v_scale),
    )


def _decode(
    planner: Planner, choice: Choice, head: _Call, keys: int, workspace: TensorInfo
) -> None:
    layer = layer_of(head)
    arguments = cache_arguments(head, layer, keys, short_tokens=1) | decode_arguments(head, layer)
    arguments |= {"follows_prefill": 0, "workspace": workspace}
    if planner.machine.batch_invariant:  # a list that is never split has one order of summation
        arguments["whole_steps"] = LONGEST
    planner.launch(choice, arguments, optional={"single_use": 0})  # many tokens may list a block
