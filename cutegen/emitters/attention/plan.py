"""The plans of attention and paged_attention."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from cutegen._errors import ArgumentError
from cutegen.core.choice import Choice, Machine
from cutegen.core.dtypes import DataType
from cutegen.core.plan import NULL, Planner
from cutegen.core.symbolic import minimum, pin
from cutegen.core.tensors import TensorInfo
from cutegen.emitters.attention import caches, choose, choose_decode
from cutegen.emitters.attention.call import AttentionCall
from cutegen.emitters.attention.problem import AttentionProblem, Features

LONGEST = 2**30 - 1024  # a position and a bound add up within 32 bits
# Beyond so many tokens in all, and in one request, the decode kernel's choice no longer changes.
_DECODE_LIMITS = (LONGEST, 64, 16)


def plan_attention(planner: Planner, **arguments: Any) -> None:
    call = AttentionCall(**arguments)
    check_length("q", call.q)
    check_length("k", call.k)
    with_usable_tensors(planner, call, _launch_contiguous)


def plan_paged_attention(
    planner: Planner, *, k_cache: TensorInfo, v_cache: TensorInfo, **arguments: Any
) -> None:
    call = AttentionCall(k=k_cache, v=v_cache, **arguments)
    check_length("q", call.q)
    caches.check_reach(k_cache, v_cache)
    with_usable_tensors(planner, call, _launch_paged)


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
    if call.page_table is None:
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
    if is_new or (call.out.has_aligned_rows() and not call.out.overlaps(call.inputs)):
        launch(planner, call)
    else:
        result = planner.dense_copy(call.out)  # rows outside every sequence keep their values
        launch(planner, replace(call, out=result))
        planner.copy(call.out, result)


def _launch_contiguous(planner: Planner, call: AttentionCall) -> None:
    layer = layer_of(call)
    _launch_prefill(planner, call, layer, shared_arguments(call, layer, call.k.shape[-3]))


def _launch_paged(planner: Planner, call: AttentionCall) -> None:
    """Each kernel skips the other's requests. One that is known to have none is not launched."""
    assert call.page_table is not None
    layer, q_rows = layer_of(call), call.q.shape[-3]
    table_shape = call.sequences, call.page_table.shape[1]
    keys, countable, short = planner.remember(_decode_bounds, layer, table_shape)
    if not countable:
        raise ArgumentError(
            f"page_table has shape {list(call.page_table.shape)}; over {layer.kv_heads} KV heads "
            "that is more keys than one call can count, so narrow it or split the batch"
        )
    padded = call.cu_seqlens_q is None
    longest = q_rows if padded or call.max_seqlen_q is None else minimum(call.max_seqlen_q, q_rows)
    prefills = bool(planner.machine.batch_invariant or longest > short)
    arguments = shared_arguments(call, layer, keys) | {
        "page_table": call.page_table.broadcast(2),
        **caches.page_divisor(layer.page_size),
        "short_tokens": short if prefills else countable,
    }
    if prefills:
        _launch_prefill(planner, call, layer, arguments)
    if short and not (prefills and padded):
        planner.launch(
            choose_decode_for(planner, layer, call.sequences, call.tokens, longest),
            arguments | decode_arguments(call, layer) | {"follows_prefill": int(prefills)},
            overlaps_previous=True,
        )


def choose_decode_for(
    planner: Planner, layer: AttentionProblem, sequences: int, tokens: int, longest: int
) -> Choice:
    sizes = sequences, tokens, longest
    return planner.choose(choose_decode.choose, _problem, (layer,), sizes, limits=_DECODE_LIMITS)


def decode_arguments(call: AttentionCall, layer: AttentionProblem) -> dict[str, Any]:
    """Return the operands and their sizes, as the decode kernel takes them."""
    return (
        {"q": call.q.rows(3), "k": call.k.rows(3), "v": call.v.rows(3)}
        | {"out": call.out.rows(3), "key_dim": layer.dim, "value_dim": layer.dim_v}
        | {"pages": call.k.shape[0], "group": layer.heads // layer.kv_heads}
    )


def _decode_bounds(
    machine: Machine, layer: AttentionProblem, sequences: int, max_pages: int
) -> tuple[int, int, int]:
    """Return a request's most keys, and the longest `q_len` that decode can and should take."""
    batch, keys = _problem(layer, sequences, sequences), min(max_pages * layer.page_size, LONGEST)
    countable = choose_decode.countable_tokens(batch, keys)
    return keys, countable, min(choose_decode.short_tokens(batch, machine), countable)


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


def layer_of(call: AttentionCall) -> AttentionProblem:
    """Return the problem of a single token, which holds all that stays fixed for a layer."""
    features = Features(
        local=bool(call.left >= 0 or call.chunk > 0),
        masked=call.mask is not None,
        softcap=bool(call.softcap > 0),
        alibi=call.alibi_slopes is not None,
    )
    paged = call.page_table is not None
    return AttentionProblem(
        sequences=1,
        tokens=1,
        heads=int(call.q.shape[-2]),
        kv_heads=int(call.k.shape[-2]),
        dim=int(call.q.shape[-1]),
        dim_v=int(call.v.shape[-1]),
        dtype=call.q.dtype,
        out=call.out.dtype,
        features=features,
        cache=call.k.dtype if paged else None,
        page_size=int(call.k.shape[1]) if paged else 1,
    )


def _problem(
    layer: AttentionProblem, sequences: int, tokens: int, longest: int | None = None
) -> AttentionProblem:
    return replace(layer, sequences=sequences, tokens=tokens, longest=longest)


def shared_arguments(call: AttentionCall, layer: AttentionProblem, k_rows: int) -> dict[str, Any]:
    """Return the arguments that the prefill and the decode kernel both take."""

    def nullable(tensor: TensorInfo | None, rank: int) -> Any:
        return NULL if tensor is None else tensor.broadcast(rank)

    q_rows = call.q.shape[-3]
    scale = layer.dim**-0.5 if call.scale is None else call.scale
    arguments = {
        "lse": nullable(call.lse, 3),
        "q_bounds": nullable(call.cu_seqlens_q, 1),
        "k_bounds": nullable(call.kv_lens or call.cu_seqlens_k, 1),
        "q_scale": nullable(call.q_scale, 2),
        "k_scale": nullable(call.k_scale, 2),
        "v_scale": nullable(call.v_scale, 2),
        "sinks": nullable(call.sinks, 1),
        "slopes": call.alibi_slopes and call.alibi_slopes.broadcast(2),
        "sequences": call.sequences,
        "q_rows": q_rows,
        "k_rows": k_rows,
        "kv_heads": layer.kv_heads,
        "right": q_rows if call.right < 0 else call.right,
        "score_scale": scale * call.qk_factor,
        "value_scale": call.v_factor,
        "softcap": call.softcap if layer.features.softcap else None,
    }
    if layer.features.local:
        arguments |= {"left": k_rows if call.left < 0 else call.left, "chunk": call.chunk}
    if call.mask is not None:
        mask = call.mask.broadcast(3 if layer.cache else 4)
        if layer.cache:  # all heads share a paged call's mask
            (batch, *sizes), (by_sequence, *strides) = mask.shape, mask.strides
            mask = mask.view((batch, 1, *sizes), (by_sequence, 0, *strides))
        queries, keys = mask.shape[-2:]
        arguments |= {
            "mask": mask,
            "mask_queries": q_rows if queries == 1 else minimum(queries, q_rows),
            "mask_keys": k_rows if keys == 1 else minimum(keys, k_rows),
        }
    return arguments
