"""cutegen.paged_attention"""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal, overload

import torch
from torch import Tensor

from cutegen.emitters.attention.plan import plan_paged_attention
from cutegen.ops import _attention_checks as rules
from cutegen.ops import _block_lists as block_lists
from cutegen.ops import _checks as check
from cutegen.ops._attention_mods import WithMods
from cutegen.ops._define import Op
from cutegen.ops.block_mask import BlockMask

if TYPE_CHECKING:
    from typing_extensions import Unpack


@overload
def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    *,
    return_lse: Literal[False] = False,
    **options: "Unpack[rules.Keywords]",
) -> Tensor: ...
@overload
def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    *,
    return_lse: Literal[True],
    **options: "Unpack[rules.Keywords]",
) -> tuple[Tensor, Tensor]: ...
@overload
def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    *,
    return_lse: bool,
    **options: "Unpack[rules.Keywords]",
) -> Tensor | tuple[Tensor, Tensor]: ...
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
    block_indices: Tensor | None = None,
    block_size: int | None = None,
    seqused_q: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
    mod_args: Mapping[str, Any] | None = None,
    block_mask: BlockMask | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Compute attention over a paged KV cache, which already holds the new tokens.

    One call serves decoding, speculative decoding, chunked prefill, or a batch that mixes them.
    `append_kv` writes the cache. Masks are aligned bottom-right, as in `attention`: query `i` has
    position `i + kv_len - q_len`.

    Args:
        q: [batch, q_len, heads, dim], or [tokens, heads, dim] with `cu_seqlens_q`; in bfloat16,
            float16 or, if the cache is too, float8_e4m3fn. Head dims are multiples of 8 up to 512.
        k_cache: [pages, page_size, kv_heads, dim], in q's dtype, float8_e4m3fn or int8. `kv_heads`
            divides `heads`, and `page_size` is 1, 2, 4, 8 or a multiple of 16. Any strides under
            4 GiB will do that keep each head contiguous and on a multiple of 16 bytes. Unused slots
            may hold NaN.
        v_cache: The value cache, with k_cache's dtype and shape, except that the head dim may
            differ.
        page_table: [batch, max_pages] int32 or int64. Entries past a request's length may hold
            anything.
        kv_lens: [batch] int32 or int64: each request's number of keys, the new tokens included.
        cu_seqlens_q: [batch + 1] int32 or int64: each request's first row of `q`, then the last
            request's end.
        max_seqlen_q: The longest `q_len` in a batch with `cu_seqlens_q`. Give it when decoding,
            since a small one spares the prefill launch and allows a leaner kernel.
        causal: Hide the keys past a query's position. Unlike in `attention`, it is on by default.
        window: A sliding window `(left, right)`: a query sees so many keys on either side of its
            position. -1 leaves a side unbounded.
        chunk: A query sees only the keys in its own chunk of so many positions.
        mask: A bool tensor, True for visible, that broadcasts to [batch, max_q, max_q]. It covers
            only the new tokens, as a tree mask in speculative decoding does, and hides no older
            ones.
        scale: The softmax scale. The default is `dim ** -0.5`.
        softcap: A positive number that replaces each score `s` with `softcap * tanh(s / softcap)`.
        alibi_slopes: [heads] or [batch, heads] ALiBi slopes, as in `attention`.
        sinks: [heads] attention sinks, as in `attention`.
        q_scale: A factor on `q`: a number, or a float32 tensor that broadcasts to
            [batch, kv_heads].
        k_scale: A factor on the cached keys, in the same forms. Give the one that `append_kv` had.
        v_scale: A factor on the cached values, in the same forms.
        return_lse: Also return each row's natural log-sum-exp, sinks included.
        out_dtype: bfloat16, float16 or float32. The default is the dtype of `out`, or else q's,
            or bfloat16 for FP8.
        out: A tensor of the output's shape, to receive it.
        block_indices: Lists of key blocks, for block-sparse attention as in MiniMax-M3: int32 or
            int64 [batch, q_len, kv_heads, k] or [tokens, kv_heads, k], with `k <= 1024`. `kv_heads`
            may be 1, for a list that all heads share. Block `b` is a request's keys from
            `b * block_size` on, and a query sees only those of its blocks that `causal` allows. The
            order is free and a repeated block counts once. An entry of -1, or otherwise outside the
            request, is skipped. The lists exclude `window`, `chunk`, `mask`, `alibi_slopes`,
            `score_mod` and `mask_mod`.
        block_size: The keys in a block. Give it together with `block_indices`.
        seqused_q: [batch] int32 or int64: how many of each request's first queries are in use, as
            in `attention`.
        cache_leftpad: [batch] int32 or int64: how many of each request's first slots are padding.
            `kv_lens` includes them, and positions and blocks count from their end.
        score_mod: `score_mod(score, batch, head, q_pos, kv_pos)`, as in `attention`. `batch` is the
            request's index, and `kv_pos` a key's place in its request, whatever slot holds it. A
            token that decodes has `q_pos = kv_len - 1`.
        mask_mod: `mask_mod(batch, head, q_pos, kv_pos)`, as in `attention`. It covers all keys, and
            applies together with `causal`, so give `causal=False` to let it show later ones.
        mod_args: The tensors and numbers for the two functions' keyword-only parameters.
        block_mask: A `mask_mod` with its arguments and its table, from `create_block_mask`.

    Returns:
        The output, shaped like `q` with v_cache's head dim. With `return_lse`, the result is the
        pair of that and the float32 log-sum-exp, [batch, q_len, heads] or [tokens, heads]. A row
        that sees no key is zero.

    Raises:
        ArgumentError: A shape, dtype, device or option breaks these rules, or a cache is not
            aligned. A cache is never copied.

    Examples:
        Two requests, with 40 and 9 keys on pages of 16, each decode one token.

        >>> q = torch.randn(2, 1, 8, 128, device="cuda", dtype=torch.bfloat16)
        >>> k_cache, v_cache = torch.randn(2, 4, 16, 2, 128, device="cuda", dtype=torch.bfloat16)
        >>> page_table = torch.tensor([[0, 2, 3], [1, 0, 0]], device="cuda", dtype=torch.int32)
        >>> kv_lens = torch.tensor([40, 9], device="cuda", dtype=torch.int32)
        >>> cutegen.paged_attention(q, k_cache, v_cache, page_table, kv_lens).shape
        torch.Size([2, 1, 8, 128])
    """
    options = rules.options(
        causal, window, chunk, scale, softcap, q_scale, k_scale, v_scale, return_lse, out_dtype
    )
    scales = check.tensors_among(q_scale, k_scale, v_scale)
    longest = rules.longest(max_seqlen_q, mask, sides=2)
    if block_indices is not None or block_size is not None:
        lists = block_lists.arguments(
            block_indices, block_size, causal, options,
            window=window, chunk=chunk, mask=mask, alibi_slopes=alibi_slopes,
            score_mod=score_mod, mask_mod=mask_mod, mod_args=mod_args, block_mask=block_mask,
        )  # fmt: skip
        results = block_lists.PAGED_OP(
            out, q, k_cache, v_cache, cu_seqlens_q, kv_lens, *scales, sinks, page_table, *lists,
            seqused_q, cache_leftpad,
        )  # fmt: skip
    else:
        arguments = (
            out, q, k_cache, v_cache, cu_seqlens_q, kv_lens, *scales, sinks, page_table, mask,
            alibi_slopes, *options, longest, seqused_q, cache_leftpad,
        )  # fmt: skip
        if score_mod is None and mask_mod is None and mod_args is None and block_mask is None:
            results = OP(*arguments)
        else:
            results = WITH_MODS((score_mod, mask_mod, mod_args, block_mask), arguments)
    return results if return_lse else results[0]  # type: ignore[return-value]


OP = Op(
    "paged_attention",
    "Tensor q, Tensor k_cache, Tensor v_cache, Tensor? cu_seqlens_q, Tensor kv_lens, "
    "Tensor? q_scale, Tensor? k_scale, Tensor? v_scale, Tensor? sinks, Tensor page_table, "
    f"Tensor? mask, Tensor? alibi_slopes, {rules.OPTIONS_SCHEMA}, SymInt? max_seqlen_q, "
    f"{rules.TRIM_SCHEMA}",
    outputs=["out", "lse"],
    check=rules.check_paged,
    plan=plan_paged_attention,
    fixed=["k_cache", "v_cache", "sinks"],
    unplanned=rules.UNPLANNED,
    fp8=["q", "k_cache", "v_cache"],
)
WITH_MODS = WithMods(OP, "paged_attention_traced")
