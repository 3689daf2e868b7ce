"""The plans of attention, paged_attention and kvcache_attention."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from cutegen._errors import ArgumentError
from cutegen.core.choice import Choice, Machine
from cutegen.core.dtypes import DataType
from cutegen.core.expr import Bound
from cutegen.core.plan import Planner
from cutegen.core.symbolic import minimum, pin
from cutegen.core.tensors import TensorInfo, check_addressable
from cutegen.emitters.attention import block_mask, caches, choose, choose_decode
from cutegen.emitters.attention.arguments import (
    cache_arguments,
    decode_arguments,
    layer_of,
    length_arguments,
    mask_sizes,
    shared_arguments,
)
from cutegen.emitters.attention.call import AttentionCall
from cutegen.emitters.attention.problem import AttentionProblem

LONGEST = 2**30 - 1024  # a position and a bound add up within 32 bits
# Beyond so many tokens in all, and in one request, the decode kernel's choice no longer changes.
_DECODE_LIMITS = (LONGEST, 64, 16)
# So few contiguous keys are about one prefill block, which split-KV cannot help.
_UNSPLIT_KEYS = 128


def plan_attention(planner: Planner, **arguments: Any) -> None:
    call = AttentionCall(**arguments)
    check_length("q", call.q)
    check_length("k", call.k)
    with_usable_tensors(planner, call, _launch_contiguous)


def plan_paged_attention(planner: Planner, **arguments: Any) -> None:
    with_usable_tensors(planner, paged_call(AttentionCall, **arguments), _launch_on_cache)


def plan_kvcache_attention(planner: Planner, **arguments: Any) -> None:
    with_usable_tensors(planner, unpaged_call(AttentionCall, **arguments), _launch_on_cache)


def plan_block_mask(
    planner: Planner,
    *,
    table: TensorInfo,
    mask_mod: Bound,
    page_table: TensorInfo | None,
    kv_lens: TensorInfo | None,
    **tensors: Any,
) -> None:
    q, k = tensors["q"], tensors["k"]
    check_length("q", q)
    if kv_lens is None:
        check_length("k", k)
    else:
        tensors["seqused_k"] = kv_lens
    cache: Any = "paged" if page_table else None  # an unpaged cache has its sizes where keys do
    call = AttentionCall(out=q, v=k, cache=cache, page_table=page_table, **tensors)
    planner.fill(table, 0)  # the kernel leaves out whatever lies past a sequence's end
    if call.sequences and not any(0 in x.shape for x in call.inputs):
        _fill_block_mask(planner, call, table, mask_mod)


def _fill_block_mask(
    planner: Planner, call: AttentionCall, table: TensorInfo, mask_mod: Bound
) -> None:
    sizes, lengths = mask_sizes(call, cache_keys(call)), length_arguments(call, trimmed=True)
    block_mask.launch(planner, table, mask_mod, sizes, lengths)


def _with_block_mask(planner: Planner, call: AttentionCall) -> AttentionCall:
    """Build the table of a call's mask_mod, unless the caller has."""
    if call.mask_mod is None or call.block_mask is not None:
        return call
    functor = call.mask_mod.functor
    by_sequence = functor.uses("batch") or call.is_trimmed or call.cache is not None
    shape = mask_sizes(call, cache_keys(call)).table_shape(by_sequence, functor.uses("head"))
    table = planner.temporary("block_mask", shape, DataType.s32)
    _fill_block_mask(planner, call, table, call.mask_mod)
    return replace(call, block_mask=table)


def paged_call(
    kind: type[AttentionCall],
    *,
    k_cache: TensorInfo,
    v_cache: TensorInfo,
    kv_lens: TensorInfo,
    **arguments: Any,
) -> AttentionCall:
    """Return the call for paged_attention's arguments, after checking its sizes."""
    check_length("q", arguments["q"])
    caches.check_reach(k_cache, v_cache)
    return kind(k=k_cache, v=v_cache, seqused_k=kv_lens, cache="paged", **arguments)


def unpaged_call(
    kind: type[AttentionCall],
    *,
    k_cache: TensorInfo,
    v_cache: TensorInfo,
    cache_seqlens: TensorInfo,
    cache_batch_idx: TensorInfo | None,
    **arguments: Any,
) -> AttentionCall:
    """Return the call for kvcache_attention's arguments, after checking its sizes."""
    check_length("q", arguments["q"])
    for name, cache in (("k_cache", k_cache), ("v_cache", v_cache)):
        check_addressable(name, cache.shape)
        if not caches.reaches_slots(cache):
            raise ArgumentError(
                f"{name} has strides {list(cache.strides)}; the stride of its slots must be under "
                "4 GiB"
            )
    rows = cache_batch_idx
    table = rows and rows.view((*rows.shape, 1), (*rows.strides, 0))
    return kind(
        k=k_cache, v=v_cache, seqused_k=cache_seqlens, cache="unpaged", page_table=table,
        **arguments,
    )  # fmt: skip


def check_length(name: str, tensor: TensorInfo) -> None:
    if math.prod(tensor.shape[:-2]) > LONGEST:
        raise ArgumentError(
            f"{name} has shape {list(tensor.shape)}; it may hold {LONGEST} tokens at most"
        )


def with_usable_tensors(
    planner: Planner, call: AttentionCall, launch: Callable[[Planner, AttentionCall], None]
) -> None:
    """Copy what the kernels cannot take in place, and call `launch` unless the batch is empty."""
    if call.sequences == 0 or any(0 in x.shape for x in call.inputs):
        planner.fill(call.out, 0)
        if call.lse is not None and call.sinks is not None:
            planner.copy(call.lse, call.sinks)
        elif call.lse is not None:
            planner.fill(call.lse, -math.inf)
        return

    def in_fp32(tensor: TensorInfo | None) -> TensorInfo | None:
        if tensor is None or tensor.dtype == DataType.f32:
            return tensor
        return planner.dense_copy(tensor, DataType.f32)

    pin(call.q.shape[-2])  # a constant head count shortens the guards on strides below
    if call.cache is None:
        call = replace(call, k=planner.with_aligned_rows(call.k))
        call = replace(call, v=planner.with_aligned_rows(call.v))
    else:
        caches.check_in_place(call.k, call.v)
    call = replace(
        call,
        q=planner.with_aligned_rows(call.q),
        sinks=in_fp32(call.sinks),
        alibi_slopes=in_fp32(call.alibi_slopes),
    )
    is_new = call.out.address is None
    inputs = [*call.inputs, *(x for function in call.functions for x in function.tensors)]
    if call.seqused_q is not None:  # no kernel writes the unused rows
        if is_new:
            planner.fill(call.out, 0)
        if call.lse is not None:
            planner.fill(call.lse, -math.inf)
    call = _with_block_mask(planner, call)
    if is_new or (call.out.has_aligned_rows() and not call.out.overlaps(inputs)):
        launch(planner, call)
    else:
        result = planner.dense_copy(call.out)  # rows outside every sequence keep their values
        launch(planner, replace(call, out=result))
        planner.copy(call.out, result)


def _launch_contiguous(planner: Planner, call: AttentionCall) -> None:
    """Run the prefill kernel, unless the keys are trimmed and the decode kernel can take them."""
    keys = call.k.shape[-3]
    if call.is_trimmed and keys > _UNSPLIT_KEYS and (cached := _as_unpaged(call)):
        layer = layer_of(cached)
        countable, short = planner.remember(_decode_bounds, layer, (call.sequences, keys))
        # `longest` may be a wrong hint, so the kernel must be able to take every query.
        if short and call.longest <= short and call.q.shape[-3] <= countable:
            arguments = cache_arguments(cached, layer, keys, countable)
            _launch_decode(planner, cached, layer, arguments, is_key_mask=True)
            return
    layer = layer_of(call)
    _launch_prefill(planner, call, layer, shared_arguments(call, layer, keys))


def _as_unpaged(call: AttentionCall) -> AttentionCall | None:
    """Return contiguous keys' call as one on a cache, if the decode kernel can read them so.

    That kernel takes only a mask that all heads and queries share, and only with no left padding.
    """
    if not all(map(caches.reaches_slots, (call.k, call.v))):
        return None
    if call.mask is None:
        return replace(call, cache="unpaged")
    mask = call.mask.broadcast(4)
    (batch, _, *sizes), (by_sequence, by_head, by_query, by_key) = mask.shape, mask.strides
    if by_head or by_query or call.cache_leftpad is not None:
        return None
    return replace(call, cache="unpaged", mask=mask.view((batch, *sizes), (by_sequence, 0, by_key)))


def _launch_on_cache(planner: Planner, call: AttentionCall) -> None:
    """Each kernel skips the other's requests. One that is known to have none is not launched."""
    layer, keys = layer_of(call), cache_keys(call)
    if call.cache_leftpad is not None:  # a TMA box may start in the padding, which must be masked
        layer = replace(layer, features=layer.features._replace(local=True))
    countable, short = planner.remember(_decode_bounds, layer, (call.sequences, keys))
    if not countable:
        name, tensor = (
            ("page_table", call.page_table) if call.cache == "paged" else ("k_cache", call.k)
        )
        assert tensor is not None
        raise ArgumentError(
            f"{name} has shape {list(tensor.shape)}; over {layer.kv_heads} KV heads that is more "
            "keys than one call can count, so narrow it or split the batch"
        )
    prefills = bool(planner.machine.batch_invariant or call.longest > short)
    arguments = cache_arguments(call, layer, keys, short if prefills else countable)
    if prefills:
        _launch_prefill(planner, call, layer, arguments)
    are_alike = call.cu_seqlens_q is None and call.seqused_q is None
    if short and not (prefills and are_alike):
        _launch_decode(planner, call, layer, arguments, prefills)


def cache_keys(call: AttentionCall) -> int:
    """Return the most keys that a request can have, or all the keys of a variable-length batch."""
    if call.cache != "paged":
        return call.k.shape[-3]
    assert call.page_table is not None
    return minimum(call.page_table.shape[1] * call.k.shape[1], LONGEST)


def _launch_decode(
    planner: Planner,
    call: AttentionCall,
    layer: AttentionProblem,
    arguments: dict[str, Any],
    follows_prefill: bool = False,
    is_key_mask: bool = False,
) -> None:
    planner.launch(
        choose_decode_for(planner, layer, call.sequences, call.tokens, call.longest),
        arguments | decode_arguments(call, layer) | {"follows_prefill": int(follows_prefill)},
        optional={"is_key_mask": int(is_key_mask), "single_use": 1},
        overlaps_previous=True,
    )


def choose_decode_for(
    planner: Planner, layer: AttentionProblem, sequences: int, tokens: int, longest: int
) -> Choice:
    sizes = sequences, tokens, longest
    return planner.choose(choose_decode.choose, _problem, (layer,), sizes, limits=_DECODE_LIMITS)


def _decode_bounds(
    machine: Machine, layer: AttentionProblem, sequences: int, keys: int
) -> tuple[int, int]:
    """Return the longest `q_len` that the decode kernel can take, and that it should take."""
    batch = _problem(layer, sequences, sequences)
    countable = choose_decode.countable_tokens(batch, keys)
    return countable, min(choose_decode.short_tokens(batch, machine), countable)


def _launch_prefill(
    planner: Planner, call: AttentionCall, layer: AttentionProblem, arguments: dict[str, Any]
) -> None:
    """Add one launch for each range of V's columns that a kernel can hold."""
    for first, part in choose.launches(layer, planner.machine).items():
        v, out = call.v.columns(first, part.dim_v), call.out.columns(first, part.dim_v)
        planner.launch(
            planner.choose(choose.choose, _problem, (part,), (call.sequences, call.tokens)),
            arguments
            | {"q": call.q.for_tma(4), "k": call.k.for_tma(4), "v": v.for_tma(4)}
            | {"out": out.rows(3), "value_dim": part.dim_v},
            optional={"key_dim": layer.dim, "pages": call.k.shape[0]},
        )


def _problem(
    layer: AttentionProblem, sequences: int, tokens: int, longest: int | None = None
) -> AttentionProblem:
    return replace(layer, sequences=sequences, tokens=tokens, longest=longest)
