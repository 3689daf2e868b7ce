"""An attention call as the cost model and the kernels take it: its problem and their arguments."""

from typing import Any

from cutegen.core.plan import NULL
from cutegen.core.symbolic import minimum
from cutegen.core.tensors import TensorInfo
from cutegen.emitters.attention import caches
from cutegen.emitters.attention.block_mask import MaskSizes
from cutegen.emitters.attention.call import AttentionCall
from cutegen.emitters.attention.problem import LARGEST_PAGE, AttentionProblem, Features


def layer_of(call: AttentionCall) -> AttentionProblem:
    """Return the problem of a single token, which holds all that stays fixed for a layer."""
    features = Features(
        local=bool(call.left >= 0 or call.chunk > 0),
        masked=call.mask is not None,
        softcap=bool(call.softcap > 0),
        alibi=call.alibi_slopes is not None,
        trimmed=call.is_trimmed,
        score_mod=call.score_mod.functor if call.score_mod else None,
        mask_mod=call.mask_mod.functor if call.mask_mod else None,
    )
    page_size = int(call.k.shape[1]) if call.cache == "paged" else LARGEST_PAGE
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
        cache=call.k.dtype if call.cache else None,
        page_size=page_size if call.cache else 1,
    )


def nullable(tensor: TensorInfo | None, rank: int) -> Any:
    return NULL if tensor is None else tensor.broadcast(rank)


def length_arguments(call: AttentionCall, trimmed: bool) -> dict[str, Any]:
    """Return the tensors that say where each sequence's queries and keys lie."""
    tensors = {"q_bounds": call.cu_seqlens_q, "k_bounds": call.cu_seqlens_k}
    if trimmed:
        tensors |= {"q_used": call.seqused_q, "k_used": call.seqused_k}
        tensors["k_leftpad"] = call.cache_leftpad
    elif call.cache:
        tensors["k_bounds"] = call.seqused_k
    return {name: nullable(tensor, 1) for name, tensor in tensors.items()}


def mask_sizes(call: AttentionCall, keys: int) -> MaskSizes:
    *_, q_rows, heads, _ = call.q.shape
    varlen = call.cu_seqlens_q is not None
    return MaskSizes(call.sequences, q_rows, keys, heads, call.k.shape[-2], varlen)


def shared_arguments(call: AttentionCall, layer: AttentionProblem, k_rows: int) -> dict[str, Any]:
    """Return the arguments that the prefill and the decode kernel both take."""
    q_rows = call.q.shape[-3]
    scale = layer.dim**-0.5 if call.scale is None else call.scale
    arguments = {
        "lse": nullable(call.lse, 3),
        **length_arguments(call, layer.features.trimmed),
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
    if call.block_mask is not None:
        arguments |= mask_sizes(call, k_rows).table_arguments(call.block_mask)
    for function in call.functions:
        arguments |= function.arguments()
    return arguments


def cache_arguments(
    call: AttentionCall, layer: AttentionProblem, keys: int, short_tokens: int
) -> dict[str, Any]:
    """Return `shared_arguments`, and those that both kernels take for a cache."""
    return shared_arguments(call, layer, keys) | {
        "page_table": nullable(call.page_table, 2),
        **caches.page_divisor(layer.page_size),
        "short_tokens": short_tokens,
    }


def decode_arguments(call: AttentionCall, layer: AttentionProblem) -> dict[str, Any]:
    """Return the operands and their sizes, as the decode kernel takes them."""
    # The keys of a variable-length batch are every request's page, at a page stride of 0.
    pages = call.k.shape[0] if call.k.rank == 4 else call.sequences
    return (
        {"q": call.q.rows(3), "k": call.k.rows(3), "v": call.v.rows(3)}
        | {"out": call.out.rows(3), "key_dim": layer.dim, "value_dim": layer.dim_v}
        | {"pages": pages, "group": layer.heads // layer.kv_heads}
    )
