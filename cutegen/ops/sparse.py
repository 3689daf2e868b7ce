"""cutegen.sparse_attention"""

from typing import TYPE_CHECKING, Literal, overload

import torch
from torch import Tensor

from cutegen.emitters.latent.plan import plan_sparse_attention
from cutegen.ops import _latent_checks as rules
from cutegen.ops._define import Op

if TYPE_CHECKING:
    from typing_extensions import Unpack


@overload
def sparse_attention(
    q: rules.Queries,
    cache: Tensor,
    indices: Tensor,
    *,
    scale: float,
    return_lse: Literal[False] = False,
    **options: "Unpack[rules.SparseKeywords]",
) -> Tensor: ...
@overload
def sparse_attention(
    q: rules.Queries,
    cache: Tensor,
    indices: Tensor,
    *,
    scale: float,
    return_lse: Literal[True],
    **options: "Unpack[rules.SparseKeywords]",
) -> tuple[Tensor, Tensor]: ...
@overload
def sparse_attention(
    q: rules.Queries,
    cache: Tensor,
    indices: Tensor,
    *,
    scale: float,
    return_lse: bool,
    **options: "Unpack[rules.SparseKeywords]",
) -> Tensor | tuple[Tensor, Tensor]: ...
def sparse_attention(
    q: rules.Queries,
    cache: Tensor,
    indices: Tensor,
    *,
    scale: float,
    counts: Tensor | None = None,
    extra_cache: Tensor | None = None,
    extra_indices: Tensor | None = None,
    extra_counts: Tensor | None = None,
    v_dim: int = 512,
    cache_format: str | None = None,
    q_scale: float | Tensor | None = None,
    kv_scale: float | Tensor | None = None,
    sinks: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Compute latent attention in which each token attends to its own list of cache slots.

    This is DeepSeek sparse attention (DSA), for decoding and for prefill. The lists replace the
    page table, the lengths and the causal mask. The workspace does not grow with the tokens.

    Args:
        q: [tokens, heads, dim], or a pair `(latent, rope)`, as in `latent_attention`.
        cache: [pages, page_size, width], as in `latent_attention`.
        indices: [tokens, k] int32 slots, each `page * page_size + offset`, in any order. An entry
            of -1, or otherwise outside the cache, is skipped wherever it stands. A repeated slot
            counts each time.
        scale: The softmax scale.
        counts: [tokens] int32 or int64: only so many entries at the start of each list are used.
        extra_cache: A second cache with the same format, dtype and width, and any page size, such
            as DeepSeek-V4's compressed keys. One softmax covers the keys of both caches.
        extra_indices: [tokens, extra_k] int32 slots of `extra_cache`.
        extra_counts: [tokens] counts for `extra_indices`.
        v_dim: The value's columns: 512, or 256 if `dim` is 320.
        cache_format: None for a plain cache, or "deepseek_v32", "deepseek_v4" or "deepseek_v41",
            which `append_latent` describes.
        q_scale: A factor on `q`: a number, or a float32 tensor that broadcasts to [tokens, 1].
        kv_scale: A factor on plain caches, in the same forms.
        sinks: [heads] attention sinks: unscaled scores that join the softmax and have no value.
        out_dtype: bfloat16, float16 or float32. The default is the dtype of `out`, or else q's,
            or bfloat16 for FP8.
        return_lse: Also return each row's natural log-sum-exp. Unlike FlashMLA's, it includes the
            sinks, and is minus infinity for a row with no key and no sink.
        out: A [tokens, heads, v_dim] tensor, to receive the output.

    Returns:
        The output, [tokens, heads, v_dim]. With `return_lse`, the result is the pair of that and
        the float32 log-sum-exp, [tokens, heads]. A row that sees no key is zero.

    Raises:
        ArgumentError: A shape, dtype, device or option breaks these rules, or a cache is not
            aligned. A cache is never copied.

    Examples:
        Two tokens attend to three keys and to one key of a DeepSeek-V3.2 cache.

        >>> q = torch.randn(2, 16, 576, device="cuda", dtype=torch.bfloat16)
        >>> cache = torch.zeros(4, 64, 656, device="cuda", dtype=torch.uint8)
        >>> indices = torch.tensor([[7, 200, 64], [-1, 3, -1]], device="cuda", dtype=torch.int32)
        >>> o = cutegen.sparse_attention(q, cache, indices, scale=0.1, cache_format="deepseek_v32")
        >>> o.shape
        torch.Size([2, 16, 512])
    """
    latent, rope = rules.query_parts(q)
    shared = rules.shared_arguments(
        scale, v_dim, cache_format, q_scale, kv_scale, sinks, out_dtype, return_lse
    )
    results = _OP(
        out, latent, cache, indices, counts, extra_cache, extra_indices, extra_counts, rope, *shared
    )
    return results if return_lse else results[0]  # type: ignore[return-value]


_OP = Op(
    "sparse_attention",
    "Tensor q, Tensor cache, Tensor indices, Tensor? counts, Tensor? extra_cache, "
    f"Tensor? extra_indices, Tensor? extra_counts, {rules.SHARED_SCHEMA}",
    outputs=["out", "lse"],
    check=rules.check_sparse,
    plan=plan_sparse_attention,
    fixed=["cache", "extra_cache", "sinks", "v_dim"],
    unplanned=rules.UNPLANNED,
    fp8=["q", "q_rope", "cache", "extra_cache"],
    packed={"cache": "cache_format", "extra_cache": "cache_format"},
)
