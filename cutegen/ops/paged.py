"""cutegen.paged_attention"""

from typing import Any

import torch
from torch import Tensor

from cutegen.emitters.attention.plan import plan_paged_attention
from cutegen.ops import _attention_checks as rules
from cutegen.ops._define import Op


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    *,
    cu_seqlens_q: Tensor | None = None,
    max_seqlen_q: int | None = None,
    causal: bool = True,
    window: tuple[int, int] | None = None,
    chunk: int | None = None,
    mask: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    q_scale: float | Tensor | None = None,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    return_lse: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Any:
    """Attention over a paged cache: decoding, drafts, chunked prefill, or a batch that mixes them.

    The options that are not listed here, and the results, are those of `attention`.

    Args:
        q: [batch, q_len, heads, dim], or [tokens, heads, dim] with cu_seqlens_q; bfloat16 or
            float16.
        k_cache: [pages, page_size, kv_heads, dim] with any strides, in q's type, float8_e4m3fn or
            int8. It already holds the new tokens' keys. page_size is a power of two up to 256.
        v_cache: As k_cache, and may have a head dim of its own.
        page_table: [batch, max_pages] int32 or int64. Entries past a request's length are not read.
        kv_lens: [batch] int32 or int64: each request's keys, the new ones included.
        cu_seqlens_q: [batch + 1] int32 or int64: where each request's queries start, then the end.
        max_seqlen_q: The most queries of any request. A small one spares the call a launch.
        mask: bool, True for visible; broadcasts to [batch, max_q, max_q]. It covers the new tokens,
            as a tree of drafts needs; older ones are visible.
    """
    options = rules.options(
        causal, window, chunk, scale, softcap, q_scale, k_scale, v_scale, return_lse, out_dtype
    )
    scales = [x if isinstance(x, Tensor) else None for x in (q_scale, k_scale, v_scale)]
    longest = rules.longest(max_seqlen_q, mask, sides=2)
    results = OP(
        out, q, k_cache, v_cache, cu_seqlens_q, kv_lens, *scales, sinks, page_table, mask,
        alibi_slopes, *options, longest,
    )  # fmt: skip
    return results if return_lse else results[0]


OP = Op(
    "paged_attention",
    "Tensor q, Tensor k_cache, Tensor v_cache, Tensor? cu_seqlens_q, Tensor kv_lens, "
    "Tensor? q_scale, Tensor? k_scale, Tensor? v_scale, Tensor? sinks, Tensor page_table, "
    f"Tensor? mask, Tensor? alibi_slopes, {rules.OPTIONS_SCHEMA}, SymInt? max_seqlen_q",
    outputs=["out", "lse"],
    check=rules.check_paged,
    plan=plan_paged_attention,
    fixed=["k_cache", "v_cache", "sinks"],
    unplanned=rules.UNPLANNED,
    fp8=["q", "k_cache", "v_cache"],
)
