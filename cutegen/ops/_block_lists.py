"""The torch ops behind `block_indices`, one for each attention op."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

from cutegen._errors import ArgumentError
from cutegen._numbers import as_int
from cutegen.emitters.attention import plan_blocks
from cutegen.emitters.attention.block_table import BlockTableSpec
from cutegen.ops import _attention_checks as rules
from cutegen.ops import _checks as check
from cutegen.ops._define import Op
from cutegen.ops._signature import Outputs

_SCALES_SCHEMA = "Tensor? q_scale, Tensor? k_scale, Tensor? v_scale, Tensor? sinks"
_LISTS_SCHEMA = (
    "Tensor block_indices, int block_size, bool causal, float? scale, float qk_factor, "
    "float v_factor, float softcap, bool return_lse, ScalarType? out_dtype"
)


def arguments(
    block_indices: Any, block_size: Any, causal: bool, options: tuple[Any, ...], **excluded: Any
) -> tuple[Any, ...]:
    """Return the arguments of _LISTS_SCHEMA. `options` has the fields of `rules.Options`."""
    if block_indices is None or block_size is None:
        raise ArgumentError("only one of block_indices and block_size is given; give both or none")
    for name, value in excluded.items():
        if value is not None:
            raise ArgumentError(
                f"{name} is given with block_indices; the lists go with causal, but not with "
                f"{', '.join(excluded)}"
            )
    named = rules.Options(*options)
    return (
        block_indices, as_int("block_size", block_size, minimum=1), causal, named.scale,
        named.qk_factor, named.v_factor, named.softcap, named.return_lse, named.out_dtype,
    )  # fmt: skip


def _check(check_dense: Callable[[Any], Outputs], keys: str, call: Any) -> Outputs:
    outputs = check_dense(SimpleNamespace(**vars(call), mask=None, alibi_slopes=None))
    as_int("block_size", call.block_size, minimum=1)
    lists, kv_heads = call.block_indices, getattr(call, keys).shape[-2]
    check.dtype("block_indices", lists.dtype, check.INDICES)
    shape, tokens = tuple(lists.shape), tuple(call.q.shape[:-2])
    if shape[:-2] != tokens or (shape[-2] != 1 and shape[-2] != kv_heads):
        raise ArgumentError(
            f"block_indices has shape {list(shape)}; it must have a list for each token and KV "
            f"head, [{', '.join(map(str, tokens))}, {kv_heads} or 1, blocks]"
        )
    if shape[-1] > BlockTableSpec.most_blocks:
        raise ArgumentError(
            f"block_indices has shape {list(shape)}; a list may hold "
            f"{BlockTableSpec.most_blocks} blocks"
        )
    return outputs


CONTIGUOUS_OP = Op(
    "block_sparse_attention",
    "Tensor q, Tensor k, Tensor v, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, "
    f"{_SCALES_SCHEMA}, {_LISTS_SCHEMA}, {rules.TRIM_SCHEMA}, Tensor? seqused_k=None",
    outputs=["out", "lse"],
    check=partial(_check, rules.check_contiguous, "k"),
    plan=plan_blocks.plan_attention,
    fixed=["sinks", "block_size"],
    unplanned=rules.UNPLANNED,
    fp8=["q", "k", "v"],
)
PAGED_OP = Op(
    "paged_block_sparse_attention",
    "Tensor q, Tensor k_cache, Tensor v_cache, Tensor? cu_seqlens_q, Tensor kv_lens, "
    f"{_SCALES_SCHEMA}, Tensor page_table, {_LISTS_SCHEMA}, {rules.TRIM_SCHEMA}",
    outputs=["out", "lse"],
    check=partial(_check, rules.check_paged, "k_cache"),
    plan=plan_blocks.plan_paged_attention,
    fixed=["k_cache", "v_cache", "sinks", "block_size"],
    unplanned=rules.UNPLANNED,
    fp8=["q", "k_cache", "v_cache"],
)
UNPAGED_OP = Op(
    "kvcache_block_sparse_attention",
    "Tensor q, Tensor k_cache, Tensor v_cache, Tensor? cu_seqlens_q, Tensor cache_seqlens, "
    f"{_SCALES_SCHEMA}, Tensor? cache_batch_idx, {_LISTS_SCHEMA}, {rules.TRIM_SCHEMA}",
    outputs=["out", "lse"],
    check=partial(_check, rules.check_unpaged, "k_cache"),
    plan=plan_blocks.plan_kvcache_attention,
    fixed=["sinks", "block_size"],
    unplanned=rules.UNPLANNED,
    fp8=["q", "k_cache", "v_cache"],
)
