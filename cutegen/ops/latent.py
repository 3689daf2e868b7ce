"""cutegen.latent_attention"""

from typing import TYPE_CHECKING, Literal, overload

import torch
from torch import Tensor

from cutegen.emitters.latent.plan import plan_latent_attention
from cutegen.ops import _attention_checks as attention
from cutegen.ops import _checks as check
from cutegen.ops import _latent_checks as rules
from cutegen.ops._define import Op

if TYPE_CHECKING:
    from typing_extensions import Unpack


@overload
def latent_attention(
    q: rules.Queries,
    cache: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    *,
    scale: float,
    return_lse: Literal[False] = False,
    **options: "Unpack[rules.PagedKeywords]",
) -> Tensor: ...
@overload
def latent_attention(
    q: rules.Queries,
    cache: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    *,
    scale: float,
    return_lse: Literal[True],
    **options: "Unpack[rules.PagedKeywords]",
) -> tuple[Tensor, Tensor]: ...
@overload
def latent_attention(
    q: rules.Queries,
    cache: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    *,
    scale: float,
    return_lse: bool,
    **options: "Unpack[rules.PagedKeywords]",
) -> Tensor | tuple[Tensor, Tensor]: ...
def latent_attention(
    q: rules.Queries,
    cache: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    *,
    scale: float,
    v_dim: int = 512,
    cu_seqlens_q: Tensor | None = None,
    max_seqlen_q: int | None = None,
    causal: bool = True,
    cache_format: str | None = None,
    q_scale: float | Tensor | None = None,
    kv_scale: float | Tensor | None = None,
    sinks: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Compute multi-head latent attention (MLA) over a paged cache that holds the new tokens.

    This is the absorbed form, in which all heads share one key and the value is that key's first
    `v_dim` columns. It serves decoding, speculative decoding and short prefills, with no planning
    call. `append_latent` writes the cache.

    Args:
        q: [batch, q_len, heads, dim], or [tokens, heads, dim] with `cu_seqlens_q`. `dim` is 576,
            512 or 320. A pair `(latent, rope)` gives the last 64 columns as a tensor of their own.
            The dtype is that of a 16-bit cache; bfloat16, float16 or float8_e4m3fn on a plain FP8
            cache; and bfloat16 with a `cache_format`.
        cache: [pages, page_size, dim] in bfloat16, float16 or float8_e4m3fn. With a `cache_format`
            it is uint8, and its last dimension is that format's bytes per token. Any page size and
            any strides will do that keep each record contiguous and on a multiple of 16 bytes.
            Unused slots may hold anything.
        page_table: [batch, max_pages] int32 or int64. Entries past a request's length may hold
            anything. The keys of a page that is not in the cache are skipped.
        kv_lens: [batch] int32 or int64: each request's number of keys, the new tokens included.
        scale: The softmax scale. It has no default, because a model derives it from its head dim
            before absorption, which is not `dim`.
        v_dim: The value's columns: 512, or 256 if `dim` is 320.
        cu_seqlens_q: [batch + 1] int32 or int64: each request's first row of `q`, then the last
            request's end.
        max_seqlen_q: The longest `q_len` in a batch with `cu_seqlens_q`. It only guides the choice
            of kernel, and longer requests are still computed correctly.
        causal: Query `i` of a request sees its first `kv_len - q_len + i + 1` keys.
        cache_format: None for a plain cache, or "deepseek_v32", "deepseek_v4" or "deepseek_v41",
            which `append_latent` describes.
        q_scale: A factor on `q`: a number, or a float32 tensor that broadcasts to [batch, 1].
        kv_scale: A factor on a plain cache, in the same forms. Give the one that `append_latent`
            had.
        sinks: [heads] attention sinks: unscaled scores that join the softmax and have no value.
        out_dtype: bfloat16, float16 or float32. The default is the dtype of `out`, or else q's,
            or bfloat16 for FP8.
        return_lse: Also return each row's natural log-sum-exp, sinks included.
        out: A tensor of the output's shape, to receive it.

    Returns:
        The output, shaped like `q` with `v_dim` columns. With `return_lse`, the result is the pair
        of that and the float32 log-sum-exp, [batch, q_len, heads] or [tokens, heads]. A row that
        sees no key is zero, and without sinks its log-sum-exp is minus infinity.

    Raises:
        ArgumentError: A shape, dtype, device or option breaks these rules, or the cache is not
            aligned. A cache is never copied.

    Examples:
        Two requests, with 100 and 9 keys on pages of 64, each decode one token of 16 heads.

        >>> q = torch.randn(2, 1, 16, 576, device="cuda", dtype=torch.bfloat16)
        >>> cache = torch.randn(3, 64, 576, device="cuda", dtype=torch.bfloat16)
        >>> page_table = torch.tensor([[2, 0], [1, 0]], device="cuda", dtype=torch.int32)
        >>> kv_lens = torch.tensor([100, 9], device="cuda", dtype=torch.int32)
        >>> cutegen.latent_attention(q, cache, page_table, kv_lens, scale=192**-0.5).shape
        torch.Size([2, 1, 16, 512])
    """
    check.flag("causal", causal)
    longest, (latent, rope) = attention.longest(max_seqlen_q, None, sides=1), rules.query_parts(q)
    shared = rules.shared_arguments(
        scale, v_dim, cache_format, q_scale, kv_scale, sinks, out_dtype, return_lse
    )
    results = _OP(
        out, latent, cache, page_table, kv_lens, cu_seqlens_q, longest, causal, rope, *shared
    )
    return results if return_lse else results[0]  # type: ignore[return-value]


_OP = Op(
    "latent_attention",
    "Tensor q, Tensor cache, Tensor page_table, Tensor kv_lens, Tensor? cu_seqlens_q, "
    f"SymInt? max_seqlen_q, bool causal, {rules.SHARED_SCHEMA}",
    outputs=["out", "lse"],
    check=rules.check_paged,
    plan=plan_latent_attention,
    fixed=["cache", "sinks", "v_dim"],
    unplanned=rules.UNPLANNED,
    fp8=["q", "q_rope", "cache"],
    packed={"cache": "cache_format"},
)
