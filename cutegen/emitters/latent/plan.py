"""The plans of latent_attention, sparse_attention, append_latent and gather_latent."""

import math
from dataclasses import dataclass, replace
from typing import Any

from cutegen._errors import ArgumentError
from cutegen._numbers import INT32_MAX, ceil_div
from cutegen.core.dtypes import DataType
from cutegen.core.plan import NULL, Planner
from cutegen.core.symbolic import maximum, minimum
from cutegen.core.tensors import TensorInfo, check_addressable
from cutegen.emitters.attention.caches import page_divisor
from cutegen.emitters.attention.plan import LONGEST
from cutegen.emitters.latent import caches, choose
from cutegen.emitters.latent.copies import AppendLatentSpec, GatherLatentSpec
from cutegen.emitters.latent.records import Record, record_of
from cutegen.emitters.latent.spec import LatentSpec

# Beyond so many requests, tokens in an average one and tokens in the longest, the choice is fixed.
_LIMITS = (2 * choose.MOST_DECODING_LISTS, 2048, 32)
_PREFILL_TOKENS = 256  # so many lists are likely to be a prompt's, and to share their keys
_NO_EXTRA_LIST = {
    **dict.fromkeys(("extra_cache", "extra_entries", "extra_counts"), NULL),
    **{f"extra_{name}": value for name, value in page_divisor(1).items()},
    "extra_pages": 0,
    "extra_most_keys": 0,
}


@dataclass(frozen=True, kw_only=True)
class _Call:
    """The arguments that both attention ops have."""

    out: TensorInfo
    lse: TensorInfo | None
    q: TensorInfo
    q_rope: TensorInfo | None
    cache: TensorInfo
    q_scale: TensorInfo | None
    kv_scale: TensorInfo | None
    sinks: TensorInfo | None
    scale: float
    q_factor: float
    kv_factor: float
    cache_format: str | None

    @property
    def record(self) -> Record:
        return _record(self.cache, self.cache_format)


def _record(cache: TensorInfo, cache_format: str | None) -> Record:
    return record_of("cache", cache_format, cache.dtype, cache.shape[2])


def _nullable(tensor: TensorInfo | None) -> Any:
    """Return a vector, or a column of one, as the kernels take it."""
    return NULL if tensor is None else tensor.leading(min(tensor.rank, 1)).broadcast(1)


def plan_latent_attention(
    planner: Planner,
    *,
    page_table: TensorInfo,
    kv_lens: TensorInfo,
    cu_seqlens_q: TensorInfo | None,
    max_seqlen_q: int | None,
    causal: bool,
    **arguments: Any,
) -> None:
    call = _Call(**arguments)
    requests, q_rows = kv_lens.shape[0], call.q.shape[-3]
    average = longest = q_rows
    if cu_seqlens_q is not None:
        average = maximum(q_rows // maximum(requests, 1), 1)
        longest = ceil_div(q_rows, maximum(requests, 1)) if max_seqlen_q is None else max_seqlen_q
        longest = maximum(longest, 1)
        average = minimum(average, longest)
    keys = {
        **caches.arguments(call.cache, call.record),
        **_NO_EXTRA_LIST,
        "entries": page_table.broadcast(2),
        "counts": kv_lens.broadcast(1),
        "most_keys": minimum(page_table.shape[1] * call.cache.shape[1], LONGEST),
        "q_bounds": _nullable(cu_seqlens_q),
        "paged": 1,
        "streams": 1,
        "causal": int(causal),
    }
    _attend(planner, call, keys, (requests, average, longest), (page_table, kv_lens, cu_seqlens_q))


def plan_sparse_attention(
    planner: Planner,
    *,
    indices: TensorInfo,
    counts: TensorInfo | None,
    extra_cache: TensorInfo | None,
    extra_indices: TensorInfo | None,
    extra_counts: TensorInfo | None,
    **arguments: Any,
) -> None:
    call = _Call(**arguments)

    def source(
        prefix: str, cache: TensorInfo, slots: TensorInfo, used: TensorInfo | None
    ) -> dict[str, Any]:
        if slots.shape[1] > LONGEST:
            raise ArgumentError(
                f"{prefix}indices has shape {list(slots.shape)}; a list may hold {LONGEST} slots"
            )
        return caches.arguments(cache, call.record, prefix) | {
            f"{prefix}entries": slots.broadcast(2),
            f"{prefix}counts": _nullable(used),
            f"{prefix}most_keys": slots.shape[1],
        }

    keys = source("", call.cache, indices, counts) | {"q_bounds": NULL, "paged": 0, "causal": 0}
    keys["streams"] = 1 - minimum(indices.shape[0] // _PREFILL_TOKENS, 1)
    if extra_cache is None or extra_indices is None:
        keys |= _NO_EXTRA_LIST
    else:
        keys |= source("extra_", extra_cache, extra_indices, extra_counts)
    others = indices, counts, extra_cache, extra_indices, extra_counts
    _attend(planner, call, keys, (indices.shape[0], 1, 1), others)


def _attend(
    planner: Planner,
    call: _Call,
    keys: dict[str, Any],
    sizes: tuple[int, int, int],
    other_inputs: tuple[TensorInfo | None, ...],
) -> None:
    """Copy what the kernel cannot take in place, and launch it unless the batch is empty."""
    if sizes[0] == 0 or call.out.numel == 0:
        planner.fill(call.out, 0)
        if call.lse is not None:
            planner.fill(call.lse, -math.inf)
        return
    out = call.out
    inputs = call.q, call.q_rope, call.cache, call.q_scale, call.kv_scale, call.sinks, *other_inputs
    if out.address is not None and (not out.has_aligned_rows() or out.overlaps(inputs)):
        call = replace(call, out=planner.dense_copy(out))  # rows of no request keep their values
    if call.sinks is not None and call.sinks.dtype != DataType.f32:
        call = replace(call, sinks=planner.dense_copy(call.sinks, DataType.f32))
    _launch(planner, call, keys, sizes)
    if call.out is not out:
        planner.copy(out, call.out)


def _launch(
    planner: Planner, call: _Call, keys: dict[str, Any], sizes: tuple[int, int, int]
) -> None:
    record, heads, requests = call.record, int(call.q.shape[-2]), sizes[0]
    layer = choose.LatentProblem(
        dtype=call.q.dtype,
        record=record,
        out=call.out.dtype,
        heads=heads,
        has_lists=not keys["paged"],
    )
    choice = planner.choose(choose.choose, _problem, (layer,), sizes, limits=_LIMITS)
    assert isinstance(choice.spec, LatentSpec)
    rows = call.q.leading(call.q.rank - 1).numel
    items = rows // (choice.spec.rows * choice.launch["groups"]) + requests
    most_keys = keys["most_keys"] + keys["extra_most_keys"]
    steps = most_keys // LatentSpec.step_keys + 2 + LatentSpec.item_cost
    if rows > LONGEST or items * steps > INT32_MAX:
        raise ArgumentError(
            f"q has shape {list(call.q.shape)}; with up to {most_keys} keys for each row, that is "
            "more work than one call can count, so split the batch"
        )

    def by_request(starts: TensorInfo) -> TensorInfo:
        """Return [request, token, head]. With index lists, each token is a request."""
        if keys["paged"]:
            return starts.broadcast(3)
        by_token, by_head = starts.broadcast(2).strides
        return starts.view((requests, 1, heads), (by_token, 0, by_head))

    def row_starts(tensor: TensorInfo) -> TensorInfo:
        return by_request(tensor.leading(tensor.rank - 1))

    q, tail = planner.with_aligned_rows(call.q), LatentSpec.tail_columns
    if call.q_rope is None:
        q_tail = q.columns(record.dim - tail, tail)
    else:
        q_tail = planner.with_aligned_rows(call.q_rope)
    planner.launch(
        choice,
        keys
        | {"q": row_starts(q), "q_tail": row_starts(q_tail), "out": row_starts(call.out)}
        | {
            "lse": NULL if call.lse is None else by_request(call.lse),
            "q_scale": _nullable(call.q_scale),
            "kv_scale": _nullable(call.kv_scale),
            "sinks": _nullable(call.sinks),
            "score_scale": call.scale * call.q_factor * call.kv_factor,
            "value_scale": call.kv_factor,
            "requests": requests,
            "q_rows": q.shape[-3] if keys["paged"] else 1,
            "heads": heads,
        },
    )


def _problem(
    layer: choose.LatentProblem, requests: int, tokens: int, longest: int
) -> choose.LatentProblem:
    return replace(layer, requests=requests, tokens=tokens, longest=longest)


def copy_arguments(
    cache: TensorInfo, record: Record, slots: TensorInfo, kv_scale: TensorInfo | None, factor: float
) -> dict[str, Any]:
    check_addressable("slots", (slots.numel,))
    scale = {} if record.group else {"kv_scale": _nullable(kv_scale), "factor": factor}
    wide = int(slots.dtype == DataType.s64)
    return caches.arguments(cache, record) | scale | {"slots": slots, "wide_slots": wide}


def plan_append_latent(
    planner: Planner,
    *,
    cache: TensorInfo,
    latent: TensorInfo,
    rope: TensorInfo | None,
    slots: TensorInfo,
    kv_scale: TensorInfo | None,
    kv_factor: float,
    cache_format: str | None,
) -> None:
    if slots.numel == 0 or cache.numel == 0:
        return
    record = _record(cache, cache_format)
    spec = AppendLatentSpec(arch=planner.machine.arch.name, dtype=latent.dtype, record=record)
    has_rope = rope is not None and rope.shape[1] > 0
    planner.launch(
        planner.first_of(spec, ctas=slots.numel),
        copy_arguments(cache, record, slots, kv_scale, kv_factor)
        | {
            "latent": planner.with_aligned_rows(latent).rows(1),
            "rope": planner.with_aligned_rows(rope).rows(1) if rope and has_rope else NULL,
            "latent_dim": latent.shape[1],
        },
    )


def plan_gather_latent(
    planner: Planner,
    *,
    out: TensorInfo,
    cache: TensorInfo,
    slots: TensorInfo,
    kv_scale: TensorInfo | None,
    kv_factor: float,
    cache_format: str | None,
) -> None:
    if slots.numel == 0:
        return
    record, tokens = _record(cache, cache_format), slots.numel
    spec = GatherLatentSpec(arch=planner.machine.arch.name, dtype=out.dtype, record=record)
    result, stride = out, out.merged_stride(0, out.rank - 1)
    if stride is None or not out.has_aligned_rows() or out.overlaps((cache, slots, kv_scale)):
        result, stride = planner.temporary("out", out.shape, out.dtype), record.dim
    planner.launch(
        planner.first_of(spec, ctas=ceil_div(tokens, spec.tokens)),
        copy_arguments(cache, record, planner.flattened(slots), kv_scale, kv_factor)
        | {"out": result.view((tokens,), (stride,)), "tokens": tokens},
    )
    if result is not out:
        planner.copy(out, result)
